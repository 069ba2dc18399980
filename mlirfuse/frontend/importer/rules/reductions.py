"""Reductions over any set of axes, and scans along one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Rules, Site, aten, prims
from mlirfuse.frontend.importer.rules.views import reshaped
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.sizes import ZERO, dense_strides, indices_of, offset_of, product
from mlirfuse.torch_private import statically_known_true

RULES = Rules()
reduction = functools.partial(RULES.of, reduces=True)

Dims = int | Sequence[int] | None


def _axes(x: Term, dims: Dims) -> list[int]:
    """As ATen has it, no dimensions at all mean every one."""
    dims = [dims] if isinstance(dims, int) else dims
    return (
        sorted({dim % len(x.shape) for dim in dims})
        if dims and x.shape
        else list(range(len(x.shape)))
    )


def _reduced(kind: str, x: Term, dims: Dims) -> Term:
    if not x.shape:
        return x
    return x.like(x.builder.reduce([x.tensor], _axes(x, dims), combiners.plain(kind, x.dtype))[0])


def _count(site: Site, x: Term, dims: Dims) -> Term:
    return site.index(product(x.shape[axis] for axis in _axes(x, dims))).to(x.dtype)


def _spread(statistic: Term, x: Term, dims: Dims) -> Term:
    axes = _axes(x, dims)
    return statistic.view(
        x.shape, [i for axis, i in enumerate(indices_of(x.shape)) if axis not in axes]
    )


def _plain(kind: str, site: Site, x: Term, dim: Dims = None, *_: Any, **__: Any) -> Term:
    return reshaped(_reduced(kind, site.computing(x, site.dtype), dim), site.shape)


reduction(aten.sum, prims.sum)(functools.partial(_plain, "add"))
reduction(aten.prod, prims.prod)(functools.partial(_plain, "mul"))
reduction(aten.amax, prims.amax, "mlirfuse::peak")(functools.partial(_plain, "max"))
reduction(aten.amin, prims.amin)(functools.partial(_plain, "min"))


def _may_be_empty(x: torch.Tensor) -> str | None:
    """Tracing guards against the other empty extremes, but not against these."""
    return None if statically_known_true(x.numel() > 0) else "ATen raises if the tensor is empty"


reduction(aten.max.default, objection=_may_be_empty)(functools.partial(_plain, "max"))
reduction(aten.min.default, objection=_may_be_empty)(functools.partial(_plain, "min"))


def _truth(kind: str, site: Site, x: Term, dim: Dims = None, *_: Any) -> Term:
    flags = x.to(torch.bool).widened()
    found = flags if dim == [] else _reduced(kind, flags, dim)
    return reshaped(found > 0, site.shape)


reduction(aten.any)(functools.partial(_truth, "max"))
reduction(aten.all)(functools.partial(_truth, "min"))


@reduction(aten.mean)
def mean(site: Site, x: Term, dim: Dims = None, *_: Any, **__: Any) -> Term:
    x = site.computing(x, site.dtype)
    return reshaped(_reduced("add", x, dim) / _count(site, x, dim), site.shape)


@reduction(aten.var_mean.correction)
def var_mean(
    site: Site, x: Term, dim: Dims = None, correction: float | None = None, **_: Any
) -> list[Term]:
    x = x.widened()
    count = _count(site, x, dim)
    average = _reduced("add", x, dim) / count
    deviation = x - _spread(average, x, dim)
    # The deviations sum to the mean's rounding error, which matters if it is far from zero.
    excess = _reduced("add", deviation, dim)
    drift = excess / count
    squares = _reduced("add", deviation * deviation, dim) - excess * drift
    # A mean below the spread stays as it is: the deviations have rounded its last bits away.
    average = average + (average * average * count > squares).where(drift, 0)
    freedom = (count - site.term(1 if correction is None else correction, x.dtype)).maximum(0)
    return [reshaped(result, site.shape) for result in (squares.maximum(0) / freedom, average)]


@reduction(aten.std_mean.correction)
def std_mean(site: Site, *arguments: Any, **keywords: Any) -> list[Term]:
    variance, average = var_mean(site, *arguments, **keywords)
    return [variance.aten("sqrt"), average]


reduction(aten.var.correction, prims.var)(
    lambda *arguments, **keywords: var_mean(*arguments, **keywords)[0]
)
reduction(aten.std.correction)(lambda *arguments, **keywords: std_mean(*arguments, **keywords)[0])


@reduction(
    aten.linalg_vector_norm,
    objection=lambda x, order=2, *_, **__: (
        None if isinstance(order, (int, float)) else "a symbolic order"
    ),
)
def vector_norm(
    site: Site, x: Term, order: float = 2, dim: Dims = None, *_: Any, **__: Any
) -> Term:
    x = site.computing(x, site.dtype)
    if order != 0 and all(x.shape[axis] == 1 for axis in _axes(x, dim)):
        norm = abs(x)  # exact, as in eager
    elif order == 2:
        norm = _reduced("add", x * x, dim).aten("sqrt")
    elif order in (0, 1):
        norm = _reduced("add", abs(x) if order else x.ne(0).to(x.dtype), dim)
    elif math.isinf(order):
        norm = _reduced("max" if order > 0 else "min", abs(x), dim)
    else:
        norm = _reduced("add", abs(x).aten("pow.Tensor_Tensor", order), dim).aten(
            "pow.Tensor_Tensor", 1 / order
        )
    return reshaped(norm, site.shape)


def _with_positions(site: Site, x: Term, axes: list[int]) -> list[Term]:
    place, extents = indices_of(x.shape), [x.shape[axis] for axis in axes]
    position = offset_of([place[axis] for axis in axes], dense_strides(extents))
    return [x.widened(), site.index(position, x.shape).expand(x.shape)]


def extreme(kind: str, site: Site, x: Term, dim: Dims = None, *_: Any) -> list[Term]:
    if not x.shape:
        return [x, site.index(ZERO)]
    terms = _with_positions(site, x, _axes(x, dim))
    combiner = combiners.with_index(kind, terms[0].dtype, first_wins=True)
    results = site.builder.reduce([term.tensor for term in terms], _axes(x, dim), combiner)
    return [
        reshaped(term.like(result), site.shape) for term, result in zip(terms, results, strict=True)
    ]


reduction(aten.max.dim)(functools.partial(extreme, "max"))
reduction(aten.min.dim)(functools.partial(extreme, "min"))
reduction(aten.argmax)(lambda *arguments: extreme("max", *arguments)[1])
reduction(aten.argmin)(lambda *arguments: extreme("min", *arguments)[1])


def _running(kind: str, site: Site, x: Term, dim: int, **_: Any) -> Term:
    x = site.computing(x, site.dtype)
    if not x.shape:
        return x
    if site.on_cpu and site.dtype == torch.float32:
        x = x.to(torch.float64)  # as eager does
    dim %= len(x.shape)
    if kind != "logaddexp":
        return x.like(site.builder.scan([x.tensor], dim, combiners.plain(kind, x.dtype))[0])
    pair = [x.tensor, x.of(0).expand(x.shape).tensor]
    top, rest = map(x.like, site.builder.scan(pair, dim, combiners.sum_of_exponentials(x.dtype)))
    return top + rest.math("log1p")


reduction(aten.cumsum)(functools.partial(_running, "add"))
reduction(aten.cumprod)(functools.partial(_running, "mul"))
reduction(aten.logcumsumexp)(functools.partial(_running, "logaddexp"))


def _running_extreme(kind: str, site: Site, x: Term, dim: int) -> list[Term]:
    if not x.shape:
        return [x, site.index(ZERO)]
    terms = _with_positions(site, x, _axes(x, dim))
    combiner = combiners.with_index(kind, terms[0].dtype, first_wins=False)
    results = site.builder.scan([term.tensor for term in terms], dim % len(x.shape), combiner)
    return [term.like(result) for term, result in zip(terms, results, strict=True)]


reduction(aten.cummax)(functools.partial(_running_extreme, "max"))
reduction(aten.cummin)(functools.partial(_running_extreme, "min"))
