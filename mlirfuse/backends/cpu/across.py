"""The loop nest whose vectors lie across rows. It streams memory into a tile of accumulators."""

from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.prefetch import prefetch_next_lines
from mlirfuse.backends.cpu.segments import Segments, share
from mlirfuse.backends.cpu.walker import Totals, Walker, Work
from mlirfuse.codegen.accumulators import Accumulators, get, put
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, stack_array
from mlirfuse.ir.builders.values import Value, smaller
from mlirfuse.ir.views.kernel import Sweep
from mlirfuse.ir.views.nodes import Node, in_order
from mlirfuse.schedule.cpu.planner import BLOCKS_PER_LEVEL

# Takes a vector of rows, and the first one's number in the tile.
RowsBody = Callable[[Point, Value], None]


class AcrossRows(Walker):
    def __init__(self, evaluator: CpuEvaluator) -> None:
        super().__init__(evaluator)
        self.tiles = Segments(evaluator, self.plan.outer, self.width)
        self._entry = ir.InsertionPoint.current.block

    def tile_count(self) -> Value:
        return self.tiles.count

    def _stack_array(self, dtype: str) -> Value:
        with ir.InsertionPoint.at_block_begin(self._entry):
            return stack_array(dtype, self.width)

    def _totals(self, accumulators: Accumulators) -> Totals:
        return Totals(accumulators, [self._stack_array(dtype) for dtype in accumulators.dtypes])

    def _each_vector(self, scope: Point, start: Value, stop: Value, body: RowsBody) -> None:
        axis, rest = self.plan.outer[-1], stop - (stop - start) % self.lanes
        if self.tiles.may_hold(self.lanes):
            with loop(start, rest, self.lanes) as first:
                body(self.evaluator.vector_at(scope, axis, first), first - start)
        if self.tiles.may_leave(self.lanes):
            with when(rest < stop):
                body(self.evaluator.vector_at(scope, axis, rest, stop), rest - start)

    def sweep(
        self,
        work: Work,
        sweep: Sweep,
        known: Sequence[Totals],
        out: Totals,
        carried: Mapping[Node, Totals],
    ) -> None:
        indices, _, start, stop = self.tiles.locate(work.tile)
        scope, evaluator, lanes = Point(indices), self.evaluator, self.lanes
        evaluator.hoist(scope, sweep.roots)
        spilled: dict[Node, tuple[Value, str]] = {}

        def prepare(rows: Point, row: Value) -> None:
            self.bind(rows, known, row)
            for node in evaluator.hoist(rows, sweep.roots):
                if node not in scope:
                    value = rows[node].splat(lanes)
                    if node not in spilled:
                        spilled[node] = self._stack_array(value.dtype), value.dtype
                    put(value, advance(spilled[node][0], row, value.dtype))

        self._each_vector(scope, start, stop, prepare)
        scans = self.scans_in(sweep, known)
        carries = [
            carried[s.reductions[0]] if carried else self._cleared(self._totals(s), stop - start)
            for s in scans
        ]
        segments = Segments(evaluator, self.plan.inner, BLOCKS_PER_LEVEL * self.plan.unroll)

        def lines(outer: Point, first: Value, count: int, totals: Totals) -> None:
            def body(rows: Point, row: Value) -> None:
                for node, (array, dtype) in spilled.items():
                    rows.values[node] = get(advance(array, row, dtype), dtype, lanes)
                points = [rows.inside({self.plan.inner[-1]: first + n}) for n in range(count)]
                self._tile(Tile(rows, points), sweep, row, totals, carries)

            self._each_vector(outer, start, stop, body)

        def segment(number: Value, totals: Totals) -> None:
            outer, _, low, high = segments.locate(number)
            place, depth = scope.inside(outer), self.plan.unroll
            rest = high - (high - low) % depth
            if segments.may_hold(depth):
                with loop(low, rest, depth) as first:
                    lines(place, first, depth, totals)
            if segments.may_leave(depth):
                with loop(rest, high) as first:
                    lines(place, first, 1, totals)

        def fold_segments(low: Value, high: Value, level: int, totals: Totals) -> None:
            self._cleared(totals, stop - start)
            block = BLOCKS_PER_LEVEL ** max(0, level - 2)
            with loop(low, high, block) as first:
                if level == 1:
                    segment(first, totals)
                    return
                inner = self._totals(totals.accumulators)
                fold_segments(first, smaller(first + block, high), level - 1, inner)
                with loop(0, stop - start, lanes) as row:
                    totals.write(
                        totals.accumulators.combine(
                            totals.read(row, lanes), inner.read(row, lanes)
                        ),
                        row,
                    )

        levels = self.plan.levels if sweep.reductions else 1
        fold_segments(*share(segments.count, work.part, work.parts), levels, out)

    def _cleared(self, totals: Totals, count: Value) -> Totals:
        with loop(0, count, self.lanes) as row:
            totals.write(totals.accumulators.identity(self.lanes), row)
        return totals

    def _tile(
        self, tile: Tile, sweep: Sweep, row: Value, totals: Totals, carries: list[Totals]
    ) -> None:
        evaluator, reductions = self.evaluator, totals.accumulators
        nodes = in_order(sweep.roots, tile.scope)
        prefetch_next_lines(evaluator, tile, nodes)
        evaluator.load_transposed(tile, nodes)
        for carry in carries:
            scan, state = carry.accumulators, carry.read(row, self.lanes)
            for point in tile.points:
                state = scan.combine(state, scan.operands_at(point))
                scan.bind(point, state)
            carry.write(state, row)
        totals.write(
            reductions.combine(
                totals.read(row, self.lanes), reductions.of_tile(tile, to_scalar=False)
            ),
            row,
        )
        for point in tile.points:
            evaluator.store_all(point, sweep.stores)

    def finish(self, work: Work, known: Sequence[Totals]) -> None:
        indices, _, start, stop = self.tiles.locate(work.tile)

        def body(rows: Point, row: Value) -> None:
            self.bind(rows, known, row)
            self.evaluator.store_all(rows, self.kernel.row_stores)

        self._each_vector(Point(indices), start, stop, body)
