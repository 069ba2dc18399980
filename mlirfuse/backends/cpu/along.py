"""The loop nest whose vectors lie along a row."""

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.prefetch import (
    ROWS_AHEAD,
    RowPrefetcher,
    prefetch_row,
    prefetch_shared_rows,
)
from mlirfuse.backends.cpu.rows import RowStates, RowTiles, Work
from mlirfuse.backends.cpu.segments import Segments, unflattened
from mlirfuse.backends.cpu.sorting import sort_row
from mlirfuse.backends.cpu.sweeps import CpuSweep, RowTile, add_to_partial
from mlirfuse.backends.cpu.tables import Tables
from mlirfuse.backends.cpu.threads import share
from mlirfuse.codegen.accumulators import State
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.control import carrying_loop
from mlirfuse.ir.builders.values import Operand, Value, select, smaller
from mlirfuse.ir.tiles.kernel import Sweep
from mlirfuse.ir.views.nodes import Partial, in_order
from mlirfuse.sizes import ONE
from mlirfuse.tiling import BLOCKS_PER_LEVEL, Spacing

_Bounds = tuple[Value, Value, Operand]


class AlongRows(RowTiles):
    def __init__(self, evaluator: CpuEvaluator) -> None:
        super().__init__(evaluator)
        self.count = evaluator.size(self.kernel.rows.tile_count(self.kernel.extents, ONE))

    def _row(self, work: Work) -> Point:
        work.bind(row := Point(unflattened(self.evaluator, work.tile, self.kernel.rows.axes)))
        return row

    def sweep(self, work: Work, sweep: Sweep, out: RowStates) -> None:
        row, body = self._row(work), CpuSweep(self.evaluator, sweep, work.group)
        if sweep is self.kernel.body[0] and self.kernel.rows.axes and not self.kernel.rows.routed:
            prefetch_row(self.evaluator, smaller(work.tile + ROWS_AHEAD, self.count - 1))
        self.evaluator.hoist(row, sweep.roots)
        loops, carries = _SweepLoops(body, row, work.tile), []
        for node, scan in body.scans.items():
            number = self.kernel.scan_starts[node].carry
            start = scan.identity() if number < 0 else work.carries[number].read()
            carries += [value.splat(sweep.loop.vector) for value in start]
        first, stop = share(loops.segments.count, work.split, self.splits)
        state = loops.fold_segments(first, stop, max(2, sweep.loop.levels), carries)
        for slot in sweep.puts:
            if slot.memory.sorted:
                extent = self.kernel.extents[sweep.loop.axes[0]]
                sort_row(self.evaluator, body.slots[slot], slot.value.dtype, extent)
        state = body.accumulators.across_lanes(state[: loops.count])
        out.write(state[: len(out.arrays)])
        for partial, value in zip(sweep.overall_partials, state[len(out.arrays) :], strict=True):
            add_to_partial(self.evaluator, partial, row, value, work.group)

    def finish(self, work: Work) -> None:
        row = self._row(work)
        values = [self.evaluator.value(row, store.operands[0]) for store in self.kernel.final]
        for store, value in zip(self.kernel.final, values, strict=True):
            if isinstance(store, Partial):
                add_to_partial(self.evaluator, store, row, value, work.group)
            else:
                self.evaluator.store(row, store, value)


class _SweepLoops:
    """They carry the `count` values of the body's state, and then the carries of its scans."""

    def __init__(self, body: CpuSweep, row: Point, row_number: Value) -> None:
        self.body, self.row, self.evaluator, self.loop = body, row, body.evaluator, body.sweep.loop
        self.count, self.step = len(body.accumulators.dtypes), self.loop.unroll * self.loop.vector
        self.segments = Segments(self.evaluator, self.loop.axes, self.loop.segment_length)
        self.prefetcher = RowPrefetcher(self.evaluator, body.sweep, row_number)

    def _joined(self, state: State, later: State) -> State:
        count = self.count
        return self.body.accumulators.combine(state[:count], later[:count]) + later[count:]

    def fold_segments(self, start: Value, stop: Value, level: int, carries: State) -> State:
        block = BLOCKS_PER_LEVEL ** (level - 2)

        def step(first: Value, state: State) -> State:
            if level == 2:
                return self._joined(state, self._segment(first, state[self.count :]))
            end = smaller(first + block, stop)
            inner = self.fold_segments(first, end, level - 1, state[self.count :])
            return self._joined(state, inner)

        identity = self.body.accumulators.identity(self.loop.vector)
        return carrying_loop(start, stop, block, identity + carries, step)

    def _segment(self, number: Value, carries: State) -> State:
        indices, line, start, stop = self.segments.locate(number)
        scope, vector, axis = self.row.inside(indices), self.loop.vector, self.loop.vector_axis
        self.evaluator.hoist(scope, self.body.sweep.roots)
        products = [each for each in self.body.sweep.reductions if each.combiner.contracts]
        tables = Tables(self.evaluator, in_order(products, scope), scope)

        def step(starts: list[Value], state: State, edge: Value | None = None) -> State:
            inner = scope.inside()
            points = [
                inner if axis is None else self.evaluator.vector_at(inner, axis, first, edge)
                for first in starts
            ]
            tile = RowTile(inner, points, [line * self.segments.inner + first for first in starts])
            self.prefetcher.run(tile)
            prefetch_shared_rows(self.evaluator, self.body.sweep, points[0], tile.places[0])
            self.body.fetch(tile)
            for point in points:
                tables.look_up(point)
            own, carries = self.body.compute(tile, state[self.count :])
            return self._joined(state, own + carries)

        state = self.body.accumulators.identity(vector) + carries
        rest = stop - (stop - start) % self.step
        if self.segments.may_hold(self.step):
            bounds, gap = self._whole_tiles(start, rest)
            gaps = [gap * number for number in range(self.loop.unroll)]
            state = carrying_loop(*bounds, state, lambda i, s: step([i + g for g in gaps], s))
        if self.segments.may_leave(self.step):
            edge = stop if self.segments.may_leave(vector) else None
            state = carrying_loop(rest, stop, vector, state, lambda i, s: step([i], s, edge))
        return state

    def _whole_tiles(self, start: Value, stop: Value) -> tuple[_Bounds, Operand]:
        """The bounds of the loop over a segment's tiles, and the gap between a tile's vectors.

        For several streams, a line's whole segments are cut into `unroll` runs, and each segment
        takes a piece of every run.
        """
        vector, unroll, length = self.loop.vector, self.loop.unroll, self.segments.length
        if self.loop.spacing is not Spacing.STREAMS:
            return (start, stop, self.step), vector
        is_whole = (stop - start).eq(length)
        run = self.segments.inner // length * (length // unroll)
        first, end = (select(is_whole, place // unroll, place) for place in (start, stop))
        stride = select(is_whole, self.evaluator.index(vector), self.step)
        return (first, end, stride), select(is_whole, run, vector)
