"""A compiled region: remembers, for each shape, what to allocate and what to launch."""

import contextlib
import logging
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from mlirfuse import host_abi, torch_private
from mlirfuse.dtypes import size_of
from mlirfuse.host_program import Allocation, Call, Chain, HostProgram
from mlirfuse.runtime.artifact import RegionArtifact
from mlirfuse.runtime.chain import ChainRequest
from mlirfuse.runtime.cpu_loader import load_builtin
from mlirfuse.runtime.device import Device, Launcher, Request
from mlirfuse.runtime.gpu_device import GpuDevice
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.runtime.listed import UNTYPED, ListedCalls
from mlirfuse.sizes import evaluated
from mlirfuse.targets import CpuTarget, Target

log = logging.getLogger(__name__)

# The oldest shape is forgotten past this many. Its variants stay, so it is soon bound again.
MOST_SHAPES = 4096

Outputs = tuple[torch.Tensor, ...]
Key = tuple[Any, ...]
Binding = tuple[object, ...]


class _Bindings(dict[object, Binding]):
    def __init__(self, bind: Callable[[Key], Binding]) -> None:
        self.bind = bind

    def __missing__(self, key: Key) -> Binding:
        return self.bind(key)


class CompiledRegion:
    """`run` is the entry. `failed` hears why a shape has to run eagerly, and may raise."""

    on_requests: Callable[[list[Any]], None] | None = None  # hears what each new shape launches

    def __init__(
        self,
        artifact: RegionArtifact,
        kernels: Sequence[Kernel],
        device: Device,
        eager: Callable[..., Outputs],
        failed: Callable[[Exception, Sequence[int]], None],
    ) -> None:
        self.name, self.program, self.signature = (
            artifact.name,
            artifact.program,
            artifact.signature,
        )
        self.kernels = {kernel.artifact.name: kernel for kernel in kernels}
        self.device, self.eager, self.failed = device, eager, failed
        self.size_count, code = self.program.convention.sizes, artifact.code
        self._bindings, self._lock = _Bindings(lambda key: self.bind(key)), threading.RLock()
        for kernel in kernels:
            kernel.on_change = self.forget_shapes
        constants = host_abi.Region(
            torch=device.builtins,
            binding_of=self._bindings.__getitem__,
            fits_i64=range(-1 << 63, 1 << 63).__contains__,
            unbound=self._unbound,
            recover=self._recover,
        )
        self._run_one = load_builtin(code.function, host_abi.ENTRY, constants, (code.routines,))
        self.run: Callable[..., Any] = self._run_one
        if artifact.is_listed:
            assert isinstance(device, GpuDevice)
            self.run = ListedCalls(artifact, self.kernels, device, self._run_one).run

    def forget_shapes(self) -> None:
        with self._lock:
            self._bindings.clear()

    def prepare(self, sizes: Sequence[int], *, adopts: bool) -> None:
        """Compile for hinted sizes ahead of time. They are only a guess, and may be impossible."""
        with contextlib.suppress(Exception):
            self._requests(sizes, (), self.device.target, adopts=adopts)

    def bind(self, key: Key) -> Binding:
        """For a key of `host_abi.Region`, which the host function did not find.

        What only holds for a certain part of the device is kept under a longer key, so that each of
        its calls comes here.
        """
        with self._lock:
            target = self.device.available()
            for known in (key, (key, target)):
                if known in self._bindings:
                    return self._bindings[known]
            try:
                bound, holds_anywhere = self._bound(key, target)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self.failed(error, key[: self.size_count])
                bound, holds_anywhere = (), True
            if len(self._bindings) >= MOST_SHAPES:
                del self._bindings[next(iter(self._bindings))]
            bound = bound if self.device.runs_kernels else ()
            self._bindings[key if holds_anywhere else (key, target)] = bound
            return bound

    def _bound(self, key: Key, target: Target) -> tuple[Binding, bool]:
        sizes, fields, program = key[: self.size_count], iter(key[self.size_count :]), self.program
        is_profiled, integers_fit = (
            next(fields),
            [next(fields) for _ in program.convention.integers],
        )
        layouts = {n: (next(fields), next(fields), next(fields)) for n in program.tensors}
        if self.signature.has_an_empty_tensor(sizes):
            log.debug("%s at %s: runs eagerly, as a tensor is empty", self.name, sizes)
            return (), True
        expected, given = self.signature.tensors, self.signature.symbols(*sizes)
        if not all(integers_fit) or not all(expected[n].fits(layouts[n], given) for n in layouts):
            return (), True
        misaligned = {number for number, flag in zip(layouts, fields, strict=False) if flag}
        symbols, requests = self._requests(sizes, misaligned, target)
        if self.on_requests is not None:
            self.on_requests(requests)
        dtypes = dict(zip(program.results, self.signature.result_dtypes, strict=True))
        launchers, bound = map(self.device.launcher, requests), list[object]()
        for step in program.steps:
            if isinstance(step, Allocation):
                bound += [evaluated(step.shape, symbols), evaluated(step.strides, symbols)]
                dtype = dtypes.get(step.value, UNTYPED[size_of(step.dtype)])
                bound.append(dtype if step.reuses is None else 0)
            elif is_profiled and isinstance(target, CpuTarget):  # the profiler names a GPU's
                bound.append(_named(next(launchers), step.kernel))
            else:
                bound.append(next(launchers))
        launches = [request.binary.launch for request in requests if isinstance(request, Request)]
        blocks_meet = any(launch.cooperative or launch.cluster > 1 for launch in launches)
        return tuple(bound), target == self.device.target and not blocks_meet

    def _requests(
        self, at: Sequence[int], misaligned: Container[int], target: Target, *, adopts: bool = True
    ) -> tuple[list[int], list[Any]]:
        symbols = self.signature.symbols(*at)
        return requests_of(self.program, self.kernels, symbols, misaligned, target, adopts=adopts)

    def _unbound(self, *arguments: Any) -> Outputs:
        """An ATen operator may give another layout than its meta function promised."""
        sizes, values = arguments[: self.size_count], list(arguments[self.size_count :])
        symbols, copies = self.signature.symbols(*sizes), {}
        for number, expected in self.signature.tensors.items():
            tensor, strides = values[number], evaluated(expected.strides, symbols)
            if not expected.fits(layout := (tensor.shape, tensor.stride(), tensor.dtype), symbols):
                can_copy = 0 not in strides and not self.signature.updates_arguments
                if not can_copy or not expected.has_its_kind(layout, symbols):
                    return self.eager(*arguments)
                copies[number] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        if not copies:
            return self.eager(*arguments)
        outputs: Outputs = self._run_one(*sizes, *(copies.get(n, v) for n, v in enumerate(values)))
        return outputs

    def _recover(self, *arguments: object) -> Outputs:
        self.eager(*arguments)  # raises eager's own error
        raise IndexError("an index is out of range, or an integer is divided by zero")


def requests_of(
    program: HostProgram,
    kernels: Mapping[str, Kernel],
    given: Sequence[int],
    misaligned: Container[int],
    target: Target,
    *,
    adopts: bool,
) -> tuple[list[int], list[Any]]:
    """All symbols, and a request for each call. Those that count partial results start at 1."""
    symbols, requests = [*given, *[1] * (program.symbol_count - len(given))], list[Any]()
    for call in (step for step in program.steps if isinstance(step, Call)):
        if isinstance(call, Chain):
            requests.append(ChainRequest.of(call, kernels, symbols, target, adopts=adopts))
            continue
        kernel, own = kernels[call.kernel], [symbols[number] for number in call.symbols]
        buffers = enumerate(call.values[len(kernel.artifact.scalars) :])
        odd = {position for position, value in buffers if value in misaligned}
        requests.append(kernel.request_for(own, odd, target, adopts=adopts))
        for number, value in zip(call.symbols, requests[-1].sizes, strict=False):
            symbols[number] = value
    return symbols, requests


def _named(launch: Launcher, name: str) -> Launcher:
    def run(*arguments: float) -> object:
        with torch_private._RecordFunctionFast(name):
            return launch(*arguments)

    return run
