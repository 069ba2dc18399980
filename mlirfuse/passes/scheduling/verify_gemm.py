"""Checks the kernels that are meant for the matmul template."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.views.contraction import read_contraction, templates_in
from mlirfuse.passes.manager.base import Pass


@dataclass(frozen=True)
class VerifyGemm(Pass):
    """Reject a kernel with a `fuse.gemm` plan that is no matmul, or whose layouts it would misread.

    A plan that reads an operand in vectors demands a stride of 1, which the load's own map must
    prove. A stride that is a symbol proves nothing. `fuse-emit-gemm` makes the same checks.
    """

    name = "fuse-verify-gemm"

    def run(self, module: ir.Module) -> None:
        for function in templates_in(module):
            read_contraction(function)
