"""`flex_attention` as plain products and a softmax, with the user's functions mapped over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.frontend.decompositions.layouts import memory_order, unpermuted
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.frontend.partition.support import tensors_in


def _at_each_score(function: Callable[..., Any], scores: int, buffers: int) -> Callable[..., Any]:
    """It takes so many scores, the batch, head, query and key, and so many whole buffers."""
    for mapped in reversed(range(4)):
        positions = (0 if dim == mapped else None for dim in range(4))
        function = torch.vmap(function, in_dims=(*[0] * scores, *positions, *[None] * buffers))
    return function


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> Any:
    """Torch's own operator keeps a gradient's memory small, so it stays where one is needed."""
    arguments = query, key, value, score_mod, block_mask, scale, kernel_options
    learns = any(t.requires_grad for t in tensors_in((query, key, value, score_buffers)))
    if (learns and torch.is_grad_enabled()) or torch.is_autocast_enabled(query.device.type):
        return torch.ops.higher_order.flex_attention(*arguments, score_buffers, mask_buffers)
    group = query.shape[1] // key.shape[1]
    key, value = (t[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (key, value))
    scores = at_least_f32(query) @ at_least_f32(key).mT * scale
    positions = [torch.arange(extent, device=query.device) for extent in scores.shape]
    with torch_private.TransformGetItemToIndex():
        is_seen = _at_each_score(block_mask[-1], 0, len(mask_buffers))(*positions, *mask_buffers)
        changed = _at_each_score(score_mod, 1, len(score_buffers))(
            scores, *positions, *score_buffers
        )
    scores = torch.where(is_seen, changed, -math.inf)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    mixed = (weights * total.masked_fill(total == 0, 1).reciprocal()).to(query.dtype) @ value
    order = [dim for dim in memory_order(query) if dim != 3] + [3]
    in_bits = (statistic.squeeze(-1) / math.log(2) for statistic in (peak + total.log(), peak))
    return unpermuted(mixed.permute(order).contiguous(), order), *in_bits
