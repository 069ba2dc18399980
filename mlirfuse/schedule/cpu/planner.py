"""Chooses a CPU plan, and how its work is distributed at particular sizes."""

import math
from dataclasses import replace

from mlirfuse.launch import GROUPS, SPLITS, THREADS
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.plan import Choice, Plan, Promotion
from mlirfuse.schedule.products import thin
from mlirfuse.schedule.size_class import alignment
from mlirfuse.targets import CpuTarget
from mlirfuse.tiling import BLOCKS_PER_LEVEL, Loop
from mlirfuse.units import CACHE_LINE, WORD, ceil_div, power_of_two_above, power_of_two_below

# The longest row whose costly values are cached: 1 MB each, which the last cache level holds.
LONGEST_CACHED_ROW = 1 << 18
# With vectors of a whole line, computing them again is the faster once they crowd a core's cache.
LONGEST_CACHED_WIDE_ROW = 1 << 16
# The accumulators for this many columns stay in the first-level cache.
WIDEST_COLUMN_TILE = 1024
# Narrower strips of a matrix defeat the prefetchers.
NARROWEST_COLUMN_TILE = 128
# A core gets a fifth more from memory through several streams than through one, if each runs on
# for this many bytes. With an odd number, they don't meet in the same sets of the cache.
STREAMS, SHORTEST_STREAM = 5, 16 << 10
ROWS_AT_ONCE = 8  # streams that the prefetchers follow with ease
# Waking the pool takes a few microseconds, which is about this many simple operations.
WORK_PER_THREAD = 1 << 16
SMALLEST_SPLIT = 1 << 14  # elements
# Several pieces of work for each core even out a number of threads that doesn't divide them.
PIECES_PER_CORE = 8
# The rows that share a partial result: enough to bound its memory, and few enough for accuracy.
FEWEST_ROWS_PER_GROUP, MOST_ROWS_PER_GROUP = 32, 256
# Beyond this many ops, one vector's arithmetic already fills the pipelines.
LONG_BODY = 48
# Nor would the addresses of several lines fit the registers, with more accesses to each.
MANY_ACCESSES = 16
# Up to this many, values that are widened to four registers each still fit.
LIGHT_BODY = 8
MOST_FOLDED_VECTORS, MOST_FOLDED_OPS = 16, 1024  # a longer unrolled row takes too long to compile
SHORTEST_STRIDED_ROW = 16  # a shorter one lies within a few cache lines either way
# Storing past the caches spares reading each line first: a fifth to a third of a norm's time.
SMALLEST_STREAMED_RESULT = 8 << 20
# But a kernel whose operands and results all fit the last cache level takes up to twice as long.
LAST_CACHE_LEVEL = 32 << 20


def choose(sizes: Sizes, target: CpuTarget) -> Choice:
    facts = sizes.facts
    vector = target.vector_bytes // facts.widest
    if facts.colliding:
        return _scatter(sizes, vector)
    if facts.sorts:
        return Choice(general_plan(sizes, target), "a thread sorts whole rows in its cache")
    if not sizes.reduced:
        choice = _pointwise(sizes, vector)
    elif sizes.rows_are_contiguous and _scans_rows_together(sizes, vector):
        plan = replace(_columns(sizes, vector, target).plan, rows_per_tile=2)
        choice = Choice(plan, "each lane scans a row, which takes one combine for each element")
    elif _runs_along_rows(sizes) and not _has_short_rows(sizes, vector):
        choice = _rows(sizes, vector, target)
    else:
        choice = _columns(sizes, vector, target)
    if facts.is_thin and sizes.reduced and facts.sweeps == 1:
        choice = thin.jammed(choice.plan, sizes, target)
    plan = replace(choice.plan, streaming=_should_stream(choice.plan, sizes, target))
    tiles, length = _row_tiles(plan, sizes), sizes.count(plan.inner)
    fits_cache = sizes.points // max(1, tiles) * sizes.bytes_read_per_point <= target.cache
    keeps_to_one_core = facts.scans or (facts.sweeps > 1 and fits_cache)
    few = tiles < target.cores * (1 if keeps_to_one_core else PIECES_PER_CORE)
    long = sizes.points >= 2 * SMALLEST_SPLIT * max(1, tiles) and length > 2 * plan.unroll
    if few and long and _may_split(sizes) and target.cores > 1:
        plan = replace(plan, split=True, promotion=Promotion.NOWHERE, online=facts.has_online_form)
        return Choice(plan, f"{choice.reason}; they are few, so threads share each")
    return Choice(plan, choice.reason)


def _should_stream(plan: Plan, sizes: Sizes, target: CpuTarget) -> bool:
    """Whether the results are too large to stay in cache, and lie in whole lines."""
    stores = [w for w in sizes.patterns if w.facts.writes and w.is_full and not w.facts.conditional]
    axis = plan.vector_axis
    aligned = axis is not None and all(
        alignment(w, axis, plan.vector) >= min(plan.vector, CACHE_LINE // w.facts.itemsize)
        for w in stores
    )
    # A line that is left half written for long goes to memory in pieces.
    if plan.across or plan.apart or sizes.facts.scans:
        aligned &= all(plan.vector * w.facts.itemsize >= CACHE_LINE for w in stores)
    written = sum(map(sizes.traffic, stores))
    touched = {w.facts.buffer: w.span * w.facts.itemsize for w in sizes.streams}
    overflows = sum(touched.values()) >= LAST_CACHE_LEVEL
    return (
        aligned
        and overflows
        and written >= max(SMALLEST_STREAMED_RESULT, 2 * target.cores * target.cache)
    )


def _may_split(sizes: Sizes) -> bool:
    facts = sizes.facts
    has_order = facts.colliding or facts.nested_scans or (facts.scans and facts.reductions)
    return not (facts.partials or facts.sorts or has_order)


def general_plan(sizes: Sizes, target: CpuTarget) -> Plan:
    """A plan that is legal at every size."""
    inner = sizes.reduced or sizes.parallel[-1:]
    rows = sizes.parallel if sizes.reduced else sizes.parallel[:-1]
    vector = target.vector_bytes // sizes.facts.widest if inner else 1
    return Plan(rows, inner, vector=vector, unroll=2, levels=3, split=_may_split(sizes))


def _runs_along_rows(sizes: Sizes) -> bool:
    """Memory does so with a small stride too, as in every other element of each row."""
    if sizes.rows_are_contiguous:
        return True
    steps = [(w.strides[sizes.reduced[-1]], w.strides[sizes.parallel[-1]]) for w in sizes.streams]
    is_near = (along and across and abs(along) < abs(across) for along, across in steps)
    return sizes.extents[-1] >= SHORTEST_STRIDED_ROW and all(is_near)


def _has_short_rows(sizes: Sizes, vector: int) -> bool:
    """Whether adding up a vector's lanes would cost more than the row itself."""
    if not sizes.parallel or sizes.facts.partials:
        return False
    many = sizes.extents[sizes.parallel[-1]] >= vector
    writes_rows = any(pattern.facts.writes and pattern.is_full for pattern in sizes.patterns)
    return many and sizes.count(sizes.reduced) <= vector // (4 if writes_rows else 2)


def _scans_rows_together(sizes: Sizes, vector: int) -> bool:
    """A scan along a vector combines once for each halving of its lanes."""
    many = bool(sizes.parallel) and sizes.extents[sizes.parallel[-1]] >= vector
    return sizes.facts.costly_scans and many and not sizes.facts.partials


def _widened(vector: int, sizes: Sizes, extent: int, *, lines: int) -> int:
    """A vector of several registers, whose instructions interleave and so hide their latency.

    It fills at most so many cache lines. Indices would only run out of registers, and so would
    scans, unless they take narrower operands to 64 bits.
    """
    facts = sizes.facts
    accumulates_wider = min(w.facts.itemsize for w in sizes.streams) <= WORD < facts.widest
    if facts.picks_indices or (facts.scans and not accumulates_wider):
        return vector
    lines = 1 if facts.scans else lines
    most = min(lines * CACHE_LINE // facts.widest, 4 * vector)
    return max(vector, min(most, power_of_two_below(extent // 4)))


def _tile(sizes: Sizes, register: int) -> tuple[int, int]:
    """The lanes of a vector along the last axis, and how many vectors to take at once."""
    facts, extent = sizes.facts, sizes.extents[-1]
    is_narrow = register * facts.widest < CACHE_LINE
    is_chained = facts.costly_ops and is_narrow and not facts.column_partials
    vector = _widened(register, sizes, extent, lines=2 if is_chained else 1)
    registers = 4 if facts.ops <= LONG_BODY else 2
    return vector, power_of_two_below(min(registers * register, extent) // vector)


def _levels(chain: int) -> int:
    levels = 1
    while chain > BLOCKS_PER_LEVEL ** (levels - 1) and levels < 4:
        levels += 1
    return levels


def levels_needed(plan: Plan, sizes: Sizes) -> int:
    """The fewest with which the plan's sums stay accurate."""
    if not sizes.reduced:
        return 1
    if plan.across:
        return _levels(ceil_div(sizes.count(sizes.reduced), plan.unroll * BLOCKS_PER_LEVEL))
    sweep = Loop(sizes.reduced, unroll=plan.unroll, vector=plan.vector)
    per_line = ceil_div(sizes.extents[-1], sweep.segment_length)
    return max(2, _levels(sizes.count(sizes.reduced[:-1]) * per_line))


def _pointwise(sizes: Sizes, vector: int) -> Choice:
    axes, crossing = sizes.parallel, sizes.crossing_axis
    if not axes:
        return Choice(Plan(), "one element")
    if crossing is not None and sizes.extents[-1] >= vector:
        depth = min(vector, power_of_two_below(sizes.extents[crossing]))
        rows = tuple(number for number in axes if number != crossing)
        plan = Plan(rows, (crossing,), across=True, vector=vector, unroll=depth, transposed=True)
        plan = replace(plan, rows_per_tile=NARROWEST_COLUMN_TILE // 2 // vector)
        reason = "operands lie in opposite layouts, so tiles are transposed in registers"
        return Choice(plan, reason)
    vector, unroll = _tile(sizes, _for_narrow_types(vector, sizes))
    plan = Plan(axes[:-1], axes[-1:], vector=vector, unroll=min(2, unroll))
    facts = sizes.facts
    vectors = (facts.axes[-1].bound.constant or 0) // vector if facts.computes_indices else 0
    if 2 < vectors <= min(MOST_FOLDED_VECTORS, MOST_FOLDED_OPS // max(1, facts.ops)):
        return Choice(replace(plan, unroll=vectors), "a row is unrolled, so its indices are known")
    return Choice(plan, "pointwise along rows")


def _scatter(sizes: Sizes, register: int) -> Choice:
    """Each element of the destination has one thread, which takes its values in their order."""
    axes, colliding = sizes.parallel, sizes.facts.colliding
    gathered = frozenset().union(*(w.facts.gathered for w in sizes.patterns if w.facts.writes))
    if axes[-1] not in gathered.union(colliding):
        vector, unroll = _tile(sizes, min(register, power_of_two_above(sizes.extents[-1])))
        plan = Plan(axes[:-1], axes[-1:], vector=vector, unroll=min(2, unroll))
        return Choice(plan, "a scatter of rows, each by the thread that owns its destination")
    rows = tuple(axis for axis in axes[:-1] if axis < colliding[0])
    vector = min(register, power_of_two_above(sizes.extents[-1]))
    plan = Plan(rows, axes[len(rows) :], vector=vector)
    return Choice(plan, "a scatter of elements, with one thread for those that may collide")


def _for_narrow_types(vector: int, sizes: Sizes) -> int:
    """Where there is little to compute, the lanes fill a register in memory's own type."""
    facts, patterns = sizes.facts, sizes.patterns
    is_plain = all(w.strides[-1] in (-1, 0, 1) and not w.facts.conditional for w in patterns)
    wide = vector * facts.widest // max(w.facts.itemsize for w in patterns)
    is_light = facts.ops <= LIGHT_BODY and not facts.costly_ops and facts.widest == 4
    return wide if is_plain and is_light and sizes.extents[-1] >= 4 * wide > 4 * vector else vector


def _rows(sizes: Sizes, vector: int, target: CpuTarget) -> Choice:
    choice = _sweep_of_rows(sizes, vector, target)
    return Choice(replace(choice.plan, levels=levels_needed(choice.plan, sizes)), choice.reason)


def _sweep_of_rows(sizes: Sizes, vector: int, target: CpuTarget) -> Choice:
    facts, length = sizes.facts, sizes.count(sizes.reduced)
    wide, unroll = _tile(sizes, vector)
    plan = Plan(sizes.parallel, sizes.reduced, vector=wide, unroll=unroll)
    is_quick = facts.has_online_form and target.vector_bytes == CACHE_LINE
    crowds = is_quick and length > LONGEST_CACHED_WIDE_ROW
    if facts.costly_repeats and length <= LONGEST_CACHED_ROW and not crowds:
        plan = replace(plan, promotion=Promotion.CACHE)
        return Choice(plan, "rows and their costly values stay in cache")
    overflows = crowds or length * sizes.bytes_read_per_point > target.cache
    is_long = sizes.extents[-1] >= 4 * ROWS_AT_ONCE * wide
    spares_work = is_long and facts.costly_ops and facts.online_sweeps + 2 <= facts.sweeps
    if facts.has_online_form and (overflows or spares_work):
        if is_long:  # states are merged once for each tile
            wide = _widened(vector, sizes, length, lines=1)
            plan = replace(plan, vector=wide, unroll=ROWS_AT_ONCE)
        return Choice(replace(plan, online=True), "one sweep does the work of several")
    if facts.sweeps == 1 and not facts.scans and (streams := _streams(sizes)) > 1:
        return Choice(replace(plan, unroll=streams, apart=True), "a thread reads several streams")
    return Choice(plan, "a thread sweeps whole rows")


def _streams(sizes: Sizes) -> int:
    """Into how many streams to cut each operand, where memory is the limit."""
    operands = [pattern for pattern in sizes.patterns if pattern.is_full]
    if not operands or sizes.facts.costly_ops:
        return 1
    line = sizes.extents[-1] * min(pattern.facts.itemsize for pattern in operands)
    return min(STREAMS // len(operands), line // SHORTEST_STREAM)


def _columns(sizes: Sizes, vector: int, target: CpuTarget) -> Choice:
    facts, length, register = sizes.facts, sizes.count(sizes.reduced), vector
    columns = sizes.extents[sizes.parallel[-1]]
    if not sizes.rows_are_contiguous:
        vector = _widened(register, sizes, 2 * columns, lines=1)
    width = min(WIDEST_COLUMN_TILE, max(vector, power_of_two_above(columns)))
    fitting = power_of_two_below(target.cache // 2 // max(1, length * sizes.bytes_read_per_point))
    in_cache = fitting >= min(width, NARROWEST_COLUMN_TILE)
    if facts.sweeps > 1 and in_cache:
        width = min(width, max(vector, fitting))
    online = facts.has_online_form and not in_cache
    most = ROWS_AT_ONCE if facts.ops <= LONG_BODY else ROWS_AT_ONCE // 2
    depth = 1 if len(sizes.patterns) > MANY_ACCESSES else min(most * register // vector, register)
    # Where a size may change, each distinction costs a compile, so only those that matter are made.
    width_varies, length_varies = (
        facts.axes[number].bound.constant is None for number in (sizes.parallel[-1], -1)
    )
    if width_varies:
        is_whole = width >= min(columns, WIDEST_COLUMN_TILE)
        width = WIDEST_COLUMN_TILE if is_whole else NARROWEST_COLUMN_TILE
    if sizes.rows_are_contiguous or not length_varies:
        depth = min(depth, power_of_two_below(sizes.extents[-1]))
    plan = Plan(sizes.parallel, sizes.reduced, across=True, vector=vector, unroll=depth)
    plan = replace(plan, transposed=sizes.rows_are_contiguous, rows_per_tile=width // vector)
    plan = replace(plan, online=online, levels=max(levels_needed(plan, sizes), 1 + length_varies))
    return Choice(plan, f"vectors lie across the rows, in tiles of {width}")


def _row_tiles(plan: Plan, sizes: Sizes) -> int:
    steps = dict(enumerate(plan.jam))
    if plan.across:
        steps[plan.outer[-1]] = plan.rows_per_tile * plan.vector
    return math.prod(ceil_div(sizes.extents[axis], steps.get(axis, 1)) for axis in plan.outer)


def planned_numbers(plan: Plan, sizes: Sizes, target: CpuTarget) -> dict[str, int]:
    """The splits of a row, the groups of row tiles, and the most threads that have enough work."""
    tiles, pieces = _row_tiles(plan, sizes), PIECES_PER_CORE * target.cores
    splits, groups = 1, tiles
    if plan.split:
        by_size = sizes.points // max(1, tiles) // SMALLEST_SPLIT
        most = power_of_two_below(min(by_size, sizes.count(plan.inner) // 32))
        splits = min(most, power_of_two_above(ceil_div(pieces, max(1, tiles))))
    if sizes.facts.partials:
        most = tiles // FEWEST_ROWS_PER_GROUP if sizes.facts.column_partials else tiles
        groups = max(1, min(pieces, max(most, min(tiles, 2))), tiles // MOST_ROWS_PER_GROUP)
    work = sizes.points * (1 + sizes.facts.ops // 8)
    threads = max(1, min(groups * splits, work // WORK_PER_THREAD))
    return {SPLITS: splits, GROUPS: groups, THREADS: threads}
