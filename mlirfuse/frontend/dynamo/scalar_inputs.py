"""Keeps Dynamo from dropping the update of a float64 input that has no dimensions.

Such a tensor gets a symbol for its value. If nothing uses the symbol, Dynamo traces again and
removes each unused node that stands for the tensor: `total.add_(x)` is one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx

from mlirfuse.torch_private import CompileContext, TensorifyScalarRestartAnalysis, TensorifyState

_set_aside: set[str] = set()  # Dynamo compiles one frame at a time


def _symbols_of_tensors(module: fx.GraphModule) -> Iterator[str]:
    """A Python float is passed as such a tensor too, but only `item` reads it."""
    for node in module.graph.find_nodes(op="placeholder"):
        value = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(value, torch.SymFloat) and any(user.target != "item" for user in node.users):
            yield str(value.node._expr)


@contextmanager
def updates_of_scalars_kept(module: fx.GraphModule) -> Iterator[None]:
    """The symbols count as settled while AOTAutograd runs, and as unknown to a second trace.

    Dynamo keeps the unused symbols of earlier functions, and gives their names out again. Those are
    set aside for a trace of our own, and put back after it.
    """
    trace, unused = CompileContext.current_trace_id(), TensorifyState.force_specializations
    if trace is not None and trace.attempt == 0 and unused:
        _set_aside.update(unused)
        unused.clear()
        raise TensorifyScalarRestartAnalysis
    names, is_last_trace = set(_symbols_of_tensors(module)), True
    unused |= names
    try:
        yield
    except TensorifyScalarRestartAnalysis:
        is_last_trace = False
        raise
    finally:
        unused -= names
        if is_last_trace:
            unused.clear()
            unused |= _set_aside
            _set_aside.clear()
