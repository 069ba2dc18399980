"""The steps that the functions are built from. A target overrides those it does better."""

import math
from collections.abc import Callable, Sequence

from mlirfuse.codegen.math import coefficients
from mlirfuse.codegen.math.formats import F32, FORMATS
from mlirfuse.codegen.vectors import any_lane
from mlirfuse.ir.builders import values
from mlirfuse.ir.builders.control import branch
from mlirfuse.ir.builders.values import Operand, Value, apply, constant, select


def magnitude(x: Value) -> Value:
    return apply("math.absf", x)


def with_sign_of(source: Value, x: Value) -> Value:
    return apply("math.copysign", x, source)


def bits_of(x: Value) -> Value:
    return x.bitcast(FORMATS[x.dtype].integer)


def power_of_two(biased_exponent: Value, dtype: str) -> Value:
    """The float with this exponent field. The integer's high bits are ignored."""
    return (biased_exponent << FORMATS[dtype].mantissa_bits).bitcast(dtype)


def nan_where(condition: Value, x: Value) -> Value:
    """Cheaper than a select where masks are vectors: all ones is a NaN."""
    bits = bits_of(x)
    return (bits | -condition.to(bits.dtype)).bitcast(x.dtype)


def mended(usual: Value, wrong: Value, exact: Callable[[], Value]) -> Value:
    """`usual`, but `exact()` in the lanes that are `wrong`. It runs only if there are any."""
    return branch(any_lane(wrong), lambda: [select(wrong, exact(), usual)], lambda: [usual])[0]


class Primitives:
    """The portable form of each step."""

    has_fma = True
    table_size = 0  # how many f32 entries `lookup` reaches with one instruction

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once if the hardware can and twice if not."""
        if self.has_fma:
            return values.fma(a, b, c)
        return apply("arith.mulf", a, b) + c

    def exact_fma(self, a: Value, b: Operand, c: Value) -> Value:
        """a * b + c in f32, for sums that cancel: the product is never rounded."""
        if self.has_fma:
            return values.fma(a, b, c)
        factor = values.as_value(b, "f32", a.lanes)
        return (a.to("f64") * factor.to("f64") + c.to("f64")).to("f32")

    def polynomial(self, x: Value, terms: Sequence[Operand]) -> Value:
        """Horner's rule. `terms` starts with the constant one."""
        total = values.as_value(terms[-1], x.dtype, x.lanes)
        for term in reversed(terms[:-1]):
            total = self.fma(total, x, term)
        return total

    def odd_series(self, x: Value, terms: Sequence[float]) -> Value:
        """x + x * P(x**2). Zero loses its sign."""
        square = x * x
        if terms[0] == 0:
            return self.fma(self.polynomial(square, terms[1:]) * square, x, x)
        return self.fma(self.polynomial(square, terms), x, x)

    def at_most(self, x: Value, limit: float) -> Value:
        """NaN stays NaN."""
        return select(x > limit, limit, x)

    def at_least(self, x: Value, limit: float) -> Value:
        """NaN stays NaN."""
        return select(x < limit, limit, x)

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self.at_most(self.at_least(x, low), high)

    def reciprocal(self, x: Value) -> Value:
        """Within 1 ulp. Denormals may be flushed."""
        return 1.0 / x

    def lookup(self, table: Sequence[float], index: Value) -> Value:
        """`table[index % table_size]` in each lane."""
        raise NotImplementedError(f"{type(self).__name__} has no tables in registers")

    def seldom(self, function: Callable[[Value], Value], x: Value) -> Value:
        """`function(x)` for code that hardly ever runs, where size counts for more than speed."""
        return function(x)

    def exp2_in_range(self, x: Value) -> Value:
        """2**x in f32 to about 2**-22, for x from -126 to 129. The lowest half unit gives 0."""
        # The exponent is one short and the polynomial doubled, so that 2**127.9 is finite.
        rounder = F32.rounder + F32.bias - 1
        rounded = x + rounder
        doubled = [2 * term for term in coefficients.EXP2_COARSE]
        fraction = self.polynomial(x - (rounded - rounder), doubled)
        return fraction * power_of_two(bits_of(rounded), "f32")

    def coarse_exp2(self, x: Value) -> Value:
        """2**x in f32 to about 2**-22, for any x. Denormals may be flushed."""
        return self.exp2_in_range(self.clamp(x, 1 - F32.bias, F32.bias + 2))

    def split_exponent(self, x: Value) -> tuple[Value, Value]:
        """Floats (m, e) with x = m * 2**e and 0.75 <= m < 1.5.

        Where log(x) is not finite, neither is m + e: it is that logarithm.
        """
        form = FORMATS[x.dtype]
        denormal = x < form.smallest_normal
        normal = select(denormal, x * 2.0**form.mantissa_bits, x)
        offset = bits_of(normal) - bits_of(constant(0.75, x.dtype))
        mantissa = bits_of(normal) - (offset & -(1 << form.mantissa_bits))
        # Through i32, since few processors convert vectors of i64.
        high_word = offset.shift_in_zeros(32).to("i32") if form.width == 64 else offset
        exponent = (high_word >> (31 - form.exponent_bits)).to(x.dtype)
        exponent = exponent - select(denormal, constant(form.mantissa_bits, x.dtype), 0.0)
        exponent = select(x.eq(0.0), -math.inf, select(x < math.inf, exponent, x))
        return mantissa.bitcast(x.dtype), nan_where(x < 0.0, exponent)
