"""An average pool whose windows tile the image is a mean over a view."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.torch_private import statically_known_true, suggest_memory_format

aten = torch.ops.aten


def _pair(numbers: Sequence[int]) -> tuple[int, int]:
    return numbers[0], numbers[-1]


def _tiling_window(
    x: torch.Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[int, int] | None:
    plain = x.dim() == 4 and x.is_floating_point() and divisor_override is None
    if not plain or any(padding) or _pair(stride or window) != _pair(window) or min(window) < 1:
        return None
    extents = zip(x.shape[2:], _pair(window), strict=True)
    divides = all(statically_known_true(extent % size == 0) for extent, size in extents)
    return _pair(window) if divides else None


def _average_pool(x: torch.Tensor, *geometry: Any, **keywords: Any) -> Any:
    if (window := _tiling_window(x, *geometry, **keywords)) is None:
        return NotImplemented
    (batch, channels, height, width), (rows, columns) = x.shape, window
    windows = x.view(batch, channels, height // rows, rows, width // columns, columns)
    return windows.mean((3, 5)).contiguous(memory_format=suggest_memory_format(x))


def _average_pool_backward(gradient: torch.Tensor, x: torch.Tensor, *geometry: Any) -> Any:
    if (window := _tiling_window(x, *geometry)) is None:
        return NotImplemented
    (batch, channels, height, width), (rows, columns) = gradient.shape, window
    shares = (gradient / (rows * columns))[:, :, :, None, :, None]
    spread = shares.expand(batch, channels, height, rows, width, columns).reshape(x.shape)
    return spread.clone(memory_format=suggest_memory_format(x))


def pooling_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.avg_pool2d.default: _average_pool,
        aten.avg_pool2d_backward.default: _average_pool_backward,
    }
