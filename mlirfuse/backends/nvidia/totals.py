"""The first level of reductions across rows: a block's totals over the rows that it visits."""

from collections.abc import Callable

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.backends.nvidia.layout import BlockTile, Layout
from mlirfuse.backends.nvidia.teams import Block, Team
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.control import branch
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.views.nodes import Partial
from mlirfuse.schedule.gpu.grid import totals_per_group
from mlirfuse.schedule.plan import Promotion


class RowTotals:
    """A thread's totals are in `values`, one for each vector of its tile if they keep columns.

    Where a row takes several tiles, the columns' totals are updated in global memory instead.
    """

    def __init__(self, evaluator: GpuEvaluator, layout: Layout, group: Value) -> None:
        self.evaluator, self.layout, self.plan, self.group = (
            evaluator,
            layout,
            evaluator.plan,
            group,
        )
        self.in_registers = self.plan.promotion is Promotion.REGISTERS
        self.values: dict[Partial, State] = {}
        for partial in evaluator.kernel.partials:
            if not partial.keeps_columns:
                self.values[partial] = self._folds(partial).identity()
            elif self.in_registers:
                self.values[partial] = (
                    self._folds(partial).identity(self.plan.vector) * self.plan.unroll
                )

    def _folds(self, partial: Partial) -> Accumulators:
        return Accumulators(self.evaluator, [partial])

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

    def add_tile(self, partial: Partial, tile: BlockTile) -> None:
        reductions = self._folds(partial)
        if not partial.keeps_columns:
            self.values[partial] = reductions.combine(
                self.values[partial], reductions.of_tile(tile, to_scalar=True)
            )
            return
        # What lies past a row's edge goes into totals that are never stored.
        terms = [
            reductions.only_if(tile.scope.active, reductions.values_at(point))
            for point in tile.points
        ]
        if self.in_registers:
            pairs = zip(self.values[partial], terms, strict=True)
            self.values[partial] = [reductions.combine([total], term)[0] for total, term in pairs]
            return
        for point, term in zip(tile.points, terms, strict=True):
            self._add_in_memory(partial, point, term, tile.row_tile.eq(self.group))

    def _add_in_memory(self, partial: Partial, point: Point, term: State, is_first: Value) -> None:
        reductions = self._folds(partial)
        before = branch(
            is_first,
            lambda: reductions.identity(point.lanes),
            lambda: [self.evaluator.read_back(point, partial, [self.group])],
        )
        self.evaluator.store(point, partial, reductions.combine(before, term)[0], [self.group])

    def add_row(self, partial: Partial, row: Point) -> None:
        """`row` is active in just one thread."""
        reductions = self._folds(partial)
        self.values[partial] = reductions.combine(
            self.values[partial], reductions.only_if(row.active, reductions.operands_at(row))
        )

    def write(self, block: Block, part: Value) -> None:
        plan, layout = self.plan, self.layout
        for partial, values in self.values.items():
            reductions = self._folds(partial)
            if not partial.keeps_columns:
                everyone = Team(1, plan.threads, block.thread, block.thread * 0, 1)
                (total,) = block.reduce(everyone, reductions, values)
                self.evaluator.store(
                    Point({}, active=block.thread.eq(0)), partial, total, [hardware.block_id()]
                )
                continue
            phases = totals_per_group(plan, self.evaluator.size_class)
            stride, phase = plan.threads_per_row * phases, layout.slot % phases
            same_columns = Team(
                stride,
                plan.rows_per_tile // phases,
                layout.slot // phases,
                block.thread % stride,
                stride,
            )
            row = layout.row(self.group)
            row.active = same_columns.member.eq(0)  # a phase with no rows leaves the identity
            entry = self.group * phases + phase.to(self.group.dtype)
            for point, value in zip(layout.tile(row, part).points, values, strict=True):
                (total,) = block.reduce(same_columns, reductions, [value])
                self.evaluator.store(point, partial, total, [entry])
