"""Adaptive max pools, whose windows differ in size, as reductions along each dimension in turn."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.frontend.decompositions.windows import (
    along,
    has_channels_last,
    longest_run,
    positions,
    takes,
    total,
)
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.frontend.rewrites.lone import FEWEST_ELEMENTS
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.torch_private import (
    get_proxy_mode,
    guard_or_false,
    statically_known_true,
    suggest_memory_format,
    sym_eq,
)

aten = torch.ops.aten

# For each trace, the sizes of each pool, by the storage of its indices.
_POOLS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _laid_out(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Eager keeps an image's format, but not a volume's."""
    layout = suggest_memory_format(x) if x.dim() == 4 else torch.contiguous_format
    return result.clone(memory_format=layout)


def _sizes(x: torch.Tensor, indices: torch.Tensor) -> list[Any]:
    return [*x.shape, *indices.shape, *indices.stride()]


def _pixels(x: torch.Tensor, old: Any, new: int) -> torch.Tensor:
    """A row for each window along one dimension. A short one repeats its last pixel."""
    window = torch.arange(new, device=x.device)[:, None]
    length = longest_run(old, new) if isinstance(old, int) else (old + 2 * new - 2) // new
    run = window * old // new + torch.arange(length, device=x.device)
    return run.minimum(((window + 1) * old - 1) // new)


def _along(best: torch.Tensor, key: Any, dim: int, new: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each window's maximum along one dimension, and the least key of those that equal it."""
    old = best.shape[dim]
    if new == 1 or statically_known_true(old % new == 0):
        values, keys = (t.unflatten(dim, (new, old // new)) for t in (best, key))
    else:
        pixels = [*[None] * (best.dim() + dim), _pixels(best, old, new)]
        values, keys = (aten.index(t, pixels) for t in (best, key))
    best = values.amax(dim, keepdim=True)
    is_best = (values == best) | (values != values)
    return best.squeeze(dim), keys.where(is_best, torch.iinfo(key.dtype).max).amin(dim)


def _pool(rank: int, x: torch.Tensor, size: Sequence[Any]) -> Any:
    """The first of equal maxima wins, and the last NaN."""
    if not takes(x, rank) or len(size) != rank or not all(type(n) is int and n > 0 for n in size):
        return NotImplemented
    if not guard_or_false(x.numel() > 0):
        return NotImplemented
    is_global = math.prod(size) == 1
    extents = zip(x.shape[-rank:], size, strict=True)
    are_tiles = all(statically_known_true(old % new == 0) for old, new in extents)
    is_gathered = not are_tiles and traced_size(x.numel()) >= FEWEST_ELEMENTS
    if not is_global and (is_gathered or (has_channels_last(x) and not is_for_gpu(x))):
        return NotImplemented  # eager's one pass is faster
    place = _flat([positions(x, dim, x.shape[dim]) for dim in range(-rank, 0)], x)
    if guard_or_false(place.numel() < (1 << 31) - 1):
        place = place.int()
    best, key = x, (-1 - place).where(x != x, place)
    if is_global:
        best, key = (t.unflatten(2, size) for t in _along(x.flatten(2), key.flatten(2), -1, 1))
    else:
        for dim, new in enumerate(size, -rank):
            best, key = _along(best, key, dim, new)
    indices = _laid_out(key.where(key >= 0, -1 - key).long(), x)
    if (trace := get_proxy_mode()) is not None:
        _POOLS.setdefault(trace, {})[indices.untyped_storage()] = _sizes(x, indices)
    return _laid_out(best, x), indices


def _flat(places: Sequence[torch.Tensor], x: torch.Tensor) -> Any:
    return total(place * math.prod(x.shape[dim + 1 :]) for dim, place in enumerate(places, 2))


def _holders(x: torch.Tensor, dim: int, new: int) -> list[tuple[Any, Any]] | None:
    """The windows that may hold each pixel, and whether each exists. None if they may be many."""
    old = x.shape[dim]
    if new == 1:
        return [(None, True)]
    if not guard_or_false(new <= old):
        return None
    first = torch.arange(old, device=x.device) * new // old
    if statically_known_true(old % new == 0):
        return [(first, True)]
    return [(first, True), ((first + 1).clamp(max=new - 1), along(first + 1 < new, dim))]


def _backward(rank: int, gradient: torch.Tensor, x: torch.Tensor, indices: torch.Tensor) -> Any:
    """Indices from elsewhere may point outside their window, so ATen has them."""
    if not takes(x, rank) or not all(type(n) is int for n in gradient.shape[2:]):
        return NotImplemented
    if math.prod(gradient.shape[2:]) > 1:
        trace = get_proxy_mode()
        sizes = trace and _POOLS.get(trace, {}).get(indices.untyped_storage())
        is_ours = sizes and statically_known_true(sym_eq(sizes, _sizes(x, indices)))
        if not is_ours or not is_for_gpu(x):  # a CPU is faster with eager's scatter
            return NotImplemented
    dims, terms = range(-rank, 0), []
    holders: list[Any] = [_holders(x, dim, gradient.shape[dim]) for dim in dims]
    if None in holders:
        return NotImplemented
    place = _flat([positions(x, dim, x.shape[dim]) for dim in dims], x)
    for holder in itertools.product(*holders):
        share, index = gradient, indices
        for dim, (window, _) in zip(dims, holder, strict=True):
            if window is not None:
                share, index = share.index_select(dim, window), index.index_select(dim, window)
        wins = index == place
        for exists in (exists for _, exists in holder if exists is not True):
            wins = wins & exists
        terms.append(share.to(computation_type(x.dtype)).where(wins, 0))
    return _laid_out(total(terms).to(x.dtype), x)


def adaptive_maximum_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        getattr(aten, f"adaptive_max_pool{rank}d{suffix}").default: functools.partial(steps, rank)
        for suffix, steps in (("", _pool), ("_backward", _backward))
        for rank in (2, 3)
    }
