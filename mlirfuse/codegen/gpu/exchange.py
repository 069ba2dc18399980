"""Combines the blocks that share a row: through a cluster's shared memory, or global memory.

Parts are always folded in the order of their numbers, so results do not depend on timing.
"""

from collections.abc import Callable

from mlirfuse.codegen.folding import Accumulators, State
from mlirfuse.codegen.footprint import Footprint
from mlirfuse.codegen.gpu import hardware
from mlirfuse.codegen.gpu.teams import Arrays, Block, Team, butterfly
from mlirfuse.dtypes import size_of
from mlirfuse.ir.control import branch, fold_loop, loop, repeat_while, when
from mlirfuse.ir.memory import advance, store
from mlirfuse.ir.values import Operand, Value, constant, select, smaller

# Loads from L2 that a thread has in flight while it folds the parts.
PARTS_AT_ONCE = 4


class Cluster:
    """Outside `reduce`, the cluster's barrier has always been arrived at and not yet waited for.

    So a block only writes to a peer that has started, and has read the last exchange.
    """

    def __init__(self, size: int, rank: Value) -> None:
        self.size, self.rank = size, rank
        hardware.cluster_arrive()

    def reduce(self, team: Team, folds: Accumulators, state: State) -> State:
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
        state = folds.tree([arrays.read(rank * team.count + team.number) for rank in ranks])
        hardware.cluster_arrive()
        return butterfly(folds, state, team.stride, width)

    def leave(self) -> None:
        hardware.cluster_wait()


class Parts:
    """The parts of all rows, with a slot in the workspace and counters for each."""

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

    def _reserve(self, team: Team, state: State) -> tuple[Arrays, Value]:
        """Arrays and counters that nothing else uses, with room for every part."""
        slots, used, starts = self.row_tiles * self.parts, self.footprint.workspace_bytes, []
        for value in state:
            starts.append(advance(self.workspace, slots.to("i64") * used, "i8"))
            used += -(-team.count * value.lanes * size_of(value.dtype) // 16) * 16
        counters = advance(self.counters, slots * self.footprint.counters, "i32")
        self.footprint = Footprint(used, self.footprint.counters + 1)
        return Arrays(starts, [value.dtype for value in state], state[0].lanes), counters

    def _entry(self, team: Team, row_tile: Value, part: Operand) -> Value:
        return (row_tile * self.parts + part) * team.count + team.number

    def _write(self, arrays: Arrays, team: Team, row_tile: Value, state: State) -> None:
        with when(team.member.eq(0)):
            arrays.write(self._entry(team, row_tile, self.part), state)
        hardware.barrier()  # so that thread 0's release covers the whole block's writes

    def _read(self, arrays: Arrays, entry: Value) -> State:
        def read(address: Value, dtype: str, alignment: int) -> Value:
            value = hardware.load_coherent(
                address, "i8" if dtype == "i1" else dtype, arrays.lanes, alignment
            )
            return value.ne(0) if dtype == "i1" else value

        return [read(*place) for place in arrays.addresses(entry)]

    def publish(
        self, team: Team, row_tile: Value, state: State, *, wait: bool
    ) -> tuple[Arrays, Value | None]:
        """Either wait for the row's other parts, or say whether this one was the last."""
        arrays, counters = self._reserve(team, state)
        self._write(arrays, team, row_tile, state)
        counter = advance(counters, row_tile, "i32")

        def arrive() -> list[Value]:
            ticket = hardware.atomic_add(counter, 1)
            if wait:
                _spin_until(lambda: hardware.load_acquire(counter) >= self.parts)
                ticket = hardware.atomic_add(counter, 1) - self.parts  # counts those who have left
            with when(last := ticket.eq(self.parts - 1)):
                store(constant(0, "i32"), counter)
            return [last]

        (last,) = branch(self.block.thread.eq(0), arrive, lambda: [constant(0, "i1")])
        if wait:
            hardware.barrier()
        return arrays, None if wait else self.block.broadcast(last)

    def gather(self, arrays: Arrays, team: Team, row_tile: Value, folds: Accumulators) -> State:
        def step(first: Value, state: State) -> State:
            parts = [first + number * team.size for number in range(PARTS_AT_ONCE)]
            loaded = [
                self._read(arrays, self._entry(team, row_tile, smaller(p, self.parts - 1)))
                for p in parts
            ]
            states = [
                folds.only_if(part < self.parts, s) for part, s in zip(parts, loaded, strict=True)
            ]
            return folds.combine(state, folds.tree(states))

        identity = folds.identity(arrays.lanes)
        state = fold_loop(team.member, self.parts, PARTS_AT_ONCE * team.size, identity, step, "i32")
        return self.block.reduce(team, folds, state)

    def look_back(self, team: Team, row_tile: Value, folds: Accumulators, total: State) -> State:
        """What the row's earlier parts add up to, for a scan in one pass.

        Parts form groups as large as the team. Each publishes its own total, but a group's last
        publishes the running one. Blocks start in order, so those waited for are under way.
        """
        arrays, flags = self._reserve(team, total)
        place = self.part % team.size
        is_last = place.eq(team.size - 1)

        def publish(state: State) -> None:
            self._write(arrays, team, row_tile, state)
            with when(self.block.thread.eq(0)):
                hardware.store_release(
                    constant(1, "i32"), advance(flags, row_tile * self.parts + self.part, "i32")
                )

        with when(~is_last):
            publish(total)
        source = self.part - place + select(team.member < place, team.member, -1)

        def fetch() -> State:
            flag = advance(flags, row_tile * self.parts + source, "i32")
            _spin_until(lambda: hardware.load_acquire(flag).ne(0))
            return self._read(arrays, self._entry(team, row_tile, source))

        state = branch(
            (team.member <= place) & (source >= 0), fetch, lambda: folds.identity(arrays.lanes)
        )
        before = self.block.reduce(team, folds, state)
        with when(is_last):
            publish(folds.combine(before, total))
        return before

    def clear_flags(self, threads: int) -> None:
        """The last block to end lowers all flags of `look_back`, for the next launch."""
        count = self.row_tiles * self.parts * self.footprint.counters
        self.footprint = Footprint(self.footprint.workspace_bytes, self.footprint.counters + 1)
        ended = advance(self.counters, count, "i32")
        (ticket,) = branch(
            self.block.thread.eq(0),
            lambda: [hardware.atomic_add(ended, 1)],
            lambda: [constant(0, "i32")],
        )
        is_last = self.block.broadcast(ticket).eq(hardware.grid_size() - 1)
        with when(is_last), loop(self.block.thread, count + 1, threads, "i32") as flag:
            store(constant(0, "i32"), advance(self.counters, flag, "i32"))


def _spin_until(condition: Callable[[], Value]) -> None:
    def attempt() -> Value:
        with when(waiting := ~condition()):
            hardware.pause()
        return waiting

    repeat_while(attempt)
