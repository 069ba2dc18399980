"""Distributes a kernel's loops to threads."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.target import target_of
from mlirfuse.ir.tiles.kernel import Scope
from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.ir.tiles.reader import read_tiled_kernel
from mlirfuse.launch import SPLITS
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.planned import nests_to_schedule
from mlirfuse.targets import GpuTarget


@dataclass(frozen=True)
class Distribute(Pass):
    """Share each loop's steps among the threads of a GPU block, or its tiles among a CPU's.

    Threads that share a row get a `fuse.combine` over the block. A long loop that reduces nothing
    is distributed in splits, which need no combine. On a CPU, rows that may scatter to the same
    place are `routed` to the thread that owns it.
    """

    name = "fuse-distribute"

    def run(self, module: ir.Module) -> None:
        on_gpu = isinstance(target_of(module), GpuTarget)
        for nest, variant in nests_to_schedule(module):
            plan = variant.plan
            if plan.split and nest.rows.shape.splits == 1:
                nest.rows.update(splits=nest.function.parameter(SPLITS))
            if not on_gpu:
                _share_rows(nest)
                continue
            nest.rows.update(threads=plan.rows_per_tile)
            for sweep in nest.sweeps if plan.threads_per_row > 1 else ():
                sweep.update(threads=plan.threads_per_row)
                sweep.combine_first(Scope.BLOCK)


def _share_rows(nest: LoopNest) -> None:
    kernel = read_tiled_kernel(nest.function) if nest.ops("fuse.update") else None
    if kernel is None or kernel.colliding_axes.isdisjoint(kernel.rows.axes):
        nest.rows.update(pooled=True)
        return
    indexed = {axis.number for update in kernel.updates for axis in kernel.gathered_axes(update)}
    if len(kernel.updates) == 1 and indexed.isdisjoint(kernel.inner.axes):
        nest.rows.update(pooled=True, routed=True)
