"""Conversions between f32 and the narrow float types in integer arithmetic, as torch rounds."""

import math
import struct

from mlirfuse.codegen.math.formats import F32, Format
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, with_sign_of
from mlirfuse.ir.builders.values import Value, larger, select, smaller

_BF16_SHIFT = 16
_QUIET_NAN = 0x7FC00000


def _pattern(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def _carried(bits: Value, dropped: int) -> Value:
    """Adds what makes dropping the lowest bits round to nearest, and ties to even."""
    return bits + ((1 << (dropped - 1)) - 1) + (bits.shift_in_zeros(dropped) & 1)


def widen_bf16(bits: Value) -> Value:
    return (bits.to("i32", signed=False) << _BF16_SHIFT).bitcast("f32")


def narrow_bf16(x: Value) -> Value:
    carried = select(x.is_nan(), _QUIET_NAN, _carried(bits_of(x), _BF16_SHIFT))
    return carried.shift_in_zeros(_BF16_SHIFT).to("i16")


def round_to_bf16(x: Value) -> Value:
    rounded = _carried(bits_of(x), _BF16_SHIFT) & -(1 << _BF16_SHIFT)
    return select(x.is_nan(), _QUIET_NAN, rounded).bitcast("f32")


def _ceiling(form: Format, saturate: bool) -> float:
    """What every larger number becomes: the largest number, or the pattern after it."""
    last_step = 2.0 ** (math.frexp(form.largest)[1] - 1 - form.mantissa_bits)
    return form.largest if saturate else form.largest + last_step


def widen(bits: Value, form: Format) -> Value:
    """From the bits of a type with fewer exponent bits than f32."""
    dropped = F32.mantissa_bits - form.mantissa_bits
    extended = bits.to("i32")
    size = extended & (form.sign_mask - 1)
    normal = (size << dropped) + ((F32.bias - form.bias) << F32.mantissa_bits)
    denormal = bits_of(size.to("f32") * (form.smallest_normal * 2.0**-form.mantissa_bits))
    result = select(size < (1 << form.mantissa_bits), denormal, normal)
    first_special = form.exponent_mask if form.has_infinity else form.sign_mask - 1
    result = select(size >= first_special, normal | F32.exponent_mask, result)
    return (result | (extended & F32.sign_mask)).bitcast("f32")


def narrow(x: Value, form: Format, saturate: bool) -> Value:
    """To the bits of a type with fewer exponent bits than f32."""
    dropped = F32.mantissa_bits - form.mantissa_bits
    size = smaller(bits_of(magnitude(x)), _pattern(_ceiling(form, saturate)))
    rebiased = size - ((F32.bias - form.bias) << F32.mantissa_bits)
    normal = _carried(rebiased, dropped).shift_in_zeros(dropped)
    rounder = form.smallest_normal * 2.0**dropped  # its last bit is worth one denormal step
    denormal = bits_of(size.bitcast("f32") + rounder) - _pattern(rounder)
    result = select(size < _pattern(form.smallest_normal), denormal, normal)
    result = select(x.is_nan(), form.sign_mask - 1, result)
    sign = bits_of(x).shift_in_zeros(F32.width - form.width) & form.sign_mask
    return (result | sign).to(form.integer)


def round_to(target: Primitives, x: Value, form: Format, saturate: bool) -> Value:
    """`widen(narrow(x))`, by adding a number whose last bit is worth one step of the type."""
    dropped = F32.mantissa_bits - form.mantissa_bits
    size = target.at_most(magnitude(x), _ceiling(form, saturate))
    binade = larger(bits_of(size) & F32.exponent_mask, _pattern(form.smallest_normal))
    rounder = binade.bitcast("f32") * 2.0**dropped
    result = size + rounder - rounder
    if not saturate:
        result = select(result > form.largest, math.inf if form.has_infinity else math.nan, result)
    return with_sign_of(x, result)
