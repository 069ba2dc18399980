"""Emits a CPU kernel: deals tiles of rows, or their parts, to threads.

The slots are: threads, row groups, parts, workspace, the symbols, the parameters, the buffers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from mlirfuse.backends.cpu.across import AcrossRows
from mlirfuse.backends.cpu.along import AlongRows
from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.segments import share
from mlirfuse.backends.cpu.threads import Worker, parallel_function
from mlirfuse.backends.cpu.walker import Totals, Walker, Work
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.evaluator import Arguments
from mlirfuse.codegen.footprint import Footprint
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import carrying_loop, loop
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Operand, Value
from mlirfuse.ir.views.kernel import Kernel, Sweep
from mlirfuse.ir.views.nodes import Node, Reduction
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import CpuTarget

_GROUPS, _PARTS, _WORKSPACE, _FIRST_ARGUMENT = range(1, 5)

# The totals of one part of one tile.
Stored = Callable[[Value, Operand], Totals]


def emit_cpu_kernel(
    module: ir.Module, name: str, kernel: Kernel, variant: Variant, target: CpuTarget
) -> Footprint:
    with parallel_function(module, name) as worker:
        numbers = iter(range(_FIRST_ARGUMENT, 1 << 20))
        arguments = Arguments(
            symbols=[worker.slot(next(numbers), "i64") for _ in kernel.symbols],
            parameters=[worker.slot(next(numbers), dtype) for dtype in kernel.parameters],
            pointers={buffer: worker.slot(next(numbers), "ptr") for buffer in kernel.buffers},
        )
        evaluator = CpuEvaluator(kernel, variant, arguments, target, module, worker.status)
        if variant.plan.across:
            walker: Walker = AcrossRows(evaluator)
        else:
            walker = AlongRows(evaluator, worker.slot(_WORKSPACE, "ptr"), worker.thread)
        footprint = Footprint(cached_bytes=walker.cached_bytes)
        if variant.plan.split:
            footprint = _SplitRows(worker, walker).emit()
        else:
            _whole_rows(worker, walker)
        evaluator.finish_stores()
        return footprint


@contextmanager
def _my_share(worker: Worker, count: Value) -> Iterator[Value]:
    with loop(*share(count, worker.thread, worker.threads)) as number:
        yield number


def _whole_rows(worker: Worker, walker: Walker) -> None:
    kernel, tiles = walker.kernel, walker.tile_count()
    totals = [
        Totals.on_stack(Accumulators(walker.evaluator, s.reductions), walker.width)
        for s in kernel.sweeps
    ]

    def run(work: Work) -> None:
        for number, sweep in enumerate(kernel.sweeps):
            walker.sweep(work, sweep, totals[:number], totals[number], {})
        if kernel.row_stores:
            walker.finish(work, totals)

    if not kernel.partials:
        with _my_share(worker, tiles) as tile:
            run(Work(tile, tile))
        return
    assert isinstance(walker, AlongRows)
    groups = worker.slot(_GROUPS, "i64")
    with _my_share(worker, groups) as group:
        walker.start_group(group)
        with loop(*share(tiles, group, groups)) as tile:
            run(Work(tile, group))


class _SplitRows:
    """Each sweep is a phase over all parts, and is followed by one that combines them in order."""

    def __init__(self, worker: Worker, walker: Walker) -> None:
        self.worker, self.walker, self.kernel = worker, walker, walker.kernel
        self.tiles, self.parts = walker.tile_count(), worker.slot(_PARTS, "i64")
        self.workspace = worker.slot(_WORKSPACE, "ptr")
        self.bytes_per_part = 0

    def emit(self) -> Footprint:
        carried: dict[Reduction, Stored] = {}
        for scan in self.kernel.scans:
            carried[scan] = self._phase(Sweep((scan,), ()), [], {})
            self._combine(carried[scan], prefixes=True)
        known: list[Stored] = []
        for sweep in self.kernel.sweeps:
            known.append(self._phase(sweep, known, carried))
            if sweep.reductions:
                self._combine(known[-1], prefixes=False)
        if self.kernel.row_stores:
            with _my_share(self.worker, self.tiles) as tile:
                self.walker.finish(Work(tile, tile), [stored(tile, 0) for stored in known])
        return Footprint(self.bytes_per_part)

    def _stored(self, reductions: Sequence[Reduction]) -> Stored:
        accumulators, starts = Accumulators(self.walker.evaluator, reductions), []
        for dtype in accumulators.dtypes:
            starts.append(
                advance(self.workspace, self.tiles * self.parts * self.bytes_per_part, "i8")
            )
            self.bytes_per_part += -(-self.walker.width * size_of(dtype) // 8) * 8

        def at(tile: Value, part: Operand) -> Totals:
            row = (tile * self.parts + part) * self.walker.width
            pairs = zip(starts, accumulators.dtypes, strict=True)
            return Totals(accumulators, [advance(start, row, dtype) for start, dtype in pairs])

        return at

    def _phase(
        self, sweep: Sweep, known: Sequence[Stored], carried: dict[Reduction, Stored]
    ) -> Stored:
        out = self._stored(sweep.reductions)
        with _my_share(self.worker, self.tiles * self.parts) as number:
            # Neighbouring tiles of columns share cache lines and pages, so they go together.
            across = self.walker.plan.across
            tile = number % self.tiles if across else number // self.parts
            part = number // self.tiles if across else number % self.parts
            earlier = [stored(tile, 0) for stored in known]
            carries: dict[Node, Totals] = {s: stored(tile, part) for s, stored in carried.items()}
            self.walker.sweep(
                Work(tile, tile, part, self.parts), sweep, earlier, out(tile, part), carries
            )
        return out

    def _combine(self, stored: Stored, *, prefixes: bool) -> None:
        """Leave the row's total in part 0, or in each part the total of those before it."""
        lanes = self.walker.lanes
        self.worker.barrier()
        with _my_share(self.worker, self.tiles) as tile, loop(0, self.walker.width, lanes) as row:
            reductions = stored(tile, 0).accumulators

            def step(part: Value, state: State) -> State:
                own = stored(tile, part).read(row, lanes)
                if prefixes:
                    stored(tile, part).write(state, row)
                return reductions.combine(state, own)

            total = carrying_loop(0, self.parts, 1, reductions.identity(lanes), step)
            if not prefixes:
                stored(tile, 0).write(total, row)
        self.worker.barrier()
