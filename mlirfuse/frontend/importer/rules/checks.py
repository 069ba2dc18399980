"""Conditions on data, which a kernel reports as it does a bad index."""

import math
from typing import Any

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Rules, Site
from mlirfuse.frontend.importer.terms import Term

RULES = Rules()


def _zero_if(site: Site, condition: Term) -> Term:
    return condition.where(site.term(0, torch.int64), -1).checked(1)


@RULES.of("mlirfuse::require")
def require(site: Site, x: Term, condition: Term, _: Any) -> Term:
    return x + _zero_if(site, condition).expand(x.shape)


def histogram_range(site: Site, x: Term) -> tuple[Term, Term]:
    """The extremes, which must be finite. Equal ones move apart as far as eager moves them."""
    axes = list(range(len(x.shape)))
    low, high = (
        x.like(site.builder.reduce([x.tensor], axes, combiners.plain(kind, x.dtype))[0])
        if axes
        else x
        for kind in ("min", "max")
    )
    # By one, or else to the neighbouring float, which this product rounds to.
    epsilon = torch.finfo(x.dtype).eps
    margin = (abs(low) * (epsilon / 2 * (1 + epsilon))).maximum(1)
    margin = low.eq(high).where(margin, 0)
    low, high = low - margin, high + margin
    is_finite = (low > -math.inf) & (low < high) & (high < math.inf)
    return low + _zero_if(site, is_finite).to(x.dtype), high
