"""Attention as two products around a softmax.

The heads that share their keys become rows of one product, so each key is read once for them all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from mlirfuse.frontend.decompositions.layouts import in_order, memory_order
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


def _grouped(x: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """As one matrix for each head of the keys."""
    return x.reshape(key.shape[0] * key.shape[1], -1, x.shape[-1])


def _scores(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    scores = torch.bmm(_grouped(query, key).float(), _grouped(key, key).float().mT)
    scores = scores.view(*query.shape[:3], -1)
    scores = scores * (1 / torch.sym_sqrt(query.shape[3]) if scale is None else scale)
    if mask is None:
        return scores
    return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask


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
    scores = _scores(query, key, attn_mask, scale)
    peak = scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    mixed = torch.bmm(_grouped(weights, key), _grouped(value, key).float()).view(query.shape)
    statistics = (peak + total.log()).squeeze(-1).transpose(1, 2).contiguous().transpose(1, 2)
    return in_order((mixed / total).to(query.dtype), memory_order(query)), statistics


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


def has_broadcast_keys(query: torch.Tensor, *arguments: Any, **keywords: Any) -> bool:
    """Whether only its mask's stride along the keys keeps torch from a fused kernel.

    Libraries make such masks when they are traced, and pass none in eager.
    """
    mask = keywords.get("attn_mask", arguments[2] if len(arguments) > 2 else None)
    if mask is None or not query.is_cuda or not mask.dim() or mask.requires_grad:
        return False
    return statically_known_true(mask.stride(-1) == 0)


def attention_with_stored_mask(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor,
    *arguments: Any,
    order: Sequence[int],
    **keywords: Any,
) -> torch.Tensor:
    """Fused kernels save no scores. The mask still repeats along its other dimensions."""
    steps = attn_mask.stride()[:-1]
    distinct = attn_mask[tuple(slice(1 if statically_known_true(s == 0) else None) for s in steps)]
    mixed = F.scaled_dot_product_attention(
        query, key, value, distinct.contiguous(), *arguments, **keywords
    )
    return in_order(mixed, order)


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
    with torch.autocast(query.device.type, enabled=False):
        weights = aten._safe_softmax(_scores(query, key, attn_mask, scale), -1).to(value.dtype)
        mixed = torch.bmm(_grouped(weights, key), _grouped(value, key))
    return in_order(mixed.view(*query.shape[:3], -1), order)


def attention_decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten._scaled_dot_product_flash_attention_for_cpu.default: _attention}
