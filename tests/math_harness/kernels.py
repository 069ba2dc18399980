"""Compiles a function of `Value`s for one target, and maps it over arrays."""

import ctypes

import numpy as np
from emulator import EmulatedKernel, lowered
from torch_mlir import ir
from torch_mlir.dialects import func

from mlirfuse.backends import machine_code
from mlirfuse.backends.cpu.math import CpuMath
from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.math import GpuMath
from mlirfuse.codegen.math.library import F32, F64
from mlirfuse.driver import half_conversions
from mlirfuse.ir.builders.control import loop
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import Value, mlir_type
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.runtime.cpu_loader import has_sleef, load_object
from mlirfuse.targets import host_processor
from mlirfuse.units import WARP

_AVX2 = frozenset({"avx2", "fma", "f16c"})
# For each: LLVM's name for a processor with no more than these features, and its f32 lanes.
CPUS = {
    "avx512": ("x86-64-v4", _AVX2 | {"avx512f", "avx512dq", "avx512bw", "avx512vl"}, 16),
    "avx2": ("x86-64-v3", _AVX2, 8),
    "neon": ("generic", frozenset({"neon"}), 4),
    "portable": ("generic", frozenset(), 4),
}
TARGETS = [*CPUS, "gpu"]
_GPU_LANES = 4


def runs_here(target):
    features = set(host_processor()[1].split(","))
    return target not in CPUS or all(f"+{name}" in features for name in CPUS[target][1])


def dtype_of(array):
    return f"{'f' if array.dtype.kind == 'f' else 'i'}{8 * array.itemsize}"


def _map_at(index, library, function, pointers, dtypes, lanes):
    *sources, result = (advance(p, index, t) for p, t in zip(pointers, dtypes, strict=True))
    operands = [load(p, t, lanes) for p, t in zip(sources, dtypes, strict=False)]
    store(function(library, *operands), result)


def cpu_ir(target, function, dtypes, lanes, **options):
    """`kernel(count, *operands, result)`, where `dtypes` lists the operands' and the result's."""
    with mlir_context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            types = [mlir_type("i64"), *(mlir_type("ptr") for _ in dtypes)]
            entry = func.FuncOp("kernel", (types, [])).add_entry_block()
        library = CpuMath(module.body, CPUS[target][1], **{"sleef": has_sleef()} | options)
        count, *pointers = entry.arguments
        with ir.InsertionPoint(entry):
            with loop(0, Value(count, "i64"), lanes) as index:
                _map_at(
                    index, library, function, [Value(p, "ptr") for p in pointers], dtypes, lanes
                )
            func.ReturnOp([])
        Pipeline.named("lower-cpu").run(module)
        return machine_code.llvm_ir(module)


def gpu_module(function, dtypes, lanes, arch=90, **options):
    """The same kernel for one warp, as text before lowering."""
    with mlir_context():
        module = ir.Module.create()
        arguments = ["i64", *("ptr" for _ in dtypes)]
        with hardware.kernel_function(module, "kernel", arguments, WARP, 1) as (count, *pointers):
            library = GpuMath(module.body.operations[0].regions[0].blocks[0], arch, **options)
            with loop(hardware.thread_id().to("i64") * lanes, count, WARP * lanes) as index:
                _map_at(index, library, function, pointers, dtypes, lanes)
        return str(module)


def ptx(function, dtypes, lanes, arch=90, **options):
    with mlir_context():
        module = ir.Module.parse(gpu_module(function, dtypes, lanes, arch, **options))
        Pipeline.named("lower-gpu").run(module)
        return machine_code.ptx(machine_code.llvm_ir(module), f"sm_{arch}")


def _run_in_emulator(text, arrays):
    slots = np.array([len(arrays[0]), *(array.ctypes.data for array in arrays)], np.int64)
    EmulatedKernel(lowered(text), "kernel").launch(1, WARP, 0, 1, False, slots.tobytes())


def _run_on_cpu(target, text, arrays):
    code = machine_code.cpu_object(text, CPUS[target][0], "")
    kernel = load_object(code, "kernel", half_conversions.needed_by(code))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
    signature(kernel.address)(len(arrays[0]), *(array.ctypes.data for array in arrays))


def run(target, function, operands, result_type=None, lanes=None, **options):
    """`function(library, *values)` over arrays. The result has the first one's type by default."""
    lanes = lanes or (CPUS[target][2] if target in CPUS else _GPU_LANES)
    count = len(operands[0])
    arrays = [np.pad(operand, (0, -count % lanes)) for operand in operands]
    arrays.append(np.empty(len(arrays[0]), result_type or operands[0].dtype))
    dtypes = [dtype_of(array) for array in arrays]
    if target in CPUS:
        _run_on_cpu(target, cpu_ir(target, function, dtypes, lanes, **options), arrays)
    else:
        _run_in_emulator(gpu_module(function, dtypes, lanes, **options), arrays)
    return arrays[-1][:count]


def calling(op, coarse=False):
    return lambda library, *values: library.call(op, list(values), coarse)


def evaluate(target, op, operands, coarse=False, lanes=None):
    return run(target, calling(op, coarse), operands, lanes=lanes)


def is_inline(op, dtype):
    return op in {"f32": F32, "f64": F64}[dtype]
