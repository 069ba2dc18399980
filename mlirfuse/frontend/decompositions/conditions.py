"""The operands for which a decomposition holds. ATen takes the others, or refuses them."""

from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.frontend.partition.support import is_statically_empty, tensors_in
from mlirfuse.torch_private import is_contiguous_or_false, suggest_memory_format

aten = torch.ops.aten

# Each list names operators by the dtypes that eager's kernel takes, and covers their gradients.
_OF_FLOATS = """
    _log_softmax _log_softmax_backward_data _softmax_backward_data celu elu glu hardshrink
    hardsigmoid hardswish hardtanh_backward leaky_relu_backward log_sigmoid_forward logit_backward
    mish softplus softshrink frac
"""
# Floats, with weights of the same dtype, or of f32 beside a half type.
_WITH_WEIGHTS = """
    native_layer_norm native_group_norm native_batch_norm batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update
    nll_loss_forward nll_loss2d_forward
"""
# These promote, but not to an integer type.
_OF_ANY_FLOAT = "mse_loss smooth_l1_loss logaddexp logaddexp2"
# These do not promote: they refuse mixed dtypes, or give the first operand's.
_OF_ONE_FLOAT_TYPE = """
    binary_cross_entropy huber_loss soft_margin_loss _prelu_kernel glu_backward
    log_sigmoid_backward
"""
_OF_ONE_TYPE = "heaviside linalg_cross addr"
_OF_NUMBERS = """
    threshold trace reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
"""


def _has_types_for(name: str, tensors: list[torch.Tensor]) -> bool:
    def is_among(names: str) -> bool:
        return not {name, name.removesuffix("_backward")}.isdisjoint(names.split())

    floats = [x.is_floating_point() for x in tensors]
    have_one_type = len({x.dtype for x in tensors}) == 1
    if is_among(_OF_ONE_FLOAT_TYPE):
        return have_one_type and floats[0]
    if is_among(_OF_ONE_TYPE):
        return have_one_type
    if is_among(_WITH_WEIGHTS):
        allowed = tensors[0].dtype, computation_type(tensors[0].dtype)
        return floats[0] and all(x.dtype in allowed for x in tensors if x.is_floating_point())
    if is_among(_OF_NUMBERS):
        return tensors[0].dtype != torch.bool
    if is_among(_OF_ANY_FLOAT):
        return any(floats)
    return not is_among(_OF_FLOATS) or floats[0]


def _can_fuse(tensors: list[torch.Tensor]) -> bool:
    """Our kernels take nothing complex or empty, so taking it apart could only change it."""
    is_empty = bool(tensors) and is_statically_empty(tensors[0])
    return not is_empty and not any(x.is_complex() for x in tensors)


def _makes_wide_floats(*_: Any, dtype: torch.dtype | None = None, **__: Any) -> bool:
    """For a half type, eager rounds the ends and the step to it first."""
    return (dtype or torch.get_default_dtype()) in (torch.float32, torch.float64)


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
    aten.native_group_norm: _is_in_a_format,
    aten._batch_norm_with_update: _has_dense_parameters,
    aten._batch_norm_with_update_functional: _has_dense_parameters,
    aten.hardswish: _has_exact_sixths,
    aten.hardsigmoid: _has_exact_sixths,
    aten.hardsigmoid_backward: _is_narrower_than_f64,
}


def where_it_holds(operator: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    packet = operator.overloadpacket
    # torch cannot trace the kernels of these at symbolic sizes, not even for an empty tensor.
    is_needed = packet in (aten.hardshrink_backward, aten.softshrink_backward)
    condition = _CONDITIONS.get(packet)

    def decomposed(*arguments: Any, **keywords: Any) -> Any:
        tensors = tensors_in((arguments, keywords))
        holds = (is_needed or _can_fuse(tensors)) and _has_types_for(packet.__name__, tensors)
        if not holds or (condition and not condition(*arguments, **keywords)):
            return NotImplemented
        return decomposition(*arguments, **keywords)

    return decomposed
