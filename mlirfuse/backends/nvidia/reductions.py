"""Turns each thread's state into its row's: over a block, then over a cluster or the grid."""

from contextlib import ExitStack
from functools import partial

from mlirfuse.backends.nvidia.exchange import Cluster, Parts, Reader
from mlirfuse.backends.nvidia.mail import Mailboxes
from mlirfuse.backends.nvidia.teams import Team
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.values import Value
from mlirfuse.schedule.facts import KernelFacts
from mlirfuse.schedule.gpu.grid import loops_over_rows, waits_for_grid
from mlirfuse.schedule.plan import Plan


class RowReducer:
    def __init__(self, plan: Plan, facts: KernelFacts, team: Team, parts: Parts) -> None:
        self.plan, self.team, self.parts, self.block = plan, team, parts, parts.block
        self.waits_for_grid, self.loops = waits_for_grid(plan, facts), loops_over_rows(plan, facts)
        self.cluster = Cluster(plan.cluster, parts.part) if plan.cluster > 1 else None

    @property
    def informs_all_blocks(self) -> bool:
        """Whether each block of a row goes on with its result, and not just the last to finish."""
        return self.waits_for_grid or self.cluster is not None

    def reduce(
        self, reductions: Accumulators, state: State, row_tile: Value, only_last_block: ExitStack
    ) -> State:
        team = self.team
        by_column = 1 < state[0].lanes <= team.size
        if by_column:
            team, state = self.block.to_columns(team, reductions, state)
        state = self.block.reduce(
            team, reductions, state, for_all=not by_column or bool(self.cluster)
        )
        if self.cluster is not None:
            last = [
                sweep.reductions for sweep in reductions.evaluator.kernel.sweeps if sweep.reductions
            ][-1]
            is_last = reductions.reductions == last and not self.loops
            state = self.cluster.reduce(team, reductions, state, is_last=is_last)
        if self.plan.split:
            if self.waits_for_grid:
                mail = Mailboxes(self.parts, team, state)
                mail.send(row_tile, state)
                if by_column:
                    mail.wait_together(row_tile)
                read: Reader = partial(mail.receive, row_tile)
            else:
                read, came_last = self.parts.hand_in(team, row_tile, state)
                only_last_block.enter_context(when(came_last))
            state = self.parts.gather(read, team, reductions, state[0].lanes)
            state = self.block.reduce(team, reductions, state, for_all=not by_column)
        return self.block.to_vectors(team, self.team, state) if by_column else state

    # The two halves of `reduce` for contiguous rows, so that a block can work while it waits.

    def send(
        self, mail: Mailboxes, reductions: Accumulators, state: State, row_tile: Value
    ) -> None:
        mail.send(row_tile, self.block.reduce(self.team, reductions, state, for_all=False))

    def receive(self, mail: Mailboxes, reductions: Accumulators, row_tile: Value) -> State:
        state = self.parts.gather(partial(mail.receive, row_tile), self.team, reductions, 1)
        return self.block.reduce(self.team, reductions, state)

    def leave(self) -> None:
        if self.cluster is not None and self.loops:
            self.cluster.leave()
