"""The grid of a GPU plan at particular sizes: groups of rows, splits and shared memory."""

from dataclasses import dataclass

from mlirfuse.schedule.facts import KernelFacts, Sizes
from mlirfuse.schedule.gpu import shared_memory
from mlirfuse.schedule.loops import loops_of
from mlirfuse.schedule.plan import Plan, Promotion
from mlirfuse.schedule.size_class import SizeClass
from mlirfuse.targets import GpuTarget
from mlirfuse.units import ceil_div, padded

SHARED_RESERVED_PER_BLOCK = 1024  # the driver's
# A split sweeps at least this many tiles, so that combining stays a small share of its time.
FEWEST_TILES_PER_SPLIT = 2
# When rows alone fill much of a wave, this many waves of smaller blocks even out the last one.
WAVES = 4
# Column partials may take this share of the input, or `SMALL_WORKSPACE` bytes if that is more.
WORKSPACE_SHARE = 0.09
SMALL_WORKSPACE = 1 << 19


@dataclass(frozen=True)
class Grid:
    """Block `b` works on split `b % splits` of the row tiles `b // splits + k * row_groups`."""

    row_groups: int
    splits: int
    tiles_per_row: int
    tile_bytes: (
        int  # of shared memory, for the operands that are cached or transposed, and private copies
    )
    tile_room: int  # what a block has for them

    @property
    def blocks(self) -> int:
        return self.row_groups * self.splits


def waits_for_grid(plan: Plan, facts: KernelFacts) -> bool:
    """Whether the blocks of a row wait for each other, and so must all be resident."""
    sweeps = facts.online_sweeps if plan.online else facts.sweeps
    shared_result = sweeps > 1 or bool(facts.partials)
    return plan.split and bool(facts.reductions) and shared_result


def has_private_copies(plan: Plan, facts: KernelFacts) -> bool:
    """Whether each block scatters to shared memory first."""
    return plan.promotion is Promotion.SHARED and facts.accumulates and not facts.scans


def _cached_bytes(plan: Plan, facts: KernelFacts, size_class: SizeClass) -> int:
    """Of one tile of the operands that are cached in shared memory."""
    total, rank = 0, len(facts.axes)
    for access, alignment in zip(facts.accesses, size_class.alignments, strict=True):
        is_reread = (access.online_sweeps if plan.online else access.sweeps) > 1
        if is_reread and shared_memory.can_be_cached(access, alignment, plan.vector, rank):
            total += access.itemsize * plan.vector * plan.unroll * plan.threads
    return total


def grid_of(plan: Plan, size_class: SizeClass, sizes: Sizes, target: GpuTarget) -> Grid:
    facts, (rows, sweep) = sizes.facts, loops_of(plan, size_class, on_gpu=True)
    row_tiles, tiles = (loop.tile_count(sizes.extents, 1) for loop in (rows, sweep))
    state_bytes = facts.state_bytes if facts.reductions or facts.scans or facts.partials else 0
    scans, columns = bool(facts.scans), bool(facts.column_partials)
    scratch = shared_memory.scratch_of(
        rows, sweep, state_bytes, scans=scans, columns=columns, sorts=bool(facts.sorts)
    )
    room = target.shared // plan.blocks - SHARED_RESERVED_PER_BLOCK - sum(scratch)
    cached = _cached_bytes(plan, facts, size_class) if plan.promotion is Promotion.SHARED else 0
    resident, copies = target.sms * plan.blocks, 0
    if has_private_copies(plan, facts):
        copies = sum(padded(p.span * p.facts.itemsize) for p in sizes.patterns if p.facts.writes)
    if not plan.split:
        splits = plan.cluster
    elif plan.promotion is Promotion.REGISTERS:
        splits = tiles
    elif not facts.reductions:
        splits = min(tiles, resident if copies else WAVES * resident)
    else:
        splits = resident // max(1, row_tiles)
        if splits < 2 * WAVES and not waits_for_grid(plan, facts):
            splits = ceil_div(WAVES * resident, max(1, row_tiles))
        splits = min(splits, tiles // FEWEST_TILES_PER_SPLIT)
        if cached:  # enough splits for the row to fit, in rounds of equally many rows
            needed = ceil_div(tiles, max(1, room // cached))
            rounds = ceil_div(row_tiles, max(1, resident // max(1, needed)))
            rows_at_once = max(1, ceil_div(row_tiles, max(1, rounds)))
            splits = max(needed, min(tiles, resident // rows_at_once))
    splits = max(1, splits)
    groups = row_tiles
    if facts.column_partials or waits_for_grid(plan, facts):
        groups = min(row_tiles, max(1, resident // splits))
    if facts.column_partials:
        allowed = max(SMALL_WORKSPACE, WORKSPACE_SHARE * sizes.points * sizes.bytes_read_per_point)
        per_group = facts.column_partials * facts.widest * max(1, sizes.count(plan.inner))
        per_group *= min(rows.threads, sweep.alignment_classes)
        groups = min(groups, max(1, int(allowed // per_group)))
    if groups < row_tiles:  # all rows of a group must have the same alignment
        period = ceil_div(sweep.alignment_classes, rows.threads)
        groups = min(row_tiles, max(period, groups // period * period))
    transposed = 0
    for access in facts.accesses if plan.staged else ():
        if shared_memory.runs_across(access, rows, sweep, facts.axes):
            # Each sweep that loads it has a tile. In registers, only a split row is loaded again.
            uses = max(1, access.online_sweeps if plan.online else access.sweeps)
            if plan.promotion is Promotion.REGISTERS:
                uses = min(uses, 1 + plan.split)
            transposed += uses * shared_memory.transpose_bytes(rows, sweep, access.itemsize)
    return Grid(groups, splits, tiles, ceil_div(tiles, splits) * cached + transposed + copies, room)
