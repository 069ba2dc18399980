"""Chooses the GPU plans that turn a tile: for operands in opposite layouts, and for narrow rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes, Walk
from mlirfuse.schedule.gpu_threads import (
    BLOCK,
    LARGE_BLOCK,
    ROW_REGISTERS,
    SMALL_BLOCK,
    STREAMING_REGISTERS,
    TOTALS_REGISTERS,
    steps_of,
    streamed,
    vector_bytes,
    vectorized,
    widened,
    with_registers,
)
from mlirfuse.schedule.plan import (
    LINE,
    SECTOR,
    WARP,
    WIDEST_ACCESS,
    Choice,
    Keep,
    Plan,
    ceil_div,
    power_of_two_above,
)
from mlirfuse.targets import GpuTarget

# A staged operand is loaded an element at a time. A thread has this many bytes of it in flight.
STAGED_BYTES = 64
# A thread's vectors of a row that it holds: the usual number, and the most before it spills.
HELD_VECTORS, MOST_HELD_VECTORS = 3, 8
# Rows in a block's tile, if they are held. A warp then loads whole sectors of two columns.
HELD_ROWS = 16
# Unaligned rows of fewer bytes are mostly edges.
NARROW_ROW = {"read": SECTOR // 2, "written": 2 * SECTOR}


def pointwise(sizes: Sizes, crossing: int) -> Iterator[Choice]:
    """The vectors follow the stores if they can: staged ones may write parts of sectors."""

    def side(along: int, across: int) -> Plan:
        others = tuple(number for number in sizes.kept if number not in (along, across))
        plan = Plan((*others, along), (across,), across=True, split=True, keep=Keep.REGISTERS)
        return vectorized(plan, sizes)

    last = sizes.kept[-1]
    turns_stores = sizes.extents[last] < min(WARP, sizes.extents[crossing])
    plan = side(crossing, last) if turns_stores else side(last, crossing)
    reason = "operands lie in opposite layouts, so "
    length, lanes = sizes.count(plan.rows[-1:]), LINE // WIDEST_ACCESS
    if vector_bytes(plan, sizes) == WIDEST_ACCESS and sizes.count(plan.swept) >= WARP:
        # Neighbouring blocks follow the vectors, which memory serves a little faster.
        along = replace(plan, rows=plan.rows[:-1] + plan.swept, swept=plan.rows[-1:], across=False)
        if -length % (lanes * plan.vector) <= length // 8:
            along = replace(along, lanes=lanes, slots=LARGE_BLOCK // lanes, staged=True)
            yield Choice(along, reason + "a tile turns in shared memory")
    extent, size = sizes.count(plan.swept), vector_bytes(plan, sizes) // plan.vector
    lines = ceil_div(extent, max(1, ceil_div(extent, min(2 * WARP, LINE // size))))
    lanes = power_of_two_above(ceil_div(lines * plan.vector * max(2, size), STAGED_BYTES))
    plan = replace(plan, unroll=max(1, ceil_div(lines, lanes)), lanes=lanes, slots=BLOCK // lanes)
    yield Choice(replace(plan, staged=True), reason + "a tile turns in shared memory")

    plan = side(last, crossing)
    depth = math.gcd(sizes.extents[crossing], max(plan.vector, 4))
    lanes = min(16, power_of_two_above(sizes.extents[crossing] // depth))
    plan = replace(plan, unroll=depth, transposed=True, lanes=lanes, slots=BLOCK // lanes)
    yield Choice(plan, reason + "each thread transposes a tile in registers")


def reduction(sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    """Nothing, if plain vectors suit all operands."""
    streams = [w for w in sizes.streams if w.is_full and not w.facts.conditional]
    along = [walk for walk in streams if walk.strides[sizes.reduced[-1]] == 1]
    across = [walk for walk in streams if 1 in walk.strides[: sizes.facts.kept]]
    if along and across and across != along:
        yield from _crossing_rows(sizes, across[0], target)
    elif along and sizes.kept and len(sizes.reduced) == 1 and not sizes.facts.partials:
        yield from _narrow_rows(sizes, along)


def _crossing_rows(sizes: Sizes, crossing: Walk, target: GpuTarget) -> Iterator[Choice]:
    facts, axis = sizes.facts, crossing.strides.index(1)
    rows = (*(number for number in sizes.kept if number != axis), axis)
    plan = vectorized(Plan(rows, sizes.reduced, staged=True), sizes)
    steps = steps_of(plan, sizes)[1]
    lanes = power_of_two_above(ceil_div(steps, HELD_VECTORS))
    if lanes * HELD_ROWS >= BLOCK:
        most = HELD_VECTORS - 1 if facts.column_totals else MOST_HELD_VECTORS
        lanes = max(BLOCK // HELD_ROWS, power_of_two_above(ceil_div(steps, most)))
    held = replace(plan, unroll=ceil_div(steps, lanes), lanes=lanes, slots=BLOCK // lanes)
    reason = "operands lie in opposite layouts, so tiles turn in shared memory"
    if held.slots * crossing.facts.itemsize >= (SECTOR // 4 if facts.column_totals else SECTOR):
        is_light = held.unroll <= HELD_VECTORS and not facts.column_totals
        registers = ROW_REGISTERS if is_light and facts.widest <= 4 else TOTALS_REGISTERS
        yield Choice(with_registers(replace(held, keep=Keep.REGISTERS), registers), reason)
    unroll = min(MOST_HELD_VECTORS, STAGED_BYTES // (plan.vector * crossing.facts.itemsize))
    plan = replace(plan, unroll=unroll, lanes=BLOCK // WARP, slots=WARP)
    plan = replace(plan, online=facts.online_sweeps < facts.sweeps)
    plan = with_registers(plan, widened(STREAMING_REGISTERS, sizes))
    yield Choice(streamed(plan, sizes, target).plan, reason)


def _narrow_rows(sizes: Sizes, streams: list[Walk]) -> Iterator[Choice]:
    """Vectors lie across the rows, and the block moves their elements in the order of memory."""
    width, size = sizes.count(sizes.reduced), min(walk.facts.itemsize for walk in streams)
    narrow = NARROW_ROW["written" if any(walk.facts.writes for walk in streams) else "read"]
    if width % 2 and width * size < narrow:
        lanes = power_of_two_above(ceil_div(width, MOST_HELD_VECTORS))
        plan = Plan(sizes.kept, sizes.reduced, across=True, vector=4 if width * size < 16 else 2)
        plan = replace(plan, unroll=ceil_div(width, lanes), lanes=lanes, slots=SMALL_BLOCK // lanes)
        plan = replace(plan, staged=True, keep=Keep.REGISTERS)
        reason = "the rows are narrow and unaligned, so a tile of them turns in shared memory"
        yield Choice(with_registers(plan, widened(ROW_REGISTERS, sizes)), reason)
