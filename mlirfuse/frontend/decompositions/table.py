"""The operators that AOTAutograd takes apart before we see them.

Norms, softmax and losses become reductions and pointwise work, so the compiler has no code for any
of them, and the partitioner of the backward pass can recompute their pieces.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_or_false,
    statically_known_true,
)

from mlirfuse.frontend.decompositions.layouts import with_eager_layouts
from mlirfuse.frontend.decompositions.libraries import library_decompositions
from mlirfuse.frontend.decompositions.pooling import pooling_decompositions
from mlirfuse.frontend.decompositions.random import random_decompositions
from mlirfuse.frontend.decompositions.softmax import softmax_decompositions
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.frontend.partition.support import is_statically_empty

aten = torch.ops.aten

# torch's own decompositions of these keep to the operators that have an import rule.
_FROM_TORCH = """
    detach _log_softmax _log_softmax_backward_data _softmax_backward_data _safe_softmax logsumexp
    native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    native_group_norm native_group_norm_backward _weight_norm_interface
    native_batch_norm native_batch_norm_backward batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update
    cudnn_batch_norm cudnn_batch_norm_backward native_dropout_backward
    nll_loss_forward nll_loss2d_forward binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits mse_loss mse_loss_backward huber_loss huber_loss_backward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward logit logit_backward mish mish_backward softplus softplus_backward
    softshrink threshold _prelu_kernel _prelu_kernel_backward
    deg2rad rad2deg frac heaviside isneginf isposinf logaddexp logaddexp2 nan_to_num
    sinc xlogy special_entr special_xlog1py ldexp
    aminmax count_nonzero nansum norm dist trace renorm linalg_cross addr
    slice_backward select_backward diagonal_backward diag_embed roll rot90 stack eye
    linspace logspace channel_shuffle pixel_shuffle pixel_unshuffle _unsafe_masked_index
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d alias_copy t_copy transpose_copy unsqueeze_copy squeeze_copy permute_copy
    expand_copy view_copy diagonal_copy
    unfold_copy narrow_copy unbind_copy split_with_sizes_copy
"""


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
    dim, mean = min(1, scores.dim() - 1), 1
    counted = target != ignore_index
    scale = -at_least_f32(gradient) / total_weight if reduction == mean else -at_least_f32(gradient)
    if weight is not None:
        scale = scale * weight[torch.where(counted, target, 0).long().flatten()].view(target.shape)
    scale = torch.where(counted, scale, 0).to(scores.dtype)
    if scores.dim() == 1:
        target, scale = target.reshape(()), scale.reshape(())
    classes = torch.arange(scores.shape[dim], device=scores.device).view(
        -1, *[1] * (scores.dim() - dim - 1)
    )
    return torch.where(classes == target.unsqueeze(dim), scale.unsqueeze(dim), 0)


def _cat(pieces: list[torch.Tensor], dim: int = 0) -> Any:
    """Without the empty pieces, such as a cache that nothing is in yet."""
    full = [piece for piece in pieces if not is_statically_empty(piece)]
    same_type = all(piece.dtype == pieces[0].dtype for piece in pieces)
    return torch.cat(full, dim) if same_type and 0 < len(full) < len(pieces) else NotImplemented


def _vector_norm(x: torch.Tensor, order: Any = 2, *rest: Any, **keywords: Any) -> Any:
    """Dynamic shapes make an integer argument symbolic, but each order needs its own kernel."""
    if not isinstance(order, torch.SymInt) or free_unbacked_symbols(order):
        return NotImplemented
    return aten.linalg_vector_norm(x, int(order), *rest, **keywords)


def _take(x: torch.Tensor, index: torch.Tensor) -> Any:
    if index.dtype != torch.int64:
        return NotImplemented
    return aten.index(x.reshape(-1), [index.contiguous()])


def _as_strided(
    x: torch.Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
) -> Any:
    """Some of torch's decompositions spell a reshape this way, which would cut a region."""
    dense = [math.prod(size[dim + 1 :]) for dim in range(len(size))]
    same = [a == b for a, b in zip(stride, dense, strict=True)]
    reshapes = storage_offset is None and all(map(statically_known_true, same))
    reshapes = reshapes and guard_or_false(math.prod(size) == x.numel())
    return x.view(size) if reshapes and is_contiguous_or_false(x) else NotImplemented


def _makes_wide_floats(*_: Any, dtype: torch.dtype | None = None, **__: Any) -> bool:
    """For a half type, eager rounds the ends and the step to it first."""
    return (dtype or torch.get_default_dtype()) in (torch.float32, torch.float64)


def _share_a_dtype(gradient: torch.Tensor, result: torch.Tensor, *_: Any, **__: Any) -> bool:
    return gradient.dtype == result.dtype


def _is_in_a_format(x: torch.Tensor, *_: Any, **__: Any) -> bool:
    return is_contiguous_or_false(x) or x.is_contiguous(memory_format=suggest_memory_format(x))


def _has_dense_parameters(_: torch.Tensor, *rest: Any, **__: Any) -> bool:
    return all(is_contiguous_or_false(x) for x in rest if isinstance(x, torch.Tensor))


def _has_exact_sixths(x: torch.Tensor, *_: Any, **__: Any) -> bool:
    """Eager's CUDA kernels multiply by 1/6 as an f32, even in f64."""
    return not (x.is_cuda and x.dtype == torch.float64)


def _is_narrower_than_f64(gradient: torch.Tensor, *_: Any, **__: Any) -> bool:
    """For `hardsigmoid`'s gradient, eager's CPU kernel has an f32 sixth too."""
    return gradient.dtype != torch.float64


# Where these fail, torch's decomposition rounds otherwise than eager does, or eager refuses.
_CONDITIONS: dict[Any, Callable[..., bool]] = {
    aten.linspace: _makes_wide_floats,
    aten.logspace: _makes_wide_floats,
    aten._softmax_backward_data: _share_a_dtype,
    aten._log_softmax_backward_data: _share_a_dtype,
    aten.native_group_norm: _is_in_a_format,
    aten._batch_norm_with_update: _has_dense_parameters,
    aten._batch_norm_with_update_functional: _has_dense_parameters,
    aten.hardswish: _has_exact_sixths,
    aten.hardsigmoid: _has_exact_sixths,
    aten.hardsigmoid_backward: _is_narrower_than_f64,
}


def _only_if(holds: Callable[..., bool], decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(*arguments: Any, **keywords: Any) -> Any:
        if not holds(*arguments, **keywords):
            return NotImplemented
        return decomposition(*arguments, **keywords)

    return decomposed


@functools.cache
def decompositions(*, eager_random: bool) -> dict[Any, Callable[..., Any]]:
    table = dict(
        get_decompositions(
            [getattr(aten, name) for name in _FROM_TORCH.split() if hasattr(aten, name)]
        )
    )
    table |= softmax_decompositions()
    table |= {
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten.cat.default: _cat,
        aten.linalg_vector_norm.default: _vector_norm,
        aten.take.default: _take,
        aten.as_strided.default: _as_strided,
    }
    losses = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default
    table |= {op: _rounding_once(table[op]) for op in losses}
    conditional = [op for op in table if op.overloadpacket in _CONDITIONS]
    table |= {op: _only_if(_CONDITIONS[op.overloadpacket], table[op]) for op in conditional}
    table |= with_eager_layouts(table) | pooling_decompositions() | library_decompositions()
    return table if eager_random else table | random_decompositions()
