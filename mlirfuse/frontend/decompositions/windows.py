"""Sliding windows as one view for each place in the window, a tap, so that they fuse like any map.

A gradient is read the same way: each pixel gathers from the few windows that hold it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.frontend.partition.support import is_statically_empty
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.torch_private import free_unbacked_symbols, statically_known_true

aten = torch.ops.aten

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Each tap is a load in the kernel's text.
MOST_TAPS = 27
_LANES = 16


def takes(x: torch.Tensor, rank: int) -> bool:
    """Whether `x` is a batch of float images with `rank` dimensions."""
    is_batch = x.dim() == rank + 2 and not free_unbacked_symbols(x.shape[1:])
    return is_batch and x.dtype in FLOATS and not is_statically_empty(x)


def has_channels_last(x: torch.Tensor) -> bool:
    return statically_known_true(x.stride(1) == 1) and not statically_known_true(x.shape[1] == 1)


def has_dense_rows(x: torch.Tensor) -> bool:
    return statically_known_true(x.stride(-1) == 1) and not has_channels_last(x)


def fills_vectors(x: torch.Tensor) -> bool:
    """Whether a CPU can load whole vectors of channels, from whichever pixel."""
    return has_channels_last(x) and not statically_known_true(x.shape[1] < _LANES)


def total(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def along(values: torch.Tensor, dim: int) -> torch.Tensor:
    """A vector that broadcasts along `dim`, which counts from the end."""
    return values.view(-1, *[1] * (-1 - dim))


def positions(x: torch.Tensor, dim: int, extent: Any) -> torch.Tensor:
    return along(torch.arange(extent, device=x.device), dim)


@dataclass(frozen=True)
class Window:
    """Along one dimension, which counts from the end. `before` and `after` are its padding."""

    dim: int
    size: int
    stride: int
    before: int
    after: int
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def reach(self) -> range:
        """The windows that may span pixel `i`, counted from window `i // stride`."""
        first = math.ceil((self.before - self.span + 1) / self.stride)
        return range(first, math.ceil(self.before / self.stride) + 1)

    @property
    def shifts(self) -> list[int]:
        """Those that may hold it, and not only in a gap between their pixels."""
        held = {-((n * self.dilation - self.before) // self.stride) for n in range(self.size)}
        return sorted(held)

    def first_inside(self, starts: torch.Tensor) -> torch.Tensor:
        """The first place of each window that is not in the padding before the image."""
        skipped = (-starts).clamp(min=0)
        return skipped if self.dilation == 1 else (skipped + self.dilation - 1) // self.dilation

    def starts(self, result: torch.Tensor) -> torch.Tensor:
        return positions(result, self.dim, result.shape[self.dim]) * self.stride - self.before

    def places(self, image: torch.Tensor, shift: int) -> tuple[Any, Any]:
        """Where each pixel lies in the window at that shift, and whether that is inside it."""
        first = self.before - shift * self.stride
        if self.stride == 1:
            return first // self.dilation, True
        place = positions(image, self.dim, image.shape[self.dim]) % self.stride + first
        inside = (place >= 0) & (place < self.span)
        if self.dilation == 1:
            return place, inside
        return place // self.dilation, inside & (place % self.dilation == 0)


def _padded(x: torch.Tensor, pads: Sequence[tuple[int, int]], fill: float = 0) -> Any:
    return aten.constant_pad_nd(x, [n for pair in reversed(pads) for n in pair], fill)


def taps(
    x: torch.Tensor, windows: Sequence[Window], fill: float = 0
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Each place in the window, in eager's order, with the pixel there of every window."""
    x = _padded(x, [(w.before, w.after) for w in windows], fill)
    for dim, window in enumerate(windows, 2):
        x = x.unfold(dim, window.span, window.stride)
    for place in itertools.product(*(range(w.size) for w in windows)):
        yield place, x[(..., *(n * w.dilation for n, w in zip(place, windows, strict=True)))]


def holders(
    result: torch.Tensor, image: torch.Tensor, windows: Sequence[Window]
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Each shift, with the result of the window there for every pixel, or zero past the edge."""
    spread = _padded(result, [(-w.reach[0], len(w.reach)) for w in windows])
    for w in (w for w in windows if w.stride > 1):
        shape = list(spread.unsqueeze(w.dim).shape)
        shape[w.dim] = w.stride
        spread = spread.unsqueeze(w.dim).expand(shape).flatten(w.dim - 1, w.dim)
    for shifts in itertools.product(*(w.shifts for w in windows)):
        holder = spread
        for w, shift in zip(windows, shifts, strict=True):
            start = (shift - w.reach[0]) * w.stride
            holder = aten.slice(holder, w.dim, start, start + image.shape[w.dim])
        yield shifts, holder


def tiles(x: torch.Tensor, sizes: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    """A view in which windows that tile the image have dimensions of their own, and those."""
    split = (n for extent, k in zip(x.shape[2:], sizes, strict=True) for n in (extent // k, k))
    view = x.view(*x.shape[:2], *split)
    return view, list(range(3, view.dim(), 2))


def tile_sums(x: torch.Tensor, sizes: Sequence[int]) -> Any:
    """In the type of computation. A CPU adds a few taps faster than it loops over them."""
    view, within = tiles(x.to(computation_type(x.dtype)), sizes)
    if is_for_gpu(x) or math.prod(sizes) > MOST_TAPS:
        return view.sum(within)
    view = view.movedim(within, list(range(len(sizes))))
    return total(view[place] for place in itertools.product(*map(range, sizes)))


def in_passes(x: torch.Tensor, dims: Iterable[int], apply: Callable[..., Any]) -> Any:
    """Calls `apply(image, its dimension, that of x)` for each in turn, in the type of computation.

    Innermost channels go last meanwhile, so that they stay innermost between the passes.
    """
    moved = fills_vectors(x)
    image = x.to(computation_type(x.dtype)).movedim(1, -1 if moved else 1)
    for dim in dims:
        image = apply(image, dim - moved, dim)
    return image.movedim(-1 if moved else 1, 1)


def longest_run(old: int, new: int) -> int:
    """The most pixels in one of `new` adaptive windows."""
    return math.ceil((old + new - math.gcd(old, new)) / new)


def weighted_runs(
    x: torch.Tensor,
    dim: int,
    first: torch.Tensor,
    length: int,
    weigh: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> Any:
    """Sums along `dim` the run that starts at each of `first`.

    `weigh` says which positions count, and their weights. A weight of zero would let a NaN in.
    """
    run = first + torch.arange(length, dtype=first.dtype, device=x.device)[:, None]
    counts, weights = weigh(run)
    weights = weights.where(counts & (run < x.shape[dim]), -1)
    run = run.clamp(max=x.shape[dim] - 1)
    return total(
        (x.index_select(dim, run[n]) * along(weights[n], dim)).where(along(weights[n], dim) >= 0, 0)
        for n in range(length)
    )
