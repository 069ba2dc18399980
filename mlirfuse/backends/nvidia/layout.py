"""Maps a launch's blocks and threads onto rows, and onto the vectors of a row's tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.backends.nvidia.teams import Team
from mlirfuse.codegen.accumulators import State
from mlirfuse.codegen.points import Point, Tile, both
from mlirfuse.codegen.vectors import iota
from mlirfuse.ir.builders.control import branch, carrying_loop
from mlirfuse.ir.builders.values import Value, constant, larger, select, smaller
from mlirfuse.ir.views.nodes import Addressed
from mlirfuse.sizes import ONE, Expr
from mlirfuse.tiling import WRAPPED_STEPS, Edges, Loop, Spacing


@dataclass(eq=False, kw_only=True)
class Row(Point):
    """A thread's row within its block's current tile of rows."""

    row_tile: Value


@dataclass(frozen=True)
class BlockTile(Tile):
    """A thread's share of tile `number` of the rows of `row_tile`, in its block's `iteration`."""

    row_tile: Value
    number: Value
    iteration: Value

    def afresh(self) -> "BlockTile":
        """A copy in a nested scope, so that values computed there are not reused here."""
        scope = self.scope.inside()
        points = [replace(point, parent=scope, values={**point.values}) for point in self.points]
        return replace(self, scope=scope, points=points)


class Layout:
    """The block has one `split` of `splits`, of the row tiles `group + k * groups`.

    A row's threads form a `team`. A step is a vector along one axis, and an element along others.
    """

    def __init__(self, evaluator: GpuEvaluator) -> None:
        self.evaluator, self.kernel, size = evaluator, evaluator.kernel, evaluator.size
        self.rows, self.inner = rows, inner = self.kernel.rows, self.kernel.inner
        self.extents, self.thread = self.kernel.extents, (thread := hardware.thread_id())
        if rows.fastest:
            place = thread // rows.threads, thread % rows.threads
        else:
            place = thread % inner.threads, thread // inner.threads
        self.team = Team(rows.threads if rows.fastest else 1, inner.threads, *place, rows.threads)

        block = evaluator.block
        group = self._divided(block, rows.splits, 0) if rows.axes else constant(0, "i32")
        self.splits, self.groups = size(rows.splits), size(rows.groups)
        self.group = group.to(evaluator.index_type)
        self.split = block.to(evaluator.index_type) - self.group * self.splits
        self.loops_over_rows = rows.groups != 0

        self._rows, self._steps = (loop.step_count(self.extents, ONE) for loop in (rows, inner))
        self.row_count, self.step_count = size(self._rows), size(self._steps)
        self.row_tiles = size(rows.tile_count(self.extents, ONE))
        # With peeling, all of a thread's rows start at the same place in a vector as its first.
        self._first_row = None
        if inner.peeled:
            self._first_row = smaller(self._row_position(self.group), self.row_count - 1)
        # Masks are needed in such a row's first and last tiles, and nowhere else.
        self._is_ragged = inner.edges is not Edges.WHOLE and len(inner.axes) == 1
        # A shifted row's last steps come first, so that its cut vectors lie side by side.
        self._is_rotated = self._is_ragged and inner.edges is Edges.SHIFTED

    @property
    def keeps_columns(self) -> bool:
        """Whether a thread's vectors meet the same columns in each of its rows."""
        return self.inner.edges is not Edges.SHIFTED or self.inner.peeled

    def _row_position(self, row_tile: Value) -> Value:
        return row_tile * self.rows.threads + self.team.number.to(row_tile.dtype)

    def _divided(self, number: Value, divisor: Expr, position: int) -> Value:
        """`position` is the divisor's in `Launch.divisors`, whose reciprocals are arguments."""
        if divisor.constant is not None or number.dtype == "i64":
            return number // larger(self.evaluator.size(divisor), 1).to(number.dtype)
        reciprocal = self.evaluator.arguments.reciprocals[position]
        high = (number.to("i64", signed=False) * (reciprocal & 0xFFFFFFFF)).shift_in_zeros(32)
        return (high.to("i32") + number).shift_in_zeros((reciprocal >> 32).to("i32"))

    def indices(self, position: Value, loop: Loop) -> dict[int, Value]:
        """Of the first element of the loop's step at `position`."""
        steps = {}
        for axis in reversed(loop.axes[1:]):
            count = loop.steps_along(axis, self.extents[axis])
            outer = self._divided(position, count, 1 + axis)
            steps[axis], position = position - outer * self.evaluator.size(count), outer
        steps.update(dict.fromkeys(loop.axes[:1], position))
        return {axis: step * loop.step_size(axis) for axis, step in steps.items()}

    def _make_vector(self, point: Point, loop: Loop, *, at_edge: bool = True) -> None:
        if (axis := loop.vector_axis) is None:
            return
        point.axis, point.lanes = axis, loop.vector
        if loop.edges is Edges.SHIFTED:
            anchor = next(n for n, form in self.kernel.forms.items() if form.access == loop.anchor)
            assert isinstance(anchor, Addressed)
            start = Point(point.indices | {axis: self.evaluator.index(0)})
            if self._first_row is not None:
                start.indices |= self.indices(self._first_row, self.rows)
            point.indices[axis] -= self.evaluator.position(anchor.offset, start) & (loop.vector - 1)
        if at_edge and loop.edges is not Edges.WHOLE:
            first, extent = point.indices[axis], self.evaluator.size(self.extents[axis])
            point.mask = (first + iota(loop.vector, first.dtype)).compare("ult", extent)
            point.whole = (first >= 0) & (first + loop.vector <= extent)

    def row(self, row_tile: Value) -> Row:
        position, active, count = self._row_position(row_tile), None, self._rows.constant
        if self.rows.threads > 1 and (count is None or count % self.rows.threads):
            active = position < self.row_count
            spare = self.row_count - 1 if self._first_row is None else self._first_row
            position = select(active, position, spare)
        row = Row(self.indices(position, self.rows), active=active, row_tile=row_tile)
        self._make_vector(row, self.rows)
        return row

    def each_tile(
        self, row: Row, state: State, body: Callable[[BlockTile, State], State], *, backwards: bool
    ) -> State:
        """Carry a state through the tiles of this split. Only a scan's must be neighbours."""
        tiles = self.evaluator.size(self.inner.tile_count(self.extents, ONE))
        first, stride = self.split, self.splits
        count = (tiles + stride - 1 - first) // stride
        if self.kernel.scans:
            longest = (tiles + stride - 1) // stride
            first, stride = first * longest, self.evaluator.index(1)
            count = smaller(longest, tiles - first)

        def step(done: Value, state: State) -> State:
            iteration = count - 1 - done if backwards else done
            number = iteration * stride + first
            if not self._is_ragged or self.kernel.scans:
                return body(self.tile(row, number, iteration), state)
            return branch(
                self._is_interior(number),
                lambda: body(self.tile(row, number, iteration, interior=True), state),
                lambda: body(self.tile(row, number, iteration), state),
            )

        return carrying_loop(0, count, 1, state, step, self.evaluator.index_type)

    def _is_interior(self, number: Value) -> Value:
        first, end = (n * self.inner.steps_per_tile for n in (number, number + 1))
        if self._is_rotated:
            return (first > WRAPPED_STEPS) & (end <= self.step_count)
        return end * self.inner.vector <= self.evaluator.size(self.extents[self.inner.axes[0]])

    def tile(
        self, row: Row, number: Value, iteration: Value | None = None, *, interior: bool = False
    ) -> BlockTile:
        loop, scope, points = self.inner, row.inside(), []
        is_adjacent = loop.spacing is Spacing.ADJACENT
        for unrolled in range(loop.unroll):
            offset, active = 0 if is_adjacent else unrolled * loop.threads, None
            position = number * loop.steps_per_tile + self.team.member.to(number.dtype) + offset
            if not interior and self._may_overrun(offset):
                active = position < self.step_count
                position = smaller(position, self.step_count - 1)
            if self._is_rotated:
                position -= WRAPPED_STEPS
                if not interior and offset < WRAPPED_STEPS:
                    position = select(position < 0, position + self.step_count, position)
            point = scope.inside(self.indices(position, loop))
            point.active = both(row.active, active)
            if is_adjacent:
                point.indices[loop.axes[-1]] += unrolled
            self._make_vector(point, loop, at_edge=not interior and self._may_meet_edge(offset))
            points.append(point)
        iteration = self.evaluator.index(0) if iteration is None else iteration
        return BlockTile(scope, points, row.row_tile, number, iteration)

    def samples(self, row: Row, every: int) -> Iterator[Point]:
        """The threads of a row share out one step in `every` of this split's only tile."""
        loop, first = self.inner, self.split * self.inner.steps_per_tile
        last = smaller(first + loop.steps_per_tile, self.step_count) - 1
        for unrolled in range(0, loop.unroll, every):
            position = first + self.team.member.to(first.dtype) * every + unrolled * loop.threads
            yield row.inside(self.indices(smaller(position, last), loop))

    def _may_overrun(self, offset: int) -> bool:
        loop, steps = self.inner, self._steps.constant
        if steps is None:
            return True
        if loop.once and self.rows.cluster:
            return self.rows.splits * loop.steps_per_tile != steps
        return offset + loop.threads > (steps - 1) % loop.steps_per_tile + 1

    def _may_meet_edge(self, offset: int) -> bool:
        if self._is_rotated:
            return offset <= WRAPPED_STEPS
        extent = self.extents[self.inner.axes[0]].constant if self._is_ragged else None
        if extent is None or not self.inner.once or self.rows.splits != 1:
            return True
        return (offset + self.inner.threads) * self.inner.vector > extent
