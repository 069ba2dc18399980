"""The shared-memory cache, which holds a row's operands between sweeps in their own types.

Each thread reads back only what it copied itself, so no barrier is needed.
"""

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import load_in_pieces, store_in_pieces
from mlirfuse.backends.nvidia.layout import BlockTile, Layout
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.codegen.vectors import iota
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.tiles.kernel import Slot
from mlirfuse.ir.views.nodes import Load
from mlirfuse.units import WIDEST_ACCESS


def _address(layout: Layout, slot: Slot, tile: BlockTile, number: int) -> Value:
    width = tile.points[number].lanes * size_of(slot.value.dtype)
    start = slot.memory.offset.evaluate(()) + number * layout.kernel.launch.threads * width
    base = advance(hardware.shared_memory(), tile.iteration.to("i32") * slot.memory.pitch, "i8")
    return advance(base, layout.thread * width + start, "i8")


def start_copy(layout: Layout, slot: Slot, tile: BlockTile, number: int) -> None:
    evaluator, node, point = layout.evaluator, slot.value, tile.points[number]
    assert isinstance(node, Load), "only a load can be copied to shared memory"
    place, offset = _address(layout, slot, tile, number), evaluator.position(node.offset, point)
    inside = None if point.mask is None else evaluator.lies_in_buffer(node, offset, point.lanes)
    with when(inside):
        piece = min(width := point.lanes * size_of(node.dtype), WIDEST_ACCESS)
        for start in range(0, width, piece):
            source = advance(evaluator.address(node, offset), start, "i8")
            hardware.copy_async(advance(place, start, "i8"), source, piece)
    if inside is not None:
        with when(~inside):
            offsets = offset + iota(point.lanes, offset.dtype)
            store_in_pieces(evaluator.load_lanes(point, node, offsets, None), place, point.lanes)


def read(layout: Layout, slot: Slot, tile: BlockTile, number: int) -> Value:
    dtype, lanes = stored_type(slot.value.dtype), tile.points[number].lanes
    value = load_in_pieces(_address(layout, slot, tile, number), dtype, lanes, lanes)
    return from_stored(value.bitcast(dtype), slot.value.dtype)
