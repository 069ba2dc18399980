"""Turns a planned kernel into loops over tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.fragments import BATCH, COLUMN, ROW, MmaTile
from mlirfuse.ir.functions import Function
from mlirfuse.ir.target import target_of
from mlirfuse.ir.tiles.kernel import (
    AccessForm,
    Audience,
    Combine,
    Memory,
    ScanStart,
    Scope,
    Slot,
    Space,
    Sweep,
    TiledKernel,
)
from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.ir.tiles.writer import write_tiled_kernel
from mlirfuse.ir.views.contraction import contraction_of
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.ir.views.kernel_writer import rewrite_kernel
from mlirfuse.ir.views.matrices import matrices_of, over_batch_row_column
from mlirfuse.ir.views.nodes import Node, NodeTable, Reduction, ReductionKind, Result, in_order
from mlirfuse.launch import GROUPS, SPLITS
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.bands import band_of
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.passes.scheduling.planned import required_variant, write_variant
from mlirfuse.schedule.choices import general_variant
from mlirfuse.schedule.gpu.sorts import LONGEST_IN_BLOCK
from mlirfuse.schedule.loops import loops_of
from mlirfuse.schedule.plan import ProductPlan, Promotion
from mlirfuse.schedule.products.cpu import BLOCK_EXTENTS
from mlirfuse.schedule.size_class import Variant
from mlirfuse.sizes import ONE, Expr, expr
from mlirfuse.targets import GpuTarget, Target
from mlirfuse.tiling import Loop


@dataclass(frozen=True)
class Tile(Pass):
    """Put each planned kernel into a `fuse.parallel` loop, with a `fuse.sweep` for each pass.

    Reductions that need no result of each other share a sweep, and each sweep computes afresh all
    that it reads. The partial level of a split reduction becomes a sweep that the splits share,
    and its combine a `fuse.combine`. A split scan first sweeps for the total of each split. A
    sort puts its row into a `sorted` slot, from which later sweeps get it. A matrix product
    gets tiles of rows, columns and depth, and on tensor cores the `band` that its mask lets
    through. A kernel that was not split or made online as its plan
    expects gets a plan that does without.
    """

    name = "fuse-tile"

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for function in kernels_in(module):
            if LoopNest.of(function) is None:
                kernel, variant = read_kernel(function), required_variant(function)
                if variant.plan.product is not None:
                    tiled = _tiled_product(function, kernel, variant.plan.product)
                else:
                    tiled = _tiled(function, kernel, variant, target)
                tiled = replace(tiled, planned=tuple(function.parameters))
                rewrite_kernel(function, tiled, write_tiled_kernel)


def _tiled_product(function: Function, kernel: Kernel, plan: ProductPlan) -> TiledKernel:
    found = contraction_of(kernel)
    kernel, _ = over_batch_row_column(kernel, found.rows, found.columns)
    *block, depth = map(function.parameter, BLOCK_EXTENTS)
    rows = Loop((0, 1, 2), True, block=(ONE, *block), register_tile=(plan.rows, plan.vectors))
    sweep = Sweep(Loop((3,), block=(depth,)), kernel.sweeps[0].reductions)
    return TiledKernel(**kernel.fields, rows=rows, body=(sweep,), final=kernel.stores)


def _tiled(function: Function, kernel: Kernel, variant: Variant, target: Target) -> TiledKernel:
    plan, on_gpu = variant.plan, isinstance(target, GpuTarget)
    if kernel.sorts and on_gpu and (kernel.extents[-1].constant or math.inf) > LONGEST_IN_BLOCK:
        message = f"a GPU sorts rows of a static length of at most {LONGEST_IN_BLOCK}"
        raise LocatedError(message, function.op.location)
    is_per_row = all(u.combiner.overwrites and kernel.is_per_row(u) for u in kernel.updates)
    if kernel.updates and kernel.reduced and not (on_gpu and (kernel.scans or is_per_row)):
        message = "only on a GPU can a kernel with reduced axes scatter: a scan, or rows' results"
        raise LocatedError(message, function.op.location)
    reductions = [n for n in kernel.nodes if isinstance(n, Reduction) and not n.nested_axes]
    splits = next((node.splits for node in reductions if node.splits is not None), None)
    lacks_split = (plan.split or plan.cluster > 1) and reductions and splits is None
    if lacks_split or (on_gpu and plan.online and not kernel.piecewise):
        sizes = facts_of(kernel).at([symbol.expected for symbol in kernel.symbols])
        variant = general_variant(sizes, target, "a pass of the plan was left out")
        variant, splits = replace(variant, plan=replace(variant.plan, split=False)), None
        write_variant(function, variant)
    if splits is not None and variant.plan.split:
        splits = function.parameter(SPLITS)  # dumps of format 1 hold the count at the hinted sizes
    kernel = replace(kernel, stores=NodeTable().rebuild_stores(kernel.stores, _in_one_level))

    planned, inner = loops_of(variant.plan, variant.size_class, on_gpu=on_gpu)
    if variant.plan.mma is not None:
        is_held = variant.plan.promotion is Promotion.REGISTERS
        groups = function.parameter(GROUPS) if is_held else planned.groups
        return _in_fragments(kernel, replace(planned, splits=splits or ONE, groups=groups), inner)
    rows = _undistributed(planned, splits=splits or ONE, cluster=planned.cluster)
    is_shared = len(kernel.sweeps) > 1 or bool(kernel.partials)
    combine = Combine(Scope.GRID, Audience.ALL if is_shared else Audience.ONE)
    combines = (Combine(Scope.CLUSTER) if rows.cluster else combine,) if splits else ()
    body = list(_sweeps(kernel, _undistributed(inner), combines, on_gpu=on_gpu))
    # A GPU's blocks stay resident if they wait for each other, or keep column partials.
    stays = any(partial.keeps_columns for partial in kernel.partials)
    stays |= any(Combine(Scope.GRID) in sweep.combines for sweep in body)
    if stays if on_gpu else kernel.partials:
        rows = replace(rows, groups=function.parameter(GROUPS))
    starts = {scan: ScanStart(carry=number) for number, scan in enumerate(kernel.scans) if splits}
    return TiledKernel(
        **kernel.fields,
        rows=rows,
        body=tuple(body),
        final=tuple(kernel.row_stores),
        forms={node: AccessForm(number) for number, node in enumerate(kernel.accesses)},
        scan_starts=starts,  # type: ignore[arg-type]
    )


def _in_fragments(kernel: Kernel, planned: Loop, inner: Loop) -> TiledKernel:
    found, tile, accesses = matrices_of(kernel), MmaTile.of(planned, inner), kernel.accesses
    kernel, moved = over_batch_row_column(kernel, found.rows, found.columns)
    rows = Loop(
        axes=(BATCH, ROW, COLUMN),
        splits=planned.splits,
        groups=planned.groups,
        block=(ONE, expr(tile.rows), expr(tile.columns)),
        register_tile=planned.register_tile,
        warpgroups=planned.warpgroups,
        band=band_of(kernel),
    )
    loop = Loop(tuple(axis.number for axis in kernel.reduced), True, inner.unroll)
    combines = () if rows.splits == 1 else (Combine(Scope.GRID, Audience.ONE),)
    return TiledKernel(
        **kernel.fields,
        rows=rows,
        body=tuple(replace(s, loop=loop) for s in _sweeps(kernel, loop, combines, on_gpu=True)),
        final=tuple(kernel.row_stores),
        forms={moved[node]: AccessForm(number) for number, node in enumerate(accesses)},
    )


def _in_one_level(node: Node) -> Node:
    """The loops say from here on how a reduction is split."""
    return replace(node, splits=None) if isinstance(node, Reduction) else node


def _undistributed(loop: Loop, splits: Expr = ONE, cluster: bool = False) -> Loop:
    shape = Loop(loop.axes, loop.fastest, loop.unroll, loop.spacing, loop.levels)
    return replace(shape, splits=splits, cluster=cluster)


def _sweeps(
    kernel: Kernel, loop: Loop, combines: tuple[Combine, ...], *, on_gpu: bool
) -> Iterator[Sweep]:
    """On a GPU, a sweep starts where the last one ended, while that is still in L2."""
    carries: tuple[int, ...] = ()
    for scan in kernel.scans if combines else ():
        total = replace(scan, kind=ReductionKind.REDUCE)
        prefix = Combine(Scope.GRID, Audience.PREFIX)
        yield Sweep(loop, (total,), combines=(prefix,), carries=carries)
        carries += (len(carries),)
    known: frozenset[Node] = frozenset()
    results = [node for node in kernel.nodes if isinstance(node, Result)]
    memory = Memory(Space.REGISTERS if on_gpu else Space.CACHE, sorted=True)
    ordered = [Slot(result, memory) for result in results if result.reduction in kernel.sorts]
    for number, own in enumerate(kernel.sweeps):
        needed = in_order(own.roots, known | {slot.value for slot in ordered})
        scans = not set(kernel.scans).isdisjoint(needed)
        shape = replace(loop, backwards=on_gpu and number % 2 == 1 and not scans)
        reductions = tuple(node for node in own.reductions if node not in kernel.sorts)
        puts = tuple(slot for slot in ordered if slot.value.operands[0] in own.reductions)
        gets = tuple(slot for slot in ordered if any(slot.value in n.operands for n in needed))
        combined = combines if reductions else ()
        yield Sweep(shape, reductions, own.stores, combined, known, puts, gets, carries)
        known |= {node for node in results if node.reduction in reductions}
    if not kernel.sweeps:
        yield Sweep(loop)
