"""Keeps a row's operands in shared memory between sweeps, in their own narrow types.

Each thread reads back only what it copied itself, so no barrier is needed.
"""

from collections.abc import Iterator, Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import (
    GpuEvaluator,
    load_in_pieces,
    store_in_pieces,
)
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.codegen.vectors import iota
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.views.nodes import Load
from mlirfuse.schedule.plan import WIDEST_ACCESS


class Stash:
    def __init__(self, evaluator: GpuEvaluator, loads: Sequence[Load], start: int) -> None:
        self.evaluator, self.plan, self.loads, self.start = evaluator, evaluator.plan, loads, start

    def _slots(self, tile: Tile, turn: Value) -> Iterator[tuple[Point, Load, Value]]:
        """`turn` counts the tiles of this block."""
        plan, offset = self.plan, self.start
        widths = [plan.vector * size_of(node.dtype) for node in self.loads]
        base = advance(
            hardware.shared_memory(),
            turn.to("i32") * (sum(widths) * plan.unroll * plan.threads),
            "i8",
        )
        for node, width in zip(self.loads, widths, strict=True):
            for point in tile.points:
                yield point, node, advance(base, hardware.thread_id() * width + offset, "i8")
                offset += width * plan.threads

    def fill(self, tile: Tile, turn: Value) -> None:
        evaluator, lanes = self.evaluator, self.plan.vector
        for point, node, slot in self._slots(tile, turn):
            offset, width = evaluator.position(node.offset, point), lanes * size_of(node.dtype)
            inside = None if point.mask is None else evaluator.lies_in_buffer(node, offset, lanes)
            with when(inside):
                piece = min(width, WIDEST_ACCESS)
                for start in range(0, width, piece):
                    source = advance(evaluator.address(node, offset), start, "i8")
                    hardware.copy_async(advance(slot, start, "i8"), source, piece)
            if inside is not None:
                with when(~inside):
                    offsets = offset + iota(lanes, offset.dtype)
                    store_in_pieces(evaluator.load_lanes(point, node, offsets, None), slot, lanes)

    def recall(self, tile: Tile, turn: Value) -> None:
        for point, node, slot in self._slots(tile, turn):
            dtype, lanes = stored_type(node.dtype), self.plan.vector
            value = load_in_pieces(slot, dtype, lanes, lanes).bitcast(dtype)
            point.values[node] = from_stored(value, node.dtype)
