"""What one GPU thread should take on: how wide a vector, how many of them, in how many registers.

The thresholds here and in the planners of rows and columns come from timings on an H100.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from mlirfuse.schedule.facts import AccessPattern, Sizes
from mlirfuse.schedule.gpu.grid import grid_of
from mlirfuse.schedule.loops import loops_of
from mlirfuse.schedule.plan import Choice, Plan, Promotion
from mlirfuse.schedule.size_class import alignment, anchor_of, gpu_size_class, may_shift
from mlirfuse.targets import GpuTarget
from mlirfuse.tiling import SMALL_STRIDES
from mlirfuse.units import SECTOR, WARP, WIDEST_ACCESS, WORD, ceil_div, power_of_two_below

MOST_LANES_IN_VECTOR = 8  # more would only cost registers
MOST_UNROLL = 16
SMALL_BLOCK, BLOCK, LARGE_BLOCK = 128, 256, 512
# Memory's latency times its bandwidth is some 32 KB a multiprocessor. Twice that keeps it busy.
BYTES_IN_FLIGHT_PER_THREAD = 64
BUSY_THREADS_PER_SM = 1024
REGISTERS_PER_SM = 1 << 16
# Register budgets of a thread. At 80, three quarters of the busy threads are resident, which loses
# nothing. A block with column partials prefetches its next row, so half of them are enough.
STREAMING_REGISTERS, ROW_REGISTERS, PARTIALS_REGISTERS = 64, 80, 128
# Addresses, indices and a row's own values.
FIXED_REGISTERS = 16
# An odd row with fewer vectors than this is mostly edges, whose elements are stored one by one.
SHORTEST_SHIFTED_ROW = {"read": 4, "written": 64}
# Below this many bytes a row is done before a second block could have reported back.
SHORTEST_SPLIT_ROW = 64 << 10
# Up to this many bytes, latency is all that counts, and each thread should load just once.
SMALL_KERNEL = 16 << 20


def vectorized(plan: Plan, sizes: Sizes, most: int = MOST_LANES_IN_VECTOR) -> Plan:
    """The widest operand takes one access. Two that each fill half a sector cost a third more."""
    axis = plan.vector_axis

    def along(patterns: Iterable[AccessPattern]) -> list[AccessPattern]:
        stored = (pattern for pattern in patterns if pattern.facts.buffer is not None)
        return [pattern for pattern in stored if axis is not None and pattern.strides[axis] == 1]

    patterns = along(sizes.streams) or (along(sizes.patterns) if sizes.reduced else [])
    if axis is None or not patterns:
        return plan
    lanes = min(most, WIDEST_ACCESS // max(pattern.facts.itemsize for pattern in patterns))
    for pattern in sizes.streams:  # a thread's run of elements with gaps stays within a sector
        if (step := pattern.strides[axis]) in SMALL_STRIDES and pattern.runs_along(axis):
            lanes = min(lanes, power_of_two_below(SECTOR // (step * pattern.facts.itemsize)))
    extent, anchor = sizes.extents[axis], anchor_of(sizes, axis)
    aligned = alignment(anchor, axis, lanes) if anchor else 0
    fitting = math.gcd(lanes, extent, aligned)
    shifts = anchor is not None and anchor.base_aligned and may_shift(plan, sizes)
    if plan.across or not (shifts or aligned == lanes):
        return replace(plan, vector=fitting)
    shortest = SHORTEST_SHIFTED_ROW["written" if any(w.facts.writes for w in patterns) else "read"]
    in_word = WORD // patterns[0].facts.itemsize if extent >= WARP // 2 else 1
    ragged = min(lanes, max(in_word, power_of_two_below(extent // shortest)))
    return replace(plan, vector=ragged if ragged > 2 * fitting or fitting == 1 else fitting)


def steps_of(plan: Plan, sizes: Sizes) -> tuple[int, int]:
    """The trip counts of the parallel loop and of a sweep, with a vector as one step."""
    rows, sweep = loops_of(plan, gpu_size_class(plan, sizes), on_gpu=True)
    return rows.step_count(sizes.extents, 1), sweep.step_count(sizes.extents, 1)


def vector_bytes(plan: Plan, sizes: Sizes) -> int:
    """Of the narrowest operand."""
    return plan.vector * min(pattern.facts.itemsize for pattern in sizes.streams)


def streaming_unroll(plan: Plan, sizes: Sizes) -> int:
    """The vectors that a thread loads at once to keep memory busy."""
    per_vector = max(2, sizes.bytes_read_per_point) * plan.vector
    return min(MOST_UNROLL, power_of_two_below(BYTES_IN_FLIGHT_PER_THREAD // per_vector))


def registers_per_vector(plan: Plan, sizes: Sizes) -> float:
    """Its loads, one value between sweeps, and its column partials. ptxas needs about as many."""
    loads = (pattern for pattern in sizes.patterns if pattern.is_full and not pattern.facts.writes)
    loaded = sum(max(1, plan.vector * pattern.facts.itemsize // 4) for pattern in loads)
    values = 1 + 1.25 * sizes.facts.column_partials
    return loaded + values * plan.vector * sizes.facts.widest / 4


def most_unroll(plan: Plan, sizes: Sizes, registers: int) -> int:
    """The vectors that so many registers hold."""
    fitting = (registers - FIXED_REGISTERS) / registers_per_vector(plan, sizes)
    return max(1, min(int(fitting), MOST_UNROLL))


def with_block(plan: Plan, block: int, threads: int, unroll: int) -> Plan:
    """Blocks of `block` threads, or of one row if its `threads` are more."""
    rows = max(1, block // threads)
    return replace(plan, threads_per_row=threads, rows_per_tile=rows, unroll=unroll)


def in_registers(plan: Plan, block: int, threads: int, steps: int) -> Plan:
    """The row's `threads` hold all of its `steps` in one tile."""
    plan = with_block(plan, block, threads, ceil_div(steps, threads))
    return replace(plan, promotion=Promotion.REGISTERS)


def with_registers(plan: Plan, registers: int) -> Plan:
    """As many blocks to a multiprocessor as leave each thread so many registers."""
    return replace(plan, blocks=max(1, REGISTERS_PER_SM // registers // plan.threads))


def widened(registers: int, sizes: Sizes) -> int:
    """A budget for 32-bit values, scaled to the kernel's own."""
    return registers * sizes.facts.widest // WORD


def streamed(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    """For rows that are read from memory in each sweep: whether blocks share them."""
    row_tiles = ceil_div(steps_of(plan, sizes)[0], plan.rows_per_tile)
    tile_bytes = sizes.points // row_tiles * max(1, sizes.bytes_read_per_point)
    resident = target.sms * plan.blocks
    few = row_tiles <= (resident // 2 if sizes.facts.online_sweeps > 1 else 2 * resident)
    if few and tile_bytes > SHORTEST_SPLIT_ROW * (1 if row_tiles < target.sms else 4):
        split = replace(plan, split=True)
        if grid_of(split, gpu_size_class(split, sizes), sizes, target).splits > 1:
            return Choice(split, "the rows are few and long, so blocks share them")
    return Choice(plan, "each block streams through its rows")
