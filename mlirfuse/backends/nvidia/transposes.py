"""Lowers `fuse.stage`: operands that lie across the vectors are transposed in shared memory.

The block moves such an operand in the order of its own addresses. In shared memory it lies as the
threads' vectors do: in a box of lines that run along them. Every thread must take part.
"""

from collections.abc import Iterator, Mapping, Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import load_in_pieces, store_in_pieces
from mlirfuse.backends.nvidia.layout import BlockTile, Layout
from mlirfuse.codegen.points import Point
from mlirfuse.codegen.scalars import from_stored, stored_type, to_stored
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.memory import load, store
from mlirfuse.ir.builders.values import Value, select
from mlirfuse.ir.views.nodes import Access, Load, Store
from mlirfuse.tiling import Edges, tile_box
from mlirfuse.units import WORD


def load_tile(layout: Layout, tile: BlockTile, loads: Sequence[Load]) -> None:
    if not loads:
        return
    evaluator, fetched = layout.evaluator, []
    for node in loads:
        for active, offset, cell in _across_lines(layout, tile, node):
            address = evaluator.address(node, select(active, offset, 0))
            flags = evaluator.load_flags(node)
            fetched.append((load(address, stored_type(node.dtype), 1, 0, *flags), cell))
    _wait_for_readers(layout)
    for value, cell in fetched:
        store(value, cell)
    hardware.barrier()
    for node in loads:
        dtype = stored_type(node.dtype)
        for point, cell in zip(tile.points, _own_cells(layout, node), strict=True):
            value = load_in_pieces(cell, dtype, point.lanes, _in_bank(node)).bitcast(dtype)
            point.values[node] = from_stored(value, node.dtype)


def store_tile(layout: Layout, tile: BlockTile, values: Mapping[Store, Sequence[Value]]) -> None:
    """`values` has one for each of the tile's points."""
    if not values:
        return
    _wait_for_readers(layout)
    for node, own in values.items():
        for value, cell in zip(own, _own_cells(layout, node), strict=True):
            store_in_pieces(to_stored(value).splat(tile.points[0].lanes), cell, _in_bank(node))
    hardware.barrier()
    for node in values:
        for active, offset, cell in _across_lines(layout, tile, node):
            value = load(cell, stored_type(node.dtype))
            with when(active):
                store(value, layout.evaluator.address(node, offset))


def _wait_for_readers(layout: Layout) -> None:
    if layout.loops_over_rows or not layout.inner.once:
        hardware.barrier()


def _in_bank(node: Access) -> int:
    """The tile's lines are skewed, so its vectors are only aligned to this many elements."""
    return max(1, WORD // size_of(node.dtype))


def _cell(layout: Layout, node: Access, line: Value, place: Value) -> Value:
    memory = layout.kernel.staged[node]
    offset = line * memory.pitch + place * size_of(node.dtype) + memory.offset.evaluate(())
    return hardware.shared_memory(offset)


def _own_cells(layout: Layout, node: Access) -> Iterator[Value]:
    """Where each of a thread's vectors starts."""
    team, vector = layout.team, layout.kernel.fastest.vector
    for unrolled in range(layout.inner.unroll):
        step = team.member + unrolled * team.size
        line, place = (step, team.number) if layout.rows.fastest else (team.number, step)
        yield _cell(layout, node, line, place * vector)


def _across_lines(layout: Layout, tile: BlockTile, node: Access) -> Iterator[tuple[Value, ...]]:
    """A thread's elements in the coalesced order: whether each exists, its offset and its cell."""
    lines, _ = tile_box(layout.rows, layout.inner)
    first_line, first_place = layout.thread % lines, layout.thread // lines
    for number in range(layout.inner.unroll * layout.kernel.fastest.vector):
        places, more_lines = divmod(number * layout.kernel.launch.threads, lines)
        line, place = first_line + more_lines, first_place + places
        if more_lines:
            wraps = line >= lines
            line, place = select(wraps, line - lines, line), place + wraps.to("i32")
        active, point = _element(layout, tile, line, place)
        offset = layout.evaluator.position(node.offset, point)
        yield active, offset, _cell(layout, node, line, place)


def _element(layout: Layout, tile: BlockTile, line: Value, place: Value) -> tuple[Value, Point]:
    """Whether a cell has an element, and which."""
    rows = layout.rows, tile.row_tile * layout.rows.threads, layout.row_count
    steps = layout.inner, tile.number * layout.inner.steps_per_tile, layout.step_count
    along, first, count = rows if layout.rows.fastest else steps
    across, first_line, lines = steps if layout.rows.fastest else rows
    dtype, axis = tile.number.dtype, along.axes[-1]
    line, place = first_line + line.to(dtype), first * along.vector + place.to(dtype)
    indices = layout.indices(line, across) | layout.indices(place // along.vector, along)
    indices[axis] += place % along.vector
    active = (line < lines) & (place < count * along.vector)
    if along.edges is not Edges.WHOLE:
        active &= indices[axis] < layout.evaluator.size(layout.extents[axis])
    return active, Point(indices)
