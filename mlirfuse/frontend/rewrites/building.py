"""Adds calls to a graph that has been traced, each with its fake value."""

from typing import Any

from torch import fx

from mlirfuse.frontend.partition.support import fake

# What tells a report, or the estimate of eager's memory, which of the user's operators it serves.
_ORIGIN = ("stack_trace", "original_aten", "from_node", "seq_nr")


def call_for(model: fx.Node, target: Any, /, *arguments: Any, **keywords: Any) -> fx.Node:
    """A call ahead of `model`, which does a part of its work."""
    value = target(*fake(arguments), **fake(keywords))
    with model.graph.inserting_before(model):
        node = model.graph.call_function(target, arguments, keywords)
    node.meta = {name: model.meta[name] for name in _ORIGIN if name in model.meta} | {"val": value}
    return node
