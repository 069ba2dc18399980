"""Compiles and runs a function once, leaving the user's state as it was."""

import collections
import contextlib
import copy
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.autograd.graph import GradientEdge

from mlirfuse import torch_private
from mlirfuse.driver.api import compile_in
from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.trials import random_state_restored
from mlirfuse.torch_private import (
    OptimizedModule,
    _reparametrize_module,
    convert_frame,
    innermost_fn,
    pgo,
    reset_code,
    tree_leaves,
    tree_map_only,
)


def rehearse(
    session: Session,
    fn: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    dynamic: bool | None,
) -> None:
    """Run forward, and backward if a result requires gradients."""
    fn = fn._orig_mod if isinstance(fn, OptimizedModule) else innermost_fn(fn)
    with _frames_forgotten(), _buffers_copied(fn), random_state_restored():
        arguments, keywords = _copies((arguments, dict(keywords)))
        first_node = torch_private._get_sequence_nr()
        compiled = compile_in(session, _twin(fn), dynamic=dynamic, fullgraph=False)
        _run_backward(compiled(*arguments, **keywords), first_node)


@contextlib.contextmanager
def _frames_forgotten() -> Iterator[None]:
    """Dynamo notes the sizes that it saw, and keeps graphs on each frame that it entered."""
    entered = convert_frame.Tracker()
    try:
        with (
            mock.patch.object(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState)),
            mock.patch.object(convert_frame, "input_codes", entered),
            torch_private._dynamo.config.patch(recompile_limit=sys.maxsize),
        ):
            yield
    finally:
        for code in filter(None, [reference() for reference in entered.seen]):
            reset_code(code)


def _twin(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The same callable on a code object of its own, which is where Dynamo's cache lives."""
    if isinstance(fn, types.MethodType) and _is_users(fn.__func__):
        return types.MethodType(_twin(fn.__func__), fn.__self__)
    if isinstance(fn, torch.nn.Module) and _is_users(getattr(fn.forward, "__func__", None)):
        module = copy.copy(fn)
        module.forward = types.MethodType(_twin(fn.forward.__func__), module)
        return module

    def call(*arguments: Any, **keywords: Any) -> Any:
        return fn(*arguments, **keywords)

    function = fn if _is_users(fn) else call
    twin = types.FunctionType(
        function.__code__.replace(),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_users(fn: object) -> bool:
    """Dynamo enters torch's own functions only from a caller."""
    return isinstance(fn, types.FunctionType) and not (fn.__module__ or "").startswith("torch.")


def _buffers_copied(fn: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    module = getattr(fn, "__self__", fn)
    if not isinstance(module, torch.nn.Module):
        return contextlib.nullcontext()
    buffers: contextlib.AbstractContextManager[object] = _reparametrize_module(
        module, _copies(dict(module.named_buffers())), tie_weights=True
    )
    return buffers


def _copies(values: Any) -> Any:
    """With the same strides, offsets and sharing of storage, all of which steer the compiler."""
    shared: dict[Any, Any] = {}
    copies: dict[int, torch.Tensor] = {}

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            twin = copy.deepcopy(tensor.detach(), shared).requires_grad_(tensor.requires_grad)
            twin = twin if tensor.is_leaf else twin.clone()  # a leaf refuses in-place updates
            vars(twin).update(vars(tensor))  # where `mark_dynamic` leaves its marks
            copies[id(tensor)] = twin
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copy_of, values)


def _run_backward(results: Any, first_node: int) -> None:
    """Only through the autograd nodes from `first_node` on, and into no tensor's `.grad`."""
    roots = [t for t in tree_leaves(results) if isinstance(t, torch.Tensor) and t.grad_fn]
    pending, seen, ends = [root.grad_fn for root in roots], set(), []
    while pending:
        node = pending.pop()
        if node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        for source, number in node.next_functions:
            if source is None:
                continue
            if source.next_functions and source._sequence_nr() >= first_node:
                pending.append(source)
            else:
                ends.append(GradientEdge(source, number))
    if ends:
        torch.autograd.grad(roots, ends, list(map(torch.ones_like, roots)), allow_unused=True)
