"""exp, exp2 and expm1: take out a power of two, and fit what is left with a polynomial."""

import math

from mlirfuse.codegen.math import coefficients
from mlirfuse.codegen.math.formats import F32, FORMATS, LN2, pieces
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, power_of_two
from mlirfuse.ir.builders.values import Value, select

LOG2_E = 1 / math.log(2)
# The first piece is short enough that its product with any exponent is exact, even without FMA.
LN2_PIECES = {"f32": pieces(LN2, 15, 24), "f64": pieces(LN2, 41, 53)}
EXP_TERMS = {"f32": coefficients.EXP, "f64": coefficients.EXP_F64}
EXPM1_IS_MINUS_ONE = -18.0  # below this, exp(x) is under half an ulp of 1
EXPM1_IS_X = 2.0**-25  # below this, x**2 / 2 is under half an ulp of x


def exponent_range(dtype: str) -> tuple[int, int]:
    """The exponents that `scaled` takes. The lowest multiplies by zero.

    That matters for masked softmax: x86 takes a slow path for a product that underflows.
    """
    bias = FORMATS[dtype].bias
    return -2 * bias, bias + 2


def scaling_rounder(dtype: str) -> float:
    """Add this to an exponent to round it and to make it ready for `scaled`."""
    return FORMATS[dtype].rounder + 2 * FORMATS[dtype].bias


def scaled(x: Value, biased_exponent: Value) -> Value:
    """x * 2**exponent, in two halves so that it overflows and underflows as it should."""
    half = biased_exponent.shift_in_zeros(1)
    return x * power_of_two(half, x.dtype) * power_of_two(biased_exponent - half, x.dtype)


def reduce_by_ln2(target: Primitives, x: Value, rounder: float) -> tuple[Value, Value, Value]:
    """(n + rounder, n, r) such that x = n * ln 2 + r, with n an integer and r small."""
    rounded = target.fma(x, LOG2_E, rounder)
    exponent = rounded - rounder
    for piece in LN2_PIECES[x.dtype]:
        x = target.fma(exponent, -piece, x)
    return rounded, exponent, x


def exp(target: Primitives, x: Value) -> Value:
    low, high = exponent_range(x.dtype)
    x = target.clamp(x, low / LOG2_E, high / LOG2_E)
    rounded, _, rest = reduce_by_ln2(target, x, scaling_rounder(x.dtype))
    return scaled(target.polynomial(rest, EXP_TERMS[x.dtype]), bits_of(rounded))


def coarse_exp(target: Primitives, x: Value) -> Value:
    return target.coarse_exp2(x * LOG2_E)


def exp2(target: Primitives, x: Value) -> Value:
    x = target.clamp(x, *exponent_range("f32"))
    rounder = scaling_rounder("f32")
    rounded = x + rounder
    return scaled(target.polynomial(x - (rounded - rounder), coefficients.EXP2), bits_of(rounded))


def coarse_exp2(target: Primitives, x: Value) -> Value:
    return target.coarse_exp2(x)


def expm1(target: Primitives, x: Value) -> Value:
    bounded = target.clamp(x, EXPM1_IS_MINUS_ONE, (F32.bias + 1.25) / LOG2_E)
    # Half the result is computed, since 2**128 itself is not finite.
    rounded, _, rest = reduce_by_ln2(target, bounded, F32.rounder + F32.bias - 1)
    half_scale = power_of_two(bits_of(rounded), "f32")
    small = target.fma(rest * rest, target.polynomial(rest, coefficients.EXPM1), rest)
    half = target.fma(half_scale, small, half_scale - 0.5)
    return select(magnitude(x) < EXPM1_IS_X, x, half + half)
