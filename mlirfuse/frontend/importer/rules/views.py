"""Views, and the operators that only move elements. All of them become `fuse.view`."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import sympy

from mlirfuse.frontend.importer.rules.base import Rules, Site, aten, prims
from mlirfuse.frontend.importer.symbols import Size, sympy_of
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.sizes import ZERO, Expr, dense_strides, indices_of, offset_of, unflatten
from mlirfuse.torch_private import statically_known_true

RULES = Rules()
view = functools.partial(RULES.of, is_view=True)

# Every element of a concatenation tests each piece's bounds.
MOST_CONCATENATED = 8

view(aten.expand)(lambda site, x, *_, **__: x.expand(site.shape))


def reshaped(x: Term, shape: Shape) -> Term:
    """Sizes that stay at either end keep their indices, whatever the symbols between them are."""
    old, new = ([extent for extent in sizes if extent != 1] for sizes in (x.shape, shape))
    place, head = [index for index in indices_of(shape) if index != 0], _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    changed = slice(head, len(new) - tail)
    position = offset_of(place[changed], dense_strides(new[changed]))
    place[changed] = unflatten(position, old[head : len(old) - tail])
    moving = iter(place)
    return x.view(shape, [ZERO if extent == 1 else next(moving) for extent in x.shape])


def _common_start(first: Sequence[Expr], second: Sequence[Expr]) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


view(
    aten.view.default,
    aten._unsafe_view,
    aten.squeeze,
    aten.unsqueeze,
    prims.squeeze,
    prims.split_dim,
)(lambda site, x, *_: reshaped(x, site.shape))


@view(prims.broadcast_in_dim)
def broadcast_in_dim(site: Site, x: Term, _: Any, dims: Sequence[int]) -> Term:
    place = indices_of(site.shape)
    return x.view(
        site.shape, [ZERO if n == 1 else place[d] for n, d in zip(x.shape, dims, strict=True)]
    )


def _from_start(site: Site, index: Size | None, extent: Size, *, clamped: bool) -> Expr:
    """Python's meaning of an index, with no guard on its sign."""
    if index is None:
        return ZERO
    at, size = sympy_of(index), sympy_of(extent)
    if statically_known_true(index < 0):
        inside = not clamped or statically_known_true(index + extent >= 0)
        return site.size(extent) - site.size(-at) if inside else site.size(sympy.Max(0, at + size))
    if statically_known_true(index >= 0):
        return site.size(at)  # beyond the end, a slice is empty
    return site.size(sympy.Max(0, at + size * sympy.Min(1, sympy.Max(0, -at))))


def _along(shape: Shape, dim: int, start: Expr, step: Expr | int = 1) -> list[Expr]:
    place = indices_of(shape)
    place[dim] = place[dim] * step + start
    return place


@view(aten.slice.Tensor)
def slice_(
    site: Site, x: Term, dim: int = 0, start: Size | None = None, _: Any = None, step: Size = 1
) -> Term:
    first = _from_start(site, start, site.fake_arguments[0].shape[dim], clamped=True)
    return x.view(site.shape, _along(site.shape, dim, first, site.size(step)))


@view(aten.select.int)
def select(site: Site, x: Term, dim: int, index: Size) -> Term:
    place = indices_of(site.shape)
    place.insert(
        dim % len(x.shape),
        _from_start(site, index, site.fake_arguments[0].shape[dim], clamped=False),
    )
    return x.view(site.shape, place)


@view(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def split(site: Site, x: Term, _: Any, dim: int = 0) -> list[Term]:
    shapes = [site.symbols.shape(piece) for piece in site.result]
    starts = itertools.accumulate((shape[dim] for shape in shapes), initial=ZERO)
    return [
        x.view(shape, _along(shape, dim, start))
        for shape, start in zip(shapes, starts, strict=False)
    ]


@view(aten.unbind.int)
def unbind(site: Site, x: Term, dim: int = 0) -> list[Term]:
    return [select(site, x, dim, index) for index in range(len(site.result))]


@view(aten.unfold)
def unfold(site: Site, x: Term, dim: int, _: int, step: int) -> Term:
    if not x.shape:
        return x.expand(site.shape)
    *place, within = indices_of(site.shape)
    place[dim] = place[dim] * step + within
    return x.view(site.shape, place)


@view(aten.diagonal.default)
def diagonal(site: Site, x: Term, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Term:
    (*others, along), rank = indices_of(site.shape), len(x.shape)
    fixed, rest = (
        {dim1 % rank: along + max(-offset, 0), dim2 % rank: along + max(offset, 0)},
        iter(others),
    )
    return x.view(site.shape, [fixed[dim] if dim in fixed else next(rest) for dim in range(rank)])


@RULES.of(aten.repeat)
def repeat(site: Site, x: Term, _: Any) -> Term:
    place = indices_of(site.shape)[len(site.shape) - len(x.shape) :]
    return x.view(
        site.shape, [index % extent for index, extent in zip(place, x.shape, strict=True)]
    )


def _overlaid(
    site: Site, base: Term, piece: Term, place: Sequence[Expr], guards: Sequence[Expr]
) -> Term:
    """`piece` at `place` where no guard is negative, and `base` elsewhere."""
    guards = [guard for guard in guards if not ZERO.at_most(guard)]
    inside = piece.to(site.dtype).view(site.shape, place, guards)
    if not guards:
        return inside
    holds = functools.reduce(
        operator.and_, (site.index(guard, site.shape) >= 0 for guard in guards)
    )
    return holds.where(inside, base)


def _too_many_pieces(pieces: Sequence[Any], *_: Any) -> str | None:
    return (
        f"a concatenation of more than {MOST_CONCATENATED} tensors"
        if len(pieces) > MOST_CONCATENATED
        else None
    )


@RULES.of(aten.cat, objection=_too_many_pieces)
def cat(site: Site, pieces: Sequence[Term], dim: int = 0) -> Term:
    position, start, result = indices_of(site.shape)[dim], ZERO, None
    for number, piece in enumerate(pieces):
        lower = [position - start] if number else []
        upper = [start + piece.shape[dim] - 1 - position] if number < len(pieces) - 1 else []
        placed = piece.to(site.dtype).view(
            site.shape, _along(site.shape, dim, -start), lower + upper
        )
        result = (
            placed
            if result is None
            else (site.index(lower[0], site.shape) >= 0).where(placed, result)
        )
        start += piece.shape[dim]
    assert result is not None
    return result


def _signed(site: Site, number: Size) -> Expr:
    """No symbol is negative, so a number of unknown sign is the difference of two."""
    if statically_known_true(number >= 0):
        return site.size(number)
    if statically_known_true(number <= 0):
        return -site.size(-number)
    value = sympy_of(number)
    return site.size(sympy.Max(0, value)) - site.size(sympy.Max(0, -value))


@RULES.of(aten.constant_pad_nd)
def pad(site: Site, x: Term, pads: Sequence[Size], value: Any = 0) -> Term:
    place, guards = indices_of(site.shape), []
    for dim, before in zip(range(-1, -len(pads), -1), pads[::2], strict=False):
        place[dim] -= _signed(site, before)
        guards += [place[dim], x.shape[dim] - 1 - place[dim]]
    return _overlaid(site, site.term(value, site.dtype), x, place, guards)


@RULES.of(aten.slice_scatter)
def slice_scatter(
    site: Site,
    base: Term,
    piece: Term,
    dim: int = 0,
    start: Size | None = None,
    _: Any = None,
    step: Size = 1,
) -> Term:
    place, stride = indices_of(site.shape), site.size(step)
    distance = place[dim] - _from_start(site, start, site.result.shape[dim], clamped=True)
    place[dim] = distance // stride
    guards = [distance, (piece.shape[dim] - 1) * stride - distance, -(distance % stride)]
    return _overlaid(site, base, piece, place, guards)


@RULES.of(aten.select_scatter)
def select_scatter(site: Site, base: Term, piece: Term, dim: int, index: Size) -> Term:
    place = indices_of(site.shape)
    distance = place.pop(dim) - _from_start(site, index, site.result.shape[dim], clamped=False)
    return _overlaid(site, base, piece, place, [distance, -distance])
