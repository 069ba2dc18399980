"""A compiled region: remembers, for each shape, what to allocate and what to launch."""

import contextlib
import logging
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse import host_abi, torch_private
from mlirfuse.driver.host_code import compile_host
from mlirfuse.driver.variants.autotune import tuned
from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.dtypes import size_of
from mlirfuse.ir.functions import Function
from mlirfuse.ir.views.host import Allocation, Call, read_host
from mlirfuse.runtime.device import Device, Launcher, Request
from mlirfuse.sizes import Expr, evaluated
from mlirfuse.targets import CpuTarget, Target

log = logging.getLogger(__name__)

# The oldest shape is forgotten past this many. Its variants stay, so it is soon bound again.
MOST_SHAPES = 4096
_UNTYPED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Outputs = tuple[torch.Tensor, ...]
Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # a shape, strides and a dtype
Key = tuple[Any, ...]
Binding = tuple[object, ...]


@dataclass(frozen=True)
class Expected:
    """A tensor argument as it was traced."""

    dtype: torch.dtype
    shape: Sequence[Expr]
    strides: Sequence[Expr]

    def has_its_kind(self, layout: Layout, symbols: Sequence[int]) -> bool:
        return (layout[0], layout[2]) == (evaluated(self.shape, symbols), self.dtype)

    def fits(self, layout: Layout, symbols: Sequence[int]) -> bool:
        """Strides may differ where no step is taken."""
        if not self.has_its_kind(layout, symbols):
            return False
        found = zip(layout[0], layout[1], evaluated(self.strides, symbols), strict=True)
        return 0 in layout[0] or all(extent == 1 or a == b for extent, a, b in found)


@dataclass(frozen=True)
class Signature:
    """What a region expects of its arguments, and gives."""

    symbols: Callable[..., Sequence[int]]  # the module's symbols, from the sizes that lead a call
    tensors: Mapping[int, Expected]
    result_dtypes: Sequence[torch.dtype]
    extents: Sequence[Expr] = ()  # of all its tensors, also those that are never stored
    updates_arguments: bool = False

    def has_an_empty_tensor(self, sizes: Sequence[int]) -> bool:
        """Spare threads and bad indices read a real element instead, so there has to be one."""
        return 0 in evaluated(self.extents, self.symbols(*sizes))


class _Bindings(dict[object, Binding]):
    def __init__(self, bind: Callable[[Key], Binding]) -> None:
        self.bind = bind

    def __missing__(self, key: Key) -> Binding:
        return self.bind(key)


class CompiledRegion:
    """`run` is the entry. `failed` hears why a shape has to run eagerly, and may raise."""

    def __init__(
        self,
        host: Function,
        kernels: Mapping[str, FusedKernel],
        signature: Signature,
        device: Device,
        eager: Callable[..., Outputs],
        failed: Callable[[Exception, Sequence[int]], None],
        autotune: bool = False,
    ) -> None:
        self.name, self.program, self.kernels = host.name, read_host(host), kernels
        self.signature, self.size_count = signature, self.program.convention.sizes
        self.device, self.eager, self.failed, self.autotune = device, eager, failed, autotune
        self._bindings, self._lock = _Bindings(lambda key: self.bind(key)), threading.RLock()
        constants = host_abi.Region(
            torch=device.builtins,
            binding_of=self._bindings.__getitem__,
            fits_i64=range(-1 << 63, 1 << 63).__contains__,
            unbound=self._unbound,
            recover=self._recover,
        )
        self.run = compile_host(host, self.program.outline, device.target)(constants)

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
        dtypes = dict(zip(program.results, self.signature.result_dtypes, strict=True))
        launchers, bound = map(self.device.launcher, requests), list[object]()
        for step in program.steps:
            if isinstance(step, Allocation):
                bound += [evaluated(step.shape, symbols), evaluated(step.strides, symbols)]
                dtype = dtypes.get(step.value, _UNTYPED[size_of(step.dtype)])
                bound.append(dtype if step.reuses is None else 0)
            elif is_profiled and isinstance(target, CpuTarget):  # the profiler names a GPU's
                bound.append(_named(next(launchers), step.kernel))
            else:
                bound.append(next(launchers))
        launches = [request.binary.launch for request in requests]
        blocks_meet = any(launch.cooperative or launch.cluster > 1 for launch in launches)
        return tuple(bound), target == self.device.target and not blocks_meet

    def _requests(
        self, at: Sequence[int], misaligned: Container[int], target: Target, *, adopts: bool = True
    ) -> tuple[list[int], list[Request]]:
        """All symbols, and a request for each call. Those that count partial results start at 1."""
        symbols, requests = list(self.signature.symbols(*at)), []
        symbols += [1] * (self.program.symbol_count - len(symbols))
        for call in (step for step in self.program.steps if isinstance(step, Call)):
            kernel, own = self.kernels[call.kernel], [symbols[number] for number in call.symbols]
            buffers = enumerate(call.values[len(kernel.scalars) :])
            variant, sizes = kernel.choose(own, {n for n, v in buffers if v in misaligned}, target)
            if self.autotune and self.device.runs_kernels:
                variant = tuned(kernel, variant, sizes, own, target)
            if adopts:
                kernel.adopt(variant, sizes, own)
            requests.append(kernel.request(variant, sizes, own, target))
            for number, value in zip(call.symbols, requests[-1].sizes, strict=False):
                symbols[number] = value
        return symbols, requests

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
        outputs: Outputs = self.run(*sizes, *(copies.get(n, v) for n, v in enumerate(values)))
        return outputs

    def _recover(self, *arguments: object) -> Outputs:
        self.eager(*arguments)  # raises eager's own error
        raise IndexError("an index is out of range, or an integer is divided by zero")


def _named(launch: Launcher, name: str) -> Launcher:
    def run(*arguments: float) -> object:
        with torch_private._RecordFunctionFast(name):
            return launch(*arguments)

    return run
