"""Logarithms and powers, from x = m * 2**e and a polynomial in m - 1."""

import math
from fractions import Fraction

from mlirfuse.codegen.math import coefficients, exponential
from mlirfuse.codegen.math.formats import FORMATS, LN2, LN10, pieces
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, with_sign_of
from mlirfuse.ir.builders.values import Value, apply, select


def _parts(target: Primitives, x: Value) -> tuple[Value, Value, Value]:
    """(e, f, g) such that log(x) = e * ln 2 + f + f * g, where e and f are exact."""
    mantissa, exponent = target.split_exponent(x)
    offset = mantissa - 1.0
    return exponent, offset, offset * target.polynomial(offset, coefficients.LOG)


def log(target: Primitives, x: Value) -> Value:
    exponent, offset, excess = _parts(target, x)
    return target.fma(exponent, float(LN2), target.fma(offset, excess, offset))


def _log_of_mantissa(target: Primitives, offset: Value, excess: Value, unit: Fraction) -> Value:
    """(f + f * g) / unit, with one rounding that counts."""
    high, low = pieces(1 / unit, 24, 24)
    return target.exact_fma(offset, high, offset * target.fma(excess, high, low))


def log2(target: Primitives, x: Value) -> Value:
    exponent, offset, excess = _parts(target, x)
    return exponent + _log_of_mantissa(target, offset, excess, LN2)


def log10(target: Primitives, x: Value) -> Value:
    exponent, offset, excess = _parts(target, x)
    high, low = pieces(LN2 / LN10, 16, 24)
    small = target.fma(exponent, low, _log_of_mantissa(target, offset, excess, LN10))
    return target.fma(exponent, high, small)


def log1p(target: Primitives, x: Value) -> Value:
    total = x + 1.0
    exponent, offset, excess = _parts(target, total)
    lost = (x - (total - 1.0)) * target.reciprocal(total)  # what rounding the sum cost its log
    lost = select(lost.is_nan(), 0.0, lost)
    small = offset + target.fma(offset, excess, lost)
    return with_sign_of(x, target.fma(exponent, float(LN2), small))


def log_f64(target: Primitives, x: Value) -> Value:
    """By log(1 + f) = 2 atanh(s) with s = f / (2 + f), which needs a third of the terms."""
    mantissa, exponent = target.split_exponent(x)
    offset = mantissa - 1.0
    ratio = offset / (mantissa + 1.0)
    square = ratio * ratio
    # 2s = f - s * f, which leaves the exact f as the leading term.
    excess = target.fma(square, target.polynomial(square, coefficients.LOG_F64), -offset)
    high, low = exponential.LN2_PIECES["f64"]
    small = offset + target.fma(ratio, excess, exponent * low)
    return target.fma(exponent, high, small)


def power(target: Primitives, x: Value, y: Value) -> Value:
    """y * log2|x| is formed in f64: the result's exponent uses up 8 of its bits."""
    mantissa, exponent = target.split_exponent(magnitude(x))
    offset = (mantissa - 1.0).to("f64")
    series = target.polynomial(offset, coefficients.LOG2_FOR_POWER)
    product = target.fma(offset, series, exponent.to("f64")) * y.to("f64")
    product = target.clamp(product, *exponential.exponent_range("f32"))
    rounder = FORMATS["f64"].rounder + 2 * FORMATS["f32"].bias
    rounded = product + rounder
    fraction = target.polynomial((product - (rounded - rounder)).to("f32"), coefficients.EXP2)
    return _signed_power(x, y, exponential.scaled(fraction, bits_of(rounded).to("i32")))


def coarse_power(target: Primitives, x: Value, y: Value) -> Value:
    return _signed_power(x, y, target.coarse_exp2(y * log2(target, magnitude(x))))


def _signed_power(x: Value, y: Value, size: Value) -> Value:
    """x**y by C's rules, given 2**(y * log2|x|)."""
    whole = apply("math.trunc", y).eq(y)
    odd = whole & (apply("math.trunc", y * 0.5) * 2.0).ne(y)
    result = select(odd, with_sign_of(x, size), size)
    result = select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)
    is_one = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & magnitude(y).eq(math.inf))
    return select(is_one, 1.0, result)
