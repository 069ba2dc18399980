"""Floats printed by MLIR's LLVM keep every bit when llvmlite's LLVM reads them."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.codegen.float_literals import for_older_llvm
from mlirfuse.ir.context import mlir_context
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.targets import host_processor


def assert_survives(dtype, bits):
    bits = np.append(bits, np.array([0, 1], bits.dtype))  # so that it is never a splat
    with mlir_context():
        module = ir.Module.parse(
            f'llvm.mlir.global constant @table(dense<"0x{bits.tobytes().hex()}">'
            f" : tensor<{len(bits)}x{dtype}>) : !llvm.array<{len(bits)} x {dtype}>"
        )
        llvm_ir = machine_code.llvm_ir(module)
    table = load_object(machine_code.cpu_object(llvm_ir, *host_processor()), "table")
    loaded = np.frombuffer(ctypes.string_at(table.address, bits.nbytes), bits.dtype)
    np.testing.assert_array_equal(loaded, bits)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_16_bit_pattern(dtype):
    assert_survives(dtype, np.arange(1 << 16, dtype=np.uint16))


@pytest.mark.parametrize(("dtype", "size", "fraction"), [("f32", 4, 23), ("f64", 8, 52)])
def test_every_exponent_and_short_decimals(dtype, size, fraction):
    signs_and_exponents = np.arange(1 << (8 * size - fraction), dtype=f"u{size}") << fraction
    quiet = 1 << (fraction - 1)
    fractions = np.array([0, 1, quiet, quiet + 1, 2 * quiet - 1], f"u{size}")
    decimals = np.array(
        [float(f"{d}e{e}") for d in (1, -3, 1.7) for e in range(-45, 38)], f"f{size}"
    )
    patterns = (signs_and_exponents[:, None] | fractions).ravel()
    assert_survives(dtype, np.concatenate([patterns, decimals.view(f"u{size}")]))


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.lists(st.integers(0, 2**64 - 1), min_size=1), st.lists(st.floats(), min_size=1))
def test_fuzz(patterns, numbers):
    bits = np.concatenate([np.array(patterns, np.uint64), np.array(numbers).view(np.uint64)])
    assert_survives("f64", bits)
    assert_survives("f32", bits.view(np.uint32))


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("  %1 = fadd half %0, 1.000000e+00", "  %1 = fadd half %0, 0xH3C00"),
        (
            "  %1 = phi half [ +inf, %2 ], [ -inf, %3 ]",
            "  %1 = phi half [ 0xH7C00, %2 ], [ 0xHFC00, %3 ]",
        ),
        (
            "  %1 = fmul <2 x half> %0, splat (half +qnan)",
            "  %1 = fmul <2 x half> %0, splat (half 0xH7E00)",
        ),
        ("  call void @f(half +inf, bfloat +inf)", "  call void @f(half 0xH7C00, bfloat 0xR7F80)"),
        ("  %1 = fadd half %float, f0x0001", "  %1 = fadd half %float, 0xH0001"),
    ],
)
def test_literal_takes_the_type_before_it(new, old):
    assert for_older_llvm(new) == old


def test_strings_are_left_alone():
    line = '@message = constant [23 x i8] c"float +inf 1.000000e-01"'
    assert for_older_llvm(line) == line
