"""The math library on NVIDIA GPUs, built on the approximate instructions."""

from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.codegen.gpu.hardware import approximate
from mlirfuse.codegen.math import coefficients
from mlirfuse.codegen.math.exponential import LOG2_E
from mlirfuse.codegen.math.formats import F32, LN2, LN10, pieces
from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.math.primitives import bits_of, magnitude, power_of_two
from mlirfuse.ir.control import fold_loop
from mlirfuse.ir.values import Value, apply, select

_FIRST_ARCH_WITH_BF16 = 80  # also the first whose max and min can pass NaN on
_DENORMAL_LIFT = 2.0**24  # makes any denormal normal, and has an exact square root


def _exp(target: MathLibrary, x: Value) -> Value:
    """Only the power of two is clamped. What is left of x takes ex2 to zero or infinity."""
    rounder = F32.rounder + F32.bias
    rounded = target.fma(x, LOG2_E, rounder)
    rounded = target.clamp(rounded, rounder + 1 - F32.bias, rounder + F32.bias)
    high, low = pieces(1 / LN2, 24, 24)
    rest = target.fma(x, low, target.fma(x, high, rounder - rounded))
    return approximate("ex2", rest) * power_of_two(bits_of(rounded), "f32")


def _exp2(_: MathLibrary, x: Value) -> Value:
    denormal = x < 1 - F32.bias
    result = approximate("ex2", select(denormal, x + 24.0, x))
    return select(denormal, result * (1 / _DENORMAL_LIFT), result)


def _rsqrt(_: MathLibrary, x: Value) -> Value:
    denormal = magnitude(x) < F32.smallest_normal
    result = approximate("rsqrt", select(denormal, x * _DENORMAL_LIFT, x))
    return select(denormal, result * _DENORMAL_LIFT**0.5, result)


def _coarse_log(log_of_two: float) -> Callable[[MathLibrary, Value], Value]:
    """lg2's error is absolute, so a short series takes over around 1."""

    def rule(target: MathLibrary, x: Value) -> Value:
        offset = x - 1.0
        terms = [term * log_of_two * LOG2_E for term in coefficients.LOG_COARSE]
        near = offset * target.polynomial(offset, terms)
        far = approximate("lg2", x) * log_of_two
        return select(magnitude(offset) < coefficients.COARSE_SERIES_END, near, far)

    return rule


class GpuMath(MathLibrary):
    """`arch` is the compute capability, such as 90."""

    external_prefix = "__nv_"

    def __init__(self, module_body: ir.Block, arch: int, *, saturate_e4m3: bool = True) -> None:
        super().__init__(module_body, saturate_e4m3=saturate_e4m3)
        self.arch = arch
        self.rules["f32"] |= {"math.exp": _exp, "math.exp2": _exp2, "math.rsqrt": _rsqrt}
        self.coarse_rules["f32"] |= {
            "math.sqrt": lambda _, x: approximate("sqrt", x),
            "math.rsqrt": lambda _, x: approximate("rsqrt", x),
            "math.log": _coarse_log(float(LN2)),
            "math.log2": _coarse_log(1),
            "math.log10": _coarse_log(float(LN2 / LN10)),
        }

    def converts(self, dtype: str) -> bool:
        return dtype == "f16" or (dtype == "bf16" and self.arch >= _FIRST_ARCH_WITH_BF16)

    def maximum(self, a: Value, b: Value) -> Value:
        if self._has_nan_aware_max(a):
            return apply("arith.maximumf", a, b)
        return select((b > a) | b.is_nan(), b, a)

    def minimum(self, a: Value, b: Value) -> Value:
        if self._has_nan_aware_max(a):
            return apply("arith.minimumf", a, b)
        return select((b < a) | b.is_nan(), b, a)

    def _has_nan_aware_max(self, x: Value) -> bool:
        return x.dtype == "f32" and self.arch >= _FIRST_ARCH_WITH_BF16

    def at_most(self, x: Value, limit: float) -> Value:
        if self._has_nan_aware_max(x):
            return apply("arith.minimumf", x, limit)
        return super().at_most(x, limit)

    def at_least(self, x: Value, limit: float) -> Value:
        if self._has_nan_aware_max(x):
            return apply("arith.maximumf", x, limit)
        return super().at_least(x, limit)

    def reciprocal(self, x: Value) -> Value:
        return approximate("rcp", x)

    def coarse_exp2(self, x: Value) -> Value:
        return approximate("ex2", x)

    exp2_in_range = coarse_exp2

    def log_of_special(self, x: Value) -> Value:
        return approximate("lg2", x) if x.dtype == "f32" else super().log_of_special(x)

    def seldom(self, function: Callable[[Value], Value], x: Value) -> Value:
        """One copy of the code, in a loop. The lanes rotate, since registers can't be indexed."""
        if x.lanes == 1:
            return function(x)

        def step(_: Value, state: list[Value]) -> list[Value]:
            return [state[0].shuffle(range(1, x.lanes + 1), function(state[0][0]).splat(x.lanes))]

        return fold_loop(0, x.lanes, 1, [x], step, "i32")[0]
