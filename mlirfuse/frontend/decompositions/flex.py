"""`flex_attention` as plain products and a softmax, with the user's functions mapped over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.frontend.decompositions.layouts import in_order, memory_order
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.frontend.partition.nested_products import HALVES
from mlirfuse.frontend.partition.support import tensors_in
from mlirfuse.frontend.stand_ins import is_for_gpu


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
    """Only tensor cores recompute scores for a gradient. Elsewhere torch's operator stays."""
    arguments = query, key, value, score_mod, block_mask, scale, kernel_options
    learns, buffers_learn = (
        torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(own))
        for own in ((query, key, value), score_buffers)
    )
    is_nested = is_for_gpu(query) and query.dtype in HALVES and query.shape[-1] == value.shape[-1]
    if buffers_learn or (learns and not is_nested) or torch.is_autocast_enabled(query.device.type):
        return torch.ops.higher_order.flex_attention(*arguments, score_buffers, mask_buffers)
    group = query.shape[1] // key.shape[1]
    key, value = (t[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (key, value))
    # A gradient's products need halves. A nested product's rounding is dropped.
    scores = query @ key.mT if learns else at_least_f32(query) @ at_least_f32(key).mT
    scores = at_least_f32(scores) * scale
    positions = [torch.arange(extent, device=query.device) for extent in scores.shape]
    with torch_private.TransformGetItemToIndex():
        is_seen = _at_each_score(block_mask[-1], 0, len(mask_buffers))(*positions, *mask_buffers)
        changed = _at_each_score(score_mod, 1, len(score_buffers))(
            scores, *positions, *score_buffers
        )
    scores = torch.where(is_seen, changed, -math.inf)
    mixed = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value
    peak = scores.detach().amax(-1, keepdim=True)
    total = (scores - peak.masked_fill(peak == -math.inf, 0)).exp().sum(-1, keepdim=True)
    order = [dim for dim in memory_order(query) if dim != 3] + [3]
    in_bits = (statistic.squeeze(-1) / math.log(2) for statistic in (peak + total.log(), peak))
    return in_order(mixed, order), *in_bits
