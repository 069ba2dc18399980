"""Picks the sizes at which a range is tried."""

import itertools
import math
import random
from collections.abc import Sequence

from mlirfuse.runtime.artifact import SizeRange

# Planning a kernel takes about 0.1 ms, so this many samples cost less than compiling one variant.
MOST_SAMPLES = 400
# No tensor that fits in memory is longer.
LARGEST_SIZE = 1 << 32
_SMALLEST_GUESS = 2


def samples(ranges: Sequence[SizeRange]) -> list[tuple[int, ...]]:
    """The hints come first, and the others by their distance from those. None is empty."""
    axes, generator = list(map(_values, ranges)), random.Random(0)
    hints = tuple(axis[0] for axis in axes)
    if math.prod(map(len, axes)) <= MOST_SAMPLES:
        points = set(itertools.product(*axes))
    else:
        points = {(*hints[:n], v, *hints[n + 1 :]) for n, axis in enumerate(axes) for v in axis}
        corners = itertools.product(*((axis[0], min(axis), max(axis)) for axis in axes))
        points.update(itertools.islice(corners, MOST_SAMPLES // 4))
        points.update(tuple(map(generator.choice, axes)) for _ in range(MOST_SAMPLES // 2))

    def distance(point: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
        return math.dist(list(map(math.log2, point)), list(map(math.log2, hints))), point

    return sorted(points, key=distance)


def _values(size: SizeRange) -> list[int]:
    """The hint first. Beside each power of two stands an odd number, which no vector divides."""
    lowest = max(1, size.lowest)
    highest = max(lowest, size.highest or LARGEST_SIZE)
    hint = min(max(size.hint or _SMALLEST_GUESS, lowest), highest)
    powers = [1 << n for n in range(highest.bit_length())]
    values = [hint, hint + 1, lowest, highest, *powers, *(power + 1 for power in powers[::2])]
    return [value for value in dict.fromkeys(values) if lowest <= value <= highest]
