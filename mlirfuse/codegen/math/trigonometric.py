"""sin and cos, which take out whole periods before their polynomial, and the inverses."""

import struct
from collections.abc import Callable
from fractions import Fraction

from mlirfuse.codegen.math import coefficients
from mlirfuse.codegen.math.formats import F32, PI, pieces
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, mended, with_sign_of
from mlirfuse.ir.builders.values import Value, apply, constant, select

# Up to here, three f32 pieces of the period leave the remainder right to its last bit or so.
HUGE_ANGLE = 2.0**17
# A 28-bit piece times an f32 is exact in f64. Seven cover 2**128, cancellation and the result.
_INVERSE_PERIOD_WIDTHS = (28,) * 7

Finish = Callable[[Value, Value], Value]


def _reduce(target: Primitives, x: Value, period: Fraction, phase: float) -> tuple[Value, Value]:
    """(r, n) such that x = (n - phase) * period + r. Only the lowest bit of n is right."""
    if phase:
        rounded = target.fma(x, float(1 / period), phase) + F32.rounder
        periods = rounded - F32.rounder - phase
    else:
        rounded = target.fma(x, float(1 / period), F32.rounder)
        periods = rounded - F32.rounder
    for piece in _nearest_pieces(period):
        x = target.exact_fma(periods, -piece, x)
    return x, bits_of(rounded)


def _nearest_pieces(number: Fraction) -> list[float]:
    """Three f32 that sum to `number`. Rounding each to nearest gains a bit over `pieces`."""
    result = []
    for _ in range(3):
        result.append(struct.unpack("f", struct.pack("f", float(number)))[0])
        number -= Fraction(result[-1])
    return result


def _reduce_huge(x: Value, period: Fraction, phase: float) -> tuple[Value, Value]:
    """As `_reduce`, for any x: sums exact pieces of x / period, each modulo 2."""
    wide = x.to("f64")
    fraction, whole = constant(phase, "f64", x.lanes), constant(0, "f64", x.lanes)
    for piece in pieces(1 / period, *_INVERSE_PERIOD_WIDTHS):
        term = wide * piece
        term = term - apply("math.trunc", term * 0.5) * 2.0
        carry = apply("math.floor", fraction + term + 0.5)
        fraction, whole = fraction - carry + term, whole + carry
    return (fraction * float(period)).to("f32"), bits_of(whole.to("f32") + F32.rounder)


def _periodic(
    target: Primitives, size: Value, period: Fraction, phase: float, finish: Finish
) -> Value:
    usual = finish(*_reduce(target, size, period, phase))

    def exact() -> Value:
        return target.seldom(lambda x: finish(*_reduce_huge(x, period, phase)), size)

    return mended(usual, size > HUGE_ANGLE, exact)


def _flip_sign(x: Value, sign_bit: Value) -> Value:
    return (bits_of(x) ^ sign_bit).bitcast("f32")


def _sine(target: Primitives, size: Value, phase: float) -> Value:
    def finish(rest: Value, half_turns: Value) -> Value:
        return _flip_sign(target.odd_series(rest, coefficients.SIN), half_turns << 31)

    return _periodic(target, size, PI, phase, finish)


def sin(target: Primitives, x: Value) -> Value:
    return _flip_sign(_sine(target, magnitude(x), 0.0), bits_of(x) & F32.sign_mask)


def cos(target: Primitives, x: Value) -> Value:
    return _sine(target, magnitude(x), 0.5)


def _quarter_turns_minus(count: int, angle: Value) -> Value:
    """count * pi / 2 - angle."""
    high, low, _ = _nearest_pieces(count * PI / 2)
    return high - (angle - low)


def atan(target: Primitives, x: Value) -> Value:
    size = magnitude(x)
    steep = size > 1.0
    angle = target.odd_series(select(steep, target.reciprocal(size), size), coefficients.ATAN)
    return with_sign_of(x, select(steep, _quarter_turns_minus(1, angle), angle))


def atan2(target: Primitives, y: Value, x: Value) -> Value:
    rise, run, leftwards = magnitude(y), magnitude(x), bits_of(x) < 0
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), rise.ne(0.0).to("f32"), slope)  # two zeros, or two infinities
    angle = target.odd_series(slope, coefficients.ATAN)
    from_y_axis = _quarter_turns_minus(1, select(leftwards, -angle, angle))
    from_x_axis = select(leftwards, _quarter_turns_minus(2, angle), angle)
    return with_sign_of(y, select(steep, from_y_axis, from_x_axis))


def _arc(target: Primitives, x: Value) -> tuple[Value, Value]:
    """(steep, angle), where angle is acos|x| if steep and asin|x| if not."""
    size = magnitude(x)
    steep = size > coefficients.ASIN_SERIES_END
    half_chord = apply("math.sqrt", target.fma(size, -0.5, 0.5))
    angle = target.odd_series(select(steep, half_chord, size), coefficients.ASIN)
    return steep, select(steep, angle + angle, angle)


def asin(target: Primitives, x: Value) -> Value:
    steep, angle = _arc(target, x)
    return with_sign_of(x, select(steep, _quarter_turns_minus(1, angle), angle))


def acos(target: Primitives, x: Value) -> Value:
    steep, angle = _arc(target, x)
    near_end = select(x < 0.0, _quarter_turns_minus(2, angle), angle)
    return select(steep, near_end, _quarter_turns_minus(1, with_sign_of(x, angle)))
