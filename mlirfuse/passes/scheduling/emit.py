"""Carries out each kernel's plan."""

from dataclasses import asdict, dataclass

from torch_mlir import ir

from mlirfuse.backends.cpu.emitter import emit_cpu_kernel
from mlirfuse.backends.nvidia.emitter import emit_gpu_kernel
from mlirfuse.codegen.footprint import Footprint
from mlirfuse.errors import LocatedError
from mlirfuse.ir.builders.values import number_attribute
from mlirfuse.ir.functions import functions_in
from mlirfuse.ir.planned import read_variant, target_of
from mlirfuse.ir.views.host import HOST
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.targets import GpuTarget

FOOTPRINTS = "fuse.footprints"


@dataclass(frozen=True)
class Emit(Pass):
    """Turn each planned kernel into loops, vectors and threads for the module's target.

    This decides nothing. Host functions are dropped, since the runtime carries them out. The
    module's `fuse.footprints` says what workspace each kernel needs.
    """

    name = "fuse-emit"

    def run(self, module: ir.Module) -> None:
        target, footprints = target_of(module), {}
        for function in functions_in(module):
            if HOST in function.op.attributes:
                function.op.erase()
        for function in kernels_in(module):
            name, kernel, variant = function.name, read_kernel(function), read_variant(function)
            if variant is None:
                raise LocatedError(
                    "the kernel has no plan; run fuse-plan first", function.op.location
                )
            function.op.erase()
            if isinstance(target, GpuTarget):
                footprint = emit_gpu_kernel(module, name, kernel, facts_of(kernel), variant, target)
            else:
                footprint = emit_cpu_kernel(module, name, kernel, variant, target)
            numbers = {key: number_attribute(n, "i64") for key, n in asdict(footprint).items()}
            footprints[name] = ir.DictAttr.get(numbers)
        module.operation.attributes[FOOTPRINTS] = ir.DictAttr.get(footprints)


def read_footprint(module: ir.Module, kernel: str) -> Footprint:
    numbers = module.operation.attributes[FOOTPRINTS][kernel]
    return Footprint(**{entry.name: entry.attr.value for entry in numbers})
