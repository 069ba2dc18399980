"""Maps a launch's blocks and threads onto batches, rows, columns and the steps of a sweep.

The order within a sum is free. So a thread's share of a chunk is a plain vector of neighbours,
although tensor cores take its words for pairs that lie 8 apart.
"""

from dataclasses import dataclass

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.codegen.points import Point
from mlirfuse.codegen.vectors import iota
from mlirfuse.fragments import BATCH, COLUMN, FRAGMENT_ROWS, QUAD, ROW, MmaTile
from mlirfuse.ir.builders.values import Value, constant, larger, smaller
from mlirfuse.ir.views.matrices import tiled_matrices
from mlirfuse.sizes import ONE
from mlirfuse.tiling import Edges
from mlirfuse.units import WARP, ceil_div


@dataclass(eq=False, kw_only=True)
class Row(Point):
    """One past the end repeats the last, and is not `real`. `place` counts within the tile."""

    place: Value
    real: Value | None


class MmaLayout:
    """The block has one `split` of the row tiles `group + k * groups`. Splits share an `owner`."""

    def __init__(self, evaluator: GpuEvaluator) -> None:
        self.evaluator, self.kernel, size = evaluator, evaluator.kernel, evaluator.size
        rows, self.loop, self.extents = self.kernel.rows, self.kernel.inner, self.kernel.extents
        self.tile, self.matrices = MmaTile.of(rows, self.loop), tiled_matrices(self.kernel)
        self.thread = hardware.thread_id().to(evaluator.index_type)
        self.lane, warp = self.thread % WARP, self.thread // WARP
        self.quad, self.member = self.lane // QUAD, self.lane % QUAD
        self.row_warp, self.sweep_warp = warp // self.tile.sweep_warps, warp % self.tile.sweep_warps

        self.row_tiles = size(ceil_div(self.extents[ROW], self.tile.rows))
        self.splits = size(rows.splits)
        self.groups = self.row_tiles if rows.groups == 0 else size(rows.groups)
        self.owner, self.split = _divided(evaluator.block.to(evaluator.index_type), self.splits)
        rest, self.group = _divided(self.owner, self.groups)
        batch, column_tile = _divided(rest, size(ceil_div(self.extents[COLUMN], self.tile.columns)))
        self.batch, self.first_column = Point({BATCH: batch}), column_tile * self.tile.columns
        self._steps = self.loop.step_count(self.extents, ONE)
        self.steps = size(self._steps)

    def first_row(self, row_tile: Value) -> Value:
        """The last tile comes first: under a causal mask it has the most to do."""
        return (self.row_tiles - 1 - row_tile) * self.tile.rows

    def rows(self, first: Value) -> list[Row]:
        """This thread's: two of each fragment."""
        own = self.row_warp * (self.tile.row_fragments * FRAGMENT_ROWS) + self.quad
        halves = range(2 * self.tile.row_fragments)
        return [self.row(first, own + half * (FRAGMENT_ROWS // 2)) for half in halves]

    def row(self, first: Value, place: Value) -> Row:
        index, real = first + place, None
        if self.overruns(ROW, self.tile.rows):
            count = self.evaluator.size(self.extents[ROW])
            index, real = smaller(index, count - 1), index < count
        return Row(self.batch.indices | {ROW: index}, self.batch, place=place, real=real)

    def overruns(self, axis: int, width: int) -> bool:
        """Whether tiles of that width may reach past the axis's end."""
        return self.extents[axis].divided_exactly(width) is None

    def run(self, parent: Point, axis: int, first: Value, lanes: int, width: int) -> Point:
        """A vector along an axis whose tiles are `width` long. It is masked past the axis's end."""
        point = parent.inside({axis: first})
        point.axis, point.lanes = axis, lanes
        if self.overruns(axis, width):
            self._mask(point)
        return point

    def _mask(self, point: Point) -> None:
        assert point.axis is not None
        first, extent = point.indices[point.axis], self.evaluator.size(self.extents[point.axis])
        point.mask = first + iota(point.lanes, first.dtype) < extent
        point.whole = first + point.lanes <= extent

    def step_at(self, number: Value, chunk: int) -> Value:
        """This thread's position among the sweep's steps, in a chunk of tile `number`."""
        own = (self.sweep_warp * self.tile.chunks + chunk) * QUAD + self.member
        return number * self.loop.steps_per_tile + own

    def indices(self, step: Value) -> dict[int, Value]:
        """Of the step's first element."""
        loop, found = self.loop, {}
        for axis in reversed(loop.axes[1:]):
            count = self.evaluator.size(loop.steps_along(axis, self.extents[axis]))
            step, found[axis] = _divided(step, count)
        found[loop.axes[0]] = step
        return {axis: index * loop.step_size(axis) for axis, index in found.items()}

    def point(self, parent: Point, step: Value, *, is_whole: bool) -> Point:
        """In a tile that is not whole, a step past the end repeats the last, and is not active."""
        point = parent.inside(self.indices(step if is_whole else smaller(step, self.steps - 1)))
        point.axis, point.lanes = self.loop.axes[-1], self.loop.vector
        if not is_whole:
            point.active = step < self.steps
            if self.loop.edges is not Edges.WHOLE:
                self._mask(point)
        return point

    def is_whole(self, number: Value) -> Value | bool:
        """Whether every element of that tile exists."""
        loop, count = self.loop, self._steps.constant
        if loop.edges is Edges.WHOLE and count and count % loop.steps_per_tile == 0:
            return True
        is_ragged = loop.edges is not Edges.WHOLE
        if (count and count < loop.steps_per_tile + is_ragged) or (
            is_ragged and len(loop.axes) > 1
        ):
            return False
        return (number + 1) * loop.steps_per_tile <= self.steps - int(is_ragged)

    def tiles(self, first_row: Value) -> tuple[Value, Value]:
        """The first tile of this split, and the one past its last, for a tile of rows."""
        evaluator, length = self.evaluator, self.tile.length
        first, end = evaluator.index(0), evaluator.size(self.loop.tile_count(self.extents, ONE))
        if band := self.kernel.rows.band:
            before, after = map(evaluator.size, band)
            first = larger(first_row - before, 0) // length
            end = smaller(
                end, larger(first_row + after + (self.tile.rows + length - 1), 0) // length
            )
        if self.kernel.rows.splits != 1:
            share = (larger(end - first, 0) + self.splits - 1) // self.splits
            first += self.split * share
            end = smaller(end, first + share)
        return first, end


def _divided(number: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = number // larger(divisor, constant(1, divisor.dtype))
    return quotient, number - quotient * divisor
