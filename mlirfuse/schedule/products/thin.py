"""Plans a thin product on the CPU: a reduction that reads its weights once for all its rows."""

import math
from dataclasses import replace

from mlirfuse.schedule.facts import AccessPattern, Sizes
from mlirfuse.schedule.plan import Choice, Plan
from mlirfuse.targets import CpuTarget
from mlirfuse.units import ceil_div, power_of_two_above, power_of_two_below

# With more rows, arithmetic is the limit, and packing the weights pays.
MOST_ROWS = 32
MOST_ROWS_ACROSS = 16  # if the weights lie along the columns, so that the sums are not in registers
# By the width of a register: how many may hold sums. The others hold the operands.
_ACCUMULATORS = {64: 24, 32: 12, 16: 8}
TALLEST_TILE = 8
MOST_STREAMS = 4  # of weights: more gain nothing from memory
LONGEST_STEP = 4  # vectors of each stream
FLOATS_IN_CACHE = 8192  # of the first level


def _weights(sizes: Sizes) -> AccessPattern:
    reads = (pattern for pattern in sizes.patterns if not pattern.facts.writes)
    return max(reads, key=sizes.traffic)


def _row_axes(sizes: Sizes) -> list[int]:
    """Those along which the weights stay the same."""
    strides = _weights(sizes).strides
    return [axis for axis in sizes.parallel if strides[axis] == 0]


def suits(sizes: Sizes) -> bool:
    """Whether the rows are few enough at these sizes."""
    most = MOST_ROWS if sizes.rows_are_contiguous else MOST_ROWS_ACROSS
    return sizes.facts.is_thin and sizes.count(_row_axes(sizes)) <= most


def jammed(plan: Plan, sizes: Sizes, target: CpuTarget) -> Choice:
    """`plan` is the one for any other reduction of these sizes."""
    rows = [axis for axis in _row_axes(sizes) if axis != plan.vector_axis]
    others = [axis for axis in plan.outer if axis not in rows]
    room = max(1, _ACCUMULATORS[target.vector_bytes] // sizes.facts.reductions)
    # Where the rows come from the second level of cache, a square tile needs the fewest loads.
    is_square = not plan.across and sizes.count([*rows, *sizes.reduced]) > FLOATS_IN_CACHE
    factors, height = [1] * len(sizes.parallel), min(room, TALLEST_TILE // (1 + is_square))
    for axis in rows:
        factors[axis] = _even_share(sizes, axis, height)
        height, room = height // factors[axis], room // factors[axis]
    if plan.across:
        sums = math.prod(factors) * sizes.facts.reductions
        width = min(
            power_of_two_below(FLOATS_IN_CACHE // 2 // sums),
            power_of_two_above(sizes.extents[others[-1]]),
        )
        plan = replace(plan, outer=(*others[:-1], *rows, others[-1]), jam=tuple(factors))
        plan = replace(plan, rows_per_tile=max(1, width // plan.vector))
        return Choice(plan, "a few rows share each line of the weights")
    if others:
        streams = min(room, MOST_STREAMS // sizes.facts.reductions, sizes.extents[others[-1]])
        factors[others[-1]] = power_of_two_below(streams)
        room //= factors[others[-1]]
    vector = min(target.vector_bytes // sizes.facts.widest, power_of_two_above(sizes.extents[-1]))
    unroll = power_of_two_below(min(room, LONGEST_STEP, sizes.extents[-1] // vector))
    plan = Plan((*others, *rows), plan.inner, vector=vector, unroll=unroll, levels=plan.levels)
    return Choice(replace(plan, jam=tuple(factors)), "a tile of dot products in registers")


def _even_share(sizes: Sizes, axis: int, most: int) -> int:
    """A dynamic extent gets a power of two, so that it needs few variants."""
    extent = max(1, sizes.extents[axis])
    share = ceil_div(extent, ceil_div(extent, most))
    return share if sizes.facts.axes[axis].bound.constant else min(most, power_of_two_above(share))
