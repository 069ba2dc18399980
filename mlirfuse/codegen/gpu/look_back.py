"""Tells a tile of a scan what the row's earlier tiles add up to, within the same launch.

Parts form groups as large as the team. Each publishes its own total, but a group's last publishes
the running one. So the order of a sum is fixed. Blocks start in order, so those waited for are
under way.

Every 32 bits of a total travel in a 64-bit word with a mark. A word cannot tear, so no fence is
needed, and a reader makes one trip to L2. The launch clears the workspace.
"""

from mlirfuse.codegen.folding import Accumulators, State
from mlirfuse.codegen.gpu import hardware
from mlirfuse.codegen.gpu.exchange import Parts
from mlirfuse.codegen.gpu.teams import Team
from mlirfuse.ir.control import branch, retried, when
from mlirfuse.ir.memory import advance
from mlirfuse.ir.values import Value, from_lanes, select

_MARK = 1 << 32


def look_back(
    parts: Parts, team: Team, row_tile: Value, folds: Accumulators, total: State
) -> State:
    count, place = len(_words(total)), parts.part % team.size
    start, is_last = parts.reserve(team.count * count * 8), place.eq(team.size - 1)

    def addresses(part: Value) -> list[Value]:
        first = parts.entry(team, row_tile, part).to("i64") * count
        return [advance(start, first + number, "i64") for number in range(count)]

    def publish(state: State, condition: Value) -> None:
        with when(condition & team.member.eq(0)):
            for word, address in zip(_words(state), addresses(parts.part), strict=True):
                hardware.store_relaxed(word.to("i64", signed=False) | _MARK, address)

    publish(total, ~is_last)
    source = parts.part - place + select(team.member < place, team.member, -1)
    state = branch(
        (team.member <= place) & (source >= 0),
        lambda: _received(addresses(source), total),
        lambda: folds.identity(total[0].lanes),
    )
    before = parts.block.reduce(team, folds, state)
    publish(folds.combine(before, total), is_last)
    return before


def _words(state: State) -> list[Value]:
    words: list[Value] = []

    def keep(word: Value) -> Value:
        words.append(word)
        return word

    for value in state:
        hardware.by_words(value, keep)
    return words


def _received(addresses: list[Value], like: State) -> State:
    def attempt() -> tuple[Value, Value]:
        words = [hardware.load_relaxed(address, "i64") for address in addresses]
        marks = words[0]
        for word in words[1:]:
            marks &= word
        with when(waiting := marks < _MARK):
            hardware.pause()
        return waiting, from_lanes(words)

    loaded = retried(attempt, "i64", len(addresses))
    words = (loaded[lane].to("i32") for lane in range(loaded.lanes))
    return [hardware.by_words(value, lambda _: next(words)) for value in like]
