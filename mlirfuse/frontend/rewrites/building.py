"""Adds calls to a graph that has been traced, each with its fake value."""

from collections.abc import Callable
from typing import Any

from torch import fx

from mlirfuse.frontend.partition.support import fake, tensors_in
from mlirfuse.torch_private import make_fx, tree_flatten, tree_unflatten

# What tells a report, or the estimate of eager's memory, which of the user's operators it serves,
# and the cut of a joint graph in which pass it runs.
_ORIGIN = ("stack_trace", "original_aten", "from_node", "seq_nr", "partitioner_tag")


def call_for(model: fx.Node, target: Any, /, *arguments: Any, **keywords: Any) -> fx.Node:
    """A call ahead of `model`, which does a part of its work."""
    value = target(*fake(arguments), **fake(keywords))
    with model.graph.inserting_before(model):
        node = model.graph.call_function(target, arguments, keywords)
    node.meta = origin_of(model) | {"val": value}
    return node


def traced_for(
    model: fx.Node, function: Callable[..., Any], /, *arguments: Any, **named: Any
) -> Any:
    """The calls that the function makes, ahead of `model`. Gives the nodes of its results."""
    leaves, structure = tree_flatten((arguments, named))
    inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, fx.Node)))

    def of_inputs(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        own, keywords = tree_unflatten(fx.node.map_arg(leaves, given.__getitem__), structure)
        return function(*own, **keywords)

    with tensors_in(fake(model))[0].fake_mode:
        graph = make_fx(of_inputs)(*fake(inputs)).graph
    copies = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    with model.graph.inserting_before(model):
        results = model.graph.graph_copy(graph, copies)
    for node in set(copies.values()).difference(inputs):
        node.meta |= origin_of(model)
    return results


def origin_of(model: fx.Node) -> dict[str, Any]:
    return {name: model.meta[name] for name in _ORIGIN if name in model.meta}
