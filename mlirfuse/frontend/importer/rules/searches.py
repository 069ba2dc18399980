"""Binary searches, unrolled into a chain of gathers that probes where eager's loop does."""

from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Case, Rules, Site, aten
from mlirfuse.frontend.importer.rules.promotion import common_dtype
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.sizes import indices_of, indirect

RULES = Rules()

# Comparing with each of 64 boundaries took a third of the time of ATen's binary search.
MOST_COMPARED = 64
_MANY = Case(
    f"over {MOST_COMPARED} boundaries",
    lambda site, *_, **__: site.fake_arguments[1].numel() > MOST_COMPARED,
)


def _objection(
    ordered: torch.Tensor, values: torch.Tensor, *, sorter: Any = None, **_: Any
) -> str | None:
    if not ordered.dim() or not isinstance(ordered.shape[-1], int):
        return "the number of steps in its search is not known"
    if torch.bool in (ordered.dtype, values.dtype) or ordered.device != values.device:
        return "ATen does not search such operands"
    return None if sorter is None else "it has a sorter"


@RULES.of(aten.searchsorted.Tensor, objection=_objection)
def search(
    site: Site, ordered: Term, values: Term, *, right: bool = False, side: str = "", **_: Any
) -> Term:
    dtype, length = common_dtype(*site.fake_arguments), ordered.shape[-1].constant or 0
    ordered, values = site.computing(ordered, dtype), site.computing(values, dtype)
    place = [*indices_of(site.shape)[: len(ordered.shape) - 1], indirect(0).expr]
    start, end = (site.term(edge, torch.int64).expand(site.shape) for edge in (0, length))
    for _step in range(length.bit_length()):
        middle = (start + end).op("arith.shrsi", 1)
        probe = ordered.view(site.shape, place, data=[middle.minimum(length - 1)])
        is_past = probe > values if right or side == "right" else probe >= values
        start, end = is_past.where(start, (middle + 1).minimum(end)), is_past.where(middle, end)
    return start


@RULES.of(
    aten.bucketize.Tensor,
    objection=lambda values, ordered, **_: _objection(ordered, values),
    only=_MANY,
    reduces=True,
    is_foreign=True,
)
def bucketize(site: Site, values: Term, ordered: Term, **settings: Any) -> Term:
    return search(site, ordered, values, **settings)
