"""Puts the calls that stay with cuDNN and cuBLAS into the form in which they are fast.

What is split off or added here is pointwise work and sums, which fuse with their neighbours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from mlirfuse.frontend.decompositions.depthwise import depthwise, depthwise_backward
from mlirfuse.frontend.decompositions.pointwise import pointwise_convolution
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.torch_private import suggest_memory_format

aten = torch.ops.aten

# cuBLAS falls back on a far slower kernel unless each operand's rows are whole 16 bytes.
_ALIGNED_HALVES = 8
# Multiplications for each element of the operands and the result, above which a matmul takes
# longer than copying those would.
_WORTH_PADDING = 256


def _in_format_of(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Beside a channels-last image, eager would copy the weight into that format."""
    is_last = x.dim() == 4 and suggest_memory_format(x) == torch.channels_last
    return weight.contiguous(memory_format=torch.channels_last) if is_last else weight


def _convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any
) -> Any:
    """cuDNN has no bias, so eager adds it in a pass of its own."""
    if x.dim() != weight.dim() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return NotImplemented
    arranged = _in_format_of(x, weight)
    if bias is None and arranged is weight:
        return NotImplemented
    result = aten.convolution(x, arranged, None, *geometry)
    return result if bias is None else result + bias.view(-1, *[1] * (x.dim() - 2))


def _convolution_backward(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *arguments: Any
) -> Any:
    *geometry, (wants_input, wants_weight, wants_bias) = arguments
    arranged, wanted = _in_format_of(x, weight), [wants_input, wants_weight, False]
    if not wants_bias and arranged is weight:
        return NotImplemented
    others = aten.convolution_backward(gradient, x, arranged, *geometry, wanted)[:2]
    return *others, gradient.sum([0, *range(2, gradient.dim())]) if wants_bias else None


def _is_column_major(matrix: torch.Tensor) -> bool:
    return bool(matrix.stride(0) == 1 and matrix.stride(1) != 1)


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if not rows and not columns:
        return matrix
    if _is_column_major(matrix):
        return F.pad(matrix.t(), (0, rows, 0, columns)).t()
    return F.pad(matrix, (0, columns, 0, rows))


def aligned_matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """Pads with zeros each extent along which an operand, or the result, is contiguous."""
    numbers: Sequence[Any] = (*a.shape, *b.shape, *a.stride(), *b.stride())
    if a.dtype.itemsize != 2 or not all(isinstance(number, int) for number in numbers):
        return NotImplemented
    (m, k), n = a.shape, b.shape[1]
    runs_along_k = not _is_column_major(a) or _is_column_major(b)
    more_m, more_k, more_n = (
        -extent % _ALIGNED_HALVES for extent in (m * _is_column_major(a), k * runs_along_k, n)
    )
    if not (more_m or more_k or more_n) or m * k * n <= _WORTH_PADDING * (m * k + k * n + m * n):
        return NotImplemented
    a, b = _padded(a, more_m, more_k), _padded(b, more_k, more_n)
    result = aten.mm(a, b) if bias is None else aten.addmm(F.pad(bias, (0, more_n)), a, b)
    return result[:m, :n].contiguous()


def _aligned_addmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> Any:
    has_row_of_biases = bias.dim() == 1 and isinstance(bias.shape[0], int) and bias.shape[0] > 1
    return aligned_matmul(a, b, bias) if has_row_of_biases and not scales else NotImplemented


def _on_cuda(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(first: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        return decomposition(first, *arguments, **keywords) if is_for_gpu(first) else NotImplemented

    return decomposed


def _first_of(*decompositions: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(*arguments: Any) -> Any:
        results = (decomposition(*arguments) for decomposition in decompositions)
        return next((result for result in results if result is not NotImplemented), NotImplemented)

    return decomposed


def library_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.convolution.default: _first_of(
            depthwise, pointwise_convolution, _on_cuda(_convolution)
        ),
        aten.convolution_backward.default: _first_of(
            depthwise_backward, _on_cuda(_convolution_backward)
        ),
        aten.mm.default: _on_cuda(aligned_matmul),
        aten.addmm.default: _on_cuda(_aligned_addmm),
    }
