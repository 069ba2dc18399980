"""Maps a block's threads onto rows, and onto the vectors of a row's tiles."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.codegen.points import Point, Tile, both
from mlirfuse.codegen.vectors import iota
from mlirfuse.ir.builders.values import Value, larger, select, smaller
from mlirfuse.schedule.gpu.grid import phases_of, step_count, step_size, steps_per_tile, tile_box
from mlirfuse.schedule.plan import Promotion
from mlirfuse.schedule.size_class import WRAPPED_STEPS, Edges


def divided(number: Value, reciprocal: Value) -> Value:
    high = (number.to("i64", signed=False) * (reciprocal & 0xFFFFFFFF)).shift_in_zeros(32)
    return (high.to("i32") + number).shift_in_zeros((reciprocal >> 32).to("i32"))


@dataclass(eq=False, kw_only=True)
class Row(Point):
    """A thread's row among those that its block has in hand."""

    row_tile: Value


@dataclass(frozen=True)
class BlockTile(Tile):
    """A thread's share of the block's tile `number` along the rows of `row_tile`."""

    row_tile: Value
    number: Value


class Layout:
    """A step is one vector along the vector's axis, and one element along any other.

    `reciprocals` has `reciprocal_of` each axis's number of steps. `group` is the block's first
    tile of rows.
    """

    def __init__(self, evaluator: GpuEvaluator, reciprocals: Sequence[Value], group: Value) -> None:
        self.evaluator, self.plan, self.reciprocals = evaluator, evaluator.plan, reciprocals
        plan, self.thread = self.plan, hardware.thread_id()
        if plan.across:
            self.slot, self.lane = (
                self.thread % plan.rows_per_tile,
                self.thread // plan.rows_per_tile,
            )
        else:
            self.slot, self.lane = (
                self.thread // plan.threads_per_row,
                self.thread % plan.threads_per_row,
            )
        self.edges = evaluator.size_class.edges if plan.vector > 1 else Edges.WHOLE
        self.extents = [atom.bound for atom in evaluator.kernel.axes]
        self.steps_per_tile = steps_per_tile(plan)
        self.row_count, self.static_rows = self._total(plan.outer)
        self.step_count, self.static_steps = self._total(plan.inner)
        self.row_tiles = (self.row_count + (plan.rows_per_tile - 1)) // plan.rows_per_tile
        self.tiles = (self.step_count + (self.steps_per_tile - 1)) // self.steps_per_tile
        # In phases, all of a thread's rows start at the same place in a vector as its first.
        self.first_row = None
        if phases_of(plan, evaluator.size_class) > 1:
            self.first_row = smaller(self._row_position(group), self.row_count - 1)

    def _row_position(self, row_tile: Value) -> Value:
        return row_tile * self.plan.rows_per_tile + self.slot.to(row_tile.dtype)

    def _count(self, axis: int) -> Value:
        size, overhang = step_size(self.plan, self.edges, axis)
        extent = self.evaluator.size(self.extents[axis])
        return (extent + (overhang + size - 1)) // size

    def _total(self, axes: Sequence[int]) -> tuple[Value, int | None]:
        """The steps of a merged loop, and the same as a number if it is static."""
        total = functools.reduce(operator.mul, map(self._count, axes), self.evaluator.index(1))
        extents = [self.extents[axis].constant for axis in axes]
        if None in extents:
            return total, None
        static = zip(axes, extents, strict=True)
        return total, math.prod(step_count(self.plan, self.edges, a, n or 0) for a, n in static)

    def _divided(self, position: Value, axis: int) -> Value:
        if self.extents[axis].constant is not None or position.dtype == "i64":
            return position // larger(self._count(axis), 1)
        return divided(position, self.reciprocals[axis])

    def _indices(self, position: Value, axes: Sequence[int]) -> dict[int, Value]:
        steps = {}
        for axis in reversed(axes[1:]):
            outer = self._divided(position, axis)
            steps[axis], position = position - outer * self._count(axis), outer
        steps.update(dict.fromkeys(axes[:1], position))
        return {
            axis: step * step_size(self.plan, self.edges, axis)[0] for axis, step in steps.items()
        }

    def _make_vector(self, point: Point, *, at_edge: bool = True) -> None:
        axis, lanes = self.plan.vector_axis, self.plan.vector
        if axis is None:
            return
        point.axis, point.lanes = axis, lanes
        if self.edges is Edges.SHIFTED:
            anchor = self.evaluator.kernel.accesses[self.evaluator.size_class.anchor]
            start = Point(point.indices | {axis: self.evaluator.index(0)})
            if self.first_row is not None:
                start.indices |= self._indices(self.first_row, self.plan.outer)
            point.indices[axis] -= self.evaluator.position(anchor.offset, start) & (lanes - 1)
        if at_edge and self.edges is not Edges.WHOLE:
            first, extent = point.indices[axis], self.evaluator.size(self.extents[axis])
            point.mask = (first + iota(lanes, first.dtype)).compare("ult", extent)
            point.whole = (first >= 0) & (first + lanes <= extent)

    def row(self, row_tile: Value) -> Row:
        position, active = self._row_position(row_tile), None
        if self.plan.rows_per_tile > 1 and (
            self.static_rows is None or self.static_rows % self.plan.rows_per_tile
        ):
            active = position < self.row_count
            spare = self.row_count - 1 if self.first_row is None else self.first_row
            position = select(active, position, spare)
        row = Row(self._indices(position, self.plan.outer), active=active, row_tile=row_tile)
        if self.plan.across:
            self._make_vector(row)
        return row

    @property
    def keeps_columns(self) -> bool:
        """Whether a thread's vectors meet the same columns in each of its rows."""
        return self.edges is not Edges.SHIFTED or self.first_row is not None

    @property
    def has_ragged_line(self) -> bool:
        """Whether masks are needed in a row's first and last tiles, and nowhere else."""
        return self.edges is not Edges.WHOLE and not self.plan.across and len(self.plan.inner) == 1

    @property
    def _is_ring(self) -> bool:
        """Whether a row's last steps are dealt first. Its cut vectors then lie side by side."""
        return self.has_ragged_line and self.edges is Edges.SHIFTED

    def is_interior(self, number: Value) -> Value:
        first, end = number * self.steps_per_tile, (number + 1) * self.steps_per_tile
        if self._is_ring:
            return (first > WRAPPED_STEPS) & (end <= self.step_count)
        return end * self.plan.vector <= self.evaluator.size(self.extents[self.plan.inner[0]])

    def tile(self, row: Row, number: Value, *, interior: bool = False) -> BlockTile:
        plan, scope, points = self.plan, row.inside(), []
        for unrolled in range(plan.unroll):
            offset = 0 if plan.transposed else unrolled * plan.threads_per_row
            position = number * self.steps_per_tile + self.lane.to(number.dtype) + offset
            active = None
            if not interior and self._may_overrun(offset):
                position, active = (
                    smaller(position, self.step_count - 1),
                    position < self.step_count,
                )
            if self._is_ring:
                position -= WRAPPED_STEPS
                if not interior and offset < WRAPPED_STEPS:
                    position = select(position < 0, position + self.step_count, position)
            point = scope.inside(self._indices(position, plan.inner))
            point.active = both(row.active, active)
            if plan.transposed:
                point.indices[plan.inner[-1]] += unrolled
            if not plan.across:
                self._make_vector(point, at_edge=not interior and self._may_meet_edge(offset))
            points.append(point)
        return BlockTile(scope, points, row.row_tile, number)

    def samples(self, row: Row, number: Value, every: int) -> Iterator[Point]:
        """The threads of a row share out one step in `every` of a tile."""
        plan, first = self.plan, number * self.steps_per_tile
        last = smaller(first + self.steps_per_tile, self.step_count) - 1
        for turn in range(0, plan.unroll, every):
            position = first + self.lane.to(number.dtype) * every + turn * plan.threads_per_row
            yield row.inside(self._indices(smaller(position, last), plan.inner))

    # A block's tile is a box of lines that run along the vectors. A cell is a line and a place.

    def own_cells(self) -> Iterator[tuple[Value, Value]]:
        """Where each of a thread's vectors starts."""
        plan = self.plan
        for unrolled in range(plan.unroll):
            step = self.lane + unrolled * plan.threads_per_row
            yield (
                (step, self.slot * plan.vector) if plan.across else (self.slot, step * plan.vector)
            )

    def turned_cells(self) -> Iterator[tuple[Value, Value]]:
        """A thread's share of the box, if neighbouring threads take neighbouring lines."""
        plan, (lines, _) = self.plan, tile_box(self.plan)
        line, place = self.thread % lines, self.thread // lines
        for turn in range(plan.unroll * plan.vector):
            places, more_lines = divmod(turn * plan.threads, lines)
            if more_lines:
                ahead = line + more_lines
                wraps = ahead >= lines
                yield select(wraps, ahead - lines, ahead), place + places + wraps.to("i32")
            else:
                yield line, place + places

    def element(self, tile: BlockTile, line: Value, place: Value) -> Point:
        """The element in a cell. Unless it is `active`, its indices name nothing."""
        plan, dtype = self.plan, tile.number.dtype
        rows = plan.outer, tile.row_tile * plan.rows_per_tile, self.row_count
        steps = plan.inner, tile.number * self.steps_per_tile, self.step_count
        (axes, first, count), (line_axes, first_line, lines) = (
            (rows, steps) if plan.across else (steps, rows)
        )
        line, place = first_line + line.to(dtype), first * plan.vector + place.to(dtype)
        indices = self._indices(line, line_axes) | self._indices(place // plan.vector, axes)
        indices[axes[-1]] += place % plan.vector
        active = (line < lines) & (place < count * plan.vector)
        if self.edges is not Edges.WHOLE:
            active &= indices[axes[-1]] < self.evaluator.size(self.extents[axes[-1]])
        return Point(indices, active=active)

    @property
    def _is_one_tile(self) -> bool:
        return (
            self.plan.promotion is Promotion.REGISTERS
            and not self.plan.split
            and self.plan.cluster == 1
        )

    def _may_overrun(self, offset: int) -> bool:
        steps = self.static_steps
        if steps is None:
            return True
        if self.plan.promotion is Promotion.REGISTERS and self.plan.cluster > 1:
            return steps != self.plan.cluster * self.steps_per_tile
        in_last_tile = (steps - 1) % self.steps_per_tile + 1
        return offset + self.plan.threads_per_row > in_last_tile

    def _may_meet_edge(self, offset: int) -> bool:
        if self._is_ring:
            return offset <= WRAPPED_STEPS
        extent = self.extents[self.plan.inner[0]].constant if self.has_ragged_line else None
        if extent is None or not self._is_one_tile:
            return True
        return (offset + self.plan.threads_per_row) * self.plan.vector > extent
