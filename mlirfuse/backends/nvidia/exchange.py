"""Combines the blocks that share a row: through a cluster's shared memory, or global memory.

Parts are always folded in the order of their numbers, so results do not depend on timing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.teams import Arrays, Block, Team, butterfly
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.footprint import Footprint
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import branch, carrying_loop, loop, when
from mlirfuse.ir.builders.memory import advance, store
from mlirfuse.ir.builders.values import Value, constant, smaller
from mlirfuse.schedule.plan import ceil_div, padded

# While a team folds the parts, it has loads from L2 in flight for about this many of them.
USUAL_MOST_PARTS, MOST_PARTS_AT_ONCE = 256, 4

# Gives the states of the parts with these numbers.
Reader = Callable[[Sequence[Value]], list[State]]


class Cluster:
    """Before each exchange, the cluster's barrier has been arrived at and not yet waited for.

    So a block only writes to a peer that has started, and has read the last exchange.
    """

    def __init__(self, size: int, rank: Value) -> None:
        self.size, self.rank = size, rank
        hardware.cluster_arrive(publishes=False)

    def reduce(self, team: Team, reductions: Accumulators, state: State, *, is_last: bool) -> State:
        """After the last exchange no peer touches this block's memory, so it may exit at will."""
        arrays = Arrays.at(hardware.shared_memory(), state, self.size * team.count)[0]
        hardware.cluster_wait()
        with loop(team.member, self.size, team.size, "i32") as peer:
            starts = [hardware.peer_address(start, peer) for start in arrays.starts]
            Arrays(starts, arrays.dtypes, arrays.lanes).write(
                self.rank * team.count + team.number, state
            )
        hardware.cluster_arrive()
        hardware.cluster_wait()
        width = min(self.size, team.in_warp)
        ranks = (team.member % width + first for first in range(0, self.size, width))
        state = reductions.tree([arrays.read(rank * team.count + team.number) for rank in ranks])
        if not is_last:
            hardware.cluster_arrive()
        return butterfly(reductions, state, team.stride, width)

    def leave(self) -> None:
        """For a block that could not tell which exchange was its last."""
        hardware.cluster_wait()


class Parts:
    """The parts of all rows, with a slot in the workspace for each, and counters for each row."""

    def __init__(
        self,
        block: Block,
        workspace: Value,
        counters: Value,
        row_tiles: Value,
        parts: Value,
        part: Value,
    ) -> None:
        self.block, self.workspace, self.counters = block, workspace, counters
        self.row_tiles, self.parts, self.part = row_tiles.to("i32"), parts, part
        self.footprint = Footprint()

    def reserve(self, size: int) -> Value:
        """Workspace that nothing else uses, with `size` bytes for every part."""
        used = self.footprint.workspace_bytes
        self.footprint = replace(self.footprint, workspace_bytes=used + padded(size))
        return advance(self.workspace, (self.row_tiles * self.parts).to("i64") * used, "i8")

    def number(self, row_tile: Value, part: Value) -> Value:
        return row_tile.to("i32") * self.parts + part

    def _entry(self, team: Team, row_tile: Value, part: Value) -> Value:
        return self.number(row_tile, part) * team.count + team.number

    def _counter(self, row_tile: Value) -> Value:
        used = self.footprint.counters
        self.footprint = replace(self.footprint, counters=used + 1)
        return advance(self.counters, self.row_tiles * used + row_tile.to("i32"), "i32")

    def hand_in(self, team: Team, row_tile: Value, state: State) -> tuple[Reader, Value]:
        """Leave this part's state for the row's last block, and say whether this is that block."""
        starts = [self.reserve(team.count * v.lanes * size_of(v.dtype)) for v in state]
        arrays = Arrays(starts, [value.dtype for value in state], state[0].lanes)
        with when(team.member.eq(0)):
            arrays.write(self._entry(team, row_tile, self.part), state)
        hardware.barrier()  # so that thread 0's release covers the whole block's writes
        counter = self._counter(row_tile)

        def arrive() -> list[Value]:
            with when(last := hardware.atomic_add(counter, 1).eq(self.parts - 1)):
                store(constant(0, "i32"), counter)
            return [last]

        def read(parts: Sequence[Value]) -> list[State]:
            return [_read_past_l1(arrays, self._entry(team, row_tile, part)) for part in parts]

        (last,) = branch(self.block.thread.eq(0), arrive, lambda: [constant(0, "i1")])
        return read, self.block.broadcast(last)

    def gather(self, read: Reader, team: Team, reductions: Accumulators, lanes: int) -> State:
        """Each member's share of the row's parts."""
        at_once = min(MOST_PARTS_AT_ONCE, ceil_div(USUAL_MOST_PARTS, team.size))

        def step(first: Value, state: State) -> State:
            parts = [first + number * team.size for number in range(at_once)]
            loaded = read([smaller(part, self.parts - 1) for part in parts])
            states = [
                reductions.only_if(part < self.parts, s)
                for part, s in zip(parts, loaded, strict=True)
            ]
            return reductions.combine(state, reductions.tree(states))

        identity = reductions.identity(lanes)
        return carrying_loop(team.member, self.parts, at_once * team.size, identity, step, "i32")


def _read_past_l1(arrays: Arrays, entry: Value) -> State:
    def read(address: Value, dtype: str, alignment: int) -> Value:
        value = hardware.load_coherent(address, stored_type(dtype), arrays.lanes, alignment)
        return from_stored(value, dtype)

    return [read(*place) for place in arrays.addresses(entry)]
