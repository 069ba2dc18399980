"""Puts the calls that stay with cuDNN and cuBLAS into the form in which they are fast.

What is split off or added here is pointwise work and sums, which fuse with their neighbours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

aten = torch.ops.aten

# cuBLAS takes a kernel that is three times as slow unless each operand's rows are whole 16 bytes.
_ALIGNED_HALVES = 8
# Multiplications for each element of the operands and the result, above which a matmul takes
# longer than copying those would.
_WORTH_PADDING = 256


def convolution_then_bias(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any
) -> Any:
    """cuDNN has no bias, so eager adds it in a pass of its own."""
    if bias is None or x.dim() != weight.dim() or not bias.dtype == weight.dtype == x.dtype:
        return NotImplemented
    return aten.convolution(x, weight, None, *geometry) + bias.view(-1, *[1] * (x.dim() - 2))


def convolution_backward_then_bias(gradient: torch.Tensor, *arguments: Any) -> Any:
    *operands, (wants_input, wants_weight, wants_bias) = arguments
    if not wants_bias:
        return NotImplemented
    others = aten.convolution_backward(gradient, *operands, [wants_input, wants_weight, False])
    return *others[:2], gradient.sum([0, *range(2, gradient.dim())])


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


def cancel_transposes(graph: fx.Graph) -> None:
    """So that a gradient and its transpose, which two matmuls read, are padded only once."""
    for node in graph.find_nodes(op="call_function", target=aten.t.default):
        (inner,) = node.all_input_nodes
        if inner.target is aten.t.default:
            for user in [u for u in node.users if u.target is aten.constant_pad_nd.default]:
                user.replace_input_with(node, inner.all_input_nodes[0])


def _on_cuda(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(first: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        return decomposition(first, *arguments, **keywords) if first.is_cuda else NotImplemented

    return decomposed


def library_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.convolution.default: _on_cuda(convolution_then_bias),
        aten.convolution_backward.default: _on_cuda(convolution_backward_then_bias),
        aten.mm.default: _on_cuda(aligned_matmul),
        aten.addmm.default: _on_cuda(_aligned_addmm),
    }
