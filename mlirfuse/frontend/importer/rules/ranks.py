"""Sorts and selections, as work on keys that hold an element's value and its position.

All keys of a row differ, so ties keep their order and every result is stable. From its highest
bit down, a key has the bits 001, 32 for the value's rank, 28 for the position, and the sign that
the rank of a zero or a NaN has lost. That makes it a plain positive f64 too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from mlirfuse.frontend.importer.merge_sort import sorted_keys
from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Rules, Site, aten
from mlirfuse.frontend.importer.rules.reductions import extreme
from mlirfuse.frontend.importer.rules.views import reshaped
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES, Term
from mlirfuse.sizes import Expr, expr, indices_of, indirect
from mlirfuse.units import ceil_div, power_of_two_above

RULES = Rules()
ranking = functools.partial(RULES.of, reduces=True)

_POSITION_BITS = 28
_MAGNITUDE, _NAN = (1 << 31) - 1, 0x7FC00000
_LAST_KEY, _LAST_KEY_AS_FLOAT = 1 << 62, 2.0
_LONGEST_ROW = 1 << _POSITION_BITS - 1
# A row's keys take 1 MB, which a core's cache holds.
LONGEST_SORT = 1 << 17
# Beyond it, the linear time of ATen's quickselect wins over the vectors of a sort.
LONGEST_SELECTION = 1 << 14
# So few are found by a sweep each, of a row that stays in a GPU's registers.
MOST_SWEEPS, LONGEST_SWEPT_ROW = 8, 2048
SHORTEST_GROUP = 64  # a shorter one's maximum is mostly a combine over lanes


def _reinterpreted(x: Term, dtype: torch.dtype) -> Term:
    element = ELEMENT_TYPES[dtype]
    return x.mapped(lambda table, bits: table.op("arith.bitcast", bits, dtype=element), dtype=dtype)


def _rank(x: Term, *, descending: bool) -> Term:
    """An i32 with the order of the values. NaN is the largest, and the zeros are equal."""
    if x.is_float:
        x = x.widened()
        bits = _reinterpreted(x, torch.int32)
        rank = x.eq(x).where((bits < 0).where(-(bits & _MAGNITUDE), bits), _NAN)
    else:
        rank = x.to(torch.int32)
    return rank ^ -1 if descending else rank


def _keys(x: Term, positions: Term, *, descending: bool) -> Term:
    rank = _rank(x, descending=descending).to(torch.int64) + (1 << 31 | 1 << 32)
    keys = rank.op("arith.shli", _POSITION_BITS + 1) | positions.op("arith.shli", 1)
    if x.is_float:
        keys |= (_reinterpreted(x.widened(), torch.int32) < 0).to(torch.int64)
    return keys


def _positions(site: Site, x: Term) -> Term:
    positions = site.index(indices_of(x.shape)[-1], x.shape).expand(x.shape)
    return (
        positions if x.shape[-1].constant else positions.minimum(_last_position(site, x.shape[-1]))
    )


def _last_position(site: Site, length: Expr) -> Term:
    """A row of dynamic length that outgrows a key is an error."""
    last = site.index(length - 1)
    return last if length.constant else last.checked(1 << _POSITION_BITS)


def _position_in(keys: Term) -> Term:
    return keys.op("arith.shrsi", 1) & (1 << _POSITION_BITS) - 1


def _unpacked(site: Site, keys: Term, *, descending: bool) -> list[Term]:
    """The values and their positions."""
    rank = keys.op("arith.shrsi", _POSITION_BITS + 1).to(torch.int32) ^ -(1 << 31)
    rank = rank ^ -1 if descending else rank
    if site.dtype.is_floating_point:
        sign = keys.to(torch.int32).op("arith.shli", 31)
        rank = _reinterpreted(abs(rank) | sign, torch.float32)
    return [rank, _position_in(keys)]


def _sorted(site: Site, keys: Term) -> Term:
    """As floats, whose minimum is a faster instruction than that of integers."""
    floats = sorted_keys(site, _reinterpreted(keys, torch.float64), _LAST_KEY_AS_FLOAT)
    return _reinterpreted(floats, torch.int64)


def _least(keys: Term) -> Term:
    least = combiners.plain("min", keys.dtype)
    return keys.like(keys.builder.reduce([keys.tensor], [len(keys.shape) - 1], least)[0])


def _spread(row_value: Term, shape: Sequence[Expr]) -> Term:
    return row_value.view(tuple(shape), indices_of(shape)[:-1])


def _first(site: Site, keys: Term, count: Expr) -> Term:
    """So many of each row's keys, in their order."""
    shape = (*keys.shape[:-1], count)
    if not _is_swept(count.constant, site.expected(keys.shape[-1])):
        return _sorted(site, keys).view(shape, indices_of(shape))
    found = _least(keys)
    result = _spread(found, shape)
    for number in range(1, count.constant or 0):
        found = _least((keys > _spread(found, keys.shape)).where(keys, _LAST_KEY))
        result = (
            site.index(indices_of(shape)[-1], shape).eq(number).where(_spread(found, shape), result)
        )
    return result


def _is_swept(count: Any, length: Any) -> bool:
    is_few = isinstance(count, int) and count <= MOST_SWEEPS
    return is_few and (count == 1 or traced_size(length) <= LONGEST_SWEPT_ROW)


def _candidates(site: Site, x: Term, count: Expr, *, descending: bool) -> Term:
    """Keys among which the first `count` are: in a long row, those of the best groups."""
    (*rows, length), wanted = x.shape, count.constant
    width = power_of_two_above(math.isqrt(site.expected(length) // max(1, wanted or 1)))
    width = max(width, SHORTEST_GROUP)
    is_short = site.expected(length) <= max(LONGEST_SWEPT_ROW, 4 * width * (wanted or 0))
    if wanted in (None, 1) or is_short:
        return _keys(x, _positions(site, x), descending=descending)

    def members(shape: tuple[Expr, ...], group: Term) -> tuple[Term, Term]:
        """Past the row's end, they repeat its last element."""
        positions = _spread(group, shape) * width + site.index(indices_of(shape)[-1], shape)
        inside = positions.minimum(site.index(length - 1))
        return x.view(shape, [*indices_of(shape)[:-2], indirect(0).expr], data=[inside]), positions

    groups = ceil_div(length, width) + (0 if length.constant else count)  # never too few
    shape = (*rows, groups, expr(width))
    *place, group, member = indices_of(shape)
    position = group * width + member
    guards = [] if groups * width == length else [length - 1 - position]
    rank = _rank(x, descending=descending).view(shape, [*place, position], guards)
    for guard in guards:
        rank = (site.index(guard, shape) >= 0).where(rank, _MAGNITUDE)
    best = _least(rank)
    chosen = _first(site, _keys(best, _positions(site, best), descending=False), count)
    values, positions = members((*rows, count, expr(width)), _position_in(chosen))
    keys = _keys(values, positions, descending=descending)
    return reshaped(
        (positions <= _last_position(site, length)).where(keys, _LAST_KEY), (*rows, count * width)
    )


def _swapped(x: Term, dim: int) -> Term:
    """With that dimension and the last one exchanged."""
    shape = [*x.shape]
    shape[dim], shape[-1] = shape[-1], shape[dim]
    place = indices_of(shape)
    place[dim], place[-1] = place[-1], place[dim]
    return x.view(tuple(shape), place)


def _objection(x: torch.Tensor, dim: int, longest: int) -> str | None:
    if not x.dim() or x.dtype.itemsize > 4 or (x.is_floating_point() and x.dtype.itemsize < 2):
        return "a key holds a number of 16 or 32 bits, or a byte, and its position in a row"
    return None if traced_size(x.shape[dim]) <= longest else f"a row is longer than {longest}"


@ranking(
    aten.sort.default,
    aten.sort.stable,
    objection=lambda x, dim=-1, *_, **__: _objection(x, dim, LONGEST_SORT),
)
def sort(site: Site, x: Term, dim: int = -1, descending: bool = False, **_: Any) -> list[Term]:
    x = _swapped(x, dim)
    keys = _sorted(site, _keys(x, _positions(site, x), descending=descending))
    return [_swapped(term, dim) for term in _unpacked(site, keys, descending=descending)]


def _top_objection(x: torch.Tensor, count: Any, dim: int = -1, *_: Any) -> str | None:
    if x.dtype == torch.bool:
        return "ATen does not select among bools"
    is_few = isinstance(count, int) and count * SHORTEST_GROUP <= LONGEST_SORT
    return _objection(x, dim, _LONGEST_ROW if is_few else LONGEST_SORT)


@ranking(aten.topk, objection=_top_objection)
def top(site: Site, x: Term, _: Any, dim: int = -1, largest: bool = True, *__: Any) -> list[Term]:
    count = site.shape[dim]
    keys = _first(site, _candidates(site, _swapped(x, dim), count, descending=largest), count)
    return [_swapped(term, dim) for term in _unpacked(site, keys, descending=largest)]


def _at_rank(site: Site, x: Term, dim: int, rank: Expr) -> list[Term]:
    dim %= len(x.shape)
    row, shape = _swapped(x, dim), (*x.shape[:dim], *x.shape[dim + 1 :])
    keys, length = _keys(row, _positions(site, row), descending=False), site.expected(x.shape[dim])
    is_swept = length >= SHORTEST_GROUP and _is_swept((rank + 1).constant, length)
    keys = _swapped(_first(site, keys, rank + 1) if is_swept else _sorted(site, keys), dim)
    place = indices_of(shape)
    picked = keys.view(shape, [*place[:dim], rank, *place[dim:]])
    return _unpacked(site, reshaped(picked, site.shape), descending=False)


def _selection_objection(x: torch.Tensor, dim: int) -> str | None:
    if x.dtype == torch.bool:
        return "ATen does not select among bools"
    return _objection(x, dim, LONGEST_SELECTION)


@ranking(aten.kthvalue.default, objection=lambda x, _, dim=-1, *__: _selection_objection(x, dim))
def kth_value(site: Site, x: Term, rank: Any, dim: int = -1, *_: Any) -> list[Term]:
    return _at_rank(site, x, dim, site.size(rank) - 1)


@ranking(aten.median.dim, objection=lambda x, dim, *_: _selection_objection(x, dim))
def median(site: Site, x: Term, dim: int, *_: Any) -> list[Term]:
    """That of a row with a NaN is its first NaN."""
    middle = _at_rank(site, x, dim, (x.shape[dim] - 1) // 2)
    if not x.is_float:
        return middle
    largest = extreme("max", site, x, dim)
    is_number = largest[0].eq(largest[0])
    return [is_number.where(*pair) for pair in zip(middle, largest, strict=True)]
