"""The operators that torch-mlir lowers. It is an allowlist: some lowerings crash, or are wrong.

An operator is listed once the operator database agrees with eager on it. torch-mlir gets operands
that are already promoted, widened and broadcast, and the importer rounds the result.
"""

import functools
from typing import Any

import torch
from torch_mlir import ir

from mlirfuse.frontend.importer.rules.base import Rules, Site, aten, prims
from mlirfuse.frontend.importer.rules.promotion import (
    Numbers,
    common_dtype,
    operand_pair,
    pointwise,
)
from mlirfuse.frontend.importer.terms import Term, common_shape, overload

RULES = Rules()

# Each is the overload on tensors. It serves those on numbers too, which become tensors.
_POINTWISE = """
    exp expm1 log log2 log10 log1p sqrt rsqrt erf sigmoid relu pow.Tensor_Tensor
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    abs neg sgn floor ceil trunc remainder.Tensor maximum minimum fmax fmin clamp.Tensor
    bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor
"""
_PREDICATES = """
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor isnan isinf signbit
    logical_not logical_and logical_or logical_xor
"""
_SYNONYMS = {
    "maximum": (aten.max.other, aten.clamp_min),
    "minimum": (aten.min.other, aten.clamp_max),
    "neg": (prims.neg,),
    "sgn": (aten.sign,),
}


def _pointwise(name: str, *operators: Any, predicate: bool = False, **traits: Any) -> None:
    """The operators become ATen's `name`, on operands of one type and shape."""

    def formula(*arguments: Any, **keywords: Any) -> Term:
        terms = [argument for argument in arguments if isinstance(argument, Term)]
        if name in ("fmax", "fmin"):  # whose decomposition cannot take a tensor with no dimensions
            arguments = tuple(term.expand(common_shape(terms)) for term in terms)
        dtype = torch.bool if predicate else terms[0].dtype
        return Term.call(terms[0].builder, name, common_shape(terms), dtype, *arguments, **keywords)

    tensors = sum("Tensor" in str(argument.type) for argument in overload(name)._schema.arguments)
    pointwise(RULES, *operators, operands=tensors, predicate=predicate, **traits)(formula)


for _names in (_POINTWISE, _PREDICATES):
    for _name in _names.split():
        _operators = overload(_name).overloadpacket, *_SYNONYMS.get(_name, ())
        _pointwise(_name, *_operators, predicate=_names is _PREDICATES)


def _narrow_decimals(x: torch.Tensor, **_: Any) -> str | None:
    return None if x.dtype in (torch.float32, torch.float64) else f"decimals of {x.dtype}"


_pointwise("round", aten.round.default)
_pointwise("round.decimals", aten.round.decimals, objection=_narrow_decimals)


def _arithmetic(name: str, first: Numbers, second: Numbers, *operators: Any) -> None:
    """These keep a Python number in float32 beside a half type, each in eager's own way."""

    def build(site: Site, a: Any, b: Any, *_: Any, **__: Any) -> Term:
        left, right = operand_pair(site, a, b, first, second)
        return left.aten(name, right)

    RULES.of(*operators)(build)


_arithmetic("add.Tensor", Numbers.KEPT_ON_GPU, Numbers.KEPT_ON_GPU, aten.add, prims.add)
_arithmetic("sub.Tensor", Numbers.KEPT_ON_GPU, Numbers.KEPT_ON_GPU, aten.sub, prims.sub)
_arithmetic("mul.Tensor", Numbers.KEPT_ON_GPU, Numbers.KEPT, aten.mul, prims.mul)
_arithmetic("div.Tensor", Numbers.ROUNDED, Numbers.KEPT, aten.div, aten.true_divide, prims.div)


# These compute in their own type, so nothing is widened.


@RULES.of(aten.where.self, prims.where)
def _choose(site: Site, condition: Term, if_true: Any, if_false: Any) -> Term:
    choices = (site.term(choice, site.dtype).expand(site.shape) for choice in (if_true, if_false))
    return condition.to(torch.bool).expand(site.shape).where(*choices)


RULES.of(aten.masked_fill)(lambda site, x, mask, value: _choose(site, mask, value, x))
RULES.of(aten.bitwise_not)(lambda _, x: x.aten("bitwise_not"))


# The importer gives every result its dtype, through `aten.to`, and its shape. Nothing else is left.
RULES.of(aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type)(
    lambda _, x, *__, **___: x
)
RULES.of(aten.copy, aten.copy_)(lambda _, __, source, non_blocking=False: source)
RULES.of(aten.alias, aten.detach, prims.view_of, is_view=True)(lambda _, x: x)


def _moving(name: str, site: Site, x: Term, *settings: Any) -> Term:
    def imported(setting: Any) -> Any:
        if not isinstance(setting, torch.SymInt):
            return setting
        number, kind = site.term(setting, torch.int64), ir.Type.parse("!torch.int")
        return site.builder.import_call(overload("Int.Tensor"), [number], {}, kind)

    if not x.shape or [] in settings:
        return x
    return Term.call(site.builder, name, site.shape, x.dtype, x, *map(imported, settings))


for _name, _trait, *_synonyms in (
    ("permute", "is_view", prims.transpose),
    ("transpose.int", "is_view"),
    ("t", "is_view"),
    ("flip", "is_foreign", prims.rev),
    ("triu", "is_foreign"),
    ("tril", "is_foreign"),
):
    RULES.of(overload(_name), *_synonyms, **{_trait: True})(functools.partial(_moving, _name))


@RULES.of(aten.dot, reduces=True, is_foreign=True)
def _dot(site: Site, a: Term, b: Term) -> Term:
    # torch-mlir takes int8 for a quantised type, and crashes.
    a, b = (x.to(torch.int32) if x.dtype == torch.int8 else x.widened() for x in (a, b))
    return Term.call(site.builder, "matmul", (), a.dtype, a, b)


@RULES.of(aten.bucketize.Tensor, reduces=True, is_foreign=True)
def _bucketize(site: Site, x: Term, boundaries: Term, **settings: Any) -> Term:
    dtype = common_dtype(*site.fake_arguments)
    operands = site.computing(x, dtype), site.computing(boundaries, dtype)
    return Term.call(
        site.builder, "bucketize.Tensor", site.shape, site.dtype, *operands, **settings
    )
