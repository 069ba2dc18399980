"""The first level of reductions across rows: a block's partial results over the rows it visits."""

from collections.abc import Callable

from mlirfuse.backends.nvidia.layout import BlockTile, Layout
from mlirfuse.backends.nvidia.teams import Block, Team
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.control import branch
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.views.nodes import Partial


class Partials:
    """`values` has a thread's partial results: for column partials, one for each of its vectors.

    Where a row takes several tiles, the column partials are updated in global memory instead.
    """

    def __init__(self, layout: Layout, block: Block) -> None:
        self.layout, self.block, self.evaluator = layout, block, layout.evaluator
        self.folds = {node: Accumulators(self.evaluator, [node]) for node in layout.kernel.partials}
        self.values: dict[Partial, State] = {}
        for node, own in self.folds.items():
            if not node.keeps_columns:
                self.values[node] = own.identity()
            elif layout.inner.once:
                self.values[node] = own.identity(layout.inner.vector) * layout.inner.unroll

    @property
    def state(self) -> State:
        """All values in a list, to carry through a loop."""
        return [value for values in self.values.values() for value in values]

    @state.setter
    def state(self, state: State) -> None:
        rest = iter(state)
        self.values = {partial: [next(rest) for _ in old] for partial, old in self.values.items()}

    def after(self, state: State, work: Callable[[], None]) -> State:
        """The state that `work` makes of this one."""
        self.state = state
        work()
        return self.state

    def only_if(self, condition: Value, work: Callable[[], None]) -> None:
        state = self.state
        self.state = branch(condition, lambda: self.after(state, work), lambda: state)

    def add(self, partial: Partial, term: State) -> None:
        self.values[partial] = self.folds[partial].combine(self.values[partial], term)

    def add_row(self, partial: Partial, row: Point) -> None:
        """`row` is active in just one thread."""
        fold = self.folds[partial]
        self.add(partial, fold.only_if(row.active, fold.operands_at(row)))

    def add_to_columns(self, partial: Partial, tile: BlockTile, number: int, value: Value) -> None:
        """What lies past a row's edge goes into partials that are never stored."""
        fold, point, group = self.folds[partial], tile.points[number], self.layout.group
        term = fold.only_if(tile.scope.active, [value])
        if values := self.values.get(partial):
            (values[number],) = fold.combine([values[number]], term)
            return
        before = branch(
            tile.row_tile.eq(group),
            lambda: fold.identity(point.lanes),
            lambda: [self.evaluator.read_back(point, partial, [group])],
        )
        self.evaluator.store(point, partial, fold.combine(before, term)[0], [group])

    def write(self) -> None:
        layout, team, thread = self.layout, self.layout.team, self.block.thread
        for partial, values in self.values.items():
            if not partial.keeps_columns:
                everyone = Team(1, team.size * team.count, thread, thread * 0, 1)
                (total,) = self.block.reduce(everyone, self.folds[partial], values)
                first = Point({}, active=thread.eq(0))
                self.evaluator.store(first, partial, total, [self.evaluator.block])
                continue
            # Rows of one alignment meet the same columns, and share a partial result.
            classes = min(team.count, layout.inner.alignment_classes)
            stride, own_class = team.size * classes, team.number % classes
            member = team.number // classes
            alike = Team(stride, team.count // classes, member, thread % stride, stride)
            row = layout.row(layout.group)
            row.active = alike.member.eq(0)  # a class with no rows leaves the identity
            entry = layout.group * classes + own_class.to(layout.group.dtype)
            for point, value in zip(layout.tile(row, layout.split).points, values, strict=True):
                (total,) = self.block.reduce(alike, self.folds[partial], [value])
                self.evaluator.store(point, partial, total, [entry])
