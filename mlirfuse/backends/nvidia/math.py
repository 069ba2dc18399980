"""The math library on NVIDIA GPUs, built on the approximate instructions."""

import math
from collections.abc import Callable
from functools import partial

from torch_mlir import ir

from mlirfuse.backends.nvidia.hardware import approximate
from mlirfuse.codegen.intrinsics import call
from mlirfuse.codegen.math import coefficients
from mlirfuse.codegen.math.exponential import LOG2_E
from mlirfuse.codegen.math.formats import F32, LN2, LN10, pieces
from mlirfuse.codegen.math.hyperbolic import Inverses
from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, power_of_two
from mlirfuse.ir.builders.control import carrying_loop
from mlirfuse.ir.builders.values import Value, apply, constant, from_lanes, select

_FIRST_ARCH_WITH_FLOAT8 = 89
_FLOAT8_PAIRS = {"f8E4M3FN": "e4m3x2", "f8E5M2": "e5m2x2"}
# Half a step above the largest number. The tie goes to the even side: down, and up to infinity.
_E4M3_LAST_TIE, _E5M2_LAST_TIE = 464.0, 61440.0
_LIFT_BITS = 24  # makes any denormal normal, and is even, for the sake of rsqrt
_DENORMAL_LIFT = 2.0**_LIFT_BITS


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
    result = approximate("ex2", select(denormal, x + _LIFT_BITS, x))
    return select(denormal, result * (1 / _DENORMAL_LIFT), result)


def _rsqrt(_: MathLibrary, x: Value) -> Value:
    denormal = magnitude(x) < F32.smallest_normal
    result = approximate("rsqrt", select(denormal, x * _DENORMAL_LIFT, x))
    return select(denormal, result * _DENORMAL_LIFT**0.5, result)


def _log_of(target: Primitives, x: Value, offset: Value, log_of_two: float) -> Value:
    """lg2's error is absolute, so around 1 a short series in `offset`, x - 1, takes over."""
    terms = [term * log_of_two * LOG2_E for term in coefficients.LOG_COARSE]
    near = offset * target.polynomial(offset, terms)
    far = approximate("lg2", x) * log_of_two
    return select(magnitude(offset) < coefficients.COARSE_SERIES_END, near, far)


def _coarse_log(log_of_two: float) -> Callable[[MathLibrary, Value], Value]:
    return lambda target, x: _log_of(target, x, x - 1.0, log_of_two)


def _coarse_log1p(target: Primitives, x: Value) -> Value:
    return _log_of(target, x + 1.0, x, float(LN2))


_COARSE_INVERSES = Inverses(
    _coarse_log1p, partial(approximate, "sqrt"), lambda a, b: a * approximate("rcp", b)
)


def _pack_float8(pair: str, low: Value, high: Value) -> Value:
    """Two f32 as two i8, saturated."""
    return call(f"nvvm.ff.to.{pair}.rn", "i16", 1, high, low).bitcast("i8")


def _unpack_e4m3(low: Value, high: Value) -> Value:
    """Two i8 as two f16."""
    return call("nvvm.e4m3x2.to.f16x2.rn", "f16", 2, from_lanes([low, high]).bitcast("i16"))


def _by_pairs(convert: Callable[[Value, Value], Value], x: Value) -> Value:
    pairs = [convert(x[lane], x[min(lane + 1, x.lanes - 1)]) for lane in range(0, x.lanes, 2)]
    return from_lanes([pairs[lane // 2][lane % 2] for lane in range(x.lanes)])


class GpuMath(MathLibrary):
    """`arch` is the compute capability, such as 90."""

    external_prefix = "__nv_"

    def __init__(self, module_body: ir.Block, arch: int, *, saturate_e4m3: bool = True) -> None:
        super().__init__(module_body, saturate_e4m3=saturate_e4m3)
        self.has_float8 = arch >= _FIRST_ARCH_WITH_FLOAT8
        self.rules["f32"] |= {"math.exp": _exp, "math.exp2": _exp2, "math.rsqrt": _rsqrt}
        self.coarse_rules["f32"] |= {
            "math.sqrt": lambda _, x: approximate("sqrt", x),
            "math.rsqrt": lambda _, x: approximate("rsqrt", x),
            "math.log": _coarse_log(float(LN2)),
            "math.log2": _coarse_log(1),
            "math.log10": _coarse_log(float(LN2 / LN10)),
            "math.log1p": _coarse_log1p,
            **_COARSE_INVERSES.rules,
        }

    def converts(self, dtype: str) -> bool:
        return dtype in ("f16", "bf16")

    def widen(self, stored: Value, dtype: str) -> Value:
        if self.has_float8 and dtype == "f8E4M3FN":
            return _by_pairs(_unpack_e4m3, stored).to("f32")
        if dtype == "bf16" and stored.lanes > 1:  # one instruction for each half of a word
            words, pairs = stored.bitcast("i32"), range(stored.lanes // 2)
            low, high = (half.bitcast("f32") for half in (words << 16, words & -(1 << 16)))
            return from_lanes([half[pair] for pair in pairs for half in (low, high)])
        return super().widen(stored, dtype)

    def narrow(self, x: Value, dtype: str) -> Value:
        if not self.has_float8 or dtype not in _FLOAT8_PAIRS:
            return super().narrow(x, dtype)
        x = x.to("f32")
        if dtype == "f8E4M3FN" and not self.saturate_e4m3:
            x = select(magnitude(x) > _E4M3_LAST_TIE, math.nan, x)
        bits = _by_pairs(lambda low, high: _pack_float8(_FLOAT8_PAIRS[dtype], low, high), x)
        if dtype == "f8E5M2":  # infinity is the pattern after the largest number
            return bits + (magnitude(x) >= _E5M2_LAST_TIE).to("i8")
        return bits

    def round_to(self, x: Value, dtype: str) -> Value:
        if self.has_float8 and dtype in _FLOAT8_PAIRS:
            return self.widen(self.narrow(x, dtype), dtype)
        return super().round_to(x, dtype)

    def maximum(self, a: Value, b: Value) -> Value:
        """Only f32 has a maximum and a minimum instruction that pass NaN on."""
        if a.dtype == "f32":
            return apply("arith.maximumf", a, b)
        return select((b > a) | b.is_nan(), b, a)

    def minimum(self, a: Value, b: Value) -> Value:
        if a.dtype == "f32":
            return apply("arith.minimumf", a, b)
        return select((b < a) | b.is_nan(), b, a)

    def at_most(self, x: Value, limit: float) -> Value:
        if x.dtype == "f32":
            return apply("arith.minimumf", x, limit)
        return super().at_most(x, limit)

    def at_least(self, x: Value, limit: float) -> Value:
        if x.dtype == "f32":
            return apply("arith.maximumf", x, limit)
        return super().at_least(x, limit)

    def reciprocal(self, x: Value) -> Value:
        return approximate("rcp", x)

    def coarse_exp2(self, x: Value) -> Value:
        return approximate("ex2", x)

    exp2_in_range = coarse_exp2

    def split_exponent(self, x: Value) -> tuple[Value, Value]:
        """The exponent is lg2's result rounded, which brings the special cases with it."""
        if x.dtype != "f32":
            return super().split_exponent(x)
        denormal = x < F32.smallest_normal
        normal = select(denormal, x * _DENORMAL_LIFT, x)
        rounded = approximate("lg2", normal) + (0.5 - math.log2(1.5)) + F32.rounder
        mantissa = (bits_of(normal) - (bits_of(rounded) << F32.mantissa_bits)).bitcast("f32")
        lift = select(denormal, constant(F32.rounder + _LIFT_BITS, "f32"), F32.rounder)
        return self.at_most(mantissa, 2.0), rounded - lift  # the limit is for infinity

    def seldom(self, function: Callable[[Value], Value], x: Value) -> Value:
        """One copy of the code, in a loop. The lanes rotate, since registers can't be indexed."""
        if x.lanes == 1:
            return function(x)

        def step(_: Value, state: list[Value]) -> list[Value]:
            return [state[0].shuffle(range(1, x.lanes + 1), function(state[0][0]).splat(x.lanes))]

        # Unrolled, as ptxas would have it, the copies take three times the kernel's registers.
        return carrying_loop(0, x.lanes, 1, [x], step, "i32", may_unroll=False)[0]
