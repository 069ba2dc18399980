"""The operators that torch-mlir lowers. It is an allowlist: some lowerings crash, or are wrong.

An operator is listed once the operator database agrees with eager on it. torch-mlir gets operands
that are already promoted, widened and broadcast, and the importer rounds the result.
"""

import functools
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Rule, Rules, Site, aten, prims
from mlirfuse.frontend.importer.rules.promotion import Numbers, operand_pair, pointwise
from mlirfuse.frontend.importer.terms import Term, common_shape, computation_type, overload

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


def admit_pointwise(rules: Rules, name: str, *operators: Any, predicate: bool = False) -> None:
    """The operators become ATen's `name`, on operands of one type and shape."""

    def formula(*arguments: Any, **keywords: Any) -> Term:
        terms = [argument for argument in arguments if isinstance(argument, Term)]
        dtype = torch.bool if predicate else terms[0].dtype
        return Term.call(terms[0].builder, name, common_shape(terms), dtype, *arguments, **keywords)

    tensors = sum("Tensor" in str(argument.type) for argument in overload(name)._schema.arguments)
    pointwise(rules, *operators, operands=tensors, predicate=predicate)(formula)


for _names in (_POINTWISE, _PREDICATES):
    for _name in _names.split():
        _operators = overload(_name).overloadpacket, *_SYNONYMS.get(_name, ())
        admit_pointwise(RULES, _name, *_operators, predicate=_names is _PREDICATES)
admit_pointwise(RULES, "round", aten.round.default)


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


def _whole(name: str, computes: bool, site: Site, *arguments: Any, **keywords: Any) -> Term:
    dtype = computation_type(site.dtype) if computes else site.dtype
    given = (
        site.computing(a, site.dtype) if computes and isinstance(a, Term) else a for a in arguments
    )
    return Term.call(site.builder, name, site.shape, dtype, *given, **keywords)


def admit(name: str, *, computes: bool = False, **traits: Any) -> None:
    """An operator that is not pointwise. One that `computes` does so in the widened type."""
    build = functools.partial(_whole, name, computes)
    RULES.table[overload(name)] = Rule(build, is_foreign=True, **traits)
