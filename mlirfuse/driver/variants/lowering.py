"""Takes one variant of one kernel to machine code. A worker imports this, so it needs no torch."""

import time
from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.target import LAUNCHES, target_of
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.passes.scheduling.planned import write_variant
from mlirfuse.records import Stage
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget, Target


def stage_observer(stages: list[Stage]) -> Callable[[str, ir.Module, float], None]:
    def observe(name: str, module: ir.Module, seconds: float) -> None:
        text = module.operation.get_asm(enable_debug_info=True)
        stages.append(Stage(name.removeprefix("fuse-"), text, "mlir", seconds))

    return observe


def emitted(
    source: str, variant: Variant, target: Target, stages: list[Stage] | None = None
) -> tuple[ir.Module, str]:
    """The kernel as loops and vectors, and its name. Call it inside `mlir_context`."""
    module = ir.Module.parse(source)
    (function,) = kernels_in(module)
    name = function.name
    target_of(module, str(target))
    write_variant(function, variant)
    Pipeline.named("kernel").run(module, None if stages is None else stage_observer(stages))
    return module, name


def compile_kernel(
    source: str, variant: Variant, target: Target, stages: list[Stage] | None = None
) -> tuple[bytes, bytes]:
    """Its launch as text, and its code. `stages` receives the text after each step."""
    with mlir_context():
        module, name = emitted(source, variant, target, stages)
        launch, start = str(module.operation.attributes[LAUNCHES][name]), time.perf_counter()
        Pipeline.named("lower-gpu" if isinstance(target, GpuTarget) else "lower-cpu").run(module)
        if stages is not None:
            stage_observer(stages)("lower", module, time.perf_counter() - start)
        start = time.perf_counter()
        llvm_ir = machine_code.llvm_ir(module)
    translated = time.perf_counter()
    if isinstance(target, GpuTarget):
        code = machine_code.ptx(llvm_ir, target.arch_name).encode()
    else:
        code = machine_code.cpu_object(llvm_ir, target.cpu, target.llvm_features)
    if stages is not None:
        stages.append(Stage("llvm", llvm_ir, "ll", translated - start))
        seconds = time.perf_counter() - translated
        if isinstance(target, GpuTarget):
            stages.append(Stage("asm", code.decode(), "ptx", seconds))
        else:
            assembly = machine_code.cpu_assembly(llvm_ir, target.cpu, target.llvm_features)
            stages.append(Stage("asm", assembly, "s", seconds))
    return launch.encode(), code
