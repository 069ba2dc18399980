"""Takes over the operators that torch decomposes above autograd, before any table is asked.

Those decompositions are Python kernels, which the whole process shares. Each gets a wrapper that
steps in only while a graph is traced with our table, so other backends see no change.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.torch_private import DispatchKey, OpOverload, get_proxy_mode, maybe_handle_decomp


@functools.cache
def _marker() -> Any:
    """An operator that only our table has. Where torch keeps that table depends on its version."""
    torch.library.define("mlirfuse::is_tracing", "() -> bool")
    return torch.ops.mlirfuse.is_tracing.default


def _is_our_trace() -> bool:
    mode = get_proxy_mode()
    return mode is not None and maybe_handle_decomp(mode, _marker(), (), {}) is True


def _in_our_traces(ours: Callable[..., Any], torchs: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        return (ours if _is_our_trace() else torchs)(*arguments, **keywords)

    return kernel


def replace_early(operator: OpOverload, decomposition: Callable[..., Any], *keys: Any) -> None:
    """Autograd sees what `decomposition` calls, and differentiates that."""
    for key in keys or (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
        if key in operator.py_kernels:
            operator.py_impl(key)(_in_our_traces(decomposition, operator.py_kernels.pop(key)))


def keep_whole(operator: OpOverload) -> None:
    """The operator then has eager's gradient formula, and reaches the table like any other."""
    autograd = functools.partial(operator._op_dk, DispatchKey.Autograd)
    replace_early(operator, autograd, DispatchKey.Autograd)


def marker_entry() -> dict[Any, Callable[..., Any]]:
    return {_marker(): lambda: True}
