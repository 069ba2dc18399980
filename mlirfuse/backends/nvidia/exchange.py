"""Inter-block exchange: the blocks that share a row pass states through the workspace."""

import functools
import operator
from collections.abc import Callable, Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.layout import Layout
from mlirfuse.backends.nvidia.teams import Arrays, Block, Team
from mlirfuse.codegen.accumulators import State
from mlirfuse.codegen.points import both
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import branch, loop, retried, when
from mlirfuse.ir.builders.memory import advance, store
from mlirfuse.ir.builders.values import Operand, Value, constant, from_lanes
from mlirfuse.sizes import Expr
from mlirfuse.units import padded

_MARK = 1 << 32


def _entry(layout: Layout, row_tile: Value, split: Value) -> Value:
    return row_tile.to("i32") * layout.splits.to("i32") + split.to("i32")


class Exchange:
    """Between running blocks. Each split sends one state, shaped as `like`.

    Every 32 bits of it travel in a 64-bit word with a mark. A word cannot tear, so no fence is
    needed, and a reader makes one trip to L2. The launch clears the workspace.
    """

    def __init__(
        self, layout: Layout, team: Team, row_tile: Value, offset: Expr, like: State
    ) -> None:
        self.layout, self.team, self.row_tile, self.like = layout, team, row_tile, like
        self.start, self.word_count = layout.evaluator.in_workspace(offset), len(_words(like))

    def _addresses(self, split: Value, row: Operand) -> list[Value]:
        """The words of neighbouring rows are neighbours, so a warp reads whole sectors."""
        entry, rows = _entry(self.layout, self.row_tile, split).to("i64"), self.team.count
        first = advance(advance(self.start, entry * (self.word_count * rows), "i64"), row, "i64")
        return [advance(first, word * rows, "i64") for word in range(self.word_count)]

    def send(self, state: State, condition: Value | None = None) -> None:
        """The state of the team's first member, as this split's."""
        with when(both(condition, self.team.member.eq(0))):
            addresses = self._addresses(self.layout.split, self.team.number)
            for word, address in zip(_words(state), addresses, strict=True):
                hardware.store_relaxed(word.to("i64", signed=False) | _MARK, address)

    def receive(self, splits: Sequence[Value]) -> list[State]:
        """Wait until all of these have sent."""
        loaded = _awaited([a for split in splits for a in self._addresses(split, self.team.number)])
        words = (loaded[lane].to("i32") for lane in range(loaded.lanes))
        return [[hardware.by_words(v, lambda _: next(words)) for v in self.like] for _ in splits]

    def wait_together(self) -> None:
        """One thread watches each split. If all did, they would slow the blocks that still load."""
        threads, splits = self.team.size * self.team.count, self.layout.splits.to("i32")
        with loop(self.layout.thread, splits, threads, "i32") as split:
            _awaited(self._addresses(split, 0)[-1:])
        hardware.barrier()


def leave_for_last_block(
    layout: Layout, team: Team, row_tile: Value, offset: Expr, block: Block, state: State
) -> tuple[Callable[[Sequence[Value]], list[State]], Value]:
    """Store this split's state. Gives a reader of splits' states, and whether all have stored."""
    starts, entries = [layout.evaluator.in_workspace(offset)], layout.row_tiles * layout.splits
    for value in state[:-1]:
        size = padded(team.count * value.lanes * size_of(value.dtype))
        starts.append(advance(starts[-1], entries.to("i64") * size, "i8"))
    arrays = Arrays(starts, [value.dtype for value in state], state[0].lanes)

    def place(split: Value) -> Value:
        return _entry(layout, row_tile, split) * team.count + team.number

    with when(team.member.eq(0)):
        arrays.write(place(layout.split), state)
    counter = advance(layout.evaluator.arguments.counters, row_tile, "i32")

    def read(address: Value, dtype: str, alignment: int) -> Value:
        value = hardware.load_coherent(address, stored_type(dtype), arrays.lanes, alignment)
        return from_stored(value, dtype)

    def read_splits(splits: Sequence[Value]) -> list[State]:
        return [[read(*where) for where in arrays.addresses(place(split))] for split in splits]

    return read_splits, arrives_last(block, counter, layout.splits)


def arrives_last(block: Block, counter: Value, splits: Value) -> Value:
    """Whether the other splits have all stored their states. The counter ends at zero."""

    def arrive() -> list[Value]:
        with when(last := hardware.atomic_add(counter, 1).eq(splits.to("i32") - 1)):
            store(constant(0, "i32"), counter)
        return [last]

    hardware.barrier()  # so that thread 0's release covers the whole block's writes
    return block.broadcast(*branch(block.thread.eq(0), arrive, lambda: [constant(0, "i1")]))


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
