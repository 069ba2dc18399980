"""Takes a lowered module on to LLVM IR, PTX or assembly, for the target that it names."""

from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.errors import CompileError, LocatedError
from mlirfuse.ir.functions import TARGET
from mlirfuse.ir.target import stated_target, target_of
from mlirfuse.targets import CpuTarget, GpuTarget, Target
from mlirfuse.tools.opt.isolation import isolated


def translate(module: ir.Module, form: str) -> str:
    """`form` is "llvm", "ptx" or "asm". A GPU's assembly is PTX, one text for each gpu.module."""
    gpu_modules = [op.operation for op in module.body if op.operation.name == "gpu.module"]
    location, stated = module.operation.location, stated_target(module)
    if isinstance(stated, GpuTarget) and not gpu_modules:
        raise LocatedError(f"the target is '{stated}', but the module has no gpu.module", location)
    target = target_of(module)
    if isinstance(target, CpuTarget) and (form == "ptx" or (gpu_modules and form == "asm")):
        message = f"the target is '{target}', and PTX needs a GPU: {TARGET} = \"sm_90\""
        raise LocatedError(message, location)
    units = [*map(_alone, gpu_modules)] or [module]
    try:
        return isolated(lambda: "\n".join(_text(unit, form, target) for unit in units))
    except CompileError as error:
        raise LocatedError(f"LLVM cannot compile for '{target}': {error}", location) from None


def _text(unit: ir.Module, form: str, target: Target) -> str:
    llvm_ir = machine_code.llvm_ir(unit)
    if form == "llvm":
        return llvm_ir
    if isinstance(target, GpuTarget):
        return machine_code.ptx(llvm_ir, target.arch_name)
    return machine_code.cpu_assembly(llvm_ir, target.cpu, target.llvm_features)


def _alone(gpu_module: ir.Operation) -> ir.Module:
    module = ir.Module.create()
    gpu_module.clone(ir.InsertionPoint(module.body))
    return module
