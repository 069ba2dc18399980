"""Chooses the GPU plan of a reduction along contiguous rows: who owns a row, and its memory."""

from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu.grid import grid_of
from mlirfuse.schedule.gpu.threads import (
    BLOCK,
    BUSY_THREADS_PER_SM,
    FIXED_REGISTERS,
    LARGE_BLOCK,
    MOST_UNROLL,
    PARTIALS_REGISTERS,
    ROW_REGISTERS,
    SMALL_BLOCK,
    SMALL_KERNEL,
    STREAMING_REGISTERS,
    in_registers,
    most_unroll,
    registers_per_vector,
    steps_of,
    streamed,
    streaming_unroll,
    vector_bytes,
    vectorized,
    widened,
    with_block,
    with_registers,
)
from mlirfuse.schedule.plan import Choice, Plan, Promotion
from mlirfuse.schedule.size_class import anchor_of, gpu_size_class
from mlirfuse.targets import GpuTarget
from mlirfuse.units import (
    LINE,
    SECTOR,
    WARP,
    WIDEST_ACCESS,
    WORD,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
)

# Small blocks wait less at their barriers, but leave more column partials. That pays from this many
# rows for each multiprocessor.
ROWS_FOR_SMALL_BLOCKS = 96
# Resident blocks to try for a row that is cached in shared memory. With several, some load while
# others compute or store.
CACHING_BLOCKS, CACHING_BLOCKS_OF_SPLITS = (4, 2), (4, 2, 1)
# A block's share of a row is a whole number of tiles, so large ones would be partly empty.
CACHED_UNROLL = 2
# A thread's elements of a split row. More would spill, since it also loads the next row.
SHARED_ROW_ELEMENTS = 16
INTERLEAVED_ELEMENTS = 32


def choices(plan: Plan, sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    facts = sizes.facts
    yield from (_with_partials if facts.column_partials else _in_registers)(plan, sizes, target)
    plan = replace(plan, unroll=streaming_unroll(plan, sizes), online=facts.has_online_form)
    if _is_interleaved(sizes):
        unroll = min(MOST_UNROLL // 2, INTERLEAVED_ELEMENTS // plan.vector)
        tile_rows = min(WARP, power_of_two_above(sizes.count(sizes.parallel[-1:])))
        together = with_block(plan, BLOCK, BLOCK // tile_rows, unroll)
        together = with_registers(together, widened(STREAMING_REGISTERS, sizes))
        reason = "neighbouring rows share sectors, so a block takes many at once"
        yield Choice(streamed(together, sizes, target).plan, reason)
    if facts.online_sweeps > 1 and (choice := _in_shared_memory(plan, sizes, target)):
        yield choice
    fills_device = steps_of(plan, sizes)[0] * BLOCK >= target.sms * BUSY_THREADS_PER_SM
    plan = replace(plan, threads_per_row=BLOCK if fills_device else LARGE_BLOCK)
    registers = widened(STREAMING_REGISTERS, sizes)
    yield streamed(with_registers(plan, registers), sizes, target)


def _is_interleaved(sizes: Sizes) -> bool:
    """As the groups of a channels-last image are: a row lies in pieces, between its neighbours'."""
    anchor, piece = anchor_of(sizes, sizes.reduced[-1]), sizes.extents[-1]
    if anchor is None or not sizes.parallel or sizes.traffic(anchor) <= SMALL_KERNEL:
        return False
    has_neighbours = anchor.strides[sizes.parallel[-1]] == piece
    return has_neighbours and len(sizes.reduced) > 1 and piece * anchor.facts.itemsize < SECTOR


def _threads_per_row(plan: Plan, sizes: Sizes, unroll: int) -> int:
    """The fewest that hold a row, as long as neighbours cover a line together."""
    steps, width = steps_of(plan, sizes)[1], vector_bytes(plan, sizes)
    most = min(WARP // 2, ceil_div(steps, 2 if width > WORD else 3))
    neighbours = 1 if steps * width <= SECTOR else min(LINE // width, most)
    return max(power_of_two_below(neighbours), power_of_two_above(ceil_div(steps, unroll)))


def _in_registers(plan: Plan, sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    (rows, steps), busy = steps_of(plan, sizes), target.sms * BUSY_THREADS_PER_SM
    registers = widened(ROW_REGISTERS, sizes)
    most, wanted = most_unroll(plan, sizes, registers), streaming_unroll(plan, sizes)
    threads = _threads_per_row(plan, sizes, min(most, wanted + wanted // 4))
    if sizes.facts.online_sweeps > 1 and steps <= BLOCK * most:
        threads = min(threads, BLOCK)
    if threads > (BLOCK if rows >= target.sms else LARGE_BLOCK):
        return
    while rows * threads < busy and threads < min(steps, LARGE_BLOCK):
        threads *= 2
    plan = with_registers(in_registers(plan, SMALL_BLOCK, threads, steps), registers)
    yield Choice(plan, f"a row fits the registers of {threads} threads")


def _peeled(plan: Plan, sizes: Sizes, access: int) -> Plan:
    """Alignment peeling gives an odd row with column partials vectors of up to `access` bytes."""
    if plan.vector > 1 or len(plan.outer) > 1:
        return plan
    most = ceil_div(access, vector_bytes(plan, sizes))
    wider = vectorized(replace(plan, peeled=True), sizes, most)
    return wider if wider.vector > 1 else plan


def _split_with_partials(plan: Plan, sizes: Sizes) -> Iterator[Choice]:
    """Each alignment needs its own resident blocks, so the longest rows get narrower vectors."""
    for wide in dict.fromkeys([*(_peeled(plan, sizes, n * WORD) for n in (2, 1)), plan]):
        steps, block = steps_of(wide, sizes)[1], SMALL_BLOCK if wide.peeled else BLOCK
        most = min(most_unroll(wide, sizes, PARTIALS_REGISTERS), SHARED_ROW_ELEMENTS // wide.vector)
        held = in_registers(wide, block, block, ceil_div(steps, ceil_div(steps, block * most)))
        held = with_registers(replace(held, split=True), PARTIALS_REGISTERS)
        yield Choice(held, "a row and its column partials fit the registers of several blocks")


def _with_partials(plain: Plan, sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    """Blocks stay resident and take row after row, with their column partials in registers."""
    plan = _peeled(plain, sizes, WORD)  # wider vectors would spill
    (rows, steps), most = steps_of(plan, sizes), most_unroll(plan, sizes, PARTIALS_REGISTERS)
    threads = _threads_per_row(plan, sizes, most)
    if threads > LARGE_BLOCK:
        yield from _split_with_partials(plain, sizes)
        return
    if threads < BLOCK:  # the block may take several rows, and must mask those past the last
        most = most_unroll(plan, sizes, PARTIALS_REGISTERS - FIXED_REGISTERS)
        threads = _threads_per_row(plan, sizes, most)
    is_small = threads > WARP and rows >= target.sms * ROWS_FOR_SMALL_BLOCKS
    plan = in_registers(plan, SMALL_BLOCK if is_small else BLOCK, threads, steps)
    needed = 1.5 * FIXED_REGISTERS + plan.unroll * registers_per_vector(plan, sizes)
    is_light = needed <= STREAMING_REGISTERS and plan.unroll <= 2
    plan = with_registers(plan, STREAMING_REGISTERS if is_light else PARTIALS_REGISTERS)
    yield Choice(plan, f"a row and its column partials fit the registers of {threads} threads")


def _owners(plan: Plan, rows: int, target: GpuTarget) -> Iterator[Plan]:
    """The blocks that might share a row, the best first."""

    def sized(blocks: int) -> Plan:
        return replace(plan, threads_per_row=BUSY_THREADS_PER_SM // blocks, blocks=blocks)

    if rows >= target.sms:
        yield from map(sized, CACHING_BLOCKS)
    for block in map(sized, CACHING_BLOCKS_OF_SPLITS):
        for cluster in (1 << n for n in range(target.largest_cluster.bit_length())):
            if rows * cluster >= target.sms or cluster == target.largest_cluster:
                yield replace(block, cluster=cluster)
        yield replace(block, split=True)


def _in_shared_memory(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice | None:
    plan = replace(plan, promotion=Promotion.SHARED, unroll=min(plan.unroll, CACHED_UNROLL))
    for team in _owners(plan, steps_of(plan, sizes)[0], target):
        if team.cluster == 1 and not team.split and vector_bytes(team, sizes) < WIDEST_ACCESS:
            team = replace(team, online=False)  # merging such small tiles costs more than a sweep
        grid = grid_of(team, gpu_size_class(team, sizes), sizes, target)
        if not 0 < grid.tile_bytes <= grid.tile_room:
            continue
        if not team.split:
            owner = "a block" if team.cluster == 1 else f"a cluster of {team.cluster} blocks"
            return Choice(team, f"a row fits the shared memory of {owner}")
        if grid.splits <= target.sms * team.blocks:
            return Choice(team, "a row fits the shared memory of many blocks")
    return None
