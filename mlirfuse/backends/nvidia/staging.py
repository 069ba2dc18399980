"""Turns operands that lie across a plan's vectors, through a tile in shared memory.

The block moves such an operand in the order of its own addresses. In shared memory it lies as the
threads' vectors do.
"""

from collections.abc import Iterator, Mapping, Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator, load_in_pieces, store_in_pieces
from mlirfuse.backends.nvidia.layout import BlockTile, Layout
from mlirfuse.codegen.points import Point
from mlirfuse.codegen.scalars import from_stored, stored_type, to_stored
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import Value, select
from mlirfuse.ir.views.nodes import Access, Load, Node, Store
from mlirfuse.schedule.gpu.grid import staging_bytes, staging_pitch
from mlirfuse.schedule.plan import WORD


class Staging:
    """`repeats` says that a block may come here more than once. Every thread must come."""

    def __init__(
        self,
        evaluator: GpuEvaluator,
        layout: Layout,
        accesses: Sequence[Access],
        start: int,
        *,
        repeats: bool,
    ) -> None:
        self.evaluator, self.layout, self.plan = evaluator, layout, evaluator.plan
        self.repeats = repeats
        self.starts: dict[Node, int] = {}
        for node in accesses:
            self.starts[node] = start
            start += staging_bytes(self.plan, size_of(node.dtype))

    def __contains__(self, node: Node) -> bool:
        return node in self.starts

    def _slot(self, node: Access, line: Value, place: Value) -> Value:
        size = size_of(node.dtype)
        offset = line * staging_pitch(self.plan, size) + place * size + self.starts[node]
        return advance(hardware.shared_memory(), offset, "i8")

    def _own(self, tile: BlockTile, node: Access) -> Iterator[tuple[Point, Value]]:
        for point, cell in zip(tile.points, self.layout.own_cells(), strict=True):
            yield point, self._slot(node, *cell)

    def _turned(self, tile: BlockTile, node: Access) -> Iterator[tuple[Point, Value, Value]]:
        """Each element that this thread moves, its offset in the buffer, and its slot."""
        for cell in self.layout.turned_cells():
            point = self.layout.element(tile, *cell)
            yield point, self.evaluator.position(node.offset, point), self._slot(node, *cell)

    def load(self, tile: BlockTile, nodes: Sequence[Node]) -> None:
        loads = [node for node in nodes if isinstance(node, Load) and node in self]
        if not loads:
            return
        fetched = [
            (self._fetch(node, point, offset), slot)
            for node in loads
            for point, offset, slot in self._turned(tile, node)
        ]
        self._wait_for_readers()
        for value, slot in fetched:
            store(value, slot)
        hardware.barrier()
        for node in loads:
            dtype = stored_type(node.dtype)
            for point, slot in self._own(tile, node):
                value = load_in_pieces(slot, dtype, self.plan.vector, _in_bank(node)).bitcast(dtype)
                point.values[node] = from_stored(value, node.dtype)

    def _fetch(self, node: Load, point: Point, offset: Value) -> Value:
        assert point.active is not None
        address = self.evaluator.address(node, select(point.active, offset, 0))
        return load(address, stored_type(node.dtype), 1, 0, *self.evaluator.load_flags(node))

    def store(self, tile: BlockTile, values: Mapping[Store, Sequence[Value]]) -> None:
        """`values` has one for each of the tile's points."""
        if not values:
            return
        self._wait_for_readers()
        for node, own in values.items():
            for value, (_, slot) in zip(own, self._own(tile, node), strict=True):
                stored = to_stored(value)
                store_in_pieces(stored.splat(self.plan.vector), slot, _in_bank(node))
        hardware.barrier()
        for node in values:
            for point, offset, slot in self._turned(tile, node):
                value = load(slot, stored_type(node.dtype))
                with when(point.active):
                    store(value, self.evaluator.address(node, offset))

    def _wait_for_readers(self) -> None:
        if self.repeats:
            hardware.barrier()


def _in_bank(node: Access) -> int:
    """The tile's lines are skewed, so its vectors are only aligned to this many elements."""
    return max(1, WORD // size_of(node.dtype))
