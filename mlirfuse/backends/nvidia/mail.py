"""Passes states between the running blocks of one launch.

Every 32 bits of a state travel in a 64-bit word with a mark. A word cannot tear, so no fence is
needed, and a reader makes one trip to L2. The launch clears the workspace.
"""

import functools
import operator
from collections.abc import Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.exchange import Parts
from mlirfuse.backends.nvidia.teams import Team
from mlirfuse.codegen.accumulators import State
from mlirfuse.codegen.points import both
from mlirfuse.ir.builders.control import loop, retried, when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Operand, Value, from_lanes

_MARK = 1 << 32


class Mailboxes:
    """One for each part of each row. Each takes a single state, shaped as `like`."""

    def __init__(self, parts: Parts, team: Team, like: State) -> None:
        self.parts, self.team, self.like = parts, team, like
        self.word_count = len(_words(like))
        self.start = parts.reserve(team.count * self.word_count * 8)

    def _addresses(self, row_tile: Value, part: Value, row: Operand) -> list[Value]:
        """The words of neighbouring rows are neighbours, so a warp reads whole sectors."""
        box = self.parts.number(row_tile, part).to("i64") * (self.word_count * self.team.count)
        first = advance(advance(self.start, box, "i64"), row, "i64")
        return [advance(first, word * self.team.count, "i64") for word in range(self.word_count)]

    def send(self, row_tile: Value, state: State, condition: Value | None = None) -> None:
        """The state of the team's first member, as this part's."""
        with when(both(condition, self.team.member.eq(0))):
            addresses = self._addresses(row_tile, self.parts.part, self.team.number)
            for word, address in zip(_words(state), addresses, strict=True):
                hardware.store_relaxed(word.to("i64", signed=False) | _MARK, address)

    def receive(self, row_tile: Value, senders: Sequence[Value]) -> list[State]:
        """Wait until all of these parts have sent."""
        loaded = _awaited(
            [a for part in senders for a in self._addresses(row_tile, part, self.team.number)]
        )
        words = (loaded[lane].to("i32") for lane in range(loaded.lanes))
        return [
            [hardware.by_words(value, lambda _: next(words)) for value in self.like]
            for _ in senders
        ]

    def wait_together(self, row_tile: Value) -> None:
        """One thread watches each part. If all did, they would slow the blocks that still load."""
        threads = self.team.size * self.team.count
        with loop(self.parts.block.thread, self.parts.parts, threads, "i32") as part:
            _awaited(self._addresses(row_tile, part, 0)[-1:])
        hardware.barrier()


def _awaited(addresses: Sequence[Value]) -> Value:
    """A lane for each word, once all have their marks."""

    def attempt() -> tuple[Value, Value]:
        words = [hardware.load_relaxed(address, "i64") for address in addresses]
        with when(waiting := functools.reduce(operator.and_, words) < _MARK):
            hardware.pause()
        return waiting, from_lanes(words)

    return retried(attempt, "i64", len(addresses))


def _words(state: State) -> list[Value]:
    words: list[Value] = []

    def keep(word: Value) -> Value:
        words.append(word)
        return word

    for value in state:
        hardware.by_words(value, keep)
    return words
