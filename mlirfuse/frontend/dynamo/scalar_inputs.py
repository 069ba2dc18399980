"""Keeps Dynamo from dropping the update of a float64 input that has no dimensions.

Such a tensor gets a symbol for its value. If nothing uses the symbol, Dynamo traces again and
removes each unused node that stands for the tensor: `total.add_(x)` is one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext


def _symbols_of_tensors(module: fx.GraphModule) -> Iterator[str]:
    """A Python float is passed as such a tensor too, but only `item` reads it."""
    for node in module.graph.find_nodes(op="placeholder"):
        value = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(value, torch.SymFloat) and any(user.target != "item" for user in node.users):
            yield str(value.node._expr)


def _trace_again_if_stale() -> None:
    """Dynamo keeps the unused symbols of earlier functions, and gives their names out again."""
    trace = CompileContext.current_trace_id()
    if trace is not None and trace.attempt == 0 and not TensorifyState.empty():
        TensorifyState.clear()
        raise TensorifyScalarRestartAnalysis


@contextmanager
def updates_of_scalars_kept(module: fx.GraphModule) -> Iterator[None]:
    """The symbols count as settled while AOTAutograd runs, and as unknown to a second trace."""
    _trace_again_if_stale()
    names = set(_symbols_of_tensors(module))
    TensorifyState.force_specializations |= names
    try:
        yield
    finally:
        TensorifyState.force_specializations -= names
    TensorifyState.clear()  # spares the next function a second trace
