"""Chooses the GPU plan of a reduction whose vectors lie across its rows, as in a column sum."""

from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu.grid import WAVES
from mlirfuse.schedule.gpu.threads import (
    BLOCK,
    BUSY_THREADS_PER_SM,
    LARGE_BLOCK,
    PARTIALS_REGISTERS,
    ROW_REGISTERS,
    SMALL_BLOCK,
    SMALL_KERNEL,
    STREAMING_REGISTERS,
    in_registers,
    most_unroll,
    steps_of,
    streamed,
    streaming_unroll,
    vector_bytes,
    vectorized,
    widened,
    with_registers,
)
from mlirfuse.schedule.plan import Choice, Plan
from mlirfuse.targets import GpuTarget
from mlirfuse.units import LINE, SECTOR, WARP, ceil_div, power_of_two_above, power_of_two_below

# Between sweeps each column of a vector has values of its own, and those of 8 columns spill.
MOST_COLUMNS_WITH_STATE = 4
# A wider tile makes for longer runs in memory, but leaves more for its last block to combine.
FEWEST_TILES, WIDEST_TILE = 8, 4 * LINE
# Several waves of blocks keep memory busier than one, if each thread still loads this often.
FEWEST_ITERATIONS = 8


def choose(plan: Plan, sizes: Sizes, target: GpuTarget) -> Choice:
    if choice := _in_registers(plan, sizes):
        return choice
    facts = sizes.facts
    if facts.sweeps > 1:
        plan = vectorized(plan, sizes, MOST_COLUMNS_WITH_STATE)
    (columns, length), width = steps_of(plan, sizes), vector_bytes(plan, sizes)
    narrowest = LINE if facts.sweeps == 1 or _is_small(sizes) else 2 * LINE
    tile_rows = max(narrowest // width, min(WIDEST_TILE // width, columns // FEWEST_TILES))
    tile_rows = min(power_of_two_below(tile_rows), power_of_two_above(columns), 2 * WARP)
    if (neighbours := sizes.count(plan.outer[-1:]) // plan.vector) * width < 2 * SECTOR:
        tile_rows = min(tile_rows, power_of_two_above(neighbours))  # further columns lie far away
    unroll = min(streaming_unroll(plan, sizes), most_unroll(plan, sizes, STREAMING_REGISTERS + 8))
    plan = replace(plan, unroll=power_of_two_below(unroll), online=facts.has_online_form)

    # Blocks that wait for each other each gather all splits, so they had better be few and large.
    largest = BUSY_THREADS_PER_SM if facts.online_sweeps > 1 else LARGE_BLOCK
    one_wave = power_of_two_below(target.sms * BUSY_THREADS_PER_SM // columns)
    iterations = ceil_div(length, plan.unroll)
    several_waves = min(WAVES * one_wave, power_of_two_below(iterations // FEWEST_ITERATIONS))
    threads = max(one_wave, several_waves)
    threads = min(threads, power_of_two_above(iterations), largest // tile_rows)
    tile_rows = max(tile_rows, SMALL_BLOCK // threads)
    plan = replace(plan, threads_per_row=threads, rows_per_tile=tile_rows)
    has_many_sums = facts.sweeps == 1 and facts.state_bytes * plan.vector >= 2 * STREAMING_REGISTERS
    plan = with_registers(
        plan, PARTIALS_REGISTERS if has_many_sums else widened(STREAMING_REGISTERS, sizes)
    )
    if threads >= one_wave:
        return Choice(plan, "the columns are enough to fill the device")
    return streamed(plan, sizes, target)


def _is_small(sizes: Sizes) -> bool:
    return sizes.points * sizes.bytes_read_per_point <= SMALL_KERNEL


def _in_registers(plan: Plan, sizes: Sizes) -> Choice | None:
    facts, (columns, length) = sizes.facts, steps_of(plan, sizes)
    is_small = _is_small(sizes)
    run = (SECTOR if is_small else LINE) // vector_bytes(plan, sizes)
    neighbours = min(power_of_two_above(columns), max(1, run), WARP)
    threads = power_of_two_above(ceil_div(length, most_unroll(plan, sizes, STREAMING_REGISTERS)))
    if threads > 1 and (threads * neighbours > LARGE_BLOCK or not (is_small or facts.sweeps > 1)):
        return None
    plan = in_registers(plan, max(BLOCK, neighbours * threads), threads, length)
    plan = with_registers(plan, widened(ROW_REGISTERS, sizes))
    return Choice(plan, "a tile of columns fits a block's registers")
