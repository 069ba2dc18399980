"""`x[mask] = values` with no list of positions, whose length the host would have to wait for.

A running count of the mask tells each chosen element which of the values is its own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.decompositions.layouts import in_order, memory_order
from mlirfuse.frontend.decompositions.requirements import require
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES
from mlirfuse.torch_private import (
    free_unbacked_symbols,
    guard_or_false,
    statically_known_true,
    sym_eq,
)

aten = torch.ops.aten

# If at most one in `_SPARSE` is chosen, it pays to search for each and leave the others alone,
# unless the searches cost more than a pass. One costs as much as this many elements of that.
_SPARSE, _ELEMENTS_PER_SEARCH = 2, 128
_MISMATCH = (
    "shape mismatch: value tensor cannot be broadcast to indexing result, as the mask chooses "
    "another number of elements"
)


def _mask_in(x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor) -> int | None:
    """The first dimension of the only index, if that is a mask and `values` fit what it chooses."""
    given = [dim for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not isinstance(values, torch.Tensor) or not values.dim():
        return None
    first, mask = given[0], indices[given[0]]
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool or not mask.dim():
        return None
    stop = first + mask.dim()
    is_plain = x.dtype == values.dtype and x.device == mask.device == values.device
    if not is_plain or x.dtype not in ELEMENT_TYPES or max(stop, len(indices)) > x.dim():
        return None
    place = [*x.shape[:first], None, *x.shape[stop:]]
    if values.dim() > len(place) or free_unbacked_symbols((*x.shape, *values.shape)):
        return None
    pairs = zip(reversed(values.shape), reversed(place), strict=False)
    fits = all(n is None or guard_or_false(k == 1) or guard_or_false(k == n) for k, n in pairs)
    is_full = (x.numel() > 0) & (values.numel() > 0) & sym_eq(mask.shape, x.shape[first:stop])
    return first if fits and guard_or_false(is_full) else None


def _put(x: torch.Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    if (first := _mask_in(x, indices, values)) is None:
        return NotImplemented
    mask = indices[first]
    values = values[(None,) * (x.dim() - mask.dim() + 1 - values.dim())]
    count = values.shape[first]
    if guard_or_false(count == 1):
        new = values.unflatten(first, [1] * mask.dim())
    else:
        is_short = statically_known_true(mask.numel() < 1 << 31)
        ranks = mask.flatten().cumsum(0, dtype=torch.int32 if is_short else torch.int64)
        is_right = ranks[-1] == count
        few = min(
            traced_size(mask.numel()) / _SPARSE, traced_size(x.numel()) / _ELEMENTS_PER_SEARCH
        )
        if traced_size(count) <= few:
            wanted = require(torch.arange(count, device=x.device), is_right, _MISMATCH)
            place = _unravelled(torch.searchsorted(ranks, wanted, right=True), mask.shape)
            return aten.index_put(x, [*indices[:first], *place], values, accumulate)
        own = require((ranks - 1).clamp(0, count - 1), is_right, _MISMATCH)
        new = values.index_select(first, own).unflatten(first, mask.shape)
    chosen = mask[(..., *[None] * (x.dim() - first - mask.dim()))]
    if mask.dim() > 1:  # or the gradient would have the mask's layout
        chosen = _laid_out_like(x, chosen[(None,) * first])
    return _laid_out_like(x, torch.where(chosen, x + new if accumulate else new, x)).clone()


def _laid_out_like(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    order = memory_order(x)
    return in_order(other, order)


def _unravelled(position: torch.Tensor, shape: Sequence[Any]) -> list[torch.Tensor]:
    place: list[torch.Tensor] = []
    for extent in reversed(shape[1:]):
        place, position = [position % extent, *place], position // extent
    return [position, *place]


# The gradient of the values is `gradient[mask]`, whose size depends on the data, so torch cannot
# trace it. These take the place of the user's call, and autograd differentiates their steps.


def _index_put(x: torch.Tensor, indices: Any, values: Any, accumulate: bool = False) -> Any:
    result = _put(x, indices, values, accumulate)
    return x.index_put(indices, values, accumulate) if result is NotImplemented else result


def _index_put_(x: torch.Tensor, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if (result := _put(x, indices, values, accumulate)) is NotImplemented:
        return x.index_put_(indices, values, accumulate)
    return _overwritten(x, result)


def _set_item(x: torch.Tensor, key: Any, values: torch.Tensor) -> None:
    parts = key if isinstance(key, tuple) else (key,)
    if (result := _put(x, [None if _is_whole(p) else p for p in parts], values)) is NotImplemented:
        x[key] = values
    else:
        _overwritten(x, result)


def _overwritten(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The gradient of `copy_` is contiguous, so it is done in the order of memory."""
    if (order := memory_order(x)) == sorted(order):
        return x.copy_(result)
    x.permute(order).copy_(result.permute(order))
    return x


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


_DIFFERENTIABLE: dict[Any, Callable[..., Any]] = {
    operator.setitem: _set_item,
    torch.index_put: _index_put,
    "index_put": _index_put,
    torch.index_put_: _index_put_,
    "index_put_": _index_put_,
}


def differentiable_put(node: fx.Node) -> Callable[..., Any] | None:
    """What to call instead, if Dynamo's node writes values that need a gradient through a mask."""
    if not node.op.startswith("call") or node.target not in _DIFFERENTIABLE or len(node.args) < 3:
        return None
    x, key, values = fx.node.map_arg(node.args[:3], lambda n: n.meta.get("example_value"))
    given = [p for p in (key if isinstance(key, (tuple, list)) else [key]) if not _is_whole(p)]
    if len(given) != 1 or not all(isinstance(t, torch.Tensor) for t in (x, *given, values)):
        return None
    is_needed = given[0].dtype == torch.bool and values.requires_grad
    return _DIFFERENTIABLE[node.target] if is_needed else None


def mask_decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten.index_put.default: _put}
