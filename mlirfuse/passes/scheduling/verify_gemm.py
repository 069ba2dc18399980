"""Checks the kernels that carry a product's plan in `fuse.gemm`."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.plan import GEMM, variant_for
from mlirfuse.targets import host_cpu


@dataclass(frozen=True)
class VerifyGemm(Pass):
    """Reject a kernel with a `fuse.gemm` plan that is no product, or that the plan would misread.

    A plan that reads an operand in vectors demands a stride of 1, which the load's own map must
    prove. `fuse-plan` makes the same checks.
    """

    name = "fuse-verify-gemm"

    def run(self, module: ir.Module) -> None:
        for function in kernels_in(module):
            if GEMM in function.op.attributes:
                variant_for(function, host_cpu())
