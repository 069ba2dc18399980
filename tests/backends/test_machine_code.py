"""CPU kernels, from emitted MLIR to loaded code."""

import ctypes
import gc
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.driver import half_conversions
from mlirfuse.errors import CompileError
from mlirfuse.ir.builders.control import loop
from mlirfuse.ir.builders.memory import advance, load, masked_load, masked_store, store
from mlirfuse.ir.builders.values import Value, apply, constants, fma
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.targets import host_processor

SHELL = "func.func @kernel(%source: !llvm.ptr, %out: !llvm.ptr) { return }"
OLDEST_CPU = ("x86-64", "")  # has no instructions for half types, fma or rounding


def lowered(body):
    with mlir_context():
        module = ir.Module.parse(SHELL)
        entry = module.body.operations[0].regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(entry):
            body(*(Value(argument, "ptr") for argument in entry.arguments))
        Pipeline.named("lower-cpu").run(module)
        return machine_code.llvm_ir(module)


def loaded(llvm_ir, cpu=None):
    code = machine_code.cpu_object(llvm_ir, *(cpu or host_processor()))
    return load_object(code, "kernel", half_conversions.needed_by(code))


def call(function, source, out):
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    signature(function.address)(source.data_ptr(), out.data_ptr())
    return out


def mapping(function, dtype="f32", count=16, lanes=16):
    def body(source, out):
        with loop(0, count, lanes) as index:
            result = function(load(advance(source, index, dtype), dtype, lanes))
            store(result, advance(out, index, result.dtype))

    return lowered(body)


@pytest.mark.parametrize("cpu", [None, OLDEST_CPU])
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: apply("math.sqrt", apply("math.absf", x)), lambda x: x.abs().double().sqrt()),
        (lambda x: apply("math.floor", x), torch.floor),
        (lambda x: apply("math.ceil", x), torch.ceil),
        (lambda x: apply("math.trunc", x), torch.trunc),
        (lambda x: apply("math.roundeven", x), torch.round),
        (lambda x: apply("math.copysign", 2.0, x), lambda x: 2 * x.sign()),
        (lambda x: fma(x, x, 0.25), lambda x: x * x + 0.25),
    ],
)
def test_math(function, reference, cpu):
    x = torch.arange(16) * 0.5 - 3.75 + torch.arange(16) % 2 * 0.25
    x[x == 0] = 2.5
    assert torch.equal(call(loaded(mapping(function), cpu), x, x.clone()), reference(x).float())


def test_products_and_sums_round_as_written():
    llvm_ir = mapping(lambda x: x * x - 1.0)
    x = torch.full((16,), 1 + 2**-12)
    assert (call(loaded(llvm_ir), x, x.clone()) == 2**-11).all()  # fused, it keeps 2**-24 more
    assert "vfm" not in machine_code.cpu_assembly(llvm_ir, "skylake-avx512", "")


def test_wide_vectors_stay_wide():
    assembly = machine_code.cpu_assembly(mapping(lambda x: x * x), "skylake-avx512", "")
    assert "zmm" in assembly
    assert "ymm" not in assembly


def test_masked_access():
    def body(source, out):
        mask = constants(range(8), "i32") < 3
        masked_store(masked_load(source, "f32", mask) + 0.5, out, mask)

    out = call(loaded(lowered(body)), torch.ones(3), torch.zeros(8))
    assert out.tolist() == [1.5] * 3 + [0] * 5


def assert_same_floats(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


HALF_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
WIDE_TYPES = {"f32": torch.float32, "f64": torch.float64}


@pytest.mark.parametrize("wide", WIDE_TYPES)
@pytest.mark.parametrize("half", HALF_TYPES)
def test_widening_without_instructions(half, wide):
    x = torch.arange(1 << 16).short().view(HALF_TYPES[half])
    function = loaded(mapping(lambda v: v.to(wide), half, len(x), 1), OLDEST_CPU)
    expected = x.to(WIDE_TYPES[wide])
    assert_same_floats(call(function, x, torch.zeros_like(expected)), expected)


@pytest.mark.parametrize("wide", WIDE_TYPES)
@pytest.mark.parametrize("half", HALF_TYPES)
def test_narrowing_without_instructions_rounds_once_to_even(half, wide):
    patterns = torch.arange(1 << 15).short()
    values = patterns.view(HALF_TYPES[half])
    lower = values[values.isfinite()]
    upper = values[1 : len(lower) + 1]
    gaps = lower.double().diff()
    ties = (lower.double() + torch.cat([gaps, gaps[-1:]]) / 2).to(WIDE_TYPES[wide])
    even = torch.where(patterns[: len(lower)] % 2 == 0, lower, upper)
    specials = torch.tensor([math.inf, math.nan, torch.finfo(ties.dtype).max], dtype=ties.dtype)
    x = torch.cat([ties.nextafter(ties * 0), ties, ties.nextafter(ties * 2), specials])
    expected = torch.cat([lower, even, upper, specials.to(lower.dtype)])
    x, expected = torch.cat([x, -x]), torch.cat([expected, -expected])
    function = loaded(mapping(lambda v: v.to(half), wide, len(x), 1), OLDEST_CPU)
    assert_same_floats(call(function, x, torch.zeros_like(expected)), expected)


def test_runs_on_torchs_thread_pool():
    function = loaded("""
        declare void @GOMP_parallel(ptr, ptr, i32, i32)
        declare void @GOMP_barrier()
        declare i32 @omp_get_thread_num()
        declare i32 @omp_get_num_threads()
        define internal void @work(ptr %out) {
          %thread = call i32 @omp_get_thread_num()
          %count = call i32 @omp_get_num_threads()
          call void @GOMP_barrier()
          %slot = getelementptr i32, ptr %out, i32 %thread
          store i32 %count, ptr %slot
          ret void
        }
        define void @kernel(ptr %unused, ptr %out) {
          call void @GOMP_parallel(ptr @work, ptr %out, i32 0, i32 0)
          ret void
        }""")
    before, out = torch.get_num_threads(), torch.zeros(1024, dtype=torch.int32)
    torch.set_num_threads(3)
    try:
        call(function, out, out)
    finally:
        torch.set_num_threads(before)
    assert out[:4].tolist() == [3, 3, 3, 0]


def test_code_is_in_no_file_and_outlives_its_neighbours():
    first, second = (loaded(mapping(lambda x, n=n: x + n)) for n in (1.0, 2.0))
    del first
    gc.collect()
    assert (call(second, torch.zeros(16), torch.zeros(16)) == 2).all()
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = np.array([[int(end, 16) for end in m[0].split("-")] for m in mappings], np.uint64)
    [index] = np.flatnonzero((spans[:, 0] <= second.address) & (second.address < spans[:, 1]))
    assert mappings[index][4] == "0"  # the inode


def test_threads_compile_at_once():
    def add(number):
        function = loaded(mapping(lambda x: x + float(number)))
        return call(function, torch.zeros(16), torch.zeros(16))[0].item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(add, range(9))) == list(range(9))


def test_errors_name_their_cause():
    with mlir_context(), pytest.raises(CompileError, match="not fully lowered"):
        machine_code.llvm_ir(ir.Module.parse(SHELL))
    with pytest.raises(CompileError, match="cannot read"):
        loaded("define nonsense")
    with pytest.raises(CompileError, match="cannot load 'kernel'"):
        loaded("define void @other() { ret void }")
    with pytest.raises(CompileError, match="'hopper' is not a GPU architecture"):
        machine_code.ptx("", "hopper")
    with pytest.raises(CompileError, match="from 'sm_80' on"):
        machine_code.ptx("", "sm_10")
