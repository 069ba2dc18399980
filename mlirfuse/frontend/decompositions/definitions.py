"""Defines the operators of our own that decompositions call."""

import functools
from collections.abc import Callable

import torch

Operator = Callable[..., torch.Tensor]


@functools.cache
def _library() -> torch.library.Library:
    """Its operators last as long as it does."""
    return torch.library.Library("mlirfuse", "FRAGMENT")


def define(schema: str, through_aten: Operator, fake: Operator) -> Operator:
    """An operator with no gradient. `custom_op` would read the caller's stack, which is slow."""
    library = _library()
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, through_aten, "CompositeExplicitAutograd")
    library.impl(name, fake, "Meta")
    operator: Operator = getattr(torch.ops.mlirfuse, name).default
    return operator
