"""Quotients and remainders, in each of their roundings."""

import functools
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import INTEGERS, Case, Rules, Site, aten, prims
from mlirfuse.frontend.importer.rules.promotion import Numbers, acts_as_number, operand_pair
from mlirfuse.frontend.importer.terms import Term

RULES = Rules()


def _integer_division(site: Site, a: Term, b: Term) -> tuple[Term, Term]:
    """Towards zero. The CPU reports a zero divisor, as eager does, and -1 must not trap."""
    if site.on_cpu:
        a = a + b.eq(0).to(torch.int64).checked(1).to(a.dtype)
    negates = b.eq(-1)
    if site.on_cpu and a.dtype.itemsize <= 4 and isinstance(site.fake_arguments[1], torch.Tensor):
        # Only floats have a vector division, and an f64's is exact for these.
        safe = (negates | b.eq(0)).where(1, b)
        quotient = (a.to(torch.float64) / safe.to(torch.float64)).to(a.dtype)
        return negates.where(-a, quotient), a - quotient * safe
    safe = negates.where(1, b)
    return negates.where(-a, a.op("arith.divsi", safe)), a.op("arith.remsi", safe)


def _points_away(remainder: Term, divisor: Term) -> Term:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _floor_divide(a: Term, b: Term, steps: torch.dtype, last: torch.dtype) -> Term:
    """Python's: exact where `floor(a / b)` is not, as in 1.0 // 0.1.

    The quotient's steps round to `steps`, and its floor to `last`.
    """

    def rounded(value: Term) -> Term:
        return value.to(steps).to(a.dtype)

    remainder = a.op("arith.remf", b)
    quotient = rounded(rounded(a - remainder) / b)
    quotient = _points_away(remainder, b).where(rounded(quotient - 1), quotient)
    whole = quotient.aten("floor").to(last).to(a.dtype)
    whole = (quotient - whole > 0.5).where(whole + 1, whole)
    return b.eq(0).where(a / b, quotient.eq(0).where(a.of(0).math("copysign", a / b), whole))


def _is_one_number(site: Site, divisor: Any) -> bool:
    """Eager has a kernel of its own for such a divisor, which stays in f32 throughout."""
    if acts_as_number(divisor):
        return True
    return site.on_cpu and all(isinstance(n, int) and n == 1 for n in divisor.shape)


def _is_not_plain(site: Site, _: Any, __: Any, *, rounding_mode: str | None = None) -> bool:
    inverts = not site.on_cpu and acts_as_number(site.fake_arguments[1])
    return inverts or rounding_mode is not None or not site.dtype.is_floating_point


_NOT_PLAIN = Case("a rounded quotient, or on a GPU a number as the divisor", _is_not_plain)


@RULES.of(aten.div, aten.true_divide, only=_NOT_PLAIN)
def divide(site: Site, left: Any, right: Any, *, rounding_mode: str | None = None) -> Term:
    a, b = operand_pair(site, left, right, second=Numbers.KEPT)
    if not a.is_float:
        quotient, remainder = _integer_division(site, a, b)
        if rounding_mode == "floor":
            return quotient - _points_away(remainder, b).to(a.dtype)
        return quotient
    by_number = _is_one_number(site, site.fake_arguments[1])
    steps = a.dtype if by_number else site.dtype
    if rounding_mode == "floor":
        return _floor_divide(a, b, *((steps, steps) if site.on_cpu else (a.dtype, site.dtype)))
    if by_number and not site.on_cpu:  # eager's CUDA kernel multiplies, and inverts in f64
        quotient = a * (1.0 / site.term(right, torch.float64)).to(a.dtype)
    else:
        quotient = a / b
    return quotient if rounding_mode is None else quotient.to(steps).widened().math("trunc")


RULES.of(aten.floor_divide)(functools.partial(divide, rounding_mode="floor"))
RULES.of(prims.div, only=_NOT_PLAIN)(
    lambda site, a, b: divide(
        site, a, b, rounding_mode=None if site.dtype.is_floating_point else "trunc"
    )
)


def _remainder(site: Site, a: Any, b: Any, *, follows_divisor: bool) -> Term:
    a, b = operand_pair(site, a, b)
    remainder: Term = a.op("arith.remf", b) if a.is_float else _integer_division(site, a, b)[1]
    return (
        _points_away(remainder, b).where(remainder + b, remainder) if follows_divisor else remainder
    )


RULES.of(aten.fmod)(functools.partial(_remainder, follows_divisor=False))
RULES.of(aten.remainder, only=INTEGERS)(functools.partial(_remainder, follows_divisor=True))
