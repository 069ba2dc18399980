"""Writes and reductions at indices that come from a tensor. Every index is checked first."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import SORTED, Rules, Site, aten
from mlirfuse.frontend.importer.rules.checks import histogram_range
from mlirfuse.frontend.importer.rules.gathers import addressing, advanced, by_mask, checked
from mlirfuse.frontend.importer.rules.views import reshaped
from mlirfuse.frontend.importer.scattering import Scattering, accumulation_type
from mlirfuse.frontend.importer.segments import summed_by_runs
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.sizes import ONE, indices_of, indirect
from mlirfuse.torch_private import statically_known_true, sym_eq

RULES = Rules()
scatter_rule = functools.partial(RULES.of, reduces=True)

_KINDS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_KINDS |= {"amax": "max", "amin": "min"}
_INDEX_TYPES = torch.int64, torch.int32


def is_one_scatter(node: fx.Node) -> bool:
    """Whether the call needs no other pass over its destination, such as a cast or a division."""
    settings = [*node.args[3:], *node.kwargs.values()]
    reductions = {word for word in settings if isinstance(word, str)}
    if SORTED in node.meta or "mean" in reductions or not node.kwargs.get("include_self", True):
        return False
    adds = node.target in (aten.index_add.default, aten.scatter_add.default)
    accumulates = adds or reductions or any(setting is True for setting in settings)
    dtype = node.meta["val"].dtype
    return not accumulates or accumulation_type(dtype) == dtype


def _objection(x: torch.Tensor, values: Any, reduce: str | None) -> str | None:
    if not x.dim():
        return "its destination has no dimensions"
    if isinstance(values, torch.Tensor) and (values.dtype, values.device) != (x.dtype, x.device):
        return "its values are not of its destination's type and device"
    if x.is_floating_point() and x.dtype.itemsize == 1 and reduce is not None:
        return "ATen does not reduce float8"
    if reduce is not None and reduce not in _KINDS:
        return f"ATen has no reduction '{reduce}'"
    return None


def _reduced(
    where: Scattering, x: Term, values: Term, reduce: str, *, include_self: bool = True
) -> Term:
    site, kind, dtype = where.site, _KINDS[reduce], accumulation_type(x.dtype)
    start = x.to(dtype)
    if not include_self:
        start = where.written(
            start, site.term(combiners.plain(kind, dtype).identity[0].value, dtype)
        )
    total = where.reduced(kind, start, values)
    if reduce != "mean":
        return total
    counted = site.term(int(include_self), dtype).expand(x.shape)
    count = where.reduced("add", counted, site.term(1, dtype)).maximum(1)
    return (
        total / count if x.is_float else total.to(x.dtype).to(dtype).op("arith.floordivsi", count)
    )


# Along one dimension, with an index for each element.


def _by_element(site: Site, x: Term, dim: int, index: Term) -> Scattering:
    place = indices_of(index.shape)
    place[dim] = indirect(0).expr
    return Scattering(site, index.shape, place, [checked(site, index, x.shape[dim])])


def _element_objection(
    x: torch.Tensor, _: int, index: torch.Tensor, values: Any, reduce: str | None = None, **__: Any
) -> str | None:
    ranks = {t.dim() for t in (x, index, values) if isinstance(t, torch.Tensor)}
    if len(ranks) > 1 or index.dtype not in _INDEX_TYPES:
        return "its operands differ in rank, or its index is no integer"
    if reduce == "mean" and x.dtype == torch.bool:
        return "ATen has no mean of bools"
    return _objection(x, values, reduce)


@scatter_rule(aten.scatter, aten.scatter_reduce.two, objection=_element_objection)
def scatter(
    site: Site, x: Term, dim: int, index: Term, values: Any, reduce: str | None = None, **rest: Any
) -> Term:
    where, source = _by_element(site, x, dim, index), site.term(values, x.dtype)
    if source.shape:  # it may be larger than the index
        source = source.view(index.shape, indices_of(index.shape))
    return (
        where.written(x, source) if reduce is None else _reduced(where, x, source, reduce, **rest)
    )


scatter_rule(aten.scatter_add, objection=functools.partial(_element_objection, reduce="sum"))(
    functools.partial(scatter, reduce="sum")
)


# Along one dimension, with an index for each slice.


def _by_slice(site: Site, x: Term, dim: int, index: Term, *, wraps: bool = False) -> Scattering:
    dim, index = dim % len(x.shape), reshaped(index, index.shape or (ONE,))
    return _indexed(site, x, {dim: checked(site, index, x.shape[dim], wraps=wraps)}, dim)


def _indexed(site: Site, x: Term, indices: Mapping[int, Term], first: int) -> Scattering:
    others = [extent for dim, extent in enumerate(x.shape) if dim not in indices]
    shape = (*others[:first], *_broadcast([i.shape for i in indices.values()]), *others[first:])
    return Scattering(site, shape, *addressing(shape, indices, first))


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((extent for extent in column if extent != 1), ONE) for column in columns)


def _slice_objection(reduction: str | None, *types: torch.dtype) -> Callable[..., str | None]:
    def objection(
        x: torch.Tensor,
        dim: int,
        index: torch.Tensor,
        values: Any,
        reduce: str | None = reduction,
        **_: Any,
    ) -> str | None:
        if index.dtype not in types or index.dim() > 1:
            return "its index is not a list of the integers that ATen takes"
        if isinstance(values, torch.Tensor) and x.dim():
            shape = [*x.shape]
            shape[dim] = index.numel()
            if values.dim() != x.dim() or not statically_known_true(sym_eq(shape, [*values.shape])):
                return "its values do not have one slice for each index"
        return _objection(x, values, reduce)

    return objection


@scatter_rule(aten.index_copy, objection=_slice_objection(None, torch.int64))
def index_copy(site: Site, x: Term, dim: int, index: Term, values: Term) -> Term:
    return _by_slice(site, x, dim, index).written(x, values)


@scatter_rule(aten.index_fill.int_Scalar, objection=_slice_objection(None, torch.int64))
def index_fill(site: Site, x: Term, dim: int, index: Term, value: Any) -> Term:
    return _by_slice(site, x, dim, index, wraps=True).written(x, site.term(value, x.dtype))


@scatter_rule(aten.index_add, objection=_slice_objection("sum", *_INDEX_TYPES))
def index_add(site: Site, x: Term, dim: int, index: Term, values: Term, *, alpha: Any = 1) -> Term:
    if not (isinstance(alpha, int) and alpha == 1):
        values = values.widened() * site.computing(alpha, x.dtype)
    return _by_slice(site, x, dim, index).reduced("add", x, values)


@scatter_rule(aten.index_reduce, objection=_slice_objection("sum", *_INDEX_TYPES))
def index_reduce(
    site: Site, x: Term, dim: int, index: Term, values: Term, reduce: str, **rest: Any
) -> Term:
    return _reduced(_by_slice(site, x, dim, index), x, values, reduce, **rest)


# Along several dimensions.


def is_masked_fill(indices: Sequence[Any], values: Any) -> bool:
    """`x[mask] = value` needs no positions."""
    given = [index for index in indices if index is not None]
    return len(given) == 1 and given[0].dtype == torch.bool and not len(values.shape)


def _put_objection(
    x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False
) -> str | None:
    if is_masked_fill(indices, values):
        return None if values.dtype == x.dtype else "its value is not of its destination's type"
    given = [index for index in indices if index is not None]
    if not given or any(index.device != x.device for index in given):
        return "its indices are not on its destination's device"
    if values.dim() > x.dim() - len(given) + max(index.dim() for index in given):
        return "its values have more dimensions than their place"
    reduce, source = "sum" if accumulate else None, values if values.dim() else values.to(x.device)
    return by_mask(x, indices) or _objection(x, source, reduce)


@scatter_rule(aten.index_put.default, aten._unsafe_index_put.default, objection=_put_objection)
def index_put(
    site: Site, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool = False
) -> Term:
    if is_masked_fill(indices, values):
        first, mask = next(pair for pair in enumerate(indices) if pair[1] is not None)
        assert mask is not None
        chosen = mask.view(x.shape, indices_of(x.shape)[first : first + len(mask.shape)])
        return chosen.where(
            (x.widened() + values.widened()).to(x.dtype) if accumulate else values, x
        )
    given, first = advanced(site, x, indices)
    if SORTED in site.marks:
        return summed_by_runs(site, x, given, first, values)
    where = _indexed(site, x, given, first)
    return where.reduced("add", x, values) if accumulate else where.written(x, values)


@scatter_rule(
    aten._unsafe_masked_index_put_accumulate,
    objection=lambda x, _, indices, values: (
        by_mask(x, indices) or _put_objection(x, indices, values, accumulate=True)
    ),
)
def masked_accumulate(
    site: Site, x: Term, mask: Term, indices: Sequence[Term | None], values: Term
) -> Term:
    def clamped(index: Term | None, dim: int) -> Term | None:
        size = site.index(x.shape[dim])
        return index and index.to(torch.int64).maximum(-size).minimum(size - 1)

    where = _indexed(site, x, *advanced(site, x, [clamped(i, d) for d, i in enumerate(indices)]))
    return where.only_where(mask).reduced("add", x, values)


# Operators that are scatters into zeros.


@scatter_rule(
    aten.embedding_dense_backward,
    objection=lambda gradient, *_: _objection(gradient, None, "sum"),
)
def embedding_gradient(
    site: Site, gradient: Term, index: Term, _: Any, padding: Any, by_frequency: bool
) -> Term:
    zeros, rows = site.term(0, site.dtype).expand(site.shape), checked(site, index, site.shape[0])
    where, gradient = _indexed(site, zeros, {0: rows}, 0), gradient.widened()
    if by_frequency:
        none = site.term(0, gradient.dtype).expand(site.shape[:1])
        counts = _indexed(site, none, {0: rows}, 0).reduced("add", none, none.of(1))
        gradient = gradient * (1 / counts).view(where.shape, [indirect(0).expr], data=where.data)
    if not (isinstance(padding, int) and padding < 0):
        where = where.only_where(where.data[0].ne(site.term(padding, torch.int64)))
    return where.reduced("add", zeros, gradient)


def _histogram_objection(x: torch.Tensor, _: Any = 100, low: Any = 0, high: Any = 0) -> str | None:
    if x.dtype not in (torch.float32, torch.float64):
        return "ATen finds the bins of this type in another way on each device"
    are_numbers = all(isinstance(edge, (int, float)) for edge in (low, high))
    if not are_numbers or not -math.inf < low <= high < math.inf:
        return "its range is not finite, or is symbolic"
    if low == high and x.is_cuda:
        return "a NaN in the data must raise an error that leaves the GPU usable"
    return None


@scatter_rule(aten.histc, objection=_histogram_objection)
def histogram(site: Site, x: Term, _: Any = 100, low: float = 0, high: float = 0) -> Term:
    bins = site.index(site.shape[0])
    first, last = histogram_range(site, x) if low == high else (x.of(low), x.of(high))
    inside = (x >= first) & (x <= last)
    position = inside.where((x - first) * bins.to(x.dtype) / (last - first), 0).to(torch.int64)
    where = Scattering(site, x.shape, [indirect(0).expr], [position.minimum(bins - 1).maximum(0)])
    zeros = site.term(0, torch.int64).expand(site.shape)
    return where.only_where(inside).reduced("add", zeros, zeros.of(1))
