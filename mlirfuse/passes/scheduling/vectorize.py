"""Gives a kernel's fastest loop vectors."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.fields import read_fields, update_fields
from mlirfuse.ir.target import target_of
from mlirfuse.ir.tiles.kernel import AccessForm, Scope
from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.planned import nests_to_schedule
from mlirfuse.schedule.loops import loops_of
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget


@dataclass(frozen=True)
class Vectorize(Pass):
    """Make each step of the fastest loop a vector, and say how its ends meet the axis's.

    Each access gets the alignment that the size class proves. A CPU keeps a state for each lane,
    and gets a `fuse.combine` over the lanes. A GPU folds the lanes of each tile at once.
    """

    name = "fuse-vectorize"

    def run(self, module: ir.Module) -> None:
        on_gpu = isinstance(target_of(module), GpuTarget)
        for nest, variant in nests_to_schedule(module):
            if (product := variant.plan.product) is not None:
                nest.rows.update(vector=product.lanes)
            else:
                _vectorize(nest, variant, on_gpu=on_gpu)


def _vectorize(nest: LoopNest, variant: Variant, *, on_gpu: bool) -> None:
    rows, inner = loops_of(variant.plan, variant.size_class, on_gpu=on_gpu)
    shape, loops = (rows, [nest.rows]) if rows.fastest else (inner, nest.sweeps)
    if shape.peeled and nest.rows.shape.threads != rows.threads:
        return  # peeling counts on which thread takes which rows
    for loop in loops:
        loop.update(
            vector=shape.vector, edges=shape.edges, anchor=shape.anchor, peeled=shape.peeled
        )
        if not on_gpu and not rows.fastest and shape.vector > 1:
            loop.combine_first(Scope.LANES)
    for op in nest.ops("fuse.load", "fuse.store", "fuse.update", "fuse.partial", "fuse.random"):
        number = read_fields(AccessForm, op.attributes, op.location).access
        streaming = variant.plan.streaming and op.name == "fuse.store"
        if number >= 0:
            update_fields(op, AccessForm(number, variant.size_class.alignments[number], streaming))
