"""The losses whose decompositions in torch round, or treat NaN, otherwise than eager does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.frontend.decompositions.early import replace_early
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.torch_private import apply_loss_reduction, decomposition_table

aten = torch.ops.aten

_MEAN = 1


def _rounding_once(loss: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `nll_loss` rounds each term, and its sum overflows f16 before the mean divides it."""

    def widened(x: torch.Tensor | None) -> torch.Tensor | None:
        return at_least_f32(x) if x is not None and x.is_floating_point() else x

    def decomposed(scores: torch.Tensor, target: Any, weight: Any, *rest: Any) -> Any:
        results = loss(widened(scores), target, widened(weight), *rest)
        return tuple(result.to(scores.dtype) for result in results)

    return decomposed


def _nll_loss_backward(
    gradient: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """Compares each class with the target, so that no one-hot tensor is scattered."""
    dim = min(1, scores.dim() - 1)
    counted = target != ignore_index
    scale = (
        -at_least_f32(gradient) / total_weight if reduction == _MEAN else -at_least_f32(gradient)
    )
    if weight is not None:
        scale = scale * weight[torch.where(counted, target, 0).long().flatten()].view(target.shape)
    scale = torch.where(counted, scale, 0).to(scores.dtype)
    if scores.dim() == 1:
        target, scale = target.reshape(()), scale.reshape(())
    classes = torch.arange(scores.shape[dim], device=scores.device).view(
        -1, *[1] * (scores.dim() - dim - 1)
    )
    return torch.where(classes == target.unsqueeze(dim), scale.unsqueeze(dim), 0)


def _elementwise_backward(slope: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """From the derivative of one term. torch's own divide by zero for the mean of no terms."""

    def decomposed(
        gradient: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, *rest: Any
    ) -> Any:
        if not x.is_floating_point():
            return NotImplemented
        slopes = slope(at_least_f32(x), at_least_f32(target), *rest)
        if reduction == _MEAN:
            slopes = slopes * (1 / torch.sym_max(x.numel(), 1))
        return (slopes * at_least_f32(gradient)).to(x.dtype)

    return decomposed


def _smooth_l1_slope(x: torch.Tensor, target: torch.Tensor, beta: float) -> torch.Tensor:
    """NaN fails the comparison, and so passes through the quotient."""
    error = x - target
    return torch.where(error.abs() >= beta, torch.where(error > 0, 1, -1), error / beta)


def _soft_margin_slope(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    odds = (-target * x).exp()
    return -target * odds / (1 + odds)


def _hinge(margins: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """Eager adds a margin only if it is positive, which NaN is not."""
    return torch.where(counted & (margins > 0), margins, 0)


def _multi_margin_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    p: float = 1,
    margin: float = 1,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    scores, label = torch.atleast_2d(at_least_f32(x)), target.reshape(-1, 1)
    others = torch.arange(scores.shape[1], device=x.device) != label
    losses = _hinge(margin - scores.gather(1, label) + scores, others).pow(p).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1)[label[:, 0]]
    return apply_loss_reduction(losses.view(target.shape), reduction).to(x.dtype)


def _multilabel_margin_loss(
    x: torch.Tensor, target: torch.Tensor, reduction: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A row's labels end at its first negative one."""
    scores, labels = torch.atleast_2d(at_least_f32(x), target)
    listed = (labels < 0).cumsum(1) == 0
    classes = torch.arange(scores.shape[1], device=x.device)
    is_label = (torch.where(listed, labels, -1)[:, :, None] == classes).any(1)
    margins = 1 - scores.gather(1, torch.where(listed, labels, 0))[:, :, None] + scores[:, None]
    losses = _hinge(margins, listed[:, :, None] & ~is_label[:, None]).sum((1, 2)) / scores.shape[1]
    loss = apply_loss_reduction(losses.view(x.shape[:-1]), reduction)
    return loss.to(x.dtype), is_label.to(x.dtype).view(target.shape)


@functools.cache
def loss_decompositions() -> dict[Any, Callable[..., Any]]:
    replace_early(aten.multi_margin_loss.default, _multi_margin_loss)
    replace_early(aten.multilabel_margin_loss_forward.default, _multilabel_margin_loss)
    slopes: dict[Any, Callable[..., torch.Tensor]] = {
        aten.mse_loss_backward.default: lambda x, target: 2 * (x - target),
        aten.huber_loss_backward.default: lambda x, target, d: (x - target).clamp(-d, d),
        aten.smooth_l1_loss_backward.default: _smooth_l1_slope,
        aten.soft_margin_loss_backward.default: _soft_margin_slope,
    }
    likelihoods = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default
    return {
        **{op: _elementwise_backward(slope) for op, slope in slopes.items()},
        **{op: _rounding_once(decomposition_table[op]) for op in likelihoods},
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
    }
