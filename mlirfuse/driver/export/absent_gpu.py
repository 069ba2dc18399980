"""Lets a graph be traced on fake CUDA tensors where there is no GPU, or no CUDA at all."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx

from mlirfuse import own_operators
from mlirfuse.driver.export.dimensions import dimension_order
from mlirfuse.torch_private import FakeTensor, FunctionalTensor

aten = torch.ops.aten


@functools.cache
def _attention_operator() -> Any:
    schema = (
        "(int[] order, Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, "
        "bool is_causal, float? scale, bool enable_gqa) -> Tensor"
    )
    define = torch.library.custom_op("mlirfuse::attention", mutates_args=(), schema=schema)

    @define(own_operators.attention).register_fake
    def _(order: list[int], query: torch.Tensor, key: Any, value: Any, *rest: Any) -> torch.Tensor:
        batches = [query.shape[:-2]] + [key.shape[:-2], value.shape[:-2]] * (not rest[-1])
        batch = torch.broadcast_shapes(*batches)  # grouped heads don't broadcast
        shape = *batch, query.shape[-2], value.shape[-1]
        return torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)

    return torch.ops.mlirfuse.attention.default


def keep_attention_whole(node: fx.Node, place: Callable[[torch.device], torch.device]) -> None:
    """Only the GPU can tell which of its kernels it has, so torch is left to choose at the call."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return
    result = node.meta["val"]
    if place(result.device).type == "cuda" and not result.is_cuda:
        given = dict(zip((a.name for a in node.target._schema.arguments), node.args, strict=False))
        given |= node.kwargs
        operands = [given.get(a.name, a.default_value) for a in node.target._schema.arguments]
        node.target, node.kwargs = _attention_operator(), {}
        node.args = list(dimension_order(result)), *operands


@contextlib.contextmanager
def cuda_traceable() -> Iterator[None]:
    """These methods switch to their tensor's device first, which a build without CUDA cannot."""
    methods = {"__getitem__": _indexed, "contiguous": _contiguous, "copy_": aten.copy_.default}
    with contextlib.ExitStack() as stack:
        for kind in () if torch.backends.cuda.is_built() else (FakeTensor, FunctionalTensor):
            for name, method in methods.items():
                stack.enter_context(mock.patch.object(kind, name, _on_cuda(name, method)))
        yield


def _on_cuda(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    def method(x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        return (ours if x.is_cuda else getattr(torch.Tensor, name))(x, *arguments, **keywords)

    return method


def _contiguous(x: torch.Tensor, memory_format: Any = torch.contiguous_format) -> torch.Tensor:
    return aten.contiguous.default(x, memory_format=memory_format)


def _indexed(x: torch.Tensor, index: Any) -> torch.Tensor:
    """By integers, slices, None, an ellipsis and tensors of integers, as decompositions do."""
    items = list(index) if isinstance(index, (tuple, list)) else [index]
    skipped = x.dim() - sum(item is not None and item is not ... for item in items)
    gathers: list[torch.Tensor | None] = []
    for item in items:
        dim = len(gathers)
        if item is ...:
            gathers += [None] * skipped
        elif isinstance(item, torch.Tensor):
            gathers.append(item)
        elif item is None:
            x = x.unsqueeze(dim)
            gathers.append(None)
        elif isinstance(item, slice):
            x = aten.slice(x, dim, item.start, item.stop, 1 if item.step is None else item.step)
            gathers.append(None)
        else:
            x = x.select(dim, item)
    return aten.index(x, gathers) if any(item is not None for item in gathers) else x
