"""Arithmetic, comparisons, logic and choices."""

import functools
import math
import operator
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Rules, Site, aten, prims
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


RULES.of(aten.add, prims.add)(functools.partial(_sum, sign=1))
RULES.of(aten.sub, prims.sub)(functools.partial(_sum, sign=-1))
RULES.of(aten.rsub)(functools.partial(_sum, sign=-1, swapped=True))


@RULES.of(aten.mul, prims.mul)
def multiply(site: Site, a: Any, b: Any) -> Term:
    left, right = operand_pair(site, a, b, Numbers.KEPT_ON_GPU, Numbers.KEPT)
    return left * right


@binary(aten.hypot)
def hypot(a: Term, b: Term) -> Term:
    """By the ratio of the sides, whose square cannot overflow."""
    long, short = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
    ratio = long.eq(0).where(0, short / long)
    length = long * ratio.math("fma", ratio, 1).math("sqrt")
    return (abs(a).eq(math.inf) | abs(b).eq(math.inf)).where(math.inf, length)


binary(aten.fmax)(lambda a, b: ((a > b) | b.ne(b)).where(a, b))
binary(aten.fmin)(lambda a, b: ((a < b) | b.ne(b)).where(a, b))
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


def _narrow_decimals(x: torch.Tensor, **_: Any) -> str | None:
    return None if x.dtype in (torch.float32, torch.float64) else f"decimals of {x.dtype}"


@RULES.of(aten.round.decimals, objection=_narrow_decimals)
def round_to_decimals(_: Site, x: Term, *, decimals: int) -> Term:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).math("roundeven") * scale
    return (x * scale).math("roundeven") / scale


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
ternary("prims::fma")(lambda a, b, c: a.math("fma", b, c) if a.is_float else a * b + c)
unary(aten.frac)(lambda x: x - x.math("trunc"))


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


def _choose(site: Site, condition: Term, if_true: Any, if_false: Any) -> Term:
    choices = (site.term(choice, site.dtype).expand(site.shape) for choice in (if_true, if_false))
    return condition.to(torch.bool).expand(site.shape).where(*choices)


RULES.of(aten.where.self, prims.where)(_choose)
RULES.of(aten.masked_fill)(lambda site, x, mask, value: _choose(site, mask, value, x))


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
    x = promoted(site, base, site.fake_arguments[0], site.dtype)
    if isinstance(exponent, (int, float)):
        if not x.is_float or exponent in range(LARGEST_UNROLLED_POWER + 1):
            return _whole_power(x, int(exponent))
        if exponent in (-1, -2):
            return 1.0 / _whole_power(x, -int(exponent))
        if exponent in (0.5, -0.5):
            return x.math("sqrt" if exponent > 0 else "rsqrt")
    return x.math("powf", promoted(site, exponent, site.fake_arguments[1], site.dtype))
