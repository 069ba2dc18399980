"""The bit layouts of the float types, and constants cut to fit them."""

import math
from dataclasses import dataclass
from fractions import Fraction

# Exact enough to be cut into several floats: the largest f32 angle needs 200 bits of pi.
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
LN10 = Fraction("2.30258509299404568401799145468436420760110148862877")


@dataclass(frozen=True)
class Format:
    """A binary float type. Without infinities, only the pattern of all ones is NaN."""

    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = True

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def integer(self) -> str:
        return f"i{self.width}"

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign_mask(self) -> int:
        return 1 << (self.width - 1)

    @property
    def exponent_mask(self) -> int:
        return self.sign_mask - (1 << self.mantissa_bits)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        step = 2.0**-self.mantissa_bits
        return (2 - step if self.has_infinity else 4 - 4 * step) * 2.0**self.bias

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, left in the sum's lowest bits."""
        return 1.5 * 2.0**self.mantissa_bits


FORMATS = {
    "f64": Format(11, 52),
    "f32": Format(8, 23),
    "f16": Format(5, 10),
    "bf16": Format(8, 7),
    "f8E5M2": Format(5, 2),
    "f8E4M3FN": Format(4, 3, has_infinity=False),
}
F32 = FORMATS["f32"]


def pieces(number: Fraction, *widths: int) -> list[float]:
    """Positive floats with at most `widths` significant bits, whose sum approaches `number`."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        piece = number // unit * unit
        result.append(float(piece))
        number -= piece
    return result
