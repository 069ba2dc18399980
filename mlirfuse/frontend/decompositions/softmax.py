"""Softmax as reductions and pointwise work, also along a size that may turn out to be zero."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse import own_operators
from mlirfuse.frontend.decompositions.definitions import define
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.frontend.partition.support import is_statically_empty
from mlirfuse.torch_private import decomposition_table, guard_or_false


@functools.cache
def _peak_operator() -> Callable[..., torch.Tensor]:
    """`amax`, but it takes an empty row. Defined on first use, as importing has no side effects."""
    schema = "peak(Tensor x, int dim) -> Tensor"
    return define(schema, own_operators.peak, lambda x, dim: x.sum(dim, keepdim=True))


def _softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """With one reciprocal for a row, as eager has it."""
    if not x.is_floating_point() or is_statically_empty(x):
        return NotImplemented
    wide = at_least_f32(x.contiguous())
    has_elements = not x.dim() or guard_or_false(x.shape[dim] > 0)
    peak = wide.amax(dim, keepdim=True) if has_elements else _peak_operator()(wide, dim)
    weights = (wide - peak).exp()
    result = weights * weights.sum(dim, keepdim=True).reciprocal()
    return result if half_to_float else result.to(x.dtype)


def _safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is wholly masked gives zeros. Its maximum tells, so that takes no reduction."""
    x = x if dtype is None else x.to(dtype)
    if not x.is_floating_point() or (x.dim() and not guard_or_false(x.shape[dim] > 0)):
        return decomposition_table[torch.ops.aten._safe_softmax.default](x, dim)
    wide = at_least_f32(x.contiguous())
    peak = wide.amax(dim, keepdim=True)
    weights = (wide - peak).exp()
    result = weights * weights.sum(dim, keepdim=True).reciprocal()
    return result.masked_fill(peak == -math.inf, 0).to(x.dtype)


def _backward(operator: Any) -> Callable[..., Any]:
    """torch's own casts to any `input_dtype`. Eager does so only on CUDA, from f32 to f16."""

    def decomposed(gradient: torch.Tensor, result: torch.Tensor, dim: int, input_dtype: Any) -> Any:
        narrows = (gradient.dtype, input_dtype) == (torch.float32, torch.float16)
        if gradient.is_cuda:
            is_refused = not narrows and gradient.dtype != input_dtype
        else:
            is_refused, input_dtype = narrows, gradient.dtype
        if is_refused or gradient.dtype != result.dtype:
            return NotImplemented
        return decomposition_table[operator](gradient, result, dim, input_dtype).contiguous()

    return decomposed


def softmax_decompositions() -> dict[Any, Callable[..., Any]]:
    _peak_operator()
    aten = torch.ops.aten
    gradients = aten._softmax_backward_data.default, aten._log_softmax_backward_data.default
    forward = {aten._softmax.default: _softmax, aten._safe_softmax.default: _safe_softmax}
    return forward | {op: _backward(op) for op in gradients}
