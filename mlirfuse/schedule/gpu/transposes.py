"""Chooses the GPU plans that transpose a tile: for opposite layouts, and for narrow rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import AccessPattern, Sizes
from mlirfuse.schedule.gpu.threads import (
    BLOCK,
    LARGE_BLOCK,
    PARTIALS_REGISTERS,
    ROW_REGISTERS,
    SMALL_BLOCK,
    STREAMING_REGISTERS,
    in_registers,
    steps_of,
    streamed,
    vector_bytes,
    vectorized,
    widened,
    with_block,
    with_registers,
)
from mlirfuse.schedule.plan import Choice, Plan, Promotion
from mlirfuse.targets import GpuTarget
from mlirfuse.units import LINE, SECTOR, WARP, WIDEST_ACCESS, ceil_div, power_of_two_above

# A staged operand is loaded an element at a time. A thread has this many bytes of it in flight.
STAGED_BYTES = 64
# A thread's vectors of a row that it holds: the usual number, and the most before it spills.
HELD_VECTORS, MOST_HELD_VECTORS = 3, 8
# Rows in a block's tile, if they are held. A warp then loads whole sectors of two columns.
HELD_ROWS = 16
# Unaligned rows of fewer bytes are mostly edges.
NARROW_ROW = {"read": SECTOR // 2, "written": 2 * SECTOR}


_STAGED = "operands lie in opposite layouts, so tiles are transposed in shared memory"


def pointwise(sizes: Sizes, crossing: int) -> Iterator[Choice]:
    """The vectors follow the stores if they can: staged ones may write parts of sectors."""

    def side(along: int, across: int) -> Plan:
        others = tuple(number for number in sizes.parallel if number not in (along, across))
        plan = Plan((*others, along), (across,), across=True, split=True)
        return vectorized(replace(plan, promotion=Promotion.REGISTERS), sizes)

    last = sizes.parallel[-1]
    stages_stores = sizes.extents[last] < min(WARP, sizes.extents[crossing])
    plan = side(crossing, last) if stages_stores else side(last, crossing)
    length, threads = sizes.count(plan.outer[-1:]), LINE // WIDEST_ACCESS
    is_wide = vector_bytes(plan, sizes) == WIDEST_ACCESS and sizes.count(plan.inner) >= WARP
    if is_wide and -length % (threads * plan.vector) <= length // 8:  # few lanes are idle
        # Neighbouring blocks follow the vectors, which memory serves a little faster.
        outer, inner = plan.outer[:-1] + plan.inner, plan.outer[-1:]
        along = replace(plan, outer=outer, inner=inner, across=False, staged=True)
        yield Choice(with_block(along, LARGE_BLOCK, threads, unroll=1), _STAGED)
    extent, size = sizes.count(plan.inner), vector_bytes(plan, sizes) // plan.vector
    lines = ceil_div(extent, max(1, ceil_div(extent, min(2 * WARP, LINE // size))))
    threads = power_of_two_above(ceil_div(lines * plan.vector * max(2, size), STAGED_BYTES))
    plan = with_block(plan, BLOCK, threads, max(1, ceil_div(lines, threads)))
    yield Choice(replace(plan, staged=True), _STAGED)

    plan = side(last, crossing)
    depth = math.gcd(sizes.extents[crossing], max(plan.vector, 4))
    threads = min(16, power_of_two_above(sizes.extents[crossing] // depth))
    plan = replace(with_block(plan, BLOCK, threads, depth), transposed=True)
    yield Choice(plan, "operands lie in opposite layouts, so tiles are transposed in registers")


def reduction(sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    """Nothing, if plain vectors suit all operands."""
    streams = [w for w in sizes.streams if w.is_full and not w.facts.conditional]
    along = [pattern for pattern in streams if pattern.strides[sizes.reduced[-1]] == 1]
    across = [pattern for pattern in streams if 1 in pattern.strides[: sizes.facts.parallel_rank]]
    if along and across and across != along:
        yield from _crossing_rows(sizes, across[0], target)
    elif along and sizes.parallel and len(sizes.reduced) == 1 and not sizes.facts.partials:
        yield from _narrow_rows(sizes, along)


def _crossing_rows(sizes: Sizes, crossing: AccessPattern, target: GpuTarget) -> Iterator[Choice]:
    facts, axis = sizes.facts, crossing.strides.index(1)
    rows = (*(number for number in sizes.parallel if number != axis), axis)
    plan = vectorized(Plan(rows, sizes.reduced, staged=True), sizes)
    steps = steps_of(plan, sizes)[1]
    threads = power_of_two_above(ceil_div(steps, HELD_VECTORS))
    if threads * HELD_ROWS >= BLOCK:
        most = HELD_VECTORS - 1 if facts.column_partials else MOST_HELD_VECTORS
        threads = max(BLOCK // HELD_ROWS, power_of_two_above(ceil_div(steps, most)))
    shortest_run = SECTOR // 4 if facts.column_partials else SECTOR
    if BLOCK // threads * crossing.facts.itemsize >= shortest_run:
        held = in_registers(plan, BLOCK, threads, steps)
        is_light = held.unroll <= HELD_VECTORS and not facts.column_partials
        registers = ROW_REGISTERS if is_light and facts.widest <= 4 else PARTIALS_REGISTERS
        yield Choice(with_registers(held, registers), _STAGED)
    unroll = min(MOST_HELD_VECTORS, STAGED_BYTES // (plan.vector * crossing.facts.itemsize))
    plan = replace(with_block(plan, BLOCK, BLOCK // WARP, unroll), online=facts.has_online_form)
    plan = with_registers(plan, widened(STREAMING_REGISTERS, sizes))
    yield Choice(streamed(plan, sizes, target).plan, _STAGED)


def _narrow_rows(sizes: Sizes, streams: list[AccessPattern]) -> Iterator[Choice]:
    """Vectors lie across the rows, and the block moves their elements in the order of memory."""
    width, size = sizes.count(sizes.reduced), min(pattern.facts.itemsize for pattern in streams)
    narrow = NARROW_ROW["written" if any(pattern.facts.writes for pattern in streams) else "read"]
    if width % 2 and width * size < narrow:
        threads = power_of_two_above(ceil_div(width, MOST_HELD_VECTORS))
        vector = 4 if width * size < 16 else 2
        plan = Plan(sizes.parallel, sizes.reduced, across=True, vector=vector, staged=True)
        plan = in_registers(plan, SMALL_BLOCK, threads, width)
        reason = "the rows are narrow and unaligned, so tiles are transposed in shared memory"
        yield Choice(with_registers(plan, widened(ROW_REGISTERS, sizes)), reason)
