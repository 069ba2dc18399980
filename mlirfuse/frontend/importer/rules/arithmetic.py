"""Arithmetic, comparisons, logic and choices."""

import functools
import math
import operator
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import FLOATS, INTEGERS, Case, Rules, Site, aten, prims
from mlirfuse.frontend.importer.rules.promotion import Numbers, operand_pair, pointwise, promoted
from mlirfuse.frontend.importer.terms import Term

RULES = Rules()
unary = functools.partial(pointwise, RULES)
binary = functools.partial(pointwise, RULES, operands=2)
ternary = functools.partial(pointwise, RULES, operands=3)

# Whole exponents up to this are multiplied out.
LARGEST_UNROLLED_POWER = 3


def _sum(site: Site, a: Any, b: Any, alpha: Any = 1, *, sign: int, swapped: bool = False) -> Term:
    a, b = operand_pair(site, a, b, Numbers.KEPT_ON_GPU, Numbers.KEPT_ON_GPU)
    a, b = (b, a) if swapped else (a, b)
    if isinstance(alpha, (int, float)) and alpha == 1:
        return a + b if sign > 0 else a - b
    factor = promoted(site, alpha, alpha, site.dtype, Numbers.KEPT_ON_GPU)
    factor = factor if sign > 0 else -factor
    return b.math("fma", factor, a) if a.is_float else a + b * factor


_SCALED = Case(
    "an `alpha`", lambda _, __, ___, alpha=1: not isinstance(alpha, (int, float)) or alpha != 1
)
RULES.of(aten.add, only=_SCALED)(functools.partial(_sum, sign=1))
RULES.of(aten.sub, only=_SCALED)(functools.partial(_sum, sign=-1))
RULES.of(aten.rsub)(functools.partial(_sum, sign=-1, swapped=True))


@binary(aten.hypot)
def hypot(a: Term, b: Term) -> Term:
    """By the ratio of the sides, whose square cannot overflow."""
    long, short = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
    ratio = long.eq(0).where(0, short / long)
    length = long * ratio.math("fma", ratio, 1).aten("sqrt")
    return (abs(a).eq(math.inf) | abs(b).eq(math.inf)).where(math.inf, length)


binary(aten.maximum, aten.max.other, aten.clamp_min, only=FLOATS)(Term.maximum)
binary(aten.minimum, aten.min.other, aten.clamp_max, only=FLOATS)(Term.minimum)
binary(aten.eq, predicate=True, only=FLOATS)(Term.eq)
binary(aten.copysign)(lambda a, b: a.math("copysign", b))
unary(aten.neg, prims.neg, only=INTEGERS)(operator.neg)
unary(aten.reciprocal)(lambda x: 1.0 / x)
unary(aten.signbit, predicate=True, only=FLOATS)(lambda x: x.of(1).math("copysign", x) < 0)
unary(aten.trunc, only=FLOATS)(lambda x: x.math("trunc"))


def _is_valid_shift(x: Term, distance: Term) -> Term:
    return (distance >= 0) & (distance < 8 * x.dtype.itemsize)


@binary(aten.bitwise_left_shift, aten.__lshift__)
def left_shift(x: Term, distance: Term) -> Term:
    return _is_valid_shift(x, distance).where(x.op("arith.shli", distance), 0)


@binary(aten.bitwise_right_shift, aten.__rshift__)
def right_shift(x: Term, distance: Term) -> Term:
    return x.op(
        "arith.shrsi", _is_valid_shift(x, distance).where(distance, 8 * x.dtype.itemsize - 1)
    )


@ternary(aten.clamp, only=FLOATS)
def clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


ternary("prims::fma")(lambda a, b, c: a.math("fma", b, c) if a.is_float else a * b + c)


def _add_scaled(site: Site, *operands: Term, value: Any = 1, divides: bool) -> Term:
    """The CPU scales the first factor, and a GPU the product or the quotient."""
    pairs = zip(operands, site.fake_arguments, strict=False)
    x, a, b = (promoted(site, operand, fake, site.dtype) for operand, fake in pairs)
    is_one = isinstance(value, (int, float)) and value == 1
    factor = promoted(site, value, value, site.dtype, Numbers.KEPT)
    if not x.is_float:
        return x + a * factor * b
    if site.on_cpu or is_one:
        a = a if is_one else a * factor
        return x + a / b if divides else a.math("fma", b, x)
    return (a / b if divides else a * b).math("fma", factor, x)


RULES.of(aten.addcmul)(functools.partial(_add_scaled, divides=False))
RULES.of(aten.addcdiv)(functools.partial(_add_scaled, divides=True))


@RULES.of(aten.lerp)
def lerp(site: Site, start: Term, end: Term, weight: Any) -> Term:
    start, end = operand_pair(site, start, end)
    numbers = Numbers.KEPT_ON_GPU if isinstance(weight, Term) else Numbers.KEPT
    weight = promoted(site, weight, site.fake_arguments[2], site.dtype, numbers)
    near_start = abs(weight) < 0.5  # so that both ends are hit exactly
    slope, origin = near_start.where(weight, weight - 1), near_start.where(start, end)
    return (end - start).math("fma", slope, origin)


def _integer_power_objection(base: Any, exponent: Any) -> str | None:
    floats = any(
        isinstance(v, (float, torch.SymFloat))
        or (isinstance(v, torch.Tensor) and v.is_floating_point())
        for v in (base, exponent)
    )
    return (
        None
        if floats or (isinstance(exponent, int) and exponent >= 0)
        else "an integer power of a tensor"
    )


def _whole_power(x: Term, exponent: int) -> Term:
    if exponent <= 1:
        return x if exponent else x.of(1)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _needs_no_power(site: Site, _: Any, exponent: Any) -> bool:
    simple = (*range(-2, LARGEST_UNROLLED_POWER + 1), 0.5, -0.5)
    is_constant = isinstance(exponent, (int, float))
    return is_constant and (exponent in simple or not site.dtype.is_floating_point)


@unary(
    aten.pow,
    objection=_integer_power_objection,
    only=Case("integers, square roots and small whole exponents", _needs_no_power),
)
def power(x: Term, exponent: float) -> Term:
    if abs(exponent) == 0.5:
        return x.aten("sqrt" if exponent > 0 else "rsqrt")
    whole = _whole_power(x, abs(int(exponent)))
    return 1.0 / whole if exponent < 0 else whole
