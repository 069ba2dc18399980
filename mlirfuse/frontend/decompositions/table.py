"""The operators that AOTAutograd takes apart before we see them.

Norms, softmax and losses become reductions and pointwise work, so the compiler has no code for any
of them, and the partitioner of the backward pass can recompute their pieces.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.frontend.decompositions.activations import activation_decompositions
from mlirfuse.frontend.decompositions.adaptive_maxima import adaptive_maximum_decompositions
from mlirfuse.frontend.decompositions.attention import attention_decompositions
from mlirfuse.frontend.decompositions.bins import bin_decompositions
from mlirfuse.frontend.decompositions.conditions import where_it_holds
from mlirfuse.frontend.decompositions.early import marker_entry
from mlirfuse.frontend.decompositions.layouts import with_eager_layouts
from mlirfuse.frontend.decompositions.libraries import library_decompositions
from mlirfuse.frontend.decompositions.losses import loss_decompositions
from mlirfuse.frontend.decompositions.masks import mask_decompositions
from mlirfuse.frontend.decompositions.padding import padding_decompositions
from mlirfuse.frontend.decompositions.patches import patch_decompositions
from mlirfuse.frontend.decompositions.pooling import pooling_decompositions
from mlirfuse.frontend.decompositions.random import random_decompositions
from mlirfuse.frontend.decompositions.requirements import require_operator
from mlirfuse.frontend.decompositions.segments import segment_decompositions
from mlirfuse.frontend.decompositions.softmax import softmax_decompositions
from mlirfuse.frontend.decompositions.upsampling import upsampling_decompositions
from mlirfuse.frontend.partition.support import is_statically_empty
from mlirfuse.torch_private import (
    free_unbacked_symbols,
    get_decompositions,
    guard_or_false,
    is_contiguous_or_false,
    number_type,
    statically_known_true,
)

aten = torch.ops.aten

# torch's own decompositions of these keep to the operators that have an import rule.
_FROM_TORCH = """
    _log_softmax logsumexp
    native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    native_group_norm native_group_norm_backward _weight_norm_interface
    native_batch_norm native_batch_norm_backward batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update
    cudnn_batch_norm cudnn_batch_norm_backward
    binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits mse_loss huber_loss smooth_l1_loss soft_margin_loss
    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward logit mish mish_backward softplus softplus_backward
    softshrink threshold _prelu_kernel _prelu_kernel_backward
    deg2rad rad2deg frac heaviside isneginf isposinf logaddexp logaddexp2 nan_to_num
    sinc xlogy special_entr special_xlog1py ldexp
    aminmax count_nonzero nansum norm dist trace renorm linalg_cross addr
    slice_backward select_backward diagonal_backward diag_embed roll rot90 stack
    linspace logspace channel_shuffle pixel_shuffle pixel_unshuffle _unsafe_masked_index
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d alias_copy t_copy transpose_copy unsqueeze_copy squeeze_copy permute_copy
    expand_copy view_copy diagonal_copy
    unfold_copy narrow_copy unbind_copy split_with_sizes_copy
"""


def _cat(pieces: list[torch.Tensor], dim: int = 0) -> Any:
    """Without the empty pieces, such as a cache that nothing is in yet."""
    full = [piece for piece in pieces if not is_statically_empty(piece)]
    same_type = all(piece.dtype == pieces[0].dtype for piece in pieces)
    if not same_type or len(full) in (0, len(pieces)):
        return NotImplemented
    # Eager's result is channels-last only if every piece is, and an empty piece never is.
    return torch.cat(full, dim).contiguous()


def _eye(rows: Any, columns: Any = None, *, dtype: Any = None, **place: Any) -> Any:
    """Torch's decomposition counts to 65,535 in uint16, which its own `arange` refuses."""
    columns = rows if columns is None else columns
    is_plain = place.get("layout") in (None, torch.strided) and not place.get("pin_memory")
    if not is_plain or guard_or_false(rows < 0) or guard_or_false(columns < 0):
        return NotImplemented
    row, column = (torch.arange(count, device=place.get("device")) for count in (rows, columns))
    return (row[:, None] == column).to(dtype or torch.get_default_dtype())


def _vector_norm(x: torch.Tensor, order: Any = 2, *rest: Any, **keywords: Any) -> Any:
    """Dynamic shapes make an integer argument symbolic, but each order needs its own kernel."""
    if not isinstance(order, torch.SymInt) or free_unbacked_symbols(order):
        return NotImplemented
    return aten.linalg_vector_norm(x, int(order), *rest, **keywords)


def _take(x: torch.Tensor, index: torch.Tensor) -> Any:
    if index.dtype != torch.int64:
        return NotImplemented
    return aten.index(x.reshape(-1), [index.contiguous()])


def _to_copy(x: Any, **settings: Any) -> Any:
    """`vmap` promotes a Python number as if it were a tensor, and rules take only tensors."""
    if isinstance(x, torch.Tensor):
        return NotImplemented
    widest = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}
    dtype = widest[number_type(x)]
    return aten._to_copy(aten.scalar_tensor(x, dtype=dtype, device=torch.device("cpu")), **settings)


def _view_copy(x: torch.Tensor, size: list[int]) -> torch.Tensor:
    """Eager takes any strides, where torch's decomposition needs those of a view."""
    return x.reshape(size).clone(memory_format=torch.contiguous_format)


def _as_strided(
    x: torch.Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
) -> Any:
    """Some of torch's decompositions spell a reshape this way, which would cut a region."""
    dense = [math.prod(size[dim + 1 :]) for dim in range(len(size))]
    same = [a == b for a, b in zip(stride, dense, strict=True)]
    reshapes = storage_offset is None and all(map(statically_known_true, same))
    reshapes = reshapes and guard_or_false(math.prod(size) == x.numel())
    return x.view(size) if reshapes and is_contiguous_or_false(x) else NotImplemented


@functools.cache
def decompositions(*, eager_random: bool) -> dict[Any, Callable[..., Any]]:
    table = dict(
        get_decompositions(
            [getattr(aten, name) for name in _FROM_TORCH.split() if hasattr(aten, name)]
        )
    )
    table |= softmax_decompositions() | loss_decompositions() | activation_decompositions()
    table |= with_eager_layouts(table)
    table = {op: where_it_holds(op, decomposition) for op, decomposition in table.items()}
    table |= get_decompositions([aten.detach]) | marker_entry()
    table |= {
        aten._to_copy.default: _to_copy,
        aten.cat.default: _cat,
        aten.eye.default: _eye,
        aten.eye.m: _eye,
        aten.linalg_vector_norm.default: _vector_norm,
        aten.take.default: _take,
        aten.as_strided.default: _as_strided,
        aten.view_copy.default: _view_copy,
    }
    table |= upsampling_decompositions() | pooling_decompositions() | library_decompositions()
    table |= attention_decompositions() | patch_decompositions() | padding_decompositions()
    table |= adaptive_maximum_decompositions() | bin_decompositions()
    table |= segment_decompositions() | mask_decompositions()
    require_operator()
    return table if eager_random else table | random_decompositions()
