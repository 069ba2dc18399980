"""`unfold` as a view of the image, and `fold` as a gather from the patches that hold each pixel."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from mlirfuse.frontend.decompositions.windows import MOST_TAPS, takes, total
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.torch_private import guard_or_false

aten = torch.ops.aten

Pair = Sequence[int]


def _counts(image: Sequence[Any], *geometry: Pair) -> list[Any] | None:
    """Of the patches along each dimension; None for a geometry that eager rejects."""
    if any(len(pair) != 2 or any(type(n) is not int for n in pair) for pair in geometry):
        return None
    size, dilation, padding, stride = geometry
    if len(image) != 2 or min(*size, *dilation, *stride) < 1 or min(padding) < 0:
        return None
    along = zip(image, *geometry, strict=True)
    counts = [(n + 2 * pad - step * (k - 1) - 1) // jump + 1 for n, k, step, pad, jump in along]
    return counts if all(guard_or_false(count > 0) for count in counts) else None


def _unfold(x: torch.Tensor, size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Any:
    if not takes(x, 2) or _counts(x.shape[2:], size, dilation, padding, stride) is None:
        return NotImplemented
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for dim, (k, step, jump) in enumerate(zip(size, dilation, stride, strict=True), 2):
        x = x.unfold(dim, step * (k - 1) + 1, jump)[..., ::step]
    patches = x.permute(0, 1, 4, 5, 2, 3).clone(memory_format=torch.contiguous_format)
    return patches.flatten(4).flatten(1, 3)


def _fold(
    patches: torch.Tensor, image: Pair, size: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Any:
    counts = _counts(image, size, dilation, padding, stride)
    if counts is None or not takes(patches, 1):
        return NotImplemented
    taps = math.prod(size)
    if not guard_or_false((patches.shape[1] % taps == 0) & (patches.shape[2] == math.prod(counts))):
        return NotImplemented
    patches = patches.unflatten(2, counts).unflatten(1, (-1, *size))
    tiles = [n * k for n, k in zip(counts, size, strict=True)]
    is_plain = (*dilation, *padding) == (1, 1, 0, 0) and list(stride) == list(size)
    if is_plain and all(guard_or_false(a == b) for a, b in zip(tiles, image, strict=True)):
        pixels = patches.permute(0, 1, 4, 2, 5, 3).clone(memory_format=torch.contiguous_format)
        return pixels.flatten(4).flatten(2, 3)
    if list(stride) != [1, 1]:
        return _strided_fold(patches, image, size, dilation, padding, stride)
    if taps > MOST_TAPS:
        return NotImplemented

    def placed(*place: int) -> torch.Tensor:
        pads = []
        for dim in (1, 0):
            before = place[dim] * dilation[dim] - padding[dim]
            pads += [before, image[dim] - before - counts[dim]]
        return F.pad(patches[:, :, place[0], place[1]], pads).to(computation_type(patches.dtype))

    if any(not guard_or_false(pad < count) for pad, count in zip(padding, counts, strict=True)):
        return NotImplemented  # a tap could lie wholly outside the image
    summed = total(itertools.starmap(placed, itertools.product(*map(range, size))))
    return summed.to(patches.dtype).contiguous()


def _strided_fold(
    patches: torch.Tensor, image: Pair, size: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Any:
    """Along each dimension in turn, a pixel adds the taps of its own remainder by the stride."""
    if max(size) > MOST_TAPS:
        return NotImplemented
    x = patches.to(computation_type(patches.dtype))
    along = zip(image, size, dilation, padding, stride, strict=True)
    for dim, (extent, k, step, pad, jump) in enumerate(along, -2):
        room, inner = (extent + jump - 1) // jump, [0, 0] * (-1 - dim)
        phases: list[list[torch.Tensor]] = [[] for _ in range(jump)]
        for n in range(k):
            shift, phase = divmod(n * step - pad, jump)
            tap = F.pad(x.select(2, n), [*inner, max(shift, 0), pad + step * k])
            phases[phase].append(tap.narrow(dim, max(-shift, 0), room))
        zeros = torch.zeros_like(next(taps[0] for taps in phases if taps))
        x = torch.stack([total(taps) if taps else zeros for taps in phases], dim)
        x = x.flatten(dim - 1, dim).narrow(dim, 0, extent)
    return x.to(patches.dtype).clone(memory_format=torch.contiguous_format)


def patch_decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten.im2col.default: _unfold, aten.col2im.default: _fold}
