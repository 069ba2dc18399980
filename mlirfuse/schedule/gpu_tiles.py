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
    TOTALS_REGISTERS,
    most_unroll,
    steps_of,
    streamed,
    vector_bytes,
    vectorized,
    with_registers,
)
from mlirfuse.schedule.plan import (
    SECTOR,
    WARP,
    WIDEST_ACCESS,
    Choice,
    Keep,
    Plan,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)
from mlirfuse.targets import GpuTarget

# A staged operand is loaded an element at a time, so a thread needs this many in flight.
STAGED_ELEMENTS = 16
# Rows in a block's tile. A warp then loads whole sectors of two columns.
STAGED_ROWS = 16
# Unaligned rows of fewer bytes are mostly edges.
NARROW_ROW = {"read": SECTOR // 2, "written": 2 * SECTOR}


def pointwise(sizes: Sizes, crossing: int) -> Iterator[Choice]:
    """The vectors follow the side that has the wider ones, and the other side is staged."""

    def side(along: int, across: int) -> Plan:
        others = tuple(number for number in sizes.kept if number not in (along, across))
        plan = Plan((*others, along), (across,), across=True, split=True, keep=Keep.REGISTERS)
        return vectorized(plan, sizes)

    def merit(plan: Plan) -> tuple[int, int, int]:
        axis = plan.rows[-1]
        return min(sizes.extents[axis], WARP), plan.vector, sizes.contiguous_traffic(axis)

    last = sizes.kept[-1]
    plan = max(side(last, crossing), side(crossing, last), key=merit)
    extent = sizes.count(plan.swept)
    lines = ceil_div(extent, max(1, ceil_div(extent, WARP)))
    lanes = power_of_two_above(ceil_div(lines * plan.vector, STAGED_ELEMENTS))
    lanes = 1 if lines * plan.vector <= 2 * STAGED_ELEMENTS and lines < WARP // 2 else lanes
    plan = replace(plan, unroll=max(1, ceil_div(lines, lanes)), lanes=lanes, slots=BLOCK // lanes)
    reason = "operands lie in opposite layouts, so "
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
    steps, wanted = steps_of(plan, sizes)[1], ceil_div(STAGED_ELEMENTS, plan.vector)
    registers = TOTALS_REGISTERS if facts.column_totals else ROW_REGISTERS * facts.widest // 4
    lanes = min(power_of_two_above(ceil_div(steps, wanted)), BLOCK // STAGED_ROWS)
    lanes = max(lanes, power_of_two_above(ceil_div(steps, most_unroll(plan, sizes, registers))))
    slots = min(max(STAGED_ROWS, BLOCK // lanes), LARGE_BLOCK // lanes)
    reason = "operands lie in opposite layouts, so tiles turn in shared memory"
    if slots * crossing.facts.itemsize >= WIDEST_ACCESS:
        held = replace(plan, unroll=ceil_div(steps, lanes), lanes=lanes, slots=slots)
        yield Choice(with_registers(replace(held, keep=Keep.REGISTERS), registers), reason)
    plan = replace(plan, unroll=wanted, lanes=BLOCK // STAGED_ROWS, slots=STAGED_ROWS)
    plan = replace(plan, online=facts.online_sweeps < facts.sweeps)
    yield Choice(streamed(with_registers(plan, 16 * facts.widest), sizes, target).plan, reason)


def _narrow_rows(sizes: Sizes, streams: list[Walk]) -> Iterator[Choice]:
    """A thread takes whole rows, and the block moves their elements in the order of memory."""
    plain = vectorized(Plan(sizes.kept, sizes.reduced), sizes)
    width, size = sizes.count(sizes.reduced), min(walk.facts.itemsize for walk in streams)
    narrow = NARROW_ROW["written" if any(walk.facts.writes for walk in streams) else "read"]
    is_aligned = width % plain.vector == 0 and vector_bytes(plain, sizes) >= WIDEST_ACCESS // 2
    if width * size < narrow and not is_aligned:
        vector = min(4, power_of_two_below(2 * STAGED_ELEMENTS // width))
        plan = Plan(sizes.kept, sizes.reduced, True, vector, unroll=width, slots=SMALL_BLOCK)
        plan = replace(plan, staged=True, keep=Keep.REGISTERS)
        reason = "the rows are narrow and unaligned, so a tile of them turns in shared memory"
        yield Choice(with_registers(plan, ROW_REGISTERS * sizes.facts.widest // 4), reason)
