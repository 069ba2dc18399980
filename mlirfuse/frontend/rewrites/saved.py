"""Saves what the backward pass cannot compute again: random numbers, and inputs' old values."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._functorch import partitioners
from torch._prims_common import clone_preserve_strides, is_non_overlapping_and_dense_or_false

from mlirfuse.frontend.decompositions.random import is_draw
from mlirfuse.frontend.partition.support import is_opaque, mutates
from mlirfuse.frontend.rewrites.aliases import aliases_of, updated_inputs

aten = torch.ops.aten


def is_random(node: fx.Node) -> bool:
    """Whether it draws from a generator. Attention has the tag even when it drops nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    given = dict(zip((p.name for p in parameters), node.args, strict=False)) | node.kwargs
    return all(given.get(p.name, p.default_value) != 0 for p in parameters if p.name == "dropout_p")


def unrepeatable_results_saved() -> AbstractContextManager[object]:
    """Adds to the cut's choice. Under a memory budget, the cut ignores a mark that says to save.

    Those that the backward graph doesn't read are dropped again when it is extracted.
    """
    choose = partitioners.choose_saved_values_set

    def choose_more(joint: fx.Graph, nodes: Any, *arguments: Any, **keywords: Any) -> list[fx.Node]:
        saved = choose(joint, nodes, *arguments, **keywords)
        forward = (n for n in joint.nodes if n not in nodes.required_bw_nodes)
        added = (t for node in forward if _is_unrepeatable(node) for t in _tensor_results(node))
        return list(dict.fromkeys([*saved, *added]))

    return mock.patch.object(partitioners, "choose_saved_values_set", choose_more)


def _is_unrepeatable(node: fx.Node) -> bool:
    if node.meta.get("partitioner_tag") == "is_backward" or is_draw(node):
        return False
    if partitioners.must_recompute(node):  # checkpointing restores the generator's state
        return False
    return is_random(node) or is_opaque(node)


def _tensor_results(node: fx.Node) -> Iterator[fx.Node]:
    if isinstance(node.meta.get("val"), torch.Tensor):
        yield node
    for user in node.users:
        if user.target is operator.getitem:
            yield from _tensor_results(user)


def copy_saved_inputs(forward: fx.GraphModule, backward: fx.GraphModule, result_count: int) -> None:
    """Where the forward graph saves memory that it also updates, save a copy from before that."""
    graph, output = forward.graph, forward.graph.output_node()
    overwritten = aliases_of(updated_inputs(graph))
    reads_storage = any("as_strided" in str(node.target) for node in backward.graph.nodes)
    first_update = next(filter(mutates, graph.nodes), output)

    def copy_of(node: fx.Node) -> fx.Node:
        value = node.meta["val"]
        is_plain = is_non_overlapping_and_dense_or_false(value) and not reads_storage
        target = aten.clone.default if is_plain else clone_preserve_strides
        with graph.inserting_before(max(first_update, node.next)):
            copy = graph.call_function(target, (node,))
        with value.fake_mode:
            copy.meta["val"] = target(value.detach())
        copy.meta["saved_tensor_with_no_vc_check"] = node.meta.get("saved_tensor_with_no_vc_check")
        return copy

    results, saved = output.args[0][:result_count], output.args[0][result_count:]
    output.args = ((*results, *(copy_of(n) if n in overwritten else n for n in saved)),)
    forward.recompile()
