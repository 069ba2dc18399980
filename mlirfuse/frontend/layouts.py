"""The order in which eager lays out a pointwise result, for use while tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import (
    compute_elementwise_output_logical_to_physical_perm,
    is_contiguous_or_false,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def memory_order(*operands: torch.Tensor) -> list[int]:
    """The result's dimensions, outermost first. The operands have one shape."""
    order = compute_elementwise_output_logical_to_physical_perm(*operands)
    return list(order[0] if isinstance(order, tuple) else order)


def unpermuted(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return x.permute([order.index(dim) for dim in range(x.dim())])


def _leave_no_choice(a: Any, b: Any) -> bool:
    if not all(isinstance(x, torch.Tensor) and x.dim() for x in (a, b)):
        return True
    if is_contiguous_or_false(a) and is_contiguous_or_false(b):
        return True
    return a.dim() == b.dim() and statically_known_true(sym_eq(a.stride(), b.stride()))


def in_eager_layout(
    operator: Callable[..., Any], decomposition: Callable[..., Any] | None
) -> Callable[..., Any]:
    """A decomposition that first copies both operands to the result's layout. The copies fuse."""

    def decomposed(a: Any, b: Any, **keywords: Any) -> Any:
        if _leave_no_choice(a, b):
            return decomposition(a, b, **keywords) if decomposition else NotImplemented
        operands = torch.broadcast_tensors(a, b)
        order = memory_order(*operands)
        a, b = (x.permute(order).clone(memory_format=torch.contiguous_format) for x in operands)
        return unpermuted(operator(a, b, **keywords), order).clone()

    return decomposed
