"""Reads at indices that come from a tensor. Every index is checked before it is used."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Rules, Site, aten
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.sizes import Expr, indices_of, indirect

RULES = Rules()


def checked(site: Site, index: Term, extent: Expr, *, wraps: bool = False) -> Term:
    index, size = index.to(torch.int64), site.index(extent)
    return ((index < 0).where(index + size, index) if wraps else index).checked(size)


def addressing(
    shape: Shape, indices: Mapping[int, Term], first: int
) -> tuple[list[Expr], list[Term]]:
    """The place in the indexed tensor for each element of `shape`, and its data.

    The indices broadcast together, and their dimensions lie in `shape` from `first` on.
    """
    place, rank = indices_of(shape), max(len(index.shape) for index in indices.values())
    shared, others = place[first : first + rank], iter(place[:first] + place[first + rank :])

    def spread(index: Term) -> Term:
        own = shared[rank - len(index.shape) :]
        return index.view(shape, [i * int(n != 1) for i, n in zip(own, index.shape, strict=True)])

    numbers = {dim: indirect(number).expr for number, dim in enumerate(indices)}
    dims = range(len(shape) - rank + len(indices))
    source = [numbers[dim] if dim in numbers else next(others) for dim in dims]
    return source, [spread(index) for index in indices.values()]


def advanced(site: Site, x: Term, indices: Sequence[Term | None]) -> tuple[dict[int, Term], int]:
    """The checked indices of `x[indices]` by dimension, and where the result has theirs."""
    given = {
        d: checked(site, i, x.shape[d], wraps=True) for d, i in enumerate(indices) if i is not None
    }
    adjacent = max(given) - min(given) + 1 == len(given)
    return given, min(given) if adjacent else 0


def _gathered(site: Site, x: Term, indices: Mapping[int, Term], first: int) -> Term:
    place, data = addressing(site.shape, indices, first)
    return x.view(site.shape, place, data=data)


@RULES.of(aten.embedding)
def embedding(site: Site, weight: Term, index: Term, *_: Any) -> Term:
    return _gathered(site, weight, {0: checked(site, index, weight.shape[0])}, 0)


def _no_dimensions(source: torch.Tensor, _: int, index: torch.Tensor, **__: Any) -> str | None:
    return None if source.dim() and index.dim() else "an index with no dimensions"


@RULES.of(aten.index_select, objection=_no_dimensions)
def index_select(site: Site, x: Term, dim: int, index: Term) -> Term:
    dim %= len(x.shape)
    return _gathered(site, x, {dim: checked(site, index, x.shape[dim])}, dim)


@RULES.of(aten.gather, objection=_no_dimensions)
def gather(site: Site, x: Term, dim: int, index: Term, **_: Any) -> Term:
    place = indices_of(site.shape)
    place[dim] = indirect(0).expr
    return x.view(site.shape, place, data=[checked(site, index, x.shape[dim]).expand(site.shape)])


def by_mask(_: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> str | None:
    masks = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)
    return "indexing by a mask, whose result's size depends on the data" if masks else None


@RULES.of(aten.index.Tensor, aten._unsafe_index.Tensor, objection=by_mask)
def index(site: Site, x: Term, indices: Sequence[Term | None]) -> Term:
    return _gathered(site, x, *advanced(site, x, indices))
