"""Loads strided, repeated and interleaved elements as whole vectors, and shuffles them into place.

A vector starts at a multiple of its length. So where an offset divides its axis only by small
constants, the lanes lie in one of a few patterns, which are known when the kernel is compiled.
"""

import math
from collections.abc import Callable, Sequence

from mlirfuse.ir.builders.control import branch
from mlirfuse.ir.builders.values import Value
from mlirfuse.sizes import Atom, Expr, Kind
from mlirfuse.units import power_of_two_below

# Past these, loading each lane by itself is as fast.
MOST_PATTERNS = 3
FEWEST_LANES_PER_WINDOW = 2
WIDEST_WINDOW = 4  # vectors

# Elements that lie close together: for each of their lanes, the distance from the vector's first.
Window = dict[int, Expr]
Pattern = list[Window]


def patterns_of(offset: Expr, axis: Atom, lanes: int) -> list[Pattern] | None:
    """Successive vectors take them in turn. None if shuffles don't pay, or can't be known."""
    quotients = [q for q in offset.of_kind(Kind.QUOTIENT) if axis in q.dividend.atoms]
    period = math.lcm(lanes, *(quotient.bound.constant or 0 for quotient in quotients))
    if not 0 < period <= MOST_PATTERNS * lanes:
        return None
    places = [offset.substitute({axis: axis.expr * period + step}) for step in range(period)]
    patterns = []
    for start in range(0, period, lanes):
        distances = [place - places[start] for place in places[start : start + lanes]]
        if any(atom.kind is not Kind.SYMBOL for each in distances for atom in each.atoms):
            return None
        patterns.append(_windows(distances))
    pays = all(len(pattern) * FEWEST_LANES_PER_WINDOW < lanes for pattern in patterns)
    return patterns if pays else None


def _windows(distances: Sequence[Expr]) -> Pattern:
    def is_near(first: Expr, second: Expr) -> bool:
        gap = (first - second).constant
        return gap is not None and abs(gap) < WIDEST_WINDOW * len(distances)

    windows: Pattern = []
    for lane, distance in enumerate(distances):
        near = (window for window in windows if is_near(next(iter(window.values())), distance))
        if (window := next(near, None)) is None:
            windows.append(window := {})
        window[lane] = distance
    return windows


def load_shuffled(
    patterns: Sequence[Pattern], index: Value, load: Callable[[Expr, int], Value]
) -> Value:
    """The vector from `index` on. `load` takes a distance from its first lane, and a count."""
    lanes = sum(map(len, patterns[0]))

    def in_pattern(number: int) -> list[Value]:
        vector, *others = (load_window(window, lanes, load) for window in patterns[number])
        for window, other in zip(patterns[number][1:], others, strict=True):
            vector = vector.shuffle([i + lanes * (i in window) for i in range(lanes)], other)
        return [vector]

    def from_pattern(number: int) -> list[Value]:
        if number == len(patterns) - 1:
            return in_pattern(number)
        is_its_turn = (index % (len(patterns) * lanes)).eq(number * lanes)
        return branch(is_its_turn, lambda: in_pattern(number), lambda: from_pattern(number + 1))

    return from_pattern(0)[0]


def load_window(window: Window, lanes: int, load: Callable[[Expr, int], Value]) -> Value:
    """Two loads that may overlap cover it, so nothing beyond its ends is read."""
    origin = next(iter(window.values()))
    places = {lane: (distance - origin).constant or 0 for lane, distance in window.items()}
    low, high = min(places.values()), max(places.values())
    if low == high:
        return load(origin, 1).splat(lanes)
    width = power_of_two_below(high - low + 1)
    second = high + 1 - width
    picks = [places.get(lane, low) for lane in range(lanes)]
    picks = [pick - low if pick < low + width else width + pick - second for pick in picks]
    return load(origin + low, width).shuffle(picks, load(origin + second, width))
