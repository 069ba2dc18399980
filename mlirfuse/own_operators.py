"""What our own operators compute through ATen. A stored graph calls these with no frontend."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from mlirfuse import torch_private
from mlirfuse.packed_weights import packed

# The gradients that are channels-last if their operand is. The others are always contiguous.
_KEEP_THEIR_FORMAT = ("nearest2d", "nearest_exact2d", "bilinear2d", "trilinear3d")


def peak(x: torch.Tensor, dim: int) -> torch.Tensor:
    if x.shape[dim]:
        return x.amax(dim, keepdim=True)
    return x.sum(dim, keepdim=True).fill_(-math.inf)


def require(x: torch.Tensor, condition: torch.Tensor, message: str) -> torch.Tensor:
    if not condition.all():
        raise RuntimeError(message)
    return x.clone()


def upsampled_format(x: torch.Tensor, kernel: str) -> torch.memory_format:
    keeps = "backward" not in kernel or any(name in kernel for name in _KEEP_THEIR_FORMAT)
    return torch_private.suggest_memory_format(x) if keeps else torch.contiguous_format


def upsample(
    x: torch.Tensor, kernel: str, shape: list[int], align: bool | None, scales: list[float]
) -> torch.Tensor:
    sizes = (x.shape[2:], shape) if "backward" in kernel else (shape[2:],)
    settings = scales if align is None else [align, *scales]
    result: torch.Tensor = getattr(torch.ops.aten, kernel)(x, *sizes, *settings)
    return result.contiguous(memory_format=upsampled_format(x, kernel))


def attention(order: list[int], *operands: Any) -> torch.Tensor:
    """Its result's dimensions lie in memory in that order, whichever kernel torch chooses."""
    *positional, scale, enable_gqa = operands
    result = F.scaled_dot_product_attention(*positional, scale=scale, enable_gqa=enable_gqa)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return result.permute(order).contiguous().permute(inverse)


IMPLEMENTATIONS = {
    "attention": attention,
    "packed": packed,
    "peak": peak,
    "require": require,
    "upsample": upsample,
}
