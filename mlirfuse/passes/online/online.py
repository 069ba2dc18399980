"""Lets dependent reductions share a sweep."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.ir.views.kernel_writer import rewrite_kernel
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.online.derivation import online_form
from mlirfuse.passes.scheduling.planned import read_variant


@dataclass(frozen=True)
class Online(Pass):
    """Derive one-sweep forms of sums that depend on an earlier maximum or mean through a shift.

    The sums move into a `fuse.merge` whose combiner rescales them. That serves log-sum-exp,
    variance, entropy, KL divergence and whatever else has the same algebra. A planned kernel is
    only rewritten if its plan has `rfactor(online)`.
    """

    name = "fuse-online"

    def run(self, module: ir.Module) -> None:
        for function in kernels_in(module):
            variant = read_variant(function)
            wanted = (variant is None or variant.plan.online) and LoopNest.of(function) is None
            if wanted and (kernel := online_form(read_kernel(function))):
                rewrite_kernel(function, kernel)
