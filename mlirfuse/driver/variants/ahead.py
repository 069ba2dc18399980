"""Compiles a graph's variants before its first call, where that saves time."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import sympy

from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.binaries import order_binary
from mlirfuse.driver.variants.workers import Job, most_workers
from mlirfuse.host_program import Call, Chain
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.runtime.region import CompiledRegion

# So many of a graph's kernels are compiled before a worker could start.
FEW_KERNELS = 5


class Ahead:
    """`is_watched` says that each variant's stages are kept, which only this process can do."""

    def __init__(self, session: Session, *, is_watched: bool) -> None:
        self.session, self._kernels = session, 0
        is_own = is_watched or session.options.autotune or session.is_export
        self._has_workers = most_workers() > 0 and not is_own
        self._loads: deque[tuple[list[Job], Callable[[], None]]] = deque()
        self._unordered: deque[tuple[CompiledRegion, list[int]]] = deque()

    @property
    def _is_large(self) -> bool:
        return self._has_workers and self._kernels > FEW_KERNELS

    def add(self, region: CompiledRegion, hints: Mapping[sympy.Symbol, int | None]) -> None:
        known = [hint for hint in hints.values() if hint is not None]
        if len(known) < len(hints):
            return
        self._kernels += len(region.kernels)
        is_hinted = not self.session.user_hints.keys().isdisjoint(hints)
        if is_hinted or (region.device.loads_in_background and not self.session.options.autotune):
            jobs = _ordered(region, known) if self._is_large else []
            self._loads.append((jobs, functools.partial(region.prepare, known, adopts=is_hinted)))
        else:
            self._unordered.append((region, known))
        while self._unordered and self._is_large:
            _ordered(*self._unordered.popleft())
        while self._loads and all(job.done.is_set() for job in self._loads[0][0]):
            self._loads.popleft()[1]()

    def finish(self) -> None:
        """Load what was left to the workers."""
        while self._loads:
            self._loads.popleft()[1]()


def _ordered(region: CompiledRegion, sizes: Sequence[int]) -> list[Job]:
    target, jobs = region.device.target, []
    with contextlib.suppress(Exception):  # the sizes are only a guess, and may be impossible
        for kernel, symbols in _foreseeable_calls(region, sizes):
            variant, _ = kernel.choose(symbols, (), target)
            if job := order_binary(kernel.artifact.source, variant, target):
                jobs.append(job)
    return jobs


def _foreseeable_calls(
    region: CompiledRegion, sizes: Sequence[int]
) -> Iterator[tuple[Kernel, list[int]]]:
    """Not a chain or a kernel that combines partial results, whose sizes come from a plan."""
    program, given = region.program, region.signature.symbols(*sizes)
    symbols, planned = [*given, *[1] * (program.symbol_count - len(given))], set[int]()
    for call in (step for step in program.steps if isinstance(step, Call)):
        if not isinstance(call, Chain) and planned.isdisjoint(call.symbols):
            yield region.kernels[call.kernel], [symbols[number] for number in call.symbols]
        planned.update(number for number in call.symbols if number >= len(given))
