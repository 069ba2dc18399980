"""Binary searches, unrolled into a chain of gathers that probes where eager's loop does."""

from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Case, Rules, Site, aten
from mlirfuse.frontend.importer.rules.promotion import common_dtype
from mlirfuse.frontend.importer.symbols import Size
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.sizes import indices_of, indirect

RULES = Rules()

# Comparing with each of 64 boundaries took a third of the time of ATen's binary search.
MOST_COMPARED = 64
MOST_SEARCHED = 1 << 36
_MANY = Case(
    f"over {MOST_COMPARED} boundaries",
    lambda site, *_, **__: not _are_few(site.fake_arguments[1].numel()),
)


def _are_few(count: Size) -> bool:
    return isinstance(count, int) and count <= MOST_COMPARED


def _steps(length: Size) -> int | None:
    """Enough for the most boundaries that the guards allow. Steps past the end change nothing."""
    if isinstance(length, int):
        return length.bit_length()
    most = length.node.shape_env.bound_sympy(length.node.expr).upper
    return int(most).bit_length() if most.is_Integer and most < MOST_SEARCHED else None


def _objection(
    ordered: torch.Tensor, values: torch.Tensor, *, sorter: Any = None, **_: Any
) -> str | None:
    if not ordered.dim() or _steps(ordered.shape[-1]) is None:
        return "the number of steps in its search is not known"
    if torch.bool in (ordered.dtype, values.dtype) or ordered.device != values.device:
        return "ATen does not search such operands"
    return None if sorter is None else "it has a sorter"


@RULES.of(aten.searchsorted.Tensor, objection=_objection)
def search(
    site: Site, ordered: Term, values: Term, *, right: bool = False, side: str = "", **_: Any
) -> Term:
    return _searched(site, ordered, values, site.fake_arguments[0], right or side == "right")


def _searched(site: Site, ordered: Term, values: Term, boundaries: Any, right: bool) -> Term:
    dtype, length = common_dtype(*site.fake_arguments), site.index(ordered.shape[-1])
    ordered, values = site.computing(ordered, dtype), site.computing(values, dtype)
    place = [*indices_of(site.shape)[: len(ordered.shape) - 1], indirect(0).expr]
    start, end = length.of(0).expand(site.shape), length.expand(site.shape)
    for _step in range(_steps(boundaries.shape[-1]) or 0):
        middle = (start + end).op("arith.shrsi", 1)
        probe = ordered.view(site.shape, place, data=[middle.minimum(length - 1)])
        is_past = probe > values if right else probe >= values
        start, end = is_past.where(start, (middle + 1).minimum(end)), is_past.where(middle, end)
    return start


@RULES.of(
    aten.bucketize.Tensor,
    objection=lambda values, ordered, **_: _objection(ordered, values),
    only=_MANY,
    reduces=True,
    is_foreign=True,
)
def bucketize(site: Site, values: Term, ordered: Term, *, right: bool = False, **_: Any) -> Term:
    return _searched(site, ordered, values, site.fake_arguments[1], right)
