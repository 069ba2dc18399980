"""Takes products that carry their plan in `fuse.gemm` all the way to loops and vectors."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.target import target_of
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.passes.scheduling.plan import GEMM


@dataclass(frozen=True)
class EmitGemm(Pass):
    """Run the pipeline `kernel` on a module that has a kernel with a `fuse.gemm` plan.

    `target` defaults to the module's `fuse.target`.
    """

    name = "fuse-emit-gemm"
    target: str = ""

    def run(self, module: ir.Module) -> None:
        target_of(module, self.target)
        if any(GEMM in function.op.attributes for function in kernels_in(module)):
            Pipeline.named("kernel").run(module)
