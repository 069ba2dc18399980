"""The loop nest whose vectors lie across rows. It streams memory into a tile of accumulators."""

import itertools
from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.prefetch import GATHERED_LINES_AHEAD, gathered_rows, prefetch_next_lines
from mlirfuse.backends.cpu.rows import RowStates, RowTiles, Work
from mlirfuse.backends.cpu.segments import Segments
from mlirfuse.backends.cpu.sweeps import CpuSweep, RowTile
from mlirfuse.backends.cpu.threads import share
from mlirfuse.codegen.accumulators import Accumulators, get, put
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, prefetch, stack_array
from mlirfuse.ir.builders.values import Value, smaller
from mlirfuse.ir.tiles.kernel import Sweep
from mlirfuse.ir.views.nodes import Node
from mlirfuse.tiling import BLOCKS_PER_LEVEL

# Takes a vector of rows, and the first one's number in the tile.
RowsBody = Callable[[Point, Value], None]


class AcrossRows(RowTiles):
    def __init__(self, evaluator: CpuEvaluator) -> None:
        super().__init__(evaluator)
        self.tiles = Segments(evaluator, self.kernel.rows.axes, self.width)
        self.count, self._entry = self.tiles.count, ir.InsertionPoint.current.block

    def _stack_array(self, dtype: str) -> Value:
        with ir.InsertionPoint.at_block_begin(self._entry):
            return stack_array(dtype, self.width)

    def _on_stack(self, accumulators: Accumulators) -> RowStates:
        return RowStates(accumulators, [self._stack_array(t) for t in accumulators.dtypes])

    def _cleared(self, states: RowStates, count: Value) -> RowStates:
        with loop(0, count, self.lanes) as row:
            states.write(states.accumulators.identity(self.lanes), row)
        return states

    def _each_vector(self, scope: Point, start: Value, stop: Value, body: RowsBody) -> None:
        axis, rest = self.kernel.rows.axes[-1], stop - (stop - start) % self.lanes
        if self.tiles.may_hold(self.lanes):
            with loop(start, rest, self.lanes) as first:
                body(self.evaluator.vector_at(scope, axis, first), first - start)
        if self.tiles.may_leave(self.lanes):
            with when(rest < stop):
                body(self.evaluator.vector_at(scope, axis, rest, stop), rest - start)

    def _line_ahead(self, work: Work, line: Point) -> Point:
        """Past the end of the last axis, that is in a later tile of rows."""
        axis = self.kernel.inner.axes[-1]
        extent = self.evaluator.size(self.kernel.extents[axis])
        position = line.indices[axis] + GATHERED_LINES_AHEAD
        tile = smaller(work.tile + position // extent, self.count - 1)
        return Point(line.indices | self.tiles.locate(tile)[0] | {axis: position % extent})

    def sweep(self, work: Work, sweep: Sweep, out: RowStates) -> None:
        indices, _, start, stop = self.tiles.locate(work.tile)
        scope, evaluator, lanes = Point(indices), self.evaluator, self.lanes
        body = CpuSweep(evaluator, sweep, work.group)
        axis, depth = sweep.loop.axes[-1], sweep.loop.unroll
        evaluator.hoist(scope, sweep.roots)
        spilled: dict[Node, tuple[Value, str]] = {}  # per-row values, computed once

        def spill(rows: Point, row: Value) -> None:
            work.bind(rows, row)
            for node in evaluator.hoist(rows, sweep.roots):
                if node not in scope:
                    value = rows[node].splat(lanes)
                    if node not in spilled:
                        spilled[node] = self._stack_array(value.dtype), value.dtype
                    put(value, advance(spilled[node][0], row, value.dtype))

        self._each_vector(scope, start, stop, spill)
        carries = [
            self._cleared(self._on_stack(scan), stop - start)
            if (number := self.kernel.scan_starts[node].carry) < 0
            else work.carries[number]
            for node, scan in body.scans.items()
        ]
        segments = Segments(evaluator, sweep.loop.axes, BLOCKS_PER_LEVEL * depth)

        gathers = [node for node in gathered_rows(evaluator) if node in sweep.nodes]

        def indices_of(line: Point) -> dict[Node, Value]:
            """They are checked once, and not for each vector of the line."""
            return {n: evaluator.value(line, n) for node in gathers for n in node.indices}

        def lines(outer: Point, first: Value, count: int, states: RowStates) -> None:
            own_lines = [outer.inside({axis: first + n}) for n in range(count)]
            now = list(map(indices_of, own_lines))
            later = [indices_of(self._line_ahead(work, line)) for line in own_lines if gathers]

            def run(rows: Point, row: Value) -> None:
                for node, (array, dtype) in spilled.items():
                    rows.values[node] = get(advance(array, row, dtype), dtype, lanes)
                tile = RowTile(rows, [rows.inside({axis: first + n}) for n in range(count)])
                for point, known in zip(tile.points, now, strict=True):
                    point.values.update(known)
                for node, known in itertools.product(gathers, later):
                    place = [known[index] for index in node.indices]
                    prefetch(evaluator.address_at(node, tile.points[0], place), level=1)
                prefetch_next_lines(evaluator, tile, sweep.nodes)
                body.fetch(tile)
                own, carried = body.compute(tile, [v for c in carries for v in c.read(row, lanes)])
                rest = iter(carried)
                for carry in carries:
                    carry.write([next(rest) for _ in carry.arrays], row)
                states.write(states.accumulators.combine(states.read(row, lanes), own), row)

            self._each_vector(outer, start, stop, run)

        def segment(number: Value, states: RowStates) -> None:
            outer, _, low, high = segments.locate(number)
            place, rest = scope.inside(outer), high - (high - low) % depth
            if segments.may_hold(depth):
                with loop(low, rest, depth) as first:
                    lines(place, first, depth, states)
            if segments.may_leave(depth):
                with loop(rest, high) as first:
                    lines(place, first, 1, states)

        def fold_segments(low: Value, high: Value, level: int, states: RowStates) -> None:
            self._cleared(states, stop - start)
            block, accumulators = BLOCKS_PER_LEVEL ** max(0, level - 2), states.accumulators
            with loop(low, high, block) as first:
                if level == 1:
                    segment(first, states)
                    return
                inner = self._on_stack(accumulators)
                fold_segments(first, smaller(first + block, high), level - 1, inner)
                with loop(0, stop - start, lanes) as row:
                    total = accumulators.combine(states.read(row, lanes), inner.read(row, lanes))
                    states.write(total, row)

        levels = sweep.loop.levels if sweep.reductions else 1
        fold_segments(*share(segments.count, work.split, self.splits), levels, out)

    def finish(self, work: Work) -> None:
        indices, _, start, stop = self.tiles.locate(work.tile)

        def store(rows: Point, row: Value) -> None:
            work.bind(rows, row)
            self.evaluator.store_all(rows, self.kernel.final)

        self._each_vector(Point(indices), start, stop, store)
