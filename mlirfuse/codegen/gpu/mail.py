"""Passes states between the running blocks of one launch.

Every 32 bits of a state travel in a 64-bit word with a mark. A word cannot tear, so no fence is
needed, and a reader makes one trip to L2. The launch clears the workspace.
"""

import functools
import operator
from collections.abc import Sequence

from mlirfuse.codegen.folding import State
from mlirfuse.codegen.gpu import hardware
from mlirfuse.codegen.gpu.exchange import Parts
from mlirfuse.codegen.gpu.teams import Team
from mlirfuse.codegen.points import both
from mlirfuse.ir.control import retried, when
from mlirfuse.ir.memory import advance
from mlirfuse.ir.values import Value, from_lanes

_MARK = 1 << 32


class Mailboxes:
    """One for each part of the team's row. Each takes a single state, shaped as `like`."""

    def __init__(self, parts: Parts, team: Team, row_tile: Value, like: State) -> None:
        self.parts, self.team, self.row_tile, self.like = parts, team, row_tile, like
        self.word_count = len(_words(like))
        self.start = parts.reserve(team.count * self.word_count * 8)

    def _addresses(self, part: Value) -> list[Value]:
        first = self.parts.entry(self.team, self.row_tile, part).to("i64") * self.word_count
        return [advance(self.start, first + number, "i64") for number in range(self.word_count)]

    def send(self, state: State, condition: Value | None = None) -> None:
        """The state of the team's first member, as this part's."""
        with when(both(condition, self.team.member.eq(0))):
            for word, address in zip(_words(state), self._addresses(self.parts.part), strict=True):
                hardware.store_relaxed(word.to("i64", signed=False) | _MARK, address)

    def receive(self, senders: Sequence[Value]) -> list[State]:
        """Wait until all of these parts have sent."""
        addresses = [address for part in senders for address in self._addresses(part)]

        def attempt() -> tuple[Value, Value]:
            words = [hardware.load_relaxed(address, "i64") for address in addresses]
            with when(waiting := functools.reduce(operator.and_, words) < _MARK):
                hardware.pause()
            return waiting, from_lanes(words)

        loaded = retried(attempt, "i64", len(addresses))
        words = (loaded[lane].to("i32") for lane in range(loaded.lanes))
        return [
            [hardware.by_words(value, lambda _: next(words)) for value in self.like]
            for _ in senders
        ]


def _words(state: State) -> list[Value]:
    words: list[Value] = []

    def keep(word: Value) -> Value:
        words.append(word)
        return word

    for value in state:
        hardware.by_words(value, keep)
    return words
