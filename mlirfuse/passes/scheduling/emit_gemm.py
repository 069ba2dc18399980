"""Carries out the plans of the matmul template."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.backends.cpu.gemm.emitter import emit_gemm
from mlirfuse.errors import LocatedError
from mlirfuse.ir.planned import target_of
from mlirfuse.ir.views.contraction import read_contraction, templates_in
from mlirfuse.passes.manager.base import Pass
from mlirfuse.targets import CpuTarget


@dataclass(frozen=True)
class EmitGemm(Pass):
    """Turn each kernel with a `fuse.gemm` plan into a packed, register-tiled matmul for the CPU.

    `target` defaults to the module's `fuse.target`.
    """

    name = "fuse-emit-gemm"

    target: str = ""

    def run(self, module: ir.Module) -> None:
        target = target_of(module, self.target)
        for function in templates_in(module):
            if not isinstance(target, CpuTarget):
                raise LocatedError("the matmul template is for the CPU only", function.op.location)
            name, contraction = function.name, read_contraction(function)
            function.op.erase()
            emit_gemm(module, name, contraction, target)
