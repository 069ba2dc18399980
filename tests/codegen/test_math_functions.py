"""The math library against wider arithmetic, on every target."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from math_harness import accuracy, kernels

from mlirfuse.backends import machine_code
from mlirfuse.errors import CompileError

TARGETS = [target for target in kernels.TARGETS if kernels.runs_here(target)]
WITH_SLEEF = [target for target in TARGETS if target.startswith("avx")]
SAMPLES = 40_000
EXACT = ["arith.remf", "arith.maximumf", "arith.minimumf"]
# In ulp, and 2.5 for the rest.
BOUNDS = dict.fromkeys(EXACT, 0) | {"math.sqrt": 0.5, "arith.divf": 0.5}
COARSE_BOUND = 24  # 2**-20 is 8 to 16 ulp, and a power also rounds its logarithm
COARSE = [f"math.{name}" for name in ("exp", "exp2", "log", "log2", "log10", "powf", "tanh", "erf")]
COARSE += ["math.log1p", "math.asinh", "math.acosh", "math.atanh"]
COARSE += ["math.sqrt", "math.rsqrt", "arith.divf"]
INLINE = [op for op in accuracy.FUNCTIONS if kernels.is_inline(op, "f32")]


def check(target, op, dtype, bound, coarse=False):
    operands = accuracy.samples(op, dtype, SAMPLES, coarse)
    result, exact = kernels.evaluate(target, op, operands, coarse), accuracy.reference(op, operands)
    errors = accuracy.ulp_errors(result, exact, coarse)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{[x[worst] for x in operands]} gave {result[worst]}"
    if not coarse and op not in ("arith.maximumf", "arith.minimumf"):
        zero = result == 0
        np.testing.assert_array_equal(np.signbit(result[zero]), np.signbit(exact[zero]))


@pytest.mark.parametrize("op", INLINE)
@pytest.mark.parametrize("target", TARGETS)
def test_f32(target, op):
    check(target, op, "f32", BOUNDS.get(op, 2.5))


@pytest.mark.parametrize("op", COARSE)
@pytest.mark.parametrize("target", TARGETS)
def test_coarse_f32(target, op):
    check(target, op, "f32", COARSE_BOUND, coarse=True)


@pytest.mark.parametrize("op", ["math.exp", "math.log", "math.rsqrt", "arith.maximumf"])
@pytest.mark.parametrize("target", TARGETS)
def test_f64(target, op):
    check(target, op, "f64", BOUNDS.get(op, 2))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, t) for op in accuracy.FUNCTIONS for t in ("f32", "f64") if not kernels.is_inline(op, t)],
)
def test_the_rest_call_the_right_c_function(op, dtype):
    check("portable", op, dtype, BOUNDS.get(op, 5))  # the loosest, erfc, is libm's to keep
    for target in WITH_SLEEF:
        check(target, op, dtype, BOUNDS.get(op, 2))


@pytest.mark.parametrize("target", WITH_SLEEF)
def test_results_next_to_overflow_are_finite(target):
    for op, x in [("math.sinh", -710.4), ("math.cosh", 710.4), ("math.log1p", 1.7e308)]:
        operands = [np.array([x, 1.0])]
        result, exact = kernels.evaluate(target, op, operands), accuracy.reference(op, operands)
        assert accuracy.ulp_errors(result, exact).max() <= 2


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("target", WITH_SLEEF)
def test_a_remainder_next_to_a_whole_multiple_is_exact(target, kind):
    random = np.random.default_rng(0)
    b = random.uniform(0.01, 100, 5000).astype(kind)
    multiples = np.exp2(random.uniform(0, np.finfo(kind).nmant + 3, 5000)).round().astype(kind) * b
    a = np.concatenate([multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf)])
    operands = [a, np.tile(b, 3)]
    np.testing.assert_array_equal(
        kernels.evaluate(target, "arith.remf", operands), np.fmod(*operands)
    )


@pytest.mark.parametrize("target", WITH_SLEEF)
def test_a_torch_without_sleef_gets_libm(target):
    for sleef in (True, False):
        text = kernels.cpu_ir(target, kernels.calling("math.tan"), ["f64"] * 2, 4, sleef=sleef)
        assert ("@Sleef_tand" in text, "@tan(" in text) == (sleef, not sleef)


@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize("op", ["math.tanh", "math.erf"])
@pytest.mark.parametrize("target", TARGETS)
def test_gelu_can_add_one_to_the_negative_tail(target, op, coarse):
    x = np.linspace(-12, -1.5, SAMPLES, dtype=np.float32)
    result, exact = kernels.evaluate(target, op, [x], coarse), accuracy.reference(op, [x])
    assert abs(result - exact).max() <= 2**-23
    assert result.min() == -1
    assert (result[x < -9.5] == -1).all()


@pytest.mark.sliced
@pytest.mark.parametrize("op", ["math.exp", "math.log", "math.erf", "math.sin", "math.tan"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_lane_ignores_its_neighbours_and_their_number(target, op):
    (x,) = accuracy.samples(op, "f32", 2000)
    x = np.random.default_rng(0).permutation(x)
    alone = kernels.evaluate(target, op, [x], lanes=1)
    for lanes in (3, 16 if target == "gpu" else 32):
        np.testing.assert_array_equal(kernels.evaluate(target, op, [x], lanes=lanes), alone)


@pytest.mark.parametrize("target", TARGETS)
def test_powers_and_logarithms_of_two_are_exact(target):
    exponents = np.arange(-149, 128, dtype=np.float32)
    powers = np.exp2(exponents.astype(np.float64)).astype(np.float32)
    two = np.full_like(powers, 2)
    np.testing.assert_array_equal(kernels.evaluate(target, "math.exp2", [exponents]), powers)
    np.testing.assert_array_equal(kernels.evaluate(target, "math.powf", [two, exponents]), powers)
    np.testing.assert_array_equal(kernels.evaluate(target, "math.log2", [powers]), exponents)


def sum_of(ops):
    def function(library, x, y):
        total = library.fma(x, y, x)
        for op in ops:
            total += library.call(op, [x, y] if op in accuracy.BINARY else [x], False)
        return total

    return function


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "gpu"])
def test_inline_functions_call_nothing_on_the_cpu(target):
    # SSE2 cannot round to an integer, which these three need.
    rounding = ["math.powf", "math.sin", "math.cos"] if target == "portable" else []
    function = sum_of([op for op in INLINE if op not in rounding])
    cpu, _, lanes = kernels.CPUS[target]
    text = kernels.cpu_ir(target, function, ["f32"] * 3, lanes)
    assert not re.search(r"\tcall", machine_code.cpu_assembly(text, cpu, ""))


@pytest.mark.parametrize("arch", [80, 90])
def test_inline_functions_assemble_without_libdevice(arch, tmp_path, monkeypatch):
    monkeypatch.delattr(machine_code.libdevice, "bitcode")
    (tmp_path / "kernel.ptx").write_text(kernels.ptx(sum_of(INLINE), ["f32"] * 3, 2, arch))
    if shutil.which("ptxas") is None:
        pytest.skip("ptxas is not installed")
    subprocess.run(["ptxas", f"-arch=sm_{arch}", "kernel.ptx"], cwd=tmp_path, check=True)


def test_the_gpu_calls_libdevice_for_the_rest():
    text = kernels.gpu_module(sum_of(["arith.remf", "arith.remf"]), ["f32"] * 3, 2)
    assert text.count("llvm.func @__nv_fmodf") == 1
    check("gpu", "arith.remf", "f32", 0)


@pytest.mark.parametrize(("op", "dtype"), [("math.ctpop", "f32"), ("math.exp", "f16")])
def test_an_unknown_op_or_type_is_named(op, dtype):
    with pytest.raises(CompileError, match=f"no {op} for {dtype}"):
        kernels.cpu_ir("portable", kernels.calling(op), [dtype] * 2, 1)
