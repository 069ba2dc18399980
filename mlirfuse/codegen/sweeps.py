"""What a sweep does with one tile, on any target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.evaluator import Evaluator
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.ir.builders.control import carrying_loop
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.tiles.kernel import Slot, Sweep
from mlirfuse.ir.views.nodes import Partial, Reduction, Store, in_order

T = TypeVar("T", bound=Tile)


class SweepBody(ABC, Generic[T]):
    """A target supplies the loop around it, and the lowering of what touches its memories.

    Its state holds the sweep's `results`, and then the reductions across rows that leave one value.
    """

    folds_lanes = False  # whether a tile's state is one for all lanes, or one for each

    def __init__(self, evaluator: Evaluator, sweep: Sweep) -> None:
        self.evaluator, self.kernel, self.sweep = evaluator, evaluator.kernel, sweep
        self.accumulators = Accumulators(evaluator, [*sweep.reductions, *sweep.overall_partials])
        self.results = Accumulators(evaluator, sweep.reductions)
        self.scans = {scan: Accumulators(evaluator, [scan]) for scan in sweep.scans}

    @abstractmethod
    def get(self, slot: Slot, tile: T, number: int) -> Value:
        """For the tile's point of that number."""

    @abstractmethod
    def put(self, slot: Slot, tile: T, number: int) -> None: ...

    @abstractmethod
    def add_to_columns(self, partial: Partial, tile: T, number: int, value: Value) -> None: ...

    @abstractmethod
    def scan_lanes(self, scan: Accumulators, state: State) -> State:
        """The inclusive scan of a vector."""

    def scan_threads(
        self, scan: Accumulators, tile: T, totals: Sequence[State], carry: State
    ) -> tuple[list[State], State]:
        """What precedes each point, given each one's total, and the carry for the next tile."""
        starts = [carry]
        for total in totals:
            starts.append(scan.combine(starts[-1], total))
        return starts[:-1], starts[-1]

    def store(self, point: Point, node: Store, value: Value) -> None:
        self.evaluator.store(point, node, value)

    def fetch(self, tile: T) -> None:
        """Bring in the tile's operands, ahead of all that computes."""
        for slot in self.sweep.gets:
            for number, point in enumerate(tile.points):
                point.values[slot.value] = self.get(slot, tile, number)
        self.evaluator.load_transposed(tile, self.sweep.nodes)

    def compute(self, tile: T, carries: State) -> tuple[State, State]:
        """The tile's state, and the carries of its scans."""
        incoming, carries = iter(carries), []
        for node in self.sweep.inner_reductions:
            if scan := self.scans.get(node):
                carries += self._scan(scan, tile, [next(incoming) for _ in scan.dtypes])
            else:
                for point in tile.points:
                    self._reduce_nested(node, point)
        state = self.accumulators.of_tile(tile, to_scalar=self.folds_lanes)
        stores = [node for node in self.sweep.stores if node not in self.sweep.overall_partials]
        for number, point in enumerate(tile.points):
            # All values come first, since a store may overwrite what another one's value reads.
            values = [self.evaluator.value(point, node.operands[0]) for node in stores]
            for slot in self.sweep.puts:
                self.put(slot, tile, number)
            for store, value in zip(stores, values, strict=True):
                if isinstance(store, Partial):
                    self.add_to_columns(store, tile, number, value.splat(point.lanes))
                else:
                    self.store(point, store, value)
        return state, carries

    def _scan(self, scan: Accumulators, tile: T, carry: State) -> State:
        """Bind the scan's values in the tile, and give the next carry."""
        running = totals = [scan.only_if(p.active, scan.operands_at(p)) for p in tile.points]
        if self.sweep.loop.fastest:
            running = [self.scan_lanes(scan, state) for state in running]
            totals = [[value[value.lanes - 1] for value in state] for state in running]
        starts, carry = self.scan_threads(scan, tile, totals, carry)
        for point, start, state in zip(tile.points, starts, running, strict=True):
            scan.bind(point, scan.combine(start, state))
        return carry

    def _reduce_nested(self, reduction: Reduction, point: Point) -> None:
        """Run its loops at the point, unless it belongs inside those of another."""
        evaluator, accumulators = self.evaluator, Accumulators(self.evaluator, [reduction])
        if any(axis.number not in point.indices for axis in self.kernel.axes_of[reduction]):
            return

        def over(axes: Sequence[int], scope: Point, state: State) -> State:
            evaluator.hoist(scope, reduction.operands)
            if not axes:
                for node in in_order(reduction.operands, scope):
                    if isinstance(node, Reduction):
                        self._reduce_nested(node, scope)
                return accumulators.combine(state, accumulators.values_at(scope))

            def step(index: Value, state: State) -> State:
                return over(axes[1:], scope.inside({axes[0]: index}), state)

            extent = evaluator.size(self.kernel.extents[axes[0]])
            return carrying_loop(0, extent, 1, state, step, evaluator.index_type)

        identity = accumulators.identity(point.lanes)
        accumulators.bind(point, over(reduction.nested_axes, point, identity))
