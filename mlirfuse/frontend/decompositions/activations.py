"""The gradients of activations whose decompositions in torch differ from eager's kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.frontend.decompositions.early import keep_whole
from mlirfuse.frontend.importer.terms import at_least_f32

aten = torch.ops.aten


def _logit_backward(gradient: torch.Tensor, x: torch.Tensor, eps: float | None = None) -> Any:
    """torch's own takes NaN for a clamped value, and gives it no gradient."""
    wide, low = at_least_f32(x), eps or 0.0
    slope = at_least_f32(gradient) / (wide * (1 - wide))
    result = torch.where((wide < low) | (wide > 1 - low), math.nan if eps is None else 0.0, slope)
    return result.to(torch.result_type(gradient, x))


def _dropout_backward(gradient: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """torch's own ends in a copy to another layout."""
    if mask.dtype != torch.bool or not gradient.is_floating_point():
        return NotImplemented
    return (at_least_f32(gradient) * mask * scale).to(gradient.dtype)


def _shrink_backward(gradient: torch.Tensor, x: torch.Tensor, threshold: float) -> torch.Tensor:
    """Differentiating torch's `softshrink` multiplies by zero, which keeps a gradient's NaN."""
    return torch.where(x.abs() <= threshold, 0, gradient)


@functools.cache
def activation_decompositions() -> dict[Any, Callable[..., Any]]:
    keep_whole(aten.hardshrink.default)
    keep_whole(aten.softshrink.default)
    return {
        aten.hardshrink_backward.default: _shrink_backward,
        aten.softshrink_backward.default: _shrink_backward,
        aten.logit_backward.default: _logit_backward,
        aten.native_dropout_backward.default: _dropout_backward,
    }
