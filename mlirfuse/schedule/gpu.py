"""Chooses a GPU plan. Pointwise kernels and scans are planned here, reductions next door."""

import math
from dataclasses import replace

from mlirfuse.schedule import gpu_columns, gpu_rows
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu_threads import (
    BLOCK,
    BUSY_THREADS_PER_SM,
    LARGE_BLOCK,
    SMALL_BLOCK,
    steps_of,
    streaming_unroll,
    vector_bytes,
    vectorized,
    with_registers,
)
from mlirfuse.schedule.plan import (
    LINE,
    SECTOR,
    WARP,
    Choice,
    Keep,
    Plan,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)
from mlirfuse.targets import GpuTarget

# With more elements to a thread, a pointwise kernel only loses occupancy.
POINTWISE_ELEMENTS = 16
# A block that looks back holds its tile until all earlier ones have loaded theirs. To cover that
# wait, a multiprocessor needs twice the usual bytes in flight.
LOOK_BACK_UNROLL = 2


def choose(sizes: Sizes, target: GpuTarget) -> Choice:
    if not sizes.reduced:
        return _pointwise(sizes, target)
    if 0 in sizes.extents:
        return Choice(general_plan(sizes), "the kernel is empty")
    plan = vectorized(Plan(sizes.kept, sizes.reduced, not sizes.rows_are_contiguous), sizes)
    if sizes.facts.scans:
        return _scan(plan, sizes, target)
    return (gpu_columns if plan.across else gpu_rows).choose(plan, sizes, target)


def general_plan(sizes: Sizes) -> Plan:
    """A plan that is legal at every size."""
    if not sizes.reduced:
        return Plan((), sizes.kept, unroll=4, lanes=BLOCK, blocks=2, split=True)
    split = not sizes.facts.scans
    return Plan(sizes.kept, sizes.reduced, unroll=4, lanes=BLOCK, blocks=2, split=split)


def _pointwise(sizes: Sizes, target: GpuTarget) -> Choice:
    axes, crossing = sizes.kept, sizes.crossing_axis
    if crossing is not None:
        plan = vectorized(Plan(tuple(n for n in axes if n != crossing), (crossing,), True), sizes)
        depth = math.gcd(sizes.extents[crossing], max(plan.vector, 4))
        lanes = min(16, power_of_two_above(sizes.extents[crossing] // depth))
        plan = replace(plan, unroll=depth, transposed=True, lanes=lanes, slots=BLOCK // lanes)
        reason = "operands lie in opposite layouts, so each thread transposes a tile in registers"
        return Choice(replace(plan, split=True, keep=Keep.REGISTERS), reason)
    plan = vectorized(Plan((), axes, lanes=SMALL_BLOCK, split=True, keep=Keep.REGISTERS), sizes)
    waves = steps_of(plan, sizes)[1] // (target.sms * target.threads)
    most = POINTWISE_ELEMENTS // max(2, plan.vector)
    unroll = min(streaming_unroll(plan, sizes), power_of_two_below(waves), most)
    return Choice(replace(plan, unroll=unroll), "pointwise: one tile to a block")


def _scan(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    facts, (rows, steps), width = sizes.facts, steps_of(plan, sizes), vector_bytes(plan, sizes)
    busy, unroll = target.sms * BUSY_THREADS_PER_SM, min(4, streaming_unroll(plan, sizes))
    if plan.across:
        # Each column of a vector is a scan of its own, so sharing one costs that many shuffles.
        lanes = min(power_of_two_below(busy // rows), BLOCK // ceil_div(SECTOR, width))
        lanes, unroll = min(lanes, power_of_two_above(steps)), unroll if lanes == 1 else 2
    else:
        neighbours = min(LINE // width, WARP, steps)
        lanes = min(BLOCK, power_of_two_above(max(neighbours, ceil_div(steps, unroll))))
    slots = (BLOCK if plan.across else max(lanes, SMALL_BLOCK)) // lanes
    plan = replace(plan, unroll=min(unroll, ceil_div(steps, lanes)), lanes=lanes, slots=slots)
    is_light = facts.state_bytes <= 4 and not facts.reductions
    plan = with_registers(plan, 64 if is_light else 128)
    tiles = ceil_div(steps, lanes * plan.unroll)
    if tiles == 1:
        return Choice(replace(plan, keep=Keep.REGISTERS), "a row is one tile")
    if 2 * rows * lanes < busy and tiles > 4 and lanes > 1 and not facts.reductions:
        if is_light and not plan.across and rows * tiles * lanes > LOOK_BACK_UNROLL * busy:
            plan = replace(plan, unroll=LOOK_BACK_UNROLL * unroll, lanes=LARGE_BLOCK, blocks=2)
        reason = "the rows are few and long, so each block scans one tile and looks back"
        return Choice(replace(plan, split=True, keep=Keep.REGISTERS), reason)
    return Choice(plan, "each block scans its rows tile by tile")
