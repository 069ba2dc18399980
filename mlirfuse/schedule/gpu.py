"""Chooses a GPU plan. Thresholds come from measurements on an H100."""

import math
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu_grid import grid_of, stash_room, step_counts
from mlirfuse.schedule.plan import (
    WARP,
    Choice,
    Keep,
    Plan,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)
from mlirfuse.schedule.size_class import alignment, anchor_of, gpu_size_class, may_shift
from mlirfuse.targets import GpuTarget

WIDEST_ACCESS = 16  # bytes
MOST_LANES_IN_VECTOR = 8  # more would only cost registers
# Memory's latency times its bandwidth is some 32 KB a multiprocessor. Twice that keeps it busy.
BYTES_IN_FLIGHT_PER_THREAD = 64
BUSY_THREADS_PER_SM = 1024  # leaves each thread 64 registers
# Elements of a row that a thread holds in registers, over all of its operands.
REGISTER_ELEMENTS = 32
MOST_UNROLL = 8
SMALL_BLOCK, BLOCK, LARGE_BLOCK = 128, 256, 512
# Neighbouring threads cover at least a 128-byte line.
FEWEST_NEIGHBOURS = 8
# With four blocks to a multiprocessor, some load while others compute or store.
STASHING_BLOCKS = (4, 2, 1)
# Below this many bytes a row is done before a second block could have reported back.
SHORTEST_SPLIT_ROW = 64 << 10
# An odd row shorter than this many vectors is mostly edges, and narrow accesses are better.
SHORTEST_SHIFTED_ROW = 4


def choose(sizes: Sizes, target: GpuTarget) -> Choice:
    if not sizes.reduced:
        return _pointwise(sizes, target)
    if 0 in sizes.extents:
        return Choice(general_plan(sizes), "the kernel is empty")
    across = not sizes.rows_are_contiguous
    plan = _vectorized(Plan(sizes.kept, sizes.reduced, across), sizes)
    if sizes.facts.scans:
        return _scan(plan, sizes, target)
    return _columns(plan, sizes, target) if across else _rows(plan, sizes, target)


def general_plan(sizes: Sizes) -> Plan:
    """A plan that is legal at every size."""
    if not sizes.reduced:
        return Plan((), sizes.kept, unroll=4, lanes=BLOCK, blocks=2, split=True)
    split = not sizes.facts.scans
    return Plan(sizes.kept, sizes.reduced, unroll=4, lanes=BLOCK, blocks=2, split=split)


def _vectorized(plan: Plan, sizes: Sizes) -> Plan:
    axis = plan.vector_axis
    if axis is None:
        return plan
    itemsizes = [walk.facts.itemsize for walk in sizes.streams if walk.strides[axis] == 1]
    if not itemsizes:
        return plan
    lanes = min(WIDEST_ACCESS // min(itemsizes), 2 * WIDEST_ACCESS // max(itemsizes))
    lanes, extent, anchor = (
        min(lanes, MOST_LANES_IN_VECTOR),
        sizes.extents[axis],
        anchor_of(sizes, axis),
    )
    fitting = math.gcd(lanes, extent, alignment(anchor, axis, lanes) if anchor else 0)
    aligned = anchor is not None and alignment(anchor, axis, lanes) == lanes
    shifts = anchor is not None and anchor.base_aligned and may_shift(plan, sizes)
    ragged = (aligned or shifts) and not plan.across and extent >= SHORTEST_SHIFTED_ROW * lanes
    return replace(plan, vector=lanes if ragged and 2 * fitting < lanes + 1 else fitting)


def _steps(plan: Plan, sizes: Sizes) -> tuple[int, int]:
    """The number of rows and of swept steps, with a vector as one."""
    counts = step_counts(plan, sizes, gpu_size_class(plan, sizes).edges)
    return math.prod(counts[n] for n in plan.rows), math.prod(counts[n] for n in plan.swept)


def _streaming_unroll(plan: Plan, sizes: Sizes) -> int:
    per_vector = max(2, sizes.bytes_read_per_point) * plan.vector
    most = min(MOST_UNROLL * (2 if plan.vector == 1 else 1), REGISTER_ELEMENTS // plan.vector)
    return min(most, power_of_two_below(BYTES_IN_FLIGHT_PER_THREAD // per_vector))


def _register_unroll(plan: Plan, sizes: Sizes) -> int:
    """The most vectors of a row that a thread should hold."""
    held = sum(w.is_full and not w.facts.writes for w in sizes.walks) + sizes.facts.column_totals
    elements = REGISTER_ELEMENTS * 4 // sizes.facts.widest // (1 if held <= 2 else 2)
    return max(1, min(elements // plan.vector, 2 * MOST_UNROLL))


def _resident(threads: int, sizes: Sizes) -> int:
    heavy = sizes.facts.column_totals or sizes.facts.widest > 4
    return max(1, BUSY_THREADS_PER_SM // (2 if heavy else 1) // threads)


def _pointwise(sizes: Sizes, target: GpuTarget) -> Choice:
    axes, crossing = sizes.kept, sizes.crossing_axis
    if crossing is not None:
        plan = _vectorized(Plan(tuple(n for n in axes if n != crossing), (crossing,), True), sizes)
        depth = math.gcd(sizes.extents[crossing], max(plan.vector, 4))
        lanes = min(16, power_of_two_above(sizes.extents[crossing] // depth))
        plan = replace(plan, unroll=depth, transposed=True, lanes=lanes, slots=BLOCK // lanes)
        reason = "operands lie in opposite layouts, so each thread transposes a tile in registers"
        return Choice(replace(plan, split=True, keep=Keep.REGISTERS), reason)
    plan = _vectorized(Plan((), axes, lanes=SMALL_BLOCK, split=True, keep=Keep.REGISTERS), sizes)
    busy = target.sms * target.threads
    unroll = min(_streaming_unroll(plan, sizes), power_of_two_below(_steps(plan, sizes)[1] // busy))
    unroll = min(unroll, max(2, 8 // plan.vector))
    return Choice(replace(plan, unroll=unroll), "pointwise: one tile to a block")


def _with_lanes(plan: Plan, lanes: int, sizes: Sizes) -> Plan:
    threads = max(lanes, BLOCK if sizes.facts.column_totals else SMALL_BLOCK)
    return replace(plan, lanes=lanes, slots=threads // lanes, blocks=_resident(threads, sizes))


def _rows(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    facts, (rows, steps) = sizes.facts, _steps(plan, sizes)
    busy = target.sms * BUSY_THREADS_PER_SM
    needs_row = facts.online_sweeps > 1 or facts.column_totals
    held = (
        _register_unroll(plan, sizes)
        if facts.sweeps > 1 or needs_row
        else _streaming_unroll(plan, sizes)
    )
    lanes = power_of_two_above(ceil_div(steps, held))
    lanes = max(lanes, min(FEWEST_NEIGHBOURS, power_of_two_below(steps // 2)))
    if lanes <= (LARGE_BLOCK if needs_row else BLOCK):
        while rows * lanes < busy and lanes < min(steps, LARGE_BLOCK):
            lanes *= 2
        plan = replace(_with_lanes(plan, lanes, sizes), unroll=ceil_div(steps, lanes))
        return Choice(
            replace(plan, keep=Keep.REGISTERS), f"a row fits the registers of {lanes} threads"
        )
    cluster = lanes // LARGE_BLOCK
    if facts.column_totals and cluster <= target.largest_cluster:
        plan = replace(_with_lanes(plan, LARGE_BLOCK, sizes), cluster=cluster, keep=Keep.REGISTERS)
        reason = "a row and its columns' totals fit the registers of a cluster"
        return Choice(replace(plan, unroll=ceil_div(steps, lanes)), reason)

    plan = replace(
        plan, unroll=_streaming_unroll(plan, sizes), online=facts.online_sweeps < facts.sweeps
    )
    if facts.online_sweeps > 1 and (choice := _in_shared_memory(plan, sizes, target)):
        return choice
    return _streamed(
        _with_lanes(plan, BLOCK if rows * BLOCK >= busy else LARGE_BLOCK, sizes), sizes, target
    )


def _in_shared_memory(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice | None:
    """The smallest team of blocks whose shared memory holds a row."""
    plan, rows = replace(plan, keep=Keep.SHARED), _steps(plan, sizes)[0]
    clusters = [1 << n for n in range(target.largest_cluster.bit_length())]
    for blocks in STASHING_BLOCKS:
        threads = BUSY_THREADS_PER_SM // blocks
        sized = replace(plan, lanes=threads, blocks=blocks)
        teams = [replace(sized, cluster=cluster) for cluster in clusters]
        for team in [*teams, replace(sized, split=True)]:
            grid = grid_of(team, gpu_size_class(team, sizes), sizes, target)
            if not 0 < grid.stash_bytes <= stash_room(team, sizes.facts, target):
                continue
            if team.split and grid.parts <= target.sms * blocks:
                return Choice(team, "a row fits the shared memory of many blocks")
            if not team.split and (rows * team.cluster >= target.sms or team is teams[-1]):
                owner = "a block" if team.cluster == 1 else f"a cluster of {team.cluster} blocks"
                return Choice(team, f"a row fits the shared memory of {owner}")
    return None


def _streamed(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    row_tiles = ceil_div(_steps(plan, sizes)[0], plan.slots)
    tile_bytes = sizes.points // row_tiles * max(1, sizes.bytes_read_per_point)
    resident = target.sms * plan.blocks
    few = row_tiles <= (resident // 2 if sizes.facts.online_sweeps > 1 else 2 * resident)
    if few and tile_bytes > SHORTEST_SPLIT_ROW * (1 if row_tiles < target.sms else 4):
        return Choice(replace(plan, split=True), "the rows are few and long, so blocks share them")
    return Choice(plan, "each block streams through its rows")


def _columns(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    facts, (columns, length) = sizes.facts, _steps(plan, sizes)
    busy = target.sms * target.threads
    neighbours = min(power_of_two_above(columns), max(FEWEST_NEIGHBOURS, WARP // plan.vector))

    def team(lanes: int) -> Plan:
        threads = max(BLOCK, lanes * neighbours)
        return replace(plan, lanes=lanes, slots=threads // lanes, blocks=_resident(threads, sizes))

    held = _register_unroll(plan, sizes) if facts.sweeps > 1 else _streaming_unroll(plan, sizes)
    lanes = power_of_two_above(ceil_div(length, held))
    if lanes == 1 or (facts.sweeps > 1 and lanes * neighbours <= LARGE_BLOCK):
        plan = replace(team(lanes), unroll=ceil_div(length, lanes), keep=Keep.REGISTERS)
        return Choice(plan, "a tile of columns fits a block's registers")
    plan = replace(
        plan, unroll=_streaming_unroll(plan, sizes), online=facts.online_sweeps < facts.sweeps
    )
    lanes = min(
        power_of_two_above(ceil_div(busy, columns)),
        power_of_two_above(ceil_div(length, plan.unroll)),
        LARGE_BLOCK // neighbours,
    )
    return _streamed(team(lanes), sizes, target)


def _scan(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    rows, steps = _steps(plan, sizes)
    busy, unroll = target.sms * BUSY_THREADS_PER_SM, min(4, _streaming_unroll(plan, sizes))
    if plan.across:
        neighbours = min(power_of_two_above(rows), WARP)
        lanes = 1 if rows >= busy // 2 else min(BLOCK // neighbours, power_of_two_above(steps))
    else:
        lanes = min(BLOCK, power_of_two_above(ceil_div(steps, unroll)))
        lanes = max(lanes, min(FEWEST_NEIGHBOURS, power_of_two_above(steps)))
    threads = BLOCK if plan.across else max(lanes, SMALL_BLOCK)
    unroll = min(unroll, ceil_div(steps, lanes))
    plan = replace(plan, unroll=unroll, lanes=lanes, slots=threads // lanes, blocks=2)
    tiles = ceil_div(steps, lanes * unroll)
    if tiles == 1:
        return Choice(replace(plan, keep=Keep.REGISTERS), "a row is one tile")
    if rows * lanes < busy and tiles > 4 and lanes > 1 and not sizes.facts.reductions:
        reason = "the rows are few and long, so each block scans one tile and looks back"
        return Choice(replace(plan, split=True, keep=Keep.REGISTERS), reason)
    return Choice(plan, "each block scans its rows tile by tile")
