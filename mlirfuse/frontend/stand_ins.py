"""Lets CPU tensors stand in for a GPU's, so that a report lists the library calls of that GPU.

A report runs the program, with its graph breaks and its backward pass, which fake CUDA tensors
cannot. So the graph stays the CPU's, and only the choice of libraries is made as for the GPU.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import fx

from mlirfuse import torch_private

aten = torch.ops.aten

_standing_in = ContextVar("standing_in", default=False)
_CPU_ATTENTION = "flash_attention_for_cpu"
_WIDEST_FLASH_HEAD = 256


def is_for_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda) or _standing_in.get()


@contextlib.contextmanager
def standing_in_for_a_gpu() -> Iterator[None]:
    attention = aten.scaled_dot_product_attention.default
    kernels = {torch_private.DispatchKey.CompositeImplicitAutograd: _attention}
    with contextlib.ExitStack() as stack:
        stack.callback(_standing_in.reset, _standing_in.set(True))
        stack.enter_context(mock.patch.dict(attention.py_kernels, kernels))
        stack.enter_context(mock.patch.dict(attention._dispatch_cache, clear=True))
        yield


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Any:
    """The CPU takes attention with dropout apart. A GPU makes it one call, as without dropout."""
    fuses = (
        query.dim() == 4
        and query.dtype != torch.float64
        and query.shape[-1] == value.shape[-1]
        and not (attn_mask is not None and attn_mask.requires_grad)
    )
    if fuses and query.is_cpu and _standing_in.get():
        dropout_p = 0.0
    stock = torch_private.DispatchKey.CompositeImplicitAutograd
    return aten.scaled_dot_product_attention.default._op_dk(
        stock, query, key, value, attn_mask, dropout_p, is_causal, **keywords
    )


def operator_on_target(node: fx.Node) -> str:
    """The name of the node's operator, or of the one that the GPU would call in its place."""
    name = str(node.target)
    if not _standing_in.get() or _CPU_ATTENTION not in name:
        return name
    operand = node.args[0].meta["val"]
    is_narrow = torch_private.statically_known_true(operand.shape[-1] <= _WIDEST_FLASH_HEAD)
    is_flash = operand.dtype.itemsize == 2 and is_narrow and node.kwargs.get("attn_mask") is None
    return name.replace(_CPU_ATTENTION, "flash_attention" if is_flash else "efficient_attention")
