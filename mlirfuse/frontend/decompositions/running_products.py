"""The gradient of `cumprod` as scans. Torch 2.11 traces a loop over the row's elements instead."""

from typing import Any

import torch
from torch import fx

from mlirfuse.torch_private import FakeTensor


class _RunningProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        context.dim = dim
        context.save_for_backward(x)
        return x.cumprod(dim)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Up to a row's first zero, a product over its factor is that of the other factors."""
        (x,), dim = context.saved_tensors, context.dim
        is_zero = x == 0
        zeros = is_zero.cumsum(dim, dtype=torch.int32)
        is_first = is_zero & (zeros == 1)
        terms = gradient * x.masked_fill(is_first, 1).cumprod(dim)
        before = terms.where(zeros == 0, 0).flip(dim).cumsum(dim).flip(dim) / x
        at_first = terms.where(zeros == 1, 0).sum(dim, keepdim=True)
        return before.where(zeros == 0, at_first.where(is_first, 0)), None


def cumprod(x: torch.Tensor, dim: int) -> torch.Tensor:
    result: torch.Tensor = _RunningProduct.apply(x, dim)
    return result


def is_differentiated_cumprod(node: fx.Node) -> bool:
    """Of a node of Dynamo's graph."""
    if not node.op.startswith("call") or node.target not in ("cumprod", torch.cumprod):
        return False
    if not node.args or node.kwargs.keys() - {"dim"}:
        return False
    x, result = (each.meta.get("example_value") for each in (node.args[0], node))
    is_plain = type(x) is FakeTensor and x.dim() > 0 and x.dtype == result.dtype
    return is_plain and result.requires_grad and x.dtype in (torch.float32, torch.float64)
