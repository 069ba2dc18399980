"""Plans a kernel for tensor cores: a warp's fragments, the block's warps, and the grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlirfuse.fragments import (
    FRAGMENT_COLUMNS,
    FRAGMENT_DEPTH,
    FRAGMENT_ROWS,
    LONGEST_GROUP_TILE,
    QUAD,
    STAGED_LANES,
    SWIZZLE_WIDTH,
    WARPGROUP,
    MmaTile,
)
from mlirfuse.schedule.facts import MatrixFacts, Sizes
from mlirfuse.schedule.gpu.grid import SHARED_RESERVED_PER_BLOCK
from mlirfuse.schedule.gpu.threads import REGISTERS_PER_SM
from mlirfuse.schedule.loops import loops_of
from mlirfuse.schedule.plan import Choice, MmaPlan, Plan, Promotion
from mlirfuse.schedule.size_class import any_size
from mlirfuse.targets import GpuTarget
from mlirfuse.units import WARP, WIDEST_ACCESS, ceil_div, power_of_two_above, power_of_two_below

MOST_ROWS = 32  # of a thin product, whose weights are then most of its time
DEEPEST = 256  # a row's operand stays in registers: 64 of them at this depth
WIDEST = 128  # columns, whose sums take 64 registers
CHUNK = QUAD * STAGED_LANES
LONGEST_HELD_ROW = 256  # its scores take 128 registers
MOST_REGISTERS = 232  # of the 255, as the estimate is rough
OTHER_REGISTERS = 48  # addresses, a row's statistics, and fragments on their way
OTHER_GROUP_REGISTERS = 40  # a warpgroup loads no fragments
WARPS = 4  # of a block, one for each of a multiprocessor's schedulers
BUSY_WARPS_PER_SM = 32
MOST_SWEEP_WARPS = 16
THIN_CHUNKS = 2  # so that a thread has 64 bytes of weights in flight


@dataclass(frozen=True)
class MmaGrid:
    """A block has one split of the row tiles `group + k * groups`, of one batch and column tile."""

    tile: MmaTile
    tiles: int  # along the sweep
    groups: int
    splits: int
    blocks: int
    shared_bytes: int


def grid_of(plan: Plan, sizes: Sizes, target: GpuTarget) -> MmaGrid:
    matrices, loops = _matrices(sizes), loops_of(plan, any_size(0), on_gpu=True)
    tile, tiles = MmaTile.of(*loops), loops[1].tile_count(sizes.extents, 1)
    rows, columns = sizes.count(matrices.rows), sizes.count(matrices.columns)
    batches = (
        sizes.count(sizes.parallel) // max(1, rows * columns) * ceil_div(columns, tile.columns)
    )
    groups, resident = ceil_div(rows, tile.rows), target.sms * plan.blocks
    splits = max(1, min(tiles, resident // max(1, batches * groups))) if plan.split else 1
    splits = ceil_div(tiles, ceil_div(tiles, splits) or 1) or 1
    if plan.promotion is Promotion.REGISTERS:  # a block stages its operands once, for many rows
        groups = min(groups, max(1, resident // max(1, batches)))
    staged_outer = matrices.staged_outer - (matrices.twins if tile.columns == tile.depth else 0)
    pitches = matrices.inner * tile.pitch(tile.depth) + staged_outer * tile.pitch(tile.columns)
    assert plan.mma is not None
    shared = plan.mma.stages * tile.stage_bytes(tile.length * (pitches + matrices.vector_bytes))
    if plan.split or tile.sweep_warps > 1:
        shared = max(
            shared, tile.sweep_warps * tile.state_bytes(matrices.outer, matrices.statistics)
        )
    shared += matrices.computed * columns * tile.operand_pitch(sizes.count(sizes.reduced))
    shared += tile.prologue_scratch(matrices.prologue)
    return MmaGrid(
        tile, tiles, groups, splits, batches * groups * splits, tile.first_stage + shared
    )


def objections(plan: Plan, sizes: Sizes, target: GpuTarget) -> Iterator[str]:
    facts, matrices = sizes.facts, sizes.facts.matrices
    if matrices is None:
        yield facts.why_no_matrices
        return
    if (
        plan.threads_per_row < QUAD
        or plan.rows_per_tile < WARP // QUAD
        or plan.vector < STAGED_LANES
    ):
        yield "tensor cores need at least 4 threads to a row, 8 rows to a tile and vectors of 8"
        return
    others = replace(plan, across=False, transposed=False, staged=False, peeled=False, cluster=1)
    if others != plan or plan.promotion is Promotion.SHARED or plan.inner != sizes.reduced:
        yield "on tensor cores, one block's vectors run along the reduced axes in their order"
    grid, is_held = grid_of(plan, sizes, target), plan.promotion is Promotion.REGISTERS
    tile, is_shared = grid.tile, plan.split or grid.tile.sweep_warps > 1
    if (matrices.inner or matrices.staged_outer) and plan.vector != STAGED_LANES:
        yield "staged operands need vectors of 8"
    if matrices.staged_outer and tile.column_fragments % 2:
        yield "staged columns come in pairs of fragments"
    if matrices.inner and tile.depth < sizes.extents[-1]:
        yield "the fragments must cover the depth"
    sweeps = facts.online_sweeps if plan.online else facts.sweeps
    is_plain = not (plan.split or plan.online or is_held)
    if matrices.prologue and not (is_plain and sizes.count(matrices.columns) <= tile.columns):
        yield "a block with a prologue takes whole rows and all columns, in plain sweeps"
    if is_shared and (is_held or (sweeps > 1 and not matrices.prologue)):
        yield "several warps can only share a row that is swept once, and not held"
    if is_shared and not facts.reductions:
        yield "several warps can only share a row that is reduced"
    if is_held and grid.tiles > 1:
        yield "a row is longer than its threads' tiles, so it cannot stay in registers"
    if tile.warpgroups:
        yield from _against_warpgroups(tile, matrices, target, is_shared=is_shared)
    if grid.shared_bytes > target.shared // plan.blocks - SHARED_RESERVED_PER_BLOCK:
        yield "the blocks need more shared memory than a multiprocessor has"
    if 0 in sizes.extents:
        yield "an empty product has no tile"


def _against_warpgroups(
    tile: MmaTile, matrices: MatrixFacts, target: GpuTarget, *, is_shared: bool
) -> Iterator[str]:
    if not target.has_warpgroups:
        yield f"code for {target} has no warpgroups"
    if is_shared or tile.row_warps % WARPGROUP:
        yield "a warpgroup takes 64 rows or more through their whole sweep"
    widths = [tile.depth] * bool(matrices.inner) + [tile.columns] * bool(matrices.outer)
    if matrices.staged_outer < matrices.outer or any(width % SWIZZLE_WIDTH for width in widths):
        yield f"a warpgroup reads staged operands, whose lines are multiples of {SWIZZLE_WIDTH}"
    if tile.length > LONGEST_GROUP_TILE:
        yield f"a warpgroup's tile is at most {LONGEST_GROUP_TILE} long"


def choices(sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    """The best first, and then some that need less shared memory."""
    matrices = _matrices(sizes)
    if not matrices.inner and not matrices.staged_outer:
        yield _thin(sizes, target)
        return
    if matrices.inner and sizes.extents[-1] > DEEPEST:
        return
    choice = _staged(sizes, target)
    mma = choice.plan.mma
    assert mma is not None
    if target.has_warpgroups and matrices.inner:
        yield from _with_fewer_stages(_for_warpgroups(choice, sizes))
    yield from _with_fewer_stages(choice)
    plan = replace(choice.plan, unroll=1, threads_per_row=QUAD, online=sizes.facts.has_online_form)
    plan = replace(plan, promotion=Promotion.NOWHERE, rows_per_tile=WARPS * WARP // QUAD)
    yield replace(choice, plan=replace(plan, mma=replace(mma, stages=2)))


def _with_fewer_stages(choice: Choice) -> Iterator[Choice]:
    plan, mma = choice.plan, choice.plan.mma
    assert mma is not None
    yield choice
    yield replace(choice, plan=replace(plan, mma=replace(mma, stages=min(2, mma.stages))))


def _for_warpgroups(choice: Choice, sizes: Sizes) -> Choice:
    """They wait for each product, so several must share a multiprocessor."""
    plan, matrices, mma = choice.plan, _matrices(sizes), choice.plan.mma
    assert mma is not None
    if plan.promotion is Promotion.REGISTERS:
        return replace(choice, plan=replace(plan, mma=replace(mma, warps=WARPGROUP)))
    held = 4 * (matrices.inner * mma.depth + matrices.outer * mma.columns)
    unroll = 1 if matrices.outer > 1 else 2
    registers = OTHER_GROUP_REGISTERS + held + matrices.inner * unroll * CHUNK // 2
    plan = replace(plan, unroll=unroll, mma=replace(mma, rows=1, warps=WARPGROUP))
    plan = _warps(plan, plan.rows_per_tile * QUAD // WARP, plan.threads_per_row // QUAD, registers)
    return Choice(plan, "warpgroups multiply tiles of the shared operands in shared memory")


def _matrices(sizes: Sizes) -> MatrixFacts:
    assert sizes.facts.matrices is not None
    return sizes.facts.matrices


def _fragments(sizes: Sizes, axes: tuple[int, ...], unit: int, most: int) -> int:
    """A dynamic extent gets a power of two, so that it needs few variants."""
    count = ceil_div(min(sizes.count(axes), most), unit)
    is_static = all(sizes.facts.axes[axis].bound.constant for axis in axes)
    return max(1, count if is_static else power_of_two_above(count))


def _warps(plan: Plan, row_warps: int, sweep_warps: int, registers: int) -> Plan:
    plan = replace(plan, rows_per_tile=row_warps * WARP // QUAD, threads_per_row=sweep_warps * QUAD)
    return replace(plan, blocks=max(1, REGISTERS_PER_SM // registers // plan.threads))


def _thin(sizes: Sizes, target: GpuTarget) -> Choice:
    """The weights are the rows, and go straight from memory into fragments."""
    matrices = _matrices(sizes)
    weights = max((p for p in sizes.patterns if not p.facts.writes), key=sizes.traffic)
    lanes = max(STAGED_LANES, WIDEST_ACCESS // weights.facts.itemsize)
    lanes = lanes if sizes.extents[-1] % lanes == 0 else STAGED_LANES
    columns = _fragments(sizes, matrices.columns, FRAGMENT_COLUMNS, MOST_ROWS)
    chunks = ceil_div(sizes.count(sizes.reduced), QUAD * lanes)
    streams = matrices.outer * (lanes // STAGED_LANES)
    unroll = power_of_two_below(min(chunks, THIN_CHUNKS // streams))
    tiles = ceil_div(sizes.count(sizes.parallel), FRAGMENT_ROWS * sizes.count(matrices.columns))
    wanted = power_of_two_below(target.sms * BUSY_WARPS_PER_SM // tiles)
    sweep_warps = min(max(WARPS, wanted), MOST_SWEEP_WARPS, power_of_two_below(chunks // unroll))
    plan = Plan(
        sizes.parallel, sizes.reduced, vector=lanes, unroll=unroll, mma=MmaPlan(1, columns, 1, 1)
    )
    registers = 64 if columns * streams <= 2 else 128
    plan = _warps(plan, max(1, WARPS // sweep_warps), sweep_warps, registers)
    if (
        tiles <= target.sms
        and sweep_warps == MOST_SWEEP_WARPS
        and chunks >= 2 * unroll * sweep_warps
    ):
        plan = replace(plan, unroll=2 * unroll, blocks=1)  # a block alone keeps its memory busy
    is_few = 4 * tiles <= target.sms and chunks >= 4 * unroll * sweep_warps
    is_few = is_few and not matrices.prologue
    return Choice(replace(plan, split=is_few), "the weights stream through tensor cores")


def _staged(sizes: Sizes, target: GpuTarget) -> Choice:
    facts, matrices = sizes.facts, _matrices(sizes)
    nested = tuple(range(len(sizes.extents) - facts.nested_rank, len(sizes.extents)))
    depth = _fragments(sizes, nested, FRAGMENT_DEPTH, DEEPEST)
    widest = WIDEST if matrices.inner else WIDEST // 2
    columns = 2 * _fragments(sizes, matrices.columns, 2 * FRAGMENT_COLUMNS, widest)
    rows, chunks = sizes.count(matrices.rows), ceil_div(sizes.count(sizes.reduced), CHUNK)
    batches = sizes.count(sizes.parallel) // (rows * sizes.count(matrices.columns))
    batches *= ceil_div(sizes.count(matrices.columns), columns * FRAGMENT_COLUMNS)
    plan = Plan(sizes.parallel, sizes.reduced, vector=STAGED_LANES, online=facts.has_online_form)

    def registers(fragments: int, unroll: int) -> int:
        scores = max(1, matrices.inner) * unroll * CHUNK // 2
        held = 4 * (matrices.inner * depth + matrices.outer * columns)
        return OTHER_REGISTERS + fragments * (held + scores + scores // 2)

    is_long = chunks > 2 and facts.online_sweeps == 1 and facts.reductions
    if is_long and rows <= FRAGMENT_ROWS:
        plan = replace(plan, mma=MmaPlan(1, columns, depth, 3), split=batches < target.sms)
        plan = _warps(plan, 1, WARPS, registers(1, 1))
        return Choice(
            replace(plan, blocks=1), "the rows are few, so warps and blocks share their sweep"
        )
    row_warps = min(WARPS, power_of_two_above(ceil_div(rows, FRAGMENT_ROWS)))
    held = _fragments(sizes, sizes.reduced, CHUNK, 2 * LONGEST_HELD_ROW)
    if held <= 2 or (facts.online_sweeps > 1 and held * CHUNK <= LONGEST_HELD_ROW):
        plan = replace(plan, unroll=held, online=False, promotion=Promotion.REGISTERS)
        plan = replace(plan, mma=MmaPlan(1, columns, depth, 1))
        is_large = held * CHUNK * depth * FRAGMENT_DEPTH * 2 > target.shared // 4
        row_warps *= 2 if is_large and rows > WARPS * FRAGMENT_ROWS else 1
        # Nothing hides the loads of short rows but other blocks, which repays a few spills.
        budget = registers(1, held) * 2 // 3 if held <= 2 else registers(1, held)
        return Choice(_warps(plan, row_warps, 1, budget), "a row's scores fit a quad's registers")
    # Each warp reads all that is staged, so taller ones leave shared memory more time.
    is_tall = batches * ceil_div(rows, 2 * WARPS * FRAGMENT_ROWS) >= target.sms
    is_tall = is_tall and -rows % (2 * WARPS * FRAGMENT_ROWS) <= rows // 8
    shapes = [(2, 2)] * (is_tall and matrices.outer > 0) + [(2, 1)] * is_tall + [(1, 2)]
    fragments, unroll = next((s for s in shapes if registers(*s) <= MOST_REGISTERS), (1, 1))
    plan = replace(plan, unroll=min(unroll, chunks), mma=MmaPlan(fragments, columns, depth, 3))
    plan = _warps(plan, row_warps, 1, registers(fragments, unroll))
    is_few = is_long and 2 * batches * ceil_div(rows, WARPS * FRAGMENT_ROWS) <= target.sms
    plan = replace(plan, split=bool(is_few and chunks >= 16))
    return Choice(plan, "tiles of the shared operands pass through shared memory, to tensor cores")
