"""Chooses a GPU plan. Pointwise kernels and scans are planned here, reductions in other files."""

from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu import columns, rows, scatters, sorts, transposes
from mlirfuse.schedule.gpu.grid import waits_for_grid
from mlirfuse.schedule.gpu.threads import (
    BLOCK,
    BUSY_THREADS_PER_SM,
    LARGE_BLOCK,
    SMALL_BLOCK,
    STREAMING_REGISTERS,
    steps_of,
    streaming_unroll,
    vector_bytes,
    vectorized,
    with_block,
    with_registers,
)
from mlirfuse.schedule.plan import Choice, Plan, Promotion
from mlirfuse.schedule.products import gpu as tensor_cores
from mlirfuse.targets import GpuTarget
from mlirfuse.units import (
    LINE,
    SECTOR,
    WARP,
    WIDEST_ACCESS,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)

# With more elements to a thread, a pointwise kernel only loses occupancy. Of bytes it takes twice
# as many, or too few would be in flight.
POINTWISE_ELEMENTS = 16
# A kernel that only streams whole vectors is a little faster with fewer.
STREAMED_ELEMENTS = 8
# Each element that a thread gathers takes a register until it is used.
MOST_GATHERED = 32
# A block that looks back holds its tile until all earlier ones have loaded theirs. To cover that
# wait, a multiprocessor needs twice the usual bytes in flight.
LOOK_BACK_UNROLL = 2
# With no operand of more bytes, starting a kernel takes a good share of its time.
BRIEF_KERNEL = 16 << 20


def choices(sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    """The best first. A plan may need more shared memory than there is, or be illegal otherwise."""
    for choice in _preferred(sizes, target):
        plan = choice.plan
        fitting = min(plan.blocks, target.resident_blocks, target.threads // plan.threads)
        is_brief = sizes.facts.is_thin or max(map(sizes.traffic, sizes.patterns)) <= BRIEF_KERNEL
        is_alone = not waits_for_grid(plan, sizes.facts) and not (plan.split and sizes.facts.scans)
        plan = replace(plan, early=target.starts_early and is_brief and is_alone)
        for blocks in range(max(1, fitting), 0, -1) if plan.mma else (max(1, fitting), 1):
            yield replace(choice, plan=replace(plan, blocks=blocks))


def _preferred(sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    if sizes.facts.matrices and 0 not in sizes.extents:
        yield from tensor_cores.choices(sizes, target)
    if sizes.facts.nested_rank:
        yield Choice(general_plan(sizes, target), "its nested product does not suit tensor cores")
    elif sizes.facts.sorts:
        plan = sorts.in_one_tile(
            vectorized(Plan(sizes.parallel, sizes.reduced), sizes), sizes, target
        )
        yield Choice(plan, f"a row is sorted in the registers of {plan.threads_per_row} threads")
    elif sizes.facts.accumulates and not sizes.reduced:
        yield from scatters.choices(_pointwise(sizes, target).plan, sizes, target)
    elif not sizes.reduced:
        if sizes.crossing_axis is not None:
            yield from transposes.pointwise(sizes, sizes.crossing_axis)
        yield _pointwise(sizes, target)
    elif 0 in sizes.extents:
        yield Choice(general_plan(sizes, target), "the kernel is empty")
    else:
        plan = Plan(sizes.parallel, sizes.reduced, across=not sizes.rows_are_contiguous)
        plan = vectorized(plan, sizes)
        if sizes.facts.scans:
            yield _scan(plan, sizes, target)
            return
        yield from transposes.reduction(sizes, target)
        if plan.across:
            yield columns.choose(plan, sizes, target)
        else:
            yield from rows.choices(plan, sizes, target)


def general_plan(sizes: Sizes, target: GpuTarget) -> Plan:
    """A plan that is legal at every size."""
    if sizes.facts.sorts:  # whose rows have a static length
        return sorts.in_one_tile(Plan(sizes.parallel, sizes.reduced), sizes, target)
    plan = Plan(unroll=4, threads_per_row=BLOCK, blocks=2, split=True)
    if not sizes.reduced:
        return replace(plan, inner=sizes.parallel)
    plan = replace(plan, outer=sizes.parallel, inner=sizes.reduced)
    cannot_wait = waits_for_grid(plan, sizes.facts) and not target.cooperative
    return replace(plan, split=not (sizes.facts.scans or cannot_wait))


def _pointwise(sizes: Sizes, target: GpuTarget) -> Choice:
    plan = vectorized(Plan((), sizes.parallel, split=True, promotion=Promotion.REGISTERS), sizes)
    plan = replace(plan, threads_per_row=SMALL_BLOCK)
    waves = steps_of(plan, sizes)[1] // (target.sms * target.threads)
    are_bytes = all(pattern.facts.itemsize == 1 for pattern in sizes.streams)
    is_plain = not any(pattern.facts.conditional for pattern in sizes.patterns)
    is_whole = vector_bytes(plan, sizes) == WIDEST_ACCESS
    only_streams = is_plain and is_whole and not sizes.facts.costly_ops
    elements = STREAMED_ELEMENTS if only_streams else POINTWISE_ELEMENTS
    most = elements * (2 if are_bytes else 1) // max(2, plan.vector)
    unroll = streaming_unroll(plan, sizes)
    if sizes.facts.computes_indices and sizes.bytes_read_per_point:
        # Neighbours gather the same elements, so far less is in flight than the loads suggest.
        loads = sum(pattern.is_full and not pattern.facts.writes for pattern in sizes.patterns)
        unroll = max(unroll, power_of_two_below(MOST_GATHERED // (loads * plan.vector)))
    unroll = min(unroll, power_of_two_below(waves), most)
    return Choice(replace(plan, unroll=unroll), "pointwise: one tile to a block")


def _scan(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    facts, (scans, steps), width = sizes.facts, steps_of(plan, sizes), vector_bytes(plan, sizes)
    busy, unroll = target.sms * BUSY_THREADS_PER_SM, min(4, streaming_unroll(plan, sizes))
    if plan.across:
        # Each column of a vector is a scan of its own, so sharing one costs that many shuffles.
        is_cheap = plan.vector == 1 and scans < busy
        threads = power_of_two_below(busy // scans) * (2 if is_cheap else 1)
        threads = min(threads, BLOCK // ceil_div(SECTOR, width))
        unroll = unroll if threads <= 1 + is_cheap else 2
        threads = min(threads, power_of_two_above(steps))
    else:
        neighbours = min(LINE // width, WARP, steps)
        threads = min(BLOCK, power_of_two_above(max(neighbours, ceil_div(steps, unroll))))
    block = BLOCK if plan.across else SMALL_BLOCK
    plan = with_block(plan, block, threads, min(unroll, ceil_div(steps, threads)))
    is_light = facts.state_bytes <= 4 and not facts.reductions
    plan = with_registers(plan, STREAMING_REGISTERS * (1 if is_light else 2))
    tiles = ceil_div(steps, threads * plan.unroll)
    if tiles == 1:
        return Choice(replace(plan, promotion=Promotion.REGISTERS), "a row is one tile")
    if 2 * scans * threads < busy and tiles > 4 and threads > 1 and not facts.reductions:
        if is_light and not plan.across and scans * tiles * threads > LOOK_BACK_UNROLL * busy:
            unroll *= LOOK_BACK_UNROLL
            plan = replace(plan, unroll=unroll, threads_per_row=LARGE_BLOCK, blocks=2)
        reason = "the rows are few and long, so each block scans one tile and looks back"
        return Choice(replace(plan, split=True, promotion=Promotion.REGISTERS), reason)
    return Choice(plan, "each block scans its rows tile by tile")
