"""Pools and their gradients. Windows that tile the image are a view, and others are taps."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.frontend.decompositions.windows import (
    MOST_TAPS,
    Window,
    fills_vectors,
    has_channels_last,
    has_dense_rows,
    holders,
    in_passes,
    longest_run,
    takes,
    taps,
    tile_sums,
    tiles,
    total,
    weighted_runs,
)
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.torch_private import (
    get_proxy_mode,
    statically_known_true,
    suggest_memory_format,
    sym_eq,
)

aten = torch.ops.aten

# A CPU scatters faster than it searches more windows than this for each pixel.
_MOST_SEARCHED = 9
# For each trace, where in its window each maximum lies, by the storage of the pool's indices.
_OFFSETS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _windows(
    rank: int,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    dilation: Sequence[int] = (1,),
) -> list[Window]:
    """None for a geometry that eager rejects."""
    geometry = size, stride or size, padding, dilation
    given = [list(n) * (rank if len(n) == 1 else 1) for n in geometry]
    if any(len(numbers) != rank for numbers in given):
        return []
    windows = []
    for dim, k, step, pad, gap in zip(range(-rank, 0), *given, strict=True):
        if min(k, step, gap) < 1 or not 0 <= pad <= k // 2:
            return []
        # A last, partial window must start inside the image.
        after = min(pad + step - 1, gap * (k - 1)) if ceil_mode else pad
        windows.append(Window(dim, k, step, pad, after, gap))
    return windows


def _are_small(windows: Sequence[Window]) -> bool:
    return bool(windows) and math.prod(w.size for w in windows) <= MOST_TAPS


def _do_tile(x: torch.Tensor, windows: Sequence[Window]) -> bool:
    return bool(windows) and all(
        w.size == w.stride and not w.before and statically_known_true(x.shape[w.dim] % w.size == 0)
        for w in windows
    )


def _gathers_quickly(gradient: torch.Tensor, x: torch.Tensor, windows: Sequence[Window]) -> bool:
    """A CPU that fills its vectors element by element takes longer than eager's scatter."""
    along_rows = windows[-1].stride == 1 and has_dense_rows(x) and has_dense_rows(gradient)
    return is_for_gpu(x) or along_rows or (fills_vectors(x) and fills_vectors(gradient))


def _averages(x: torch.Tensor, rank: int) -> bool:
    """Eager transposes a channels-last volume, and has no half types for volumes on the CPU."""
    if not takes(x, rank):
        return False
    return rank == 2 or (not has_channels_last(x) and (is_for_gpu(x) or x.dtype.itemsize > 2))


def _like(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result.to(x.dtype).clone(memory_format=suggest_memory_format(x))


def _divisor(x: torch.Tensor, result: torch.Tensor, windows: Sequence[Window], pads: bool) -> Any:
    def count(w: Window) -> Any:
        margin = w.before * pads
        if max(w.before, w.after) <= margin:
            return w.size
        starts = w.starts(result)
        stops = (starts + w.size).clamp(max=x.shape[w.dim] + margin)
        return (stops - starts.clamp(min=-margin)).to(computation_type(x.dtype))

    return math.prod(map(count, windows))


def _average(
    rank: int,
    gradient: torch.Tensor | None,
    x: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The pool, or given its result's gradient, that of `x`."""
    windows, wide = _windows(rank, size, stride, padding, ceil_mode), computation_type(x.dtype)
    if not _averages(x, rank) or divisor_override == 0:
        return NotImplemented
    if _do_tile(x, windows):
        view, _ = tiles(x, sizes := [w.size for w in windows])
        divisor = divisor_override or math.prod(sizes)
        if gradient is None:
            return _like(x, tile_sums(x, sizes) / divisor)
        shares, _ = tiles(gradient / divisor, [1] * rank)
        return _like(x, shares.expand(view.shape).reshape(x.shape))
    if not _are_small(windows):
        return NotImplemented
    if gradient is None:
        sums = total(tap.to(wide) for _, tap in taps(x, windows))
        return _like(x, sums / (divisor_override or _divisor(x, sums, windows, count_include_pad)))
    if not _gathers_quickly(gradient, x, windows):
        return NotImplemented
    divisor = divisor_override or _divisor(x, gradient, windows, count_include_pad)
    terms = []
    for shifts, share in holders(gradient.to(wide) * (1 / divisor), x, windows):
        insides = (w.places(x, n)[1] for w, n in zip(windows, shifts, strict=True) if w.stride > 1)
        terms.append(functools.reduce(lambda term, inside: term.where(inside, 0), insides, share))
    return _like(x, total(terms))


def _adaptive_runs(x: torch.Tensor, dim: int, new: int, is_gradient: bool) -> Any:
    """A pixel's windows are found as a window's pixels are, with the two extents exchanged."""

    def bounds(i: torch.Tensor, source: int, target: int) -> tuple[torch.Tensor, torch.Tensor]:
        return i * source // target, ((i + 1) * source + target - 1) // target

    old = x.shape[dim]
    first, stop = bounds(torch.arange(new, device=x.device), old, new)

    def weigh(run: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        start, end = bounds(run, new, old) if is_gradient else (first, stop)
        return run < stop, 1 / (end - start).to(x.dtype)

    return weighted_runs(x, dim, first, longest_run(old, new), weigh)


def _adaptive(rank: int, gradient: torch.Tensor | None, x: torch.Tensor, size: Any = ()) -> Any:
    size = size if gradient is None else gradient.shape[2:]
    is_static = all(type(n) is int and n > 0 for n in (*x.shape[2:], *size))
    if not _averages(x, rank) or not is_static or len(size) != rank:
        return NotImplemented
    pairs = list(zip(x.shape[2:], size, strict=True))
    if all(old % new == 0 for old, new in pairs):
        return _average(rank, gradient, x, [old // new for old, new in pairs])
    if any(longest_run(max(pair), min(pair)) > MOST_TAPS // 2 for pair in pairs):
        return NotImplemented
    if not is_for_gpu(x) and has_channels_last(x):  # eager's one pass is faster
        return NotImplemented

    def apply(image: torch.Tensor, dim: int, own: int) -> Any:
        is_gradient = gradient is not None
        return _adaptive_runs(image, dim, (x.shape if is_gradient else size)[own], is_gradient)

    # The innermost dimension is gathered element by element, so it goes where the image is small.
    if gradient is None:
        return _like(x, in_passes(x, range(-rank, 0), apply))
    return _like(x, in_passes(gradient, reversed(range(-rank, 0)), apply))


def _offset(place: Sequence[Any], windows: Sequence[Window]) -> Any:
    return total(n * _pitch(w, windows) for n, w in zip(place, windows, strict=True))


def _pitch(window: Window, windows: Sequence[Window]) -> int:
    return math.prod(w.size for w in windows if w.dim > window.dim)


def _sizes(x: torch.Tensor, indices: torch.Tensor) -> list[Any]:
    """What tells a pool's indices from another view of their storage."""
    return [*x.shape, *indices.shape, *indices.stride()]


def _max_pool(
    rank: int,
    x: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """The first of equal maxima wins, and the last NaN."""
    windows = _windows(rank, size, stride, padding, ceil_mode, dilation)
    if not _are_small(windows) or not takes(x, rank):
        return NotImplemented
    if rank == 3 and has_channels_last(x):  # eager's index of a window of -inf lies outside it
        return NotImplemented
    (_, best), *others = taps(x, windows, -math.inf)
    starts = [w.starts(best) for w in windows]
    firsts = [w.first_inside(start) for w, start in zip(windows, starts, strict=True)]
    offsets = _offset(firsts, windows).int()
    for own, tap in others:
        wins = (tap > best) | (tap != tap)
        best, offsets = tap.where(wins, best), torch.where(wins, _offset(own, windows), offsets)
    layout = suggest_memory_format(x)
    offsets = offsets.expand(best.shape).to(torch.uint8).contiguous(memory_format=layout)
    indices: Any = 0
    for w, start in zip(windows, starts, strict=True):
        place = offsets // _pitch(w, windows) % w.size
        pixel = start + (place if w.dilation == 1 else place.long() * w.dilation)
        indices = indices * x.shape[w.dim] + pixel
    best, indices = (t.clone(memory_format=layout) for t in (best, indices))
    if (trace := get_proxy_mode()) is not None:
        _OFFSETS.setdefault(trace, {})[indices.untyped_storage()] = (
            offsets,
            windows,
            _sizes(x, indices),
        )
    return best, indices


def _max_pool_backward(gradient: torch.Tensor, x: torch.Tensor, *arguments: Any) -> Any:
    """Reads a byte for each window. Indices from elsewhere may point anywhere, so ATen has them."""
    indices, trace = arguments[-1], get_proxy_mode()
    found = trace and _OFFSETS.get(trace, {}).get(indices.untyped_storage())
    if not found:
        return NotImplemented
    offsets, windows, sizes = found
    is_same = statically_known_true(sym_eq(sizes, _sizes(x, indices)))
    is_near = is_for_gpu(x) or math.prod(len(w.shifts) for w in windows) <= _MOST_SEARCHED
    if not (is_same and is_near and _gathers_quickly(gradient, x, windows)):
        return NotImplemented
    terms = []
    pairs = zip(holders(gradient, x, windows), holders(offsets, x, windows), strict=True)
    for (shifts, share), (_, offset) in pairs:
        places = (w.places(x, shift) for w, shift in zip(windows, shifts, strict=True))
        own = _offset(
            [n if inside is True else n.where(inside, MOST_TAPS) for n, inside in places], windows
        )
        own = own.int() if isinstance(own, torch.Tensor) else own
        terms.append(share.to(computation_type(x.dtype)).where(offset.int() == own, 0))
    return _like(x, total(terms))


def pooling_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[str, Callable[..., Any]] = {}
    for rank in (2, 3):
        table |= {
            f"avg_pool{rank}d": functools.partial(_average, rank, None),
            f"avg_pool{rank}d_backward": functools.partial(_average, rank),
            f"_adaptive_avg_pool{rank}d": functools.partial(_adaptive, rank, None),
            f"_adaptive_avg_pool{rank}d_backward": functools.partial(_adaptive, rank),
            f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank),
            f"max_pool{rank}d_with_indices_backward": _max_pool_backward,
        }
    return {getattr(aten, name).default: decomposition for name, decomposition in table.items()}
