"""Attention as two products around a softmax.

The heads that share their keys become rows of one product, so each key is read once for them all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.frontend.decompositions.layouts import memory_order, unpermuted
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.nested_products import HALVES
from mlirfuse.frontend.partition.thin import FEWEST_WEIGHTS, SHORTEST_LINE
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.schedule.products.gpu import DEEPEST
from mlirfuse.torch_private import guard_or_false, statically_known_true, sym_eq

aten = torch.ops.aten

MOST_QUERIES = 16  # for each key; with more, ATen's tiles of matmuls are as fast


def _has_few_queries(query: torch.Tensor, key: torch.Tensor) -> bool:
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    if not isinstance(length, int) or not 0 < length * traced_size(group) <= MOST_QUERIES:
        return False
    is_long = traced_size(key.numel()) >= FEWEST_WEIGHTS and guard_or_false(key.shape[2] > 0)
    return is_long and traced_size(key.shape[3]) >= SHORTEST_LINE


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """A row that is wholly masked gives zeros, as in eager."""
    is_plain = not dropout_p and not is_causal and query.dtype != torch.float64
    if not is_plain or not _has_few_queries(query, key):
        return NotImplemented
    batch, heads, length, width = query.shape

    def grouped(x: torch.Tensor) -> torch.Tensor:
        return x.reshape(batch * key.shape[1], -1, x.shape[-1]).float()

    scores = torch.bmm(grouped(query), grouped(key).mT).view(batch, heads, length, -1)
    scores = scores * (1 / torch.sym_sqrt(width) if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    peak = scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    mixed = torch.bmm(grouped(weights), grouped(value)).view(query.shape) / total
    statistics = (peak + total.log()).squeeze(-1).transpose(1, 2).contiguous().transpose(1, 2)
    order = memory_order(query)
    return unpermuted(mixed.to(query.dtype).permute(order).contiguous(), order), statistics


def is_ours_on_gpu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **_: Any,
) -> bool:
    """With few queries, or where torch has no fused kernel. It takes the arguments of torch's."""
    tensors = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    if not is_for_gpu(query) or any(t.is_nested for t in tensors):
        return False
    are_alike = all((t.dim(), t.dtype) == (4, query.dtype) for t in (query, key, value))
    if dropout_p or is_causal or not are_alike or query.dtype not in HALVES:
        return False
    heads = sym_eq([*key.shape[:2], query.shape[0]], [*value.shape[:2], key.shape[0]])
    is_narrow = all(traced_size(t.shape[3]) <= DEEPEST for t in (key, value))
    is_grouped = statically_known_true(heads) and guard_or_false(query.shape[1] % key.shape[1] == 0)
    if not is_narrow or not is_grouped:
        return False
    if _has_few_queries(query, key) and not any(t.requires_grad for t in tensors):
        return True
    return query.is_cuda and _lacks_kernel(query, key, value, attn_mask, 0.0, False, enable_gqa)


def _lacks_kernel(*arguments: Any) -> bool:
    """Unless the user has turned the fused kernels off, as for precision."""
    cuda, call = torch.backends.cuda, torch.backends.cuda.SDPAParams(*arguments)
    is_static = all(type(n) is int for t in arguments[:3] for n in t.shape)  # asking would guard
    if not is_static or not cuda.mem_efficient_sdp_enabled() or not arguments[1].numel():
        return False
    tests = cuda.can_use_flash_attention, cuda.can_use_efficient_attention
    return not any(test(call) for test in (*tests, cuda.can_use_cudnn_attention))


def attention_on_gpu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *_: Any,
    order: Sequence[int],
    scale: float | None = None,
    **__: Any,
) -> torch.Tensor:
    """`order` is that of eager's result in memory, which depends on the kernel that it picks."""
    batch, heads, length, width = query.shape

    def grouped(x: torch.Tensor) -> torch.Tensor:
        return x.reshape(batch * key.shape[1], -1, x.shape[-1])

    with torch.autocast(query.device.type, enabled=False):
        scores = torch.bmm(grouped(query).float(), grouped(key).float().mT)
        scores = scores.view(batch, heads, length, -1)
        scores = scores * (1 / torch.sym_sqrt(width) if scale is None else scale)
        if attn_mask is not None:
            is_boolean = attn_mask.dtype == torch.bool
            scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
        weights = aten._safe_softmax(scores, -1).to(value.dtype)
        mixed = torch.bmm(grouped(weights), grouped(value)).view(batch, heads, length, -1)
    return unpermuted(mixed.permute(order).contiguous(), order)


def attention_decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten._scaled_dot_product_flash_attention_for_cpu.default: _attention}
