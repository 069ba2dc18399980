"""Takes a lowered module on to LLVM IR, PTX or assembly, for the target that it names."""

from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.errors import LocatedError
from mlirfuse.ir.functions import TARGET
from mlirfuse.ir.planned import target_of
from mlirfuse.targets import GpuTarget


def translate(module: ir.Module, form: str) -> str:
    """`form` is "llvm", "ptx" or "asm". A GPU's assembly is PTX, one text for each gpu.module."""
    gpu_modules = [op.operation for op in module.body if op.operation.name == "gpu.module"]
    units = [machine_code.llvm_ir(unit) for unit in map(_alone, gpu_modules)]
    units = units or [machine_code.llvm_ir(module)]
    if form == "llvm":
        return "\n".join(units)
    location = module.operation.location
    target = target_of(module)
    if isinstance(target, GpuTarget):
        if not gpu_modules:
            raise LocatedError("the target is a GPU, but the module has no gpu.module", location)
        return "\n".join(machine_code.ptx(unit, target.arch_name) for unit in units)
    if gpu_modules or form == "ptx":
        raise LocatedError(f'PTX needs a GPU target on the module: {TARGET} = "sm_90"', location)
    return machine_code.cpu_assembly(units[0], target.cpu, target.llvm_features)


def _alone(gpu_module: ir.Operation) -> ir.Module:
    module = ir.Module.create()
    gpu_module.clone(ir.InsertionPoint(module.body))
    return module
