"""Compiles one variant of one kernel, unless this process or the disk cache already has it."""

import functools
import struct
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass

from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.codegen.footprint import Footprint
from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.planned import target_of, write_variant
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.passes.scheduling.emit import read_footprint
from mlirfuse.records import Stage
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget, Target

_HEADER = struct.Struct("<qqq")
# Equal kernels of different graphs share their code. Beyond this many, the disk cache serves.
_BINARIES_IN_MEMORY = 1024


@dataclass(frozen=True)
class Binary:
    """Object code for the CPU, or PTX."""

    name: str
    code: bytes
    footprint: Footprint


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


def compile_binary(
    source: str, variant: Variant, target: Target, stages: list[Stage] | None = None
) -> Binary:
    """`stages` receives the text after each step, with the assembly last."""
    with mlir_context():
        module, name = emitted(source, variant, target, stages)
        return lowered_binary(module, name, read_footprint(module, name), target, stages)


def lowered_binary(
    module: ir.Module, name: str, footprint: Footprint, target: Target, stages: list[Stage] | None
) -> Binary:
    """From loops and vectors to machine code."""
    with mlir_context():
        start = time.perf_counter()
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
            stages.append(
                Stage(
                    "asm",
                    machine_code.cpu_assembly(llvm_ir, target.cpu, target.llvm_features),
                    "s",
                    seconds,
                )
            )
    return Binary(name, code, footprint)


def describe(target: Target) -> str:
    """All of a target that can change the code."""
    return (
        str(target)
        if isinstance(target, GpuTarget)
        else f"{target} {target.cpu} {target.llvm_features}"
    )


@functools.lru_cache(maxsize=_BINARIES_IN_MEMORY)
def cached_binary(name: str, source: str, variant: Variant, target: Target) -> Binary:
    cache = DiskCache.default()
    key = cache.key("kernel", source, repr(variant.plan), str(variant.size_class), describe(target))
    if (entry := cache.get(key)) is not None:
        return Binary(name, entry[_HEADER.size :], Footprint(*_HEADER.unpack_from(entry)))
    binary = compile_binary(source, variant, target)
    cache.put(key, _HEADER.pack(*astuple(binary.footprint)) + binary.code)
    return binary
