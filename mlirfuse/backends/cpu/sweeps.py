"""The body of a sweep on the CPU: its cached values and column partials lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.accumulators import Accumulators, State, get, put
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.codegen.scalars import from_stored, stored_type, to_stored
from mlirfuse.codegen.sweeps import SweepBody
from mlirfuse.ir.builders.memory import advance, masked_load
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.tiles.kernel import Slot, Sweep
from mlirfuse.ir.views.nodes import Partial


@dataclass(frozen=True)
class RowTile(Tile):
    places: Sequence[Value] = ()  # of its points, among the elements of their row


class CpuSweep(SweepBody[RowTile]):
    evaluator: CpuEvaluator

    def __init__(self, evaluator: CpuEvaluator, sweep: Sweep, group: Value) -> None:
        super().__init__(evaluator, sweep)
        self.group = group
        self.slots = {s: evaluator.in_cache(s.memory.offset) for s in (*sweep.gets, *sweep.puts)}

    def get(self, slot: Slot, tile: RowTile, number: int) -> Value:
        address = advance(self.slots[slot], tile.places[number], slot.value.dtype)
        return _read(address, slot.value.dtype, tile.points[number])

    def put(self, slot: Slot, tile: RowTile, number: int) -> None:
        point = tile.points[number]
        address = advance(self.slots[slot], tile.places[number], slot.value.dtype)
        _write(self.evaluator, self.evaluator.value(point, slot.source), address, point)

    def add_to_columns(self, partial: Partial, tile: RowTile, number: int, value: Value) -> None:
        add_to_partial(self.evaluator, partial, tile.points[number], value, self.group)

    def scan_lanes(self, scan: Accumulators, state: State) -> State:
        lanes = state[0].lanes
        for distance in (1 << step for step in range(lanes.bit_length() - 1)):
            picks = [lane - distance if lane >= distance else lanes for lane in range(lanes)]
            pairs = zip(state, scan.identity(lanes), strict=True)
            state = scan.combine([value.shuffle(picks, start) for value, start in pairs], state)
        return state


def add_to_partial(
    evaluator: CpuEvaluator, partial: Partial, point: Point, value: Value, group: Value
) -> None:
    """Fold `value` into the group's result of a reduction across rows."""
    combine = Accumulators(evaluator, [partial]).combine
    if point.axis is not None and not evaluator.runs_along(partial, point.axis):
        before = evaluator.read_back(point, partial, [group])
        evaluator.store(point, partial, combine([before], [value])[0], [group])
        return
    address = evaluator.address_at(partial, point, [group])
    _write(evaluator, combine([_read(address, value.dtype, point)], [value])[0], address, point)


def _read(address: Value, dtype: str, point: Point) -> Value:
    if point.mask is None:
        return get(address, dtype, point.lanes)
    return from_stored(masked_load(address, stored_type(dtype), point.mask), dtype)


def _write(evaluator: CpuEvaluator, value: Value, address: Value, point: Point) -> None:
    if point.mask is None:
        put(value.splat(point.lanes), address)
    else:
        evaluator.store_tail(to_stored(value).splat(point.lanes), address, point.mask)
