"""Reductions and scans among the threads of a block: shuffles in a warp, shared memory beyond."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlirfuse.backends.nvidia import hardware
from mlirfuse.codegen.accumulators import Accumulators, State, get, put
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import branch, when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Operand, Value, select
from mlirfuse.units import WARP, WIDEST_ACCESS, padded

# A scan adds up the totals of this many warps one by one. For more, shuffles are cheaper.
_MOST_WARPS_IN_SEQUENCE = 4


@dataclass(frozen=True)
class Team:
    """The `size` threads of one row, `stride` apart. It is `number` of the block's `count`."""

    stride: int
    size: int
    member: Value
    number: Value
    count: int

    @property
    def in_warp(self) -> int:
        return min(self.size, max(1, WARP // self.stride))

    @property
    def warps(self) -> int:
        return self.size // self.in_warp


@dataclass(frozen=True)
class Arrays:
    """States in memory, with an array for each value. An entry has `lanes` lanes."""

    starts: Sequence[Value]
    dtypes: Sequence[str]
    lanes: int

    @staticmethod
    def at(base: Value, state: State, entries: int) -> tuple["Arrays", int]:
        """Arrays for states like this one, and the bytes that they take."""
        starts, used = [], 0
        for value in state:
            starts.append(advance(base, used, "i8"))
            used += padded(entries * value.lanes * size_of(value.dtype))
        return Arrays(starts, [value.dtype for value in state], state[0].lanes), used

    def addresses(self, entry: Operand) -> list[tuple[Value, str, int]]:
        """Each value's address, type and alignment."""
        first, width = entry * self.lanes, self.lanes
        pairs = zip(self.starts, self.dtypes, strict=True)
        return [(advance(s, first, t), t, min(WIDEST_ACCESS, width * size_of(t))) for s, t in pairs]

    def read(self, entry: Operand) -> State:
        return [get(at, dtype, self.lanes, aligned) for at, dtype, aligned in self.addresses(entry)]

    def write(self, entry: Operand, state: State) -> None:
        for (address, _, aligned), value in zip(self.addresses(entry), state, strict=True):
            put(value, address, aligned)


class Block:
    """`scratch` is the launch's. `repeats` says that the code may run more than once in a block."""

    def __init__(self, scratch: Sequence[int], *, repeats: bool) -> None:
        self.thread, (self._next, private, self._reused_bytes) = hardware.thread_id(), scratch
        self.repeats, self._reused = repeats, self._next + private

    def arrays(self, state: State, entries: int) -> Arrays:
        """Shared memory that is safe to write now. Every thread must come here."""
        arrays, size = Arrays.at(hardware.shared_memory(self._next), state, entries)
        if not self.repeats and self._next + size <= self._reused:
            self._next += size
            return arrays
        assert size <= self._reused_bytes, "the launch has too little shared memory"
        hardware.barrier()  # the last user may still be reading
        return Arrays.at(hardware.shared_memory(self._reused), state, entries)[0]

    def reduce(
        self, team: Team, reductions: Accumulators, state: State, *, for_all: bool = True
    ) -> State:
        """Members get the same bits, as combiners commute. Without `for_all`, only the first."""
        state = butterfly(reductions, state, team.stride, team.in_warp)
        if team.warps == 1:
            return state
        arrays, place = self.arrays(state, team.warps * team.count), team.member % team.in_warp
        with when(place.eq(0)):
            arrays.write(team.member // team.in_warp * team.count + team.number, state)
        hardware.barrier()

        def of_warps() -> State:
            width = min(team.warps, team.in_warp)
            warps = (place % width + first for first in range(0, team.warps, width))
            own = reductions.tree([arrays.read(warp * team.count + team.number) for warp in warps])
            return butterfly(reductions, own, team.stride, width)

        if for_all:
            return of_warps()
        return branch(team.member < team.in_warp, of_warps, lambda: state)

    def to_columns(self, team: Team, reductions: Accumulators, state: State) -> tuple[Team, State]:
        """Trade each thread's vector of rows for one row, so that what follows has scalars."""
        lanes, arrays = state[0].lanes, self.arrays(state, team.size * team.count)
        arrays.write(self.thread, state)
        hardware.barrier()
        columns = team.count * lanes
        member, number = self.thread // columns, self.thread % columns
        scalars = Team(columns, team.size // lanes, member, number, columns)
        entries = (self.thread + lane * team.size * team.count for lane in range(lanes))
        return scalars, reductions.tree([replace(arrays, lanes=1).read(entry) for entry in entries])

    def to_vectors(self, scalars: Team, team: Team, state: State) -> State:
        """Undo `to_columns`, with the state of each team's first member."""
        arrays = self.arrays(state, scalars.count)
        with when(scalars.member.eq(0)):
            arrays.write(scalars.number, state)
        hardware.barrier()
        return replace(arrays, lanes=scalars.count // team.count).read(team.number)

    def broadcast(self, value: Value) -> Value:
        """Thread 0's value."""
        arrays = self.arrays([value], 1)
        with when(self.thread.eq(0)):
            arrays.write(0, [value])
        hardware.barrier()
        return arrays.read(0)[0]

    def scan(
        self, team: Team, reductions: Accumulators, states: Sequence[State]
    ) -> list[tuple[State, State]]:
        """For each state: what the members before this one add up to, and what all of them do."""
        place, lanes, results = team.member % team.in_warp, states[0][0].lanes, []
        if team.size == 1:
            return [(reductions.identity(lanes), state) for state in states]
        for state in states:
            state = _running(reductions, state, place, team.in_warp, team)
            if team.in_warp > 1:
                results.append((_from_below(reductions, state, place, 1, team), state))
            else:
                results.append((reductions.identity(lanes), state))
        if team.warps == 1:
            return [(before, self._of(team, team.size - 1, own)) for before, own in results]

        warp, entries = team.member // team.in_warp, team.warps * team.count
        arrays = self.arrays(states[0], len(states) * entries)
        with when(place.eq(team.in_warp - 1)):
            for number, (_, own) in enumerate(results):
                arrays.write(warp * team.count + team.number + number * entries, own)
        hardware.barrier()
        return [
            self._across_warps(team, reductions, arrays, n * entries, r[0])
            for n, r in enumerate(results)
        ]

    def _of(self, team: Team, place: Operand, state: State) -> State:
        """The state of the team's member at `place` in this warp."""
        lane = self.thread % WARP + (place - team.member % team.in_warp) * team.stride
        return [hardware.shuffle_from(value, lane) for value in state]

    def _across_warps(
        self, team: Team, reductions: Accumulators, arrays: Arrays, first: int, in_warp: State
    ) -> tuple[State, State]:
        if _MOST_WARPS_IN_SEQUENCE < team.warps <= team.in_warp:
            place, own_warp = team.member % team.warps, team.member // team.in_warp
            totals = arrays.read(team.number + (first + place * team.count))
            running = _running(reductions, totals, place, team.warps, team)
            before = reductions.only_if(own_warp > 0, self._of(team, own_warp - 1, running))
            return reductions.combine(before, in_warp), self._of(team, team.warps - 1, running)
        before = total = reductions.identity(arrays.lanes)
        for warp in range(team.warps):
            own = arrays.read(team.number + (first + warp * team.count))
            total = reductions.combine(total, own) if warp else own
            is_earlier = team.member // team.in_warp > warp
            before = [select(is_earlier, new, old) for new, old in zip(total, before, strict=True)]
        return reductions.combine(before, in_warp), total


def butterfly(reductions: Accumulators, state: State, stride: int, count: int) -> State:
    for step in range(count.bit_length() - 1):
        others = [hardware.shuffle_xor(value, stride << step) for value in state]
        state = reductions.combine(state, others)
    return state


def _running(reductions: Accumulators, state: State, place: Value, count: int, team: Team) -> State:
    """An inclusive scan over `count` members in a warp."""
    for step in range(count.bit_length() - 1):
        state = reductions.combine(_from_below(reductions, state, place, 1 << step, team), state)
    return state


def _from_below(
    reductions: Accumulators, state: State, place: Value, distance: int, team: Team
) -> State:
    below = [hardware.shuffle_up(value, distance * team.stride) for value in state]
    return reductions.only_if(place >= distance, below)
