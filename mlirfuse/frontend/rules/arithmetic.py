"""Arithmetic, comparisons, logic and choices."""

import functools
import math
import operator
from typing import Any

import torch

from mlirfuse.frontend.rules.base import Rules, Site, aten, prims
from mlirfuse.frontend.rules.promotion import Numbers, pointwise, promoted
from mlirfuse.frontend.terms import Operand, Term

RULES = Rules()
unary = functools.partial(pointwise, RULES)
binary = functools.partial(pointwise, RULES, operands=2)
ternary = functools.partial(pointwise, RULES, operands=3)

# Whole exponents up to this are multiplied out.
LARGEST_UNROLLED_POWER = 3


def _scaled(value: Term, factor: Operand) -> Term:
    return value if not isinstance(factor, Term) and factor == 1 else value * factor


@binary(aten.add, prims.add, numbers=Numbers.KEPT_ON_GPU)
def add(a: Term, b: Term, alpha: Operand = 1) -> Term:
    return a + _scaled(b, alpha)


@binary(aten.sub, prims.sub, numbers=Numbers.KEPT_ON_GPU)
def sub(a: Term, b: Term, alpha: Operand = 1) -> Term:
    return a - _scaled(b, alpha)


@binary(aten.rsub, numbers=Numbers.KEPT_ON_GPU)
def rsub(a: Term, b: Term, alpha: Operand = 1) -> Term:
    return b - _scaled(a, alpha)


binary(aten.mul, prims.mul, numbers=Numbers.KEPT)(operator.mul)
binary(aten.maximum, aten.max.other)(Term.maximum)
binary(aten.minimum, aten.min.other)(Term.minimum)
binary(aten.copysign)(lambda a, b: a.math("copysign", b))
unary(aten.neg, prims.neg)(operator.neg)
unary(aten.abs)(abs)
unary(aten.reciprocal)(lambda x: 1.0 / x)
unary(aten.sign, aten.sgn)(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
unary(aten.isnan, predicate=True)(lambda x: x.ne(x))
unary(aten.isinf, predicate=True)(lambda x: abs(x).eq(math.inf) if x.is_float else x.ne(x))
unary(aten.signbit, predicate=True)(
    lambda x: (x.of(1).math("copysign", x) if x.is_float else x) < 0
)
unary(aten.logical_not, predicate=True)(lambda x: x.eq(0))

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    binary(getattr(aten, _name), predicate=True)(lambda a, b, name=_name: a.compare(name, b))
for _operator, _name in (
    (aten.floor, "floor"),
    (aten.ceil, "ceil"),
    (aten.trunc, "trunc"),
    (aten.round.default, "roundeven"),
):
    unary(_operator)(lambda x, name=_name: x.math(name) if x.is_float else x)
for _name in ("and", "or", "xor"):
    _op = f"arith.{_name}i"
    binary(getattr(aten, f"logical_{_name}"), predicate=True)(
        lambda a, b, op=_op: a.ne(0).op(op, b.ne(0))
    )
    binary(getattr(aten, f"bitwise_{_name}"))(lambda a, b, op=_op: a.op(op, b))


@RULES.of(aten.bitwise_not)
def bitwise_not(_: Site, x: Term) -> Term:
    return ~x


def _is_valid_shift(x: Term, distance: Term) -> Term:
    return distance.compare("ult", 8 * x.dtype.itemsize)


@binary(aten.bitwise_left_shift, aten.__lshift__)
def left_shift(x: Term, distance: Term) -> Term:
    return _is_valid_shift(x, distance).where(x.op("arith.shli", distance), 0)


@binary(aten.bitwise_right_shift, aten.__rshift__)
def right_shift(x: Term, distance: Term) -> Term:
    return x.op(
        "arith.shrsi", _is_valid_shift(x, distance).where(distance, 8 * x.dtype.itemsize - 1)
    )


@ternary(aten.clamp)
def clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


binary(aten.clamp_min)(Term.maximum)
binary(aten.clamp_max)(Term.minimum)
ternary(aten.addcmul)(lambda x, a, b, value=1: x + _scaled(a, value) * b)
ternary(aten.addcdiv)(lambda x, a, b, value=1: x + _scaled(a, value) / b)


@ternary(aten.lerp, numbers=Numbers.KEPT)
def lerp(start: Term, end: Term, weight: Term) -> Term:
    near_start = abs(weight) < 0.5  # so that both ends are hit exactly
    return near_start.where(weight, weight - 1).math(
        "fma", end - start, near_start.where(start, end)
    )


def _choose(site: Site, condition: Term, if_true: Any, if_false: Any) -> Term:
    choices = (site.term(choice, site.dtype).expand(site.shape) for choice in (if_true, if_false))
    return condition.to(torch.bool).expand(site.shape).where(*choices)


RULES.of(aten.where.self, prims.where)(_choose)
RULES.of(aten.masked_fill)(lambda site, x, mask, value: _choose(site, mask, value, x))


def _integer_division(site: Site, a: Term, b: Term) -> tuple[Term, Term]:
    """Towards zero. The CPU reports a zero divisor, as eager does, and -1 must not trap."""
    if site.on_cpu:
        a = a + b.eq(0).to(torch.int64).checked(1).to(a.dtype)
    negates = b.eq(-1)
    safe = negates.where(1, b)
    return negates.where(-a, a.op("arith.divsi", safe)), a.op("arith.remsi", safe)


def _points_away(remainder: Term, divisor: Term) -> Term:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _floor_divide(a: Term, b: Term) -> Term:
    """Python's: exact where `floor(a / b)` is not, as in 1.0 // 0.1."""
    remainder = a.op("arith.remf", b)
    quotient = (a - remainder) / b
    quotient = _points_away(remainder, b).where(quotient - 1, quotient)
    whole = quotient.math("floor")
    whole = (quotient - whole > 0.5).where(whole + 1, whole)
    return b.eq(0).where(a / b, quotient.eq(0).where(a.of(0).math("copysign", a / b), whole))


def _operands(site: Site, a: Any, b: Any, numbers: Numbers) -> list[Term]:
    kinds = zip((a, b), site.fake_arguments, (Numbers.ROUNDED, numbers), strict=False)
    return [promoted(site, operand, fake, site.dtype, kind) for operand, fake, kind in kinds]


@RULES.of(aten.div, aten.true_divide)
def divide(site: Site, a: Any, b: Any, *, rounding_mode: str | None = None) -> Term:
    by_number = not isinstance(b, Term)
    a, b = _operands(site, a, b, Numbers.KEPT)
    if not a.is_float:
        quotient, remainder = _integer_division(site, a, b)
        return (
            quotient - _points_away(remainder, b).to(a.dtype)
            if rounding_mode == "floor"
            else quotient
        )
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    quotient = a * (1.0 / b) if by_number and not site.on_cpu else a / b  # as eager's CUDA kernel
    if rounding_mode is None:
        return quotient
    return (quotient if by_number else quotient.to(site.dtype).widened()).math("trunc")


RULES.of(aten.floor_divide)(functools.partial(divide, rounding_mode="floor"))
RULES.of(prims.div)(
    lambda site, a, b: divide(
        site, a, b, rounding_mode=None if site.dtype.is_floating_point else "trunc"
    )
)


def _remainder(site: Site, a: Any, b: Any, *, follows_divisor: bool) -> Term:
    a, b = _operands(site, a, b, Numbers.ROUNDED)
    remainder: Term = a.op("arith.remf", b) if a.is_float else _integer_division(site, a, b)[1]
    return (
        _points_away(remainder, b).where(remainder + b, remainder) if follows_divisor else remainder
    )


RULES.of(aten.fmod)(functools.partial(_remainder, follows_divisor=False))
RULES.of(aten.remainder)(functools.partial(_remainder, follows_divisor=True))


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


@RULES.of(aten.pow, objection=_integer_power_objection)
def power(site: Site, base: Any, exponent: Any) -> Term:
    x = promoted(site, base, site.fake_arguments[0], site.dtype, Numbers.ROUNDED)
    if isinstance(exponent, (int, float)):
        if not x.is_float or exponent in range(LARGEST_UNROLLED_POWER + 1):
            return _whole_power(x, int(exponent))
        if exponent in (-1, -2):
            return 1.0 / _whole_power(x, -int(exponent))
        if exponent in (0.5, -0.5):
            return x.math("sqrt" if exponent > 0 else "rsqrt")
    return x.math(
        "powf", promoted(site, exponent, site.fake_arguments[1], site.dtype, Numbers.ROUNDED)
    )
