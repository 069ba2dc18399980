"""A compiled region: remembers, for each shape, what to allocate and what to launch."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.driver.variants.autotune import tuned
from mlirfuse.driver.variants.host_code import host_source
from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.dtypes import size_of
from mlirfuse.ir.views.host import Allocation, Call, HostProgram
from mlirfuse.runtime.device import Device, Launcher, Request, reinterpreted
from mlirfuse.sizes import Expr, evaluated
from mlirfuse.targets import CpuTarget, Target

log = logging.getLogger(__name__)

# The oldest shape is forgotten past this many. Its variants stay, so it is soon bound again.
MOST_SHAPES = 4096
_UNTYPED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Outputs = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Expected:
    """A tensor argument as it was traced."""

    dtype: torch.dtype
    shape: Sequence[Expr]
    strides: Sequence[Expr]

    def guard(self, symbols: Sequence[int]) -> tuple[object, ...]:
        """What the host function compares."""
        count = math.prod(evaluated(self.shape, symbols))
        return evaluated(self.strides, symbols), self.dtype, count

    def has_its_kind(self, tensor: torch.Tensor, symbols: Sequence[int]) -> bool:
        return (tensor.dtype, tensor.shape) == (self.dtype, evaluated(self.shape, symbols))

    def fits(self, tensor: torch.Tensor, symbols: Sequence[int]) -> bool:
        """Strides may differ where no step is taken."""
        if not self.has_its_kind(tensor, symbols):
            return False
        found = zip(tensor.shape, tensor.stride(), evaluated(self.strides, symbols), strict=True)
        return not tensor.numel() or all(extent == 1 or a == b for extent, a, b in found)


@dataclass(frozen=True)
class Signature:
    """How a region meets its caller, who passes `size_count` sizes and then the arguments."""

    size_count: int
    symbols: Callable[..., Sequence[int]]  # the module's symbols, from those sizes
    tensors: Mapping[int, Expected]
    scalars: Mapping[int, str]  # how to read each by-value argument, such as "{}.item()"
    result_dtypes: Sequence[torch.dtype]
    extents: Sequence[Expr] = ()  # of all its tensors, also those that are never stored
    updates_arguments: bool = False
    integers: Sequence[int] = ()  # the by-value arguments that are Python ints, of any size

    def has_an_empty_tensor(self, sizes: Sequence[int]) -> bool:
        """Spare threads and bad indices read a real element instead, so there has to be one."""
        return 0 in evaluated(self.extents, self.symbols(*sizes))


class CompiledRegion:
    """`run` is the entry. `failed` hears why a shape has to run eagerly, and may raise."""

    def __init__(
        self,
        name: str,
        program: HostProgram,
        kernels: Mapping[str, FusedKernel],
        signature: Signature,
        device: Device,
        eager: Callable[..., Outputs],
        failed: Callable[[Exception, Sequence[int]], None],
        *,
        autotune: bool = False,
    ) -> None:
        self.program, self.kernels, self.signature = program, kernels, signature
        self.device, self.eager, self.failed, self.autotune = device, eager, failed, autotune
        self._bindings: dict[object, tuple[object, ...]] = {}
        self._lock = threading.RLock()
        self.source = host_source(
            name,
            program,
            signature.size_count,
            signature.scalars,
            integers=signature.integers,
            check_alignment=device.needs_alignment,
            name_launches=isinstance(device.target, CpuTarget),  # the profiler names a GPU's
        )
        results = dict(zip(program.results, signature.result_dtypes, strict=True))
        namespace: dict[str, Any] = {
            f"dtype{step.value}": results.get(step.value, _UNTYPED[size_of(step.dtype)])
            for step in program.steps
            if isinstance(step, Allocation)
        }
        namespace |= {
            "__name__": __name__,
            "bindings": self._bindings,
            "bind": self.bind,
            "allocate": device.allocate,
            "reinterpreted": reinterpreted,
            "run_eagerly": eager,
            "with_expected_layouts": self._with_expected_layouts,
            "bad_index": self._bad_index,
            "profiler": torch.autograd.profiler,
            "named": _named,
        }
        exec(compile(self.source, f"<{name}>", "exec"), namespace)
        self._entry: Callable[..., Outputs] = namespace[name]
        self.run = self._entry if device.guard is None else self._guarded

    def _guarded(self, *arguments: object) -> Outputs:
        assert self.device.guard is not None
        with self.device.guard():
            return self._entry(*arguments)

    def prepare(self, sizes: Sequence[int], *, adopts: bool) -> None:
        """Compile for hinted sizes ahead of time. They are only a guess, and may be impossible."""
        with contextlib.suppress(Exception):
            self._requests(tuple(sizes), self.device.target, adopts=adopts)

    def bind(self, key: tuple[int, ...]) -> tuple[object, ...]:
        """`key` is the sizes, and if any tensor is misaligned, a flag for each.

        The host function looks for that key alone. What only holds for a certain part of the device
        is kept under a longer one, so that each of its calls comes here.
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
                self.failed(error, key[: self.signature.size_count])
                bound, holds_anywhere = (), True
            if len(self._bindings) >= MOST_SHAPES:
                del self._bindings[next(iter(self._bindings))]
            bound = bound if self.device.runs_kernels else ()
            self._bindings[key if holds_anywhere else (key, target)] = bound
            return bound

    def _bound(self, key: tuple[int, ...], target: Target) -> tuple[tuple[object, ...], bool]:
        if self.signature.has_an_empty_tensor(sizes := key[: self.signature.size_count]):
            log.debug("%s at %s: runs eagerly, as a tensor is empty", self._entry.__name__, sizes)
            return (), True
        (symbols, requests), tensors = self._requests(key, target), sorted(self.signature.tensors)
        launchers = map(self.device.launcher, requests)
        bound: list[object] = [{self.signature.tensors[n].guard(symbols)} for n in tensors]
        for step in self.program.steps:
            if isinstance(step, Allocation):
                bound += [evaluated(step.shape, symbols), evaluated(step.strides, symbols)]
            else:
                bound.append(next(launchers))
        launches = [request.binary.launch for request in requests]
        blocks_meet = any(launch.cooperative or launch.cluster > 1 for launch in launches)
        return tuple(bound), target == self.device.target and not blocks_meet

    def _requests(
        self, key: tuple[int, ...], target: Target, *, adopts: bool = True
    ) -> tuple[list[int], list[Request]]:
        """All symbols, and a request for each call. Those that count partial results start at 1."""
        count, tensors = self.signature.size_count, sorted(self.signature.tensors)
        symbols, requests = list(self.signature.symbols(*key[:count])), []
        symbols += [1] * (self.program.symbol_count - len(symbols))
        misaligned = {number for number, flag in zip(tensors, key[count:], strict=False) if flag}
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

    def _with_expected_layouts(self, bound: Sequence[Any], *arguments: Any) -> Outputs:
        """An ATen operator may give another tensor than its meta function promised."""
        count = self.signature.size_count
        sizes, values = arguments[:count], list(arguments[count:])
        symbols, tensors = self.signature.symbols(*sizes), sorted(self.signature.tensors.items())
        can_copy = not self.signature.updates_arguments
        for accepted, (number, expected) in zip(bound, tensors, strict=False):
            tensor, strides = values[number], evaluated(expected.strides, symbols)
            if expected.fits(tensor, symbols):
                accepted.add((tensor.stride(), tensor.dtype, tensor.numel()))
                values[number] = tensor.as_strided(tensor.shape, strides)
            elif not can_copy or 0 in strides or not expected.has_its_kind(tensor, symbols):
                return self.eager(*arguments)
            else:
                values[number] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return self._entry(*sizes, *values)

    def _bad_index(self, *arguments: object) -> Outputs:
        self.eager(*arguments)  # raises eager's own error
        raise IndexError("an index is out of range, or an integer is divided by zero")


def _named(launch: Launcher, name: str) -> Launcher:
    def run(*arguments: float) -> int | None:
        with torch_private._RecordFunctionFast(name):
            return launch(*arguments)

    return run
