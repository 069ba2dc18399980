"""The launch of a GPU plan at particular sizes: blocks, parts and shared memory."""

import math
from dataclasses import dataclass

from mlirfuse.schedule.facts import AccessFacts, KernelFacts, Sizes
from mlirfuse.schedule.plan import WARP, WORD, Plan, Promotion, ceil_div, padded
from mlirfuse.schedule.size_class import Edges, SizeClass
from mlirfuse.sizes import Kind
from mlirfuse.targets import GpuTarget

SHARED_RESERVED_PER_BLOCK = 1024  # the driver's
SMALLEST_ASYNC_COPY = 4
PRIVATE_SCRATCH = 512
# A part sweeps at least this many tiles, so that combining stays a small share of its time.
FEWEST_TILES_PER_PART = 2
# When rows alone fill much of a wave, this many waves of smaller blocks even out the last one.
WAVES = 4
# Totals across rows may take this share of the input, or `SMALL_WORKSPACE` bytes if that is more.
WORKSPACE_SHARE = 0.09
SMALL_WORKSPACE = 1 << 19


@dataclass(frozen=True)
class Grid:
    """Block `b` works on part `b % parts` of the row tiles `b // parts + k * row_groups`."""

    row_tiles: int
    row_groups: int
    splits: int
    tile_bytes: int  # of shared memory, for the operands that are stashed or staged
    counts: tuple[int, ...]  # of steps along each axis

    @property
    def blocks(self) -> int:
        return self.row_groups * self.splits


def waits_for_grid(plan: Plan, facts: KernelFacts) -> bool:
    """Whether the blocks of a row wait for each other, and so must all be resident."""
    sweeps = facts.online_sweeps if plan.online else facts.sweeps
    shared_result = sweeps > 1 or bool(facts.partials)
    return plan.split and bool(facts.reductions) and shared_result


def loops_over_rows(plan: Plan, facts: KernelFacts) -> bool:
    return bool(facts.column_totals) or waits_for_grid(plan, facts)


def stashed(plan: Plan, facts: KernelFacts, size_class: SizeClass) -> list[int]:
    """The accesses that wait in shared memory."""

    def fits(access: AccessFacts, alignment: int) -> bool:
        full = len(access.offset.of_kind(Kind.AXIS)) == len(facts.axes)
        wide = alignment == plan.vector and alignment * access.itemsize >= SMALLEST_ASYNC_COPY
        plain = access.buffer is not None and not access.writes and not access.conditional
        sweeps = access.online_sweeps if plan.online else access.sweeps
        return plain and full and wide and sweeps > 1

    pairs = enumerate(zip(facts.accesses, size_class.alignments, strict=True))
    return (
        [number for number, pair in pairs if fits(*pair)]
        if plan.promotion is Promotion.SHARED
        else []
    )


def staged(plan: Plan, facts: KernelFacts) -> list[int]:
    """The accesses that turn in shared memory: those that run across the vectors."""
    if not plan.staged:
        return []
    along, across = (plan.outer, plan.inner) if plan.across else (plan.inner, plan.outer)

    def crosses(access: AccessFacts) -> bool:
        plain = access.buffer is not None and not access.conditional
        step, other = (access.offset.stride(facts.axes[axes[-1]]) for axes in (along, across))
        return plain and other == 1 and step not in (0, 1)

    return [number for number, access in enumerate(facts.accesses) if crosses(access)]


def tile_box(plan: Plan) -> tuple[int, int]:
    """A block's tile: how many lines run along its vectors, and the elements of each."""
    rows, steps = plan.rows_per_tile, plan.threads_per_row * plan.unroll
    return (steps, rows * plan.vector) if plan.across else (rows, steps * plan.vector)


def staging_pitch(plan: Plan, itemsize: int) -> int:
    """The bytes from line to line, skewed so that a warp which crosses them uses many banks."""
    (lines, length), word = tile_box(plan), max(WORD, itemsize)
    skew = ceil_div(ceil_div(WARP, lines) * itemsize, word) | 1
    return (2 * ceil_div(length * itemsize, 2 * word) + skew) * word


def staging_bytes(plan: Plan, itemsize: int) -> int:
    return padded(tile_box(plan)[0] * staging_pitch(plan, itemsize))


def phases_of(plan: Plan, size_class: SizeClass) -> int:
    """Rows that are this far apart start at the same place in a vector."""
    return plan.vector if plan.peeled and size_class.edges is Edges.SHIFTED else 1


def totals_per_group(plan: Plan, size_class: SizeClass) -> int:
    """How many totals of each column a block leaves."""
    return min(plan.rows_per_tile, phases_of(plan, size_class))


def step_size(plan: Plan, edges: Edges, axis: int) -> tuple[int, int]:
    """The elements in a step along the axis, and how many more than its extent the steps cover."""
    if axis == plan.vector_axis:
        return plan.vector, plan.vector - 1 if edges is Edges.SHIFTED else 0
    return plan.unroll if plan.transposed and axis == plan.inner[-1] else 1, 0


def step_count(plan: Plan, edges: Edges, axis: int, extent: int) -> int:
    size, overhang = step_size(plan, edges, axis)
    return extent and ceil_div(extent + overhang, size)


def step_counts(plan: Plan, sizes: Sizes, edges: Edges) -> tuple[int, ...]:
    return tuple(step_count(plan, edges, *numbered) for numbered in enumerate(sizes.extents))


def steps_per_tile(plan: Plan) -> int:
    return plan.threads_per_row * (1 if plan.transposed else plan.unroll)


def tiles_per_row(plan: Plan, counts: tuple[int, ...]) -> int:
    return ceil_div(_product(counts, plan.inner), steps_per_tile(plan))


def _product(counts: tuple[int, ...], axes: tuple[int, ...]) -> int:
    return math.prod(counts[number] for number in axes)


@dataclass(frozen=True)
class Scratch:
    """A block's shared memory for combining, in bytes. Stashed or staged tiles follow it."""

    exchange: int  # where the blocks of a cluster leave their states
    private: int  # pieces that are used once, and so need no barrier before they are written
    reused: int

    @property
    def total(self) -> int:
        return self.exchange + self.private + self.reused


def scratch_of(plan: Plan, facts: KernelFacts) -> Scratch:
    if not facts.reductions and not facts.scans:
        return Scratch(0, 0, 0)
    columns = plan.rows_per_tile * (plan.vector if plan.across else 1)
    entries = columns * plan.threads_per_row if plan.across and plan.threads_per_row > 1 else WARP
    states = entries * facts.state_bytes * (plan.unroll if facts.scans else 1)
    totals = plan.threads * plan.vector * 8 if facts.column_totals and plan.rows_per_tile > 1 else 0
    exchange = columns * plan.cluster * facts.state_bytes if plan.cluster > 1 else 0
    # Each array starts at a multiple of 16 bytes.
    padding = 4 * facts.state_bytes * (plan.unroll if facts.scans else 1)
    reused = max(states, totals, WARP * 8) + padding
    return Scratch(padded(exchange and exchange + padding), PRIVATE_SCRATCH, padded(reused))


def tile_room(plan: Plan, facts: KernelFacts, target: GpuTarget) -> int:
    return target.shared // plan.blocks - SHARED_RESERVED_PER_BLOCK - scratch_of(plan, facts).total


def grid_of(plan: Plan, size_class: SizeClass, sizes: Sizes, target: GpuTarget) -> Grid:
    facts, counts = sizes.facts, step_counts(plan, sizes, size_class.edges)
    row_tiles, tiles = (
        ceil_div(_product(counts, plan.outer), plan.rows_per_tile),
        tiles_per_row(plan, counts),
    )
    point_bytes = sum(facts.accesses[n].itemsize for n in stashed(plan, facts, size_class))
    stash_bytes = point_bytes * plan.vector * plan.unroll * plan.threads
    resident = target.sms * plan.blocks

    if not plan.split:
        splits = plan.cluster
    elif plan.promotion is Promotion.REGISTERS:
        splits = tiles
    elif not facts.reductions:
        splits = min(tiles, WAVES * resident)
    else:
        splits = resident // max(1, row_tiles)
        if splits < 2 * WAVES and not waits_for_grid(plan, facts):
            splits = ceil_div(WAVES * resident, max(1, row_tiles))
        splits = min(splits, tiles // FEWEST_TILES_PER_PART)
        if stash_bytes:
            needed = ceil_div(tiles, max(1, tile_room(plan, facts, target) // stash_bytes))
            rounds = ceil_div(row_tiles, max(1, resident // max(1, needed)))
            splits = max(needed, min(tiles, resident // ceil_div(row_tiles, max(1, rounds))))
    splits = max(1, splits)

    row_groups = row_tiles
    if loops_over_rows(plan, facts):
        row_groups = min(row_tiles, max(1, resident // splits))
    if facts.column_totals:
        allowed = max(SMALL_WORKSPACE, WORKSPACE_SHARE * sizes.points * sizes.bytes_read_per_point)
        per_group = facts.column_totals * facts.widest * max(1, sizes.count(plan.inner))
        per_group *= totals_per_group(plan, size_class)
        row_groups = min(row_groups, max(1, int(allowed // per_group)))
    if row_groups < row_tiles:
        period = ceil_div(phases_of(plan, size_class), plan.rows_per_tile)
        row_groups = min(row_tiles, max(period, row_groups // period * period))
    turned = sum(staging_bytes(plan, facts.accesses[n].itemsize) for n in staged(plan, facts))
    return Grid(
        row_tiles, row_groups, splits, ceil_div(tiles, splits) * stash_bytes + turned, counts
    )


def reciprocal_of(divisor: int) -> int:
    """Lets a kernel divide 31-bit numbers by multiplying: a shift above a multiplier."""
    shift = (max(1, divisor) - 1).bit_length()
    return shift << 32 | ((1 << 32) * ((1 << shift) - max(1, divisor)) // max(1, divisor) + 1)
