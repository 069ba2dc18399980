"""Eager's type promotion for pointwise operators, written out as casts."""

import enum
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Rule, Rules, Site
from mlirfuse.frontend.importer.terms import Term, computation_type
from mlirfuse.torch_private import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes


class Numbers(enum.Enum):
    """What happens to a Python number beside a tensor of a half type."""

    ROUNDED = enum.auto()  # to that type, as if it were a tensor
    KEPT = enum.auto()  # in f32
    KEPT_ON_GPU = enum.auto()

    def are_kept(self, site: Site) -> bool:
        return self is Numbers.KEPT or (self is Numbers.KEPT_ON_GPU and not site.on_cpu)


def common_dtype(*operands: Any) -> torch.dtype:
    return elementwise_dtypes(
        *operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    )[1]


def acts_as_number(fake: Any) -> bool:
    return not isinstance(fake, torch.Tensor) or (fake.dim() == 0 and fake.device.type == "cpu")


def promoted(
    site: Site, operand: Any, fake: Any, dtype: torch.dtype, numbers: Numbers = Numbers.ROUNDED
) -> Term:
    """The operand as the operator computes on it: of the result's shape, or with no dimensions."""
    if numbers.are_kept(site) and dtype.is_floating_point and acts_as_number(fake):
        dtype = computation_type(dtype)
    term = site.computing(operand, dtype)
    return term.expand(site.shape) if term.shape else term


def operand_pair(
    site: Site, a: Any, b: Any, first: Numbers = Numbers.ROUNDED, second: Numbers = Numbers.ROUNDED
) -> tuple[Term, Term]:
    """The operator's first two arguments, promoted to its result's type."""
    fakes, dtype = site.fake_arguments, site.dtype
    return promoted(site, a, fakes[0], dtype, first), promoted(site, b, fakes[1], dtype, second)


def pointwise(
    rules: Rules,
    *operators: Any,
    operands: int = 1,
    predicate: bool = False,
    **traits: Any,
) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Register a formula of the first `operands` arguments, promoted, and then the others as given.

    A `predicate` computes in its operands' common type, and anything else in its result's.
    """

    def register(formula: Callable[..., Term]) -> Callable[..., Term]:
        def build(site: Site, *arguments: Any, **keywords: Any) -> Term:
            fakes = site.fake_arguments[:operands]
            dtype = common_dtype(*fakes) if predicate else site.dtype
            pairs = zip(arguments, fakes, strict=False)
            terms = [None if a is None else promoted(site, a, fake, dtype) for a, fake in pairs]

            def setting(value: Any) -> Any:
                symbolic = isinstance(value, (torch.SymInt, torch.SymFloat))
                return site.term(value, computation_type(dtype)) if symbolic else value

            settings = {name: setting(value) for name, value in keywords.items()}
            return formula(*terms, *map(setting, arguments[operands:]), **settings)

        rules.table.update(dict.fromkeys(operators, Rule(build, **traits)))
        return formula

    return register
