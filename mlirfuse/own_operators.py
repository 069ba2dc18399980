"""What our own operators compute through ATen. A stored graph calls these with no frontend."""

import math

import torch

from mlirfuse import torch_private

_KEEP_THEIR_FORMAT = ("nearest2d", "nearest_exact2d", "bilinear2d", "trilinear3d")


def peak(x: torch.Tensor, dim: int) -> torch.Tensor:
    if x.shape[dim]:
        return x.amax(dim, keepdim=True)
    return x.sum(dim, keepdim=True).fill_(-math.inf)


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


IMPLEMENTATIONS = {"peak": peak, "upsample": upsample}
