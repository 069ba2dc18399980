"""Says why a plan cannot run a kernel at particular sizes."""

import math
from collections.abc import Iterator

from mlirfuse.schedule.cpu import planner as cpu
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu import grid as gpu_grid
from mlirfuse.schedule.plan import Plan, Promotion
from mlirfuse.schedule.products.cpu import unmet_demand
from mlirfuse.schedule.size_class import anchor_of, gpu_size_class
from mlirfuse.schedule.transforms import LARGEST_UNROLL
from mlirfuse.targets import GpuTarget, Target
from mlirfuse.units import WARP

MOST_THREADS = 1024
MOST_BLOCKS = (1 << 31) - 1


def objection(plan: Plan, sizes: Sizes, target: Target) -> str | None:
    if plan.product is not None:
        if isinstance(target, GpuTarget):
            return "gemm is for the CPU only"
        if sizes.facts.product is None:
            return sizes.facts.why_no_product
        return unmet_demand(plan.product, sizes.facts.product)
    own = _on_gpu(plan, sizes, target) if isinstance(target, GpuTarget) else _on_cpu(plan, sizes)
    return next(_anywhere(plan, sizes), None) or next(own, None)


def _anywhere(plan: Plan, sizes: Sizes) -> Iterator[str]:
    facts = sizes.facts
    if len(plan.outer + plan.inner) != len(sizes.extents):
        yield f"the kernel has {len(sizes.extents)} axes, which reorder must name"
    if sizes.reduced and set(plan.inner) != set(sizes.reduced):
        yield f"the swept axes must be the reduced ones, {sizes.reduced}"
    if plan.vector_axis is None and (plan.vector > 1 or plan.across):
        yield "the vectorised loop has no axis"
    if plan.transposed and not (plan.across and plan.inner):
        yield "a transposed tile needs vectors along the rows, and a swept axis"
    if plan.across and facts.partials:
        yield "a reduction across rows needs vectors along the swept loop"
    if plan.online and facts.online_sweeps == facts.sweeps:
        yield "no reduction of the kernel has an online form"
    if plan.online and not sizes.count(sizes.reduced):
        yield "an empty row has no mean or maximum for an online form to start from"
    if plan.split and facts.scans and facts.reductions:
        yield "a scan that shares its kernel with a reduction cannot be split"


def _on_cpu(plan: Plan, sizes: Sizes) -> Iterator[str]:
    if (plan.threads_per_row, plan.cluster, plan.blocks) != (1, 1, 1):
        yield "bind is for GPUs"
    if plan.staged or plan.peeled:
        yield "staged tiles and alignment peeling are for GPUs"
    if plan.promotion in (Promotion.SHARED, Promotion.REGISTERS):
        yield "on the CPU a row is held in cache or in memory"
    if plan.rows_per_tile > 1 and not plan.across:
        yield "a tile of rows needs vectors along the rows"
    if plan.across and not plan.inner:
        yield "vectors along the rows need a swept axis"
    if plan.apart and (plan.across or sizes.facts.scans):
        yield "only vectors along the swept loop can lie apart, and not in a scan"
    if plan.transposed and plan.unroll > plan.vector:
        yield "a transposed tile cannot be deeper than a vector is wide"
    if plan.rows_per_tile * plan.vector > 4 * cpu.WIDEST_COLUMN_TILE:
        yield "the tile's accumulators would overflow the stack"
    if plan.split and sizes.facts.partials:
        yield "rows that are also reduced across cannot be split"
    yield from _of_jam(plan, sizes) if plan.jam else ()
    if sizes.facts.sorts and (plan.split or plan.across or plan.promotion is Promotion.CACHE):
        yield "a sort needs whole rows, with vectors along them, and the cache to itself"
    if colliding := list(sizes.facts.colliding):
        is_in_order = [axis for axis in plan.outer + plan.inner if axis in colliding] == colliding
        if not is_in_order or plan.split or plan.across or plan.apart:
            yield "a scatter takes its values in order: along whole rows, one after the other"
    if plan.split and sizes.facts.nested_scans:
        yield "a scan of a scan cannot be split"
    if plan.promotion is Promotion.CACHE and (plan.split or plan.across):
        yield "only whole contiguous rows can be kept in cache"


def _of_jam(plan: Plan, sizes: Sizes) -> Iterator[str]:
    facts = sizes.facts
    if len(plan.jam) != len(sizes.parallel):
        yield f"jam needs a factor for each of the {len(sizes.parallel)} parallel axes"
    elif plan.across and plan.jam[plan.outer[-1]] > 1:
        yield "the axis of the vectors cannot be jammed"
    if math.prod(plan.jam) > LARGEST_UNROLL:
        yield f"jam cannot put more than {LARGEST_UNROLL} rows into one sweep"
    if not facts.reductions or facts.sweeps > 1 or facts.scans or facts.partials:
        yield "jam is for kernels that reduce in one sweep"


def _on_gpu(plan: Plan, sizes: Sizes, target: GpuTarget) -> Iterator[str]:
    facts, in_registers = sizes.facts, plan.promotion is Promotion.REGISTERS
    if not WARP <= plan.threads <= MOST_THREADS:
        yield f"a block of {plan.threads} threads: lanes × rows must be {WARP} to {MOST_THREADS}"
    if plan.threads * plan.blocks > target.threads or plan.blocks > target.resident_blocks:
        yield f"{plan.blocks} blocks of {plan.threads} threads do not fit a multiprocessor"
    if plan.cluster > target.largest_cluster:
        most = target.largest_cluster
        yield f"{target.arch_name} has no clusters" + f" of over {most} blocks here" * (most > 1)
    if plan.cluster > 1 and (plan.split or facts.scans or not facts.reductions):
        yield "a cluster is for reductions that are not split otherwise, and not for scans"
    if plan.promotion is Promotion.CACHE or plan.levels > 1 or plan.streaming or plan.apart:
        yield "compute_at(cache), levels, streaming stores and tiles that lie apart are for the CPU"
    if plan.jam:
        yield "jam is for the CPU"
    if plan.transposed and (sizes.reduced or sizes.extents[plan.inner[-1]] % plan.unroll):
        yield "a transposed tile is for pointwise kernels, and its depth must divide the swept axis"
    is_plain = in_registers and not (plan.split or plan.across or plan.online or plan.cluster > 1)
    if facts.sorts and (not is_plain or plan.unroll & (plan.unroll - 1)):
        yield "a sort needs each row in a block's registers, in a power of two of vectors along it"
    if plan.split and facts.scans and not in_registers:
        yield "a split scan keeps its tile in registers"
    if facts.column_partials and plan.rows_per_tile > 1 and not in_registers:
        yield "several rows can only share their column partials in registers"
    if in_registers and 0 in sizes.extents and sizes.reduced:
        yield "an empty row has no tile"
    if plan.peeled and not (facts.column_partials and in_registers):
        yield "rfactor(phases) is for column partials that stay in registers"
    if plan.peeled and not _rows_are_evenly_spaced(plan, sizes):
        yield "rfactor(phases) needs one axis of rows, along which the operands have a stride"
    if plan.staged and (plan.promotion is Promotion.SHARED or not plan.outer or not plan.inner):
        yield "a staged tile needs axes in both loops, and shared memory to itself"
        return
    size_class = gpu_size_class(plan, sizes)
    grid, resident = gpu_grid.grid_of(plan, size_class, sizes, target), target.sms * plan.blocks
    if in_registers and grid.tiles_per_row > grid.splits:
        yield "a row is longer than its threads' tiles, so it cannot stay in registers"
    if grid.tile_bytes > grid.tile_room:
        yield "the blocks need more shared memory than a multiprocessor has"
    waits = gpu_grid.waits_for_grid(plan, facts) and grid.splits > 1
    if waits and grid.blocks > resident * target.cooperative:
        yield "a row's splits wait for each other, but they cannot all be resident"
    if grid.blocks > MOST_BLOCKS:
        yield "the grid would have too many blocks"


def _rows_are_evenly_spaced(plan: Plan, sizes: Sizes) -> bool:
    anchor = None if plan.vector_axis is None else anchor_of(sizes, plan.vector_axis)
    return len(plan.outer) == 1 and anchor is not None and anchor.strides[plan.outer[0]] is not None
