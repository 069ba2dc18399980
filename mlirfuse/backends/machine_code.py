"""From the llvm dialect to object code and PTX.

MLIR's own LLVM has no NVPTX back end, so modules cross over to llvmlite's as text. Each compilation
has an LLVM context and a target machine of its own, so any thread may call any function here.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLLVM import translate_module_to_llvmir

from mlirfuse.backends.nvidia import libdevice, ptxas_faults
from mlirfuse.codegen.float_literals import for_older_llvm
from mlirfuse.errors import CompileError

if TYPE_CHECKING:
    from llvmlite.binding import ModuleRef, PassBuilder, TargetMachine

_LOWERED_OPS = ("llvm.", "nvvm.", "builtin.module", "gpu.module")
_GPU_TRIPLE = "nvptx64-nvidia-cuda"
# We write PTX for these architectures alone, and the driver compiles it for any later one. LLVM
# aborts on an architecture that it doesn't know, and from sm_100 on it pairs products and sums
# into `f32x2` instructions, which ptxas contracts in spite of their `.rn`.
_ARCHITECTURES = 80, 89, 90
# CUDA 12.1's. It brought the float8 conversions of sm_89, atomics of vectors and large arguments.
_PTX_VERSION = "+ptx81"


@functools.cache
def llvm_binding() -> ModuleType:
    """llvmlite, with its targets registered. Imported late, as most passes don't need it."""
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    module: ModuleType = binding
    return module


def llvm_ir(module: ir.Module) -> str:
    """A lowered module, or the gpu.module inside it, as text that llvmlite reads."""
    gpu_modules = [op for op in module.body if op.operation.name == "gpu.module"]
    root = gpu_modules[0] if gpu_modules else module
    _check_lowered(root.operation)
    text = for_older_llvm(translate_module_to_llvmir(root.operation))
    return libdevice.without_needless_calls(text) if gpu_modules else text


def _check_lowered(root: ir.Operation) -> None:
    """MLIR's translation crashes the process on an op that it doesn't know."""
    left_over: set[str] = set()

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not op.name.startswith(_LOWERED_OPS):
            left_over.add(op.name)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    if left_over:
        names = ", ".join(sorted(left_over))
        raise CompileError(f"the module is not fully lowered to LLVM: it still has {names}")


def cpu_object(llvm_ir: str, cpu: str, features: str) -> bytes:
    """Position-independent object code."""
    machine = _cpu_machine(cpu, features)
    with _optimized(llvm_ir, machine) as module:
        return bytes(machine.emit_object(module))


def host_object(llvm_ir: str) -> bytes:
    """For any processor of this family. Host code only calls, so it is not worth optimising."""
    llvm, machine = llvm_binding(), _cpu_machine("", "", level=0)
    with llvm.create_context() as context, _parsed(llvm_ir, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return bytes(machine.emit_object(module))


def cpu_assembly(llvm_ir: str, cpu: str, features: str) -> str:
    """What `cpu_object` gives, for reading."""
    machine = _cpu_machine(cpu, features)
    with _optimized(llvm_ir, machine) as module:
        return str(machine.emit_assembly(module))


def ptx_arch(arch: str) -> int:
    """The architecture whose PTX serves `arch`, such as 90 for "sm_120"."""
    number = re.fullmatch(r"sm_(\d{2,3})", arch)
    if number is None or int(number[1]) < min(_ARCHITECTURES):
        raise CompileError(f"{arch!r} is not a GPU architecture from 'sm_{min(_ARCHITECTURES)}' on")
    return max(written for written in _ARCHITECTURES if written <= int(number[1]))


def ptx(llvm_ir: str, arch: str) -> str:
    """PTX for `arch`, such as "sm_90". Products and sums carry `.rn`, so ptxas won't fuse them."""
    written = f"{ptx_arch(arch)}{'a' * ('wgmma.' in llvm_ir)}"  # which no other GPU can run
    target, version = llvm_binding().Target.from_triple(_GPU_TRIPLE), _PTX_VERSION
    machine = target.create_target_machine(f"sm_{written}", version, opt=2, codemodel="default")
    with _optimized(llvm_ir, machine) as module:
        return ptxas_faults.avoided_in(str(machine.emit_assembly(module)))


def _cpu_machine(cpu: str, features: str, level: int = 2) -> TargetMachine:
    llvm = llvm_binding()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small")


@contextmanager
def _optimized(llvm_ir: str, machine: TargetMachine) -> Iterator[ModuleRef]:
    llvm = llvm_binding()
    with llvm.create_context() as context, _parsed(llvm_ir, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        builder = _pass_builder(machine)
        if machine.triple == _GPU_TRIPLE and libdevice.is_needed_by(llvm_ir):
            _link_libdevice(module, context, builder)
        builder.getModulePassManager().run(module, builder)
        yield module


def _parsed(llvm_ir: str, context: object) -> ModuleRef:
    try:
        return llvm_binding().parse_assembly(llvm_ir, context)
    except RuntimeError as error:
        raise CompileError(f"LLVM cannot read the module: {error}") from error


def _pass_builder(machine: TargetMachine) -> PassBuilder:
    """O1 is the shortest of llvmlite's pipelines that hoists out of loops.

    The tile level has fixed the widths and unrolling, so LLVM is not asked to try again.
    """
    llvm = llvm_binding()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    return llvm.create_pass_builder(machine, tuning)


def _link_libdevice(module: ModuleRef, context: object, builder: PassBuilder) -> None:
    own = {function.name for function in module.functions if not function.is_declaration}
    library = llvm_binding().parse_bitcode(libdevice.bitcode(), context)
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name not in own:
            function.linkage = "internal"
    # Drop the hundreds of unused functions before any other pass spends time on them.
    passes = llvm_binding().create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)
