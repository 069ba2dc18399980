"""Conversions to and from the narrow float types give torch's bits."""

import functools
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from math_harness import accuracy, kernels

from mlirfuse.backends import machine_code

TARGETS = [target for target in kernels.TARGETS if kernels.runs_here(target)]
# For each: torch's type, and the type that carries its bits.
TYPES = {
    "bf16": (torch.bfloat16, np.int16),
    "f16": (torch.float16, np.float16),
    "f8E4M3FN": (torch.float8_e4m3fn, np.int8),
    "f8E5M2": (torch.float8_e5m2, np.int8),
}
TORCH_SATURATES = not torch.tensor(1e6).to(torch.float8_e4m3fn).float().isnan()


def decoded(stored, dtype):
    return torch.from_numpy(stored).view(TYPES[dtype][0]).float().numpy()


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@functools.cache
def every_tie_and_its_neighbours():
    ties = np.arange(1 << 20, dtype=np.uint32) << 12  # f16, the finest type, drops 13 bits
    return np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_widen_every_pattern(target, dtype):
    size = np.dtype(TYPES[dtype][1]).itemsize
    stored = np.arange(256**size).astype(f"u{size}").view(TYPES[dtype][1])
    result = kernels.run(target, lambda math, x: math.widen(x, dtype), [stored], np.float32)
    assert_same(result, decoded(stored, dtype))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_narrow_and_round_to(target, dtype):
    torch_type, stored_type = TYPES[dtype]
    x = every_tie_and_its_neighbours()
    expected = torch.from_numpy(x).to(torch_type).float().numpy()
    run = functools.partial(kernels.run, target, saturate_e4m3=TORCH_SATURATES)
    assert_same(
        decoded(run(lambda math, x: math.narrow(x, dtype), [x], stored_type), dtype), expected
    )
    assert_same(run(lambda math, x: math.round_to(x, dtype), [x]), expected)


@pytest.mark.parametrize(("saturate", "beyond"), [(True, 448), (False, np.nan)])
def test_e4m3_overflow_saturates_or_gives_nan(saturate, beyond):
    x = np.array([448, 464, 465, -1e6, np.inf, np.nan], np.float32)
    expected = np.array([448, 448, beyond, -beyond, beyond, np.nan], np.float32)
    run = functools.partial(kernels.run, "portable", saturate_e4m3=saturate)
    stored = run(lambda math, x: math.narrow(x, "f8E4M3FN"), [x], np.int8)
    assert_same(decoded(stored, "f8E4M3FN"), expected)
    assert_same(run(lambda math, x: math.round_to(x, "f8E4M3FN"), [x]), expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_scalar_f64_rounds_by_way_of_f32(target, dtype):
    x = np.append(accuracy.special_values("f64"), [1 + 2**-8 + 2**-40, 0.1])
    expected = torch.from_numpy(x).float().to(TYPES[dtype][0]).float().numpy()
    run = functools.partial(kernels.run, target, lanes=1, saturate_e4m3=TORCH_SATURATES)
    result = run(lambda math, x: math.widen(math.narrow(x, dtype), dtype), [x], np.float32)
    assert_same(result, expected)


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "gpu"])
def test_conversions_call_nothing_on_the_cpu(target):
    def through_every_type(math, x):
        for dtype in TYPES:
            x = math.widen(math.narrow(x, dtype), dtype) + math.round_to(x, dtype)
        return x

    cpu, _, lanes = kernels.CPUS[target]
    text = kernels.cpu_ir(target, through_every_type, ["f32"] * 2, lanes)
    assert not re.search(r"\tcall", machine_code.cpu_assembly(text, cpu, ""))


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("bf16", "cvt.rn.bf16x2.f32"),
        ("f16", "cvt.rn.f16x2.f32"),
        ("f8E4M3FN", "cvt.rn.satfinite.e4m3x2.f32"),
        ("f8E5M2", "cvt.rn.satfinite.e5m2x2.f32"),
    ],
)
def test_the_gpu_converts_in_pairs(dtype, instruction, tmp_path):
    ptx = functools.partial(kernels.ptx, lanes=8)
    stored = kernels.dtype_of(np.empty(0, TYPES[dtype][1]))
    assert ptx(lambda math, x: math.narrow(x, dtype), ["f32", stored]).count(instruction) == 4
    if shutil.which("ptxas") is None:
        pytest.skip("ptxas is not installed")
    (tmp_path / "kernel.ptx").write_text(ptx(lambda math, x: math.round_to(x, dtype), ["f32"] * 2))
    subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)
