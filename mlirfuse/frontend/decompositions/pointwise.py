"""A convolution of single pixels is a matmul of the pixels by the weights."""

from collections.abc import Sequence
from typing import Any

import torch

from mlirfuse.frontend.partition.template import has_slow_library
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.targets import host_cpu
from mlirfuse.torch_private import suggest_memory_format

aten = torch.ops.aten

# With more, the cost of oneDNN's call no longer shows, and its kernel is as fast as the template.
MOST_TERMS = 1 << 25


def pointwise_convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Any,
    groups: int,
) -> Any:
    """For small static images with their channels last, where the CPU's template is the default."""
    numbers = *x.shape, *x.stride(), *weight.shape, *stride, *padding, *dilation, groups
    if x.dim() != 4 or is_for_gpu(x) or any(type(number) is not int for number in numbers):
        return NotImplemented
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if any(t.dtype != torch.float32 or not t.is_cpu for t in tensors):
        return NotImplemented
    is_plain = {*stride, *dilation, groups} == {1} and not any(padding) and not transposed
    fits = weight.shape[1:] == (x.shape[1], 1, 1) and (bias is None or len(bias) == len(weight))
    is_last = torch.channels_last in map(suggest_memory_format, (x, weight))
    if (
        not is_plain
        or not fits
        or not is_last
        or not x.is_contiguous(memory_format=torch.channels_last)
    ):
        return NotImplemented
    if not 0 < x.numel() * len(weight) <= MOST_TERMS or not has_slow_library(host_cpu()):
        return NotImplemented
    pixels = x.movedim(1, -1)
    operands = pixels.flatten(0, 2), weight.flatten(1).t()
    result = aten.mm(*operands) if bias is None else aten.addmm(bias, *operands)
    return result.unflatten(0, pixels.shape[:3]).movedim(-1, 1)
