"""A small convolution of each channel by itself is a weighted sum of taps."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from mlirfuse.frontend.decompositions.windows import (
    Window,
    along,
    fills_vectors,
    has_dense_rows,
    takes,
    taps,
    total,
)
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.torch_private import statically_known_true, suggest_memory_format

_MOST_WEIGHTS = 9
_WIDEST_ROW = 7  # of the weights, with channels innermost
# Shorter rows leave most of a vector empty, and the library is faster.
_SHORTEST_ROW = 12


def _windows(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Any,
    groups: int,
) -> list[Window]:
    """None for any other convolution."""
    sizes, rank = weight.shape[2:], weight.dim() - 2
    if transposed or any(type(n) is not int for n in (*sizes, *stride, *padding, *dilation)):
        return []
    is_plain = {*stride, *dilation} == {1} and len(padding) == rank and x.dtype == weight.dtype
    if not is_plain or not statically_known_true(weight.shape[1] == 1) or rank > 2:
        return []
    if not takes(x, rank) or not x.shape[1] == weight.shape[0] == groups > 1:
        return []
    geometry = zip(range(-rank, 0), sizes, padding, strict=True)
    return [Window(dim, size, 1, pad, pad) for dim, size, pad in geometry]


def _has_few_taps_along_rows(x: torch.Tensor, weight: torch.Tensor) -> bool:
    if math.prod(weight.shape[2:]) > _MOST_WEIGHTS or statically_known_true(
        x.shape[-1] < _SHORTEST_ROW
    ):
        return False
    return has_dense_rows(x) and suggest_memory_format(weight) == torch.contiguous_format


def _suits_rows(x: torch.Tensor, windows: Sequence[Window]) -> bool:
    return len(windows) == 2 and fills_vectors(x) and all(w.size <= _WIDEST_ROW for w in windows)


def _like(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result.to(x.dtype).contiguous()


def _correlated(x: torch.Tensor, weight: torch.Tensor, windows: Sequence[Window]) -> Any:
    wide = computation_type(x.dtype)
    return total(
        tap.to(wide) * along(weight[(slice(None), 0, *place)], 1 - x.dim()).to(wide)
        for place, tap in taps(x, windows)
    )


def _correlated_by_rows(x: torch.Tensor, weight: torch.Tensor, windows: Sequence[Window]) -> Any:
    """A sum over the window's rows, each of which is unrolled. Channels are its last dimension."""
    wide, (rows, columns) = computation_type(x.dtype), windows
    padded = torch.constant_pad_nd(x, [columns.before, columns.after, rows.before, rows.after])
    pixels = padded.unfold(2, rows.size, 1).unfold(3, columns.size, 1).movedim(1, -1)
    weights = weight[:, 0].movedim(0, -1)
    terms = ((pixels[..., n, :].to(wide), weights[:, n].to(wide)) for n in range(columns.size))
    first = torch.mul(*next(terms))
    return functools.reduce(lambda row, term: torch.addcmul(row, *term), terms, first).sum(3)


def depthwise(x: torch.Tensor, weight: torch.Tensor, bias: Any, *geometry: Any) -> Any:
    windows = _windows(x, weight, *geometry)
    if not windows or (bias is not None and bias.dtype != x.dtype):
        return NotImplemented
    if _suits_rows(x, windows):
        result = _correlated_by_rows(x, weight, windows)
        return _like(x, result if bias is None else result + bias).movedim(-1, 1)
    if not _has_few_taps_along_rows(x, weight):
        return NotImplemented
    result = _correlated(x, weight, windows)
    return _like(x, result if bias is None else result + along(bias, 1 - x.dim()))


def depthwise_backward(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any, *arguments: Any
) -> Any:
    *geometry, wanted = arguments
    windows = _windows(x, weight, *geometry)
    pixels = [w.dim for w in windows]
    full = [
        dataclasses.replace(w, before=w.size - 1 - w.before, after=w.size - 1 - w.after)
        for w in windows
    ]
    if wanted[0] and is_for_gpu(x) and _suits_rows(x, windows) and fills_vectors(gradient):
        of_input = _like(x, _correlated_by_rows(gradient, weight.flip(pixels), full))
        others = [False, *wanted[1:]]  # the library's kernel for those is the faster
        call = functools.partial(torch.ops.aten.convolution_backward, gradient, x, weight, bias)
        rest = call(*geometry, others)[1:] if any(others) else (None, None)
        return of_input.movedim(-1, 1), *rest
    if not windows or not _has_few_taps_along_rows(x, weight) or not has_dense_rows(gradient):
        return NotImplemented
    wide = gradient.to(computation_type(x.dtype))
    of_input = _like(x, _correlated(gradient, weight.flip(pixels), full))
    sums = [(wide * tap).sum([0, *pixels]) for _, tap in taps(x, windows)]
    row = windows[-1].size  # a long concatenation would not fuse
    rows = [torch.stack(sums[n : n + row], 1) for n in range(0, len(sums), row)]
    of_weight = _like(x, torch.stack(rows, 1).view(weight.shape))
    results = of_input, of_weight, wide.sum([0, *pixels]).to(x.dtype)
    return tuple(result if wants else None for result, wants in zip(results, wanted, strict=True))
