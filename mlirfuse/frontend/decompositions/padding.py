"""The gradients of reflection and replication: each pixel gathers from its copies in the margin."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.frontend.decompositions.windows import takes
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.torch_private import is_contiguous_or_false

aten = torch.ops.aten


def _backward(
    gradient: torch.Tensor, x: torch.Tensor, pads: Sequence[int], *, reflects: bool
) -> Any:
    is_plain = all(type(pad) is int and pad >= 0 for pad in pads) and gradient.dtype == x.dtype
    is_dense = is_contiguous_or_false(x) and is_contiguous_or_false(gradient)
    if not is_plain or not takes(x, len(pads) // 2) or not is_dense:
        return NotImplemented
    folded = gradient.to(computation_type(x.dtype))
    for dim in range(-(len(pads) // 2), 0):
        (before, after), extent = pads[-2 * dim - 2 : -2 * dim], x.shape[dim]
        first, middle, last = folded.split([before, extent, after], dim)
        for margin, is_last in ((first, False), (last, True)):
            if margin.shape[dim]:
                margin = margin.flip(dim) if reflects else margin.sum(dim, keepdim=True)
                room = [int(reflects), extent - margin.shape[dim] - reflects]
                spread = [0, 0] * (-dim - 1) + (room[::-1] if is_last else room)
                middle = middle + aten.constant_pad_nd(margin, spread)
        folded = middle
    return folded.to(x.dtype).clone(memory_format=torch.contiguous_format)


def padding_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        getattr(aten, f"{kind}_pad{rank}d_backward").default: functools.partial(
            _backward, reflects=kind == "reflection"
        )
        for kind in ("reflection", "replication")
        for rank in (1, 2)
    }
