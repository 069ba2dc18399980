"""The operators that sort values into bins whose number is only known at run time."""

from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.frontend.importer.rules.searches import MOST_SEARCHED
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.torch_private import guard_or_false, statically_known_true

aten = torch.ops.aten

# A search is unrolled in runs of this many steps, so a graph serves lengths 64 times apart.
_STEPS_AT_A_TIME = 6


def _bound_length(ordered: torch.Tensor) -> Any:
    """Has Dynamo guard a limit on the number of boundaries. The search itself is a rule's."""
    if ordered.dim() and not statically_known_true(ordered.shape[-1] < MOST_SEARCHED):
        runs = traced_size(ordered.shape[-1]).bit_length() // _STEPS_AT_A_TIME + 1
        guard_or_false(ordered.shape[-1] < 1 << runs * _STEPS_AT_A_TIME)
    return NotImplemented


def _bincount(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> Any:
    """ATen counts only the two extremes, which gives the number of bins and eager's errors."""
    is_index = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    if x.dim() != 1 or not is_index or not guard_or_false(x.shape[0] > 2):
        return NotImplemented
    if weights is None:
        values = torch.ones_like(x, dtype=torch.int64)
    elif weights.dim() != 1 or weights.device != x.device or weights.is_complex():
        return NotImplemented
    elif guard_or_false(weights.shape[0] == x.shape[0]):
        values = weights if weights.dtype == torch.float32 else weights.double()
    else:
        return NotImplemented
    bins = aten.bincount(torch.stack([x.amin(), x.amax()]), None, minlength).shape[0]
    return values.new_zeros(bins).index_add(0, x.long(), values)


def bin_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.searchsorted.Tensor: lambda ordered, *_, **__: _bound_length(ordered),
        aten.bucketize.Tensor: lambda _, ordered, **__: _bound_length(ordered),
        aten.bincount.default: _bincount,
    }
