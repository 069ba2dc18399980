"""The body of a sweep on a GPU: its `fuse.alloc`s are registers or shared memory."""

import itertools
import math
from collections.abc import Sequence

from mlirfuse.backends.nvidia import hardware, shared_cache, shifts, sorting, transposes
from mlirfuse.backends.nvidia.combines import Combines
from mlirfuse.backends.nvidia.layout import BlockTile
from mlirfuse.backends.nvidia.partials import Partials
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.points import Point, both
from mlirfuse.codegen.sweeps import SweepBody
from mlirfuse.ir.builders.values import Value, from_lanes, select
from mlirfuse.ir.tiles.kernel import Slot, Space, Sweep
from mlirfuse.ir.views.nodes import Load, Node, Partial, Store, Update, in_order

Registers = dict[tuple[Slot, int], Value]  # what each slot holds for each point of a tile


class GpuSweep(SweepBody[BlockTile]):
    def __init__(
        self, sweep: Sweep, combines: Combines, partials: Partials, registers: Registers
    ) -> None:
        self.layout, self.combines, self.partials = combines.layout, combines, partials
        super().__init__(self.layout.evaluator, sweep)
        self.registers, self.folds_lanes = registers, sweep.loop.fastest
        self.copied: list[Node] = [s.value for s in sweep.puts if s.memory.space is Space.SHARED]
        self.outgoing: dict[Store, list[Value]] = {}

    def fetch(self, tile: BlockTile) -> None:
        super().fetch(tile)
        staged, nodes = self.kernel.staged, self.sweep.nodes
        early = [
            n for n in self.kernel.early_loads(nodes) if n not in staged and n not in self.copied
        ]
        shifted = shifts.shifted_loads(self.layout.evaluator, tile, early)
        # One step of every gather at a time, so that their waits overlap.
        for node in in_order((n for n in early if n not in shifted), tile.points[0]):
            for point in tile.points:
                self.evaluator.value(point, node)
        shifts.load_shifted(self.layout.evaluator, tile, shifted)
        loads = [node for node in nodes if isinstance(node, Load) and node in staged]
        transposes.load_tile(self.layout, tile, loads)

    def compute(self, tile: BlockTile, carries: State) -> tuple[State, State]:
        staged = (node for node in self.sweep.stores if node in self.kernel.staged)
        self.outgoing = {node: [] for node in staged if not isinstance(node, Update)}
        results = super().compute(tile, carries)
        transposes.store_tile(self.layout, tile, self.outgoing)
        for slot in (slot for slot in self.sweep.puts if slot.memory.sorted):
            self._sort(slot, tile)
        return results

    def _sort(self, slot: Slot, tile: BlockTile) -> None:
        """What lies past the row's end sorts last."""
        keys = []
        for number, point in enumerate(tile.points):
            own, is_real = (
                self.registers[slot, number].splat(point.lanes),
                both(point.active, point.mask),
            )
            keys.append(own if is_real is None else select(is_real, own, math.inf))
        for number, own in enumerate(sorting.sort_row(self.combines.block, self.layout.team, keys)):
            self.registers[slot, number] = own

    def finish(self) -> None:
        """After the last tile."""
        if self.copied:
            hardware.wait_for_copies()

    def get(self, slot: Slot, tile: BlockTile, number: int) -> Value:
        if slot.memory.space is Space.SHARED:
            return shared_cache.read(self.layout, slot, tile, number)
        return self.registers[slot, number]

    def put(self, slot: Slot, tile: BlockTile, number: int) -> None:
        if slot.memory.space is Space.SHARED:
            shared_cache.start_copy(self.layout, slot, tile, number)
        else:
            self.registers[slot, number] = self.evaluator.value(tile.points[number], slot.source)

    def store(self, point: Point, node: Store, value: Value) -> None:
        if node in self.outgoing:
            self.outgoing[node].append(value)
        else:
            super().store(point, node, value)

    def add_to_columns(self, partial: Partial, tile: BlockTile, number: int, value: Value) -> None:
        self.partials.add_to_columns(partial, tile, number, value)

    def scan_lanes(self, scan: Accumulators, state: State) -> State:
        lanes = ([value[lane] for value in state] for lane in range(state[0].lanes))
        running = itertools.accumulate(lanes, scan.combine)
        return [from_lanes(values) for values in zip(*running, strict=True)]

    def scan_threads(
        self, scan: Accumulators, tile: BlockTile, totals: Sequence[State], carry: State
    ) -> tuple[list[State], State]:
        (start, total), *rest = self.combines.block.scan(self.layout.team, scan, totals)
        # Starts within the tile come first, so that fewer values wait for the carry.
        starts = [start]
        for before, own_total in rest:
            starts.append(scan.combine(total, before))
            total = scan.combine(total, own_total)
        if (origin := self.kernel.scan_starts[scan.reductions[0]]).chained:
            carry = self.combines.look_back(scan, total, tile.row_tile, origin.offset)
        return [scan.combine(carry, start) for start in starts], scan.combine(carry, total)
