"""Lowers `fuse.combine`: from each thread's state to its row's, over block, cluster and grid.

Splits are always folded in the order of their numbers, so results do not depend on timing.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from mlirfuse.backends.nvidia.cluster import Cluster
from mlirfuse.backends.nvidia.exchange import Exchange, leave_for_last_block
from mlirfuse.backends.nvidia.layout import BlockTile, Layout
from mlirfuse.backends.nvidia.teams import Block, Team
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.sweeps import SweepBody
from mlirfuse.ir.builders.control import branch, carrying_loop, when
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.tiles.kernel import Audience, Scope
from mlirfuse.sizes import Expr
from mlirfuse.units import ceil_div

# While a team folds the splits, it has loads from L2 in flight for about this many of them.
USUAL_MOST_SPLITS, MOST_SPLITS_AT_ONCE = 256, 4

Body = SweepBody[BlockTile]


class Combines:
    def __init__(self, layout: Layout, block: Block) -> None:
        self.layout, self.block, self.team, kernel = layout, block, layout.team, layout.kernel
        if kernel.rows.cluster:
            self.cluster = Cluster(kernel.launch.cluster, layout.split.to("i32"))

    def lower(self, body: Body, state: State, row_tile: Value, only_last_block: ExitStack) -> State:
        """What only a row's last block may run is put under `only_last_block`."""
        layout, team = self.layout, self.team
        accumulators, combines = body.results, body.sweep.combines
        if not combines:
            return state
        # With vectors across rows, threads first trade their vectors for one column each.
        by_column = 1 < state[0].lanes <= team.size and combines[-1].audience is not Audience.PREFIX
        if by_column:
            team, state = self.block.to_columns(team, accumulators, state)
        for_all = not by_column or layout.rows.cluster
        for combine in combines:
            if combine.scope is Scope.BLOCK:
                state = self.block.reduce(team, accumulators, state, for_all=for_all)
            elif combine.scope is Scope.CLUSTER:
                last = [sweep for sweep in layout.kernel.body if sweep.combines][-1]
                is_last = body.sweep is last and not layout.loops_over_rows
                state = self.cluster.reduce(team, accumulators, state, is_last=is_last)
            elif combine.audience is Audience.PREFIX:
                state = self.look_back(accumulators, state, row_tile, combine.offset)
            else:
                if combine.audience is Audience.ONE:
                    place = layout, team, row_tile, combine.offset
                    read, came_last = leave_for_last_block(*place, self.block, state)
                    only_last_block.enter_context(when(came_last))
                else:
                    exchange = Exchange(layout, team, row_tile, combine.offset, state)
                    exchange.send(state)
                    if by_column:
                        exchange.wait_together()
                    read = exchange.receive
                state = self._gather(read, team, accumulators, state[0].lanes)
                state = self.block.reduce(team, accumulators, state, for_all=for_all)
        return self.block.to_vectors(team, self.team, state) if by_column else state

    # `lower` in two halves, for lookahead: a block sends its state, and receives a row later.

    def send(self, body: Body, state: State, row_tile: Value) -> None:
        state = self.block.reduce(self.team, body.results, state, for_all=False)
        self._exchange(body, row_tile).send(state)

    def receive(self, body: Body, row_tile: Value) -> State:
        state = self._gather(self._exchange(body, row_tile).receive, self.team, body.results, 1)
        return self.block.reduce(self.team, body.results, state)

    def _exchange(self, body: Body, row_tile: Value) -> Exchange:
        offset = body.sweep.combines[-1].offset
        return Exchange(self.layout, self.team, row_tile, offset, body.results.identity())

    def _gather(
        self,
        read: Callable[[Sequence[Value]], list[State]],
        team: Team,
        accumulators: Accumulators,
        lanes: int,
    ) -> State:
        """Each member's share of the row's splits, whose states `read` gives by their numbers."""
        at_once = min(MOST_SPLITS_AT_ONCE, ceil_div(USUAL_MOST_SPLITS, team.size))
        count = self.layout.splits.to("i32")

        def step(first: Value, state: State) -> State:
            splits = [first + number * team.size for number in range(at_once)]
            loaded = zip(splits, read([smaller(split, count - 1) for split in splits]), strict=True)
            states = [accumulators.only_if(split < count, own) for split, own in loaded]
            return accumulators.combine(state, accumulators.tree(states))

        identity = accumulators.identity(lanes)
        return carrying_loop(team.member, count, at_once * team.size, identity, step, "i32")

    def look_back(self, scan: Accumulators, total: State, row_tile: Value, offset: Expr) -> State:
        """What the row's earlier splits add up to, given this one's `total`.

        Splits form groups as large as the team. Each sends its own total, but a group's last sends
        the running one. Blocks start in order, so those that are waited for are under way.
        """
        team, split = self.team, self.layout.split.to("i32")
        exchange, place = Exchange(self.layout, team, row_tile, offset, total), split % team.size
        is_last = place.eq(team.size - 1)
        exchange.send(total, ~is_last)
        source = split - place + select(team.member < place, team.member, -1)
        state = branch(
            (team.member <= place) & (source >= 0),
            lambda: exchange.receive([source])[0],
            partial(scan.identity, total[0].lanes),
        )
        before = self.block.reduce(team, scan, state)
        exchange.send(scan.combine(before, total), is_last)
        return before

    def leave(self) -> None:
        if self.layout.rows.cluster and self.layout.loops_over_rows:
            self.cluster.leave()
