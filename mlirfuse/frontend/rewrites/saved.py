"""Saves what the backward pass cannot compute again: random numbers, and reads of an old value."""

import operator
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx

from mlirfuse.frontend.decompositions.random import is_draw
from mlirfuse.frontend.partition.support import is_opaque, is_size_query, is_update
from mlirfuse.frontend.rewrites.aliases import aliases_of, may_alias, updated_inputs, viewed
from mlirfuse.frontend.rewrites.building import call_for
from mlirfuse.torch_private import partitioners

aten = torch.ops.aten

# In the `meta` of a backward graph's argument: no other tensor shares its memory.
PRIVATE = "private"


def is_random(node: fx.Node) -> bool:
    """Whether it draws from a generator. Attention has the tag even when it drops nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    given = dict(zip((p.name for p in parameters), node.args, strict=False)) | node.kwargs
    return all(given.get(p.name, p.default_value) != 0 for p in parameters if p.name == "dropout_p")


def is_late(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "must_be_in_backward"


def read_backward_updates_late(joint: fx.Graph) -> None:
    """Other backward passes may update an input between this one and its forward pass."""
    updated = aliases_of(node.args[0] for node in joint.nodes if is_update(node) and is_late(node))
    for node in (user for source in updated for user in source.users):
        # A custom function's backward pass has no tag.
        if node.op != "output" and node.meta.get("partitioner_tag") in ("is_backward", None):
            node.meta["partitioner_tag"] = "must_be_in_backward"


def read_by_gradients(joint: fx.Graph, count: int) -> set[str]:
    """The names of the tensors whose memory eager would save, for the first `count` results."""
    forward = set(joint.output_node().args[0][:count])
    for node in reversed(joint.nodes):
        forward.update(node.all_input_nodes if node in forward else ())
    backward = (node for node in joint.nodes if node not in forward and not is_update(node))
    readers = (n for n in backward if n.op == "call_function" and not is_size_query(n))
    return {viewed(source).name for node in readers for source in node.all_input_nodes}


def copy_saved_results(forward: fx.Graph, count: int, eagerly_saved: Container[str]) -> None:
    """The caller may overwrite any of the `count` results that eager would not have saved."""
    output = forward.output_node()
    results, saved = output.args[0][:count], output.args[0][count:]
    shown = {viewed(node) for node in results if isinstance(node, fx.Node)}
    copies = {}
    for base in sorted(shown.intersection(map(viewed, saved))):
        is_tensor = isinstance(base.meta.get("val"), torch.Tensor)
        if is_tensor and base.op != "placeholder" and base.name not in eagerly_saved:
            copies[base] = call_for(output, aten.clone.default, base)

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies and viewed(node) in copies:
            arguments = fx.node.map_arg(node.args, copied)
            copies[node] = call_for(output, node.target, *arguments, **node.kwargs)
        return copies.get(node, node)

    output.args = ((*results, *map(copied, saved)),)


def mark_private(forward: fx.Graph, backward: fx.Graph) -> None:
    """Find the saved tensors that the forward graph makes for the backward graph alone."""
    results = forward.output_node().args[0]
    uses = Counter(result for result in results if isinstance(result, fx.Node))
    saved = {node.name: node for node in uses}
    for argument in backward.find_nodes(op="placeholder"):
        if argument.name in saved and not may_alias(source := viewed(saved[argument.name])):
            aliases = aliases_of([source])
            is_shown = any(is_opaque(user) for alias in aliases for user in alias.users)
            argument.meta[PRIVATE] = not is_shown and sum(uses[alias] for alias in aliases) == 1


def unrepeatable_results_saved() -> AbstractContextManager[object]:
    """Adds to the cut's choice. Under a memory budget, the cut ignores a mark that says to save.

    Those that the backward graph doesn't read are dropped again when it is extracted.
    """
    choose = partitioners.choose_saved_values_set

    def choose_more(joint: fx.Graph, nodes: Any, *arguments: Any, **keywords: Any) -> list[fx.Node]:
        saved = choose(joint, nodes, *arguments, **keywords)
        forward = (n for n in _unrepeatable(joint) if n not in nodes.required_bw_nodes)
        return list(dict.fromkeys([*saved, *(t for n in forward for t in _tensor_results(n))]))

    return mock.patch.object(partitioners, "choose_saved_values_set", choose_more)


def _unrepeatable(joint: fx.Graph) -> Iterator[fx.Node]:
    given = aliases_of(joint.find_nodes(op="placeholder"))
    updated = aliases_of(updated_inputs(joint))
    for node in joint.nodes:
        if node.meta.get("partitioner_tag") == "is_backward" or is_draw(node):
            continue
        # Users copy an input that they mean to update, perhaps after this graph has ended.
        is_copy = node.target is aten.clone.default and node.args[0] in given and not node.kwargs
        may_change = is_copy or is_random(node) or is_opaque(node)
        computes = node not in updated or is_opaque(node)
        reads_old_value = computes and not updated.isdisjoint(node.all_input_nodes)
        # A checkpoint restores the generator's state.
        if reads_old_value or (may_change and not partitioners.must_recompute(node)):
            yield node


def _tensor_results(node: fx.Node) -> Iterator[fx.Node]:
    if isinstance(node.meta.get("val"), torch.Tensor):
        yield node
    for user in node.users:
        if user.target is operator.getitem:
            yield from _tensor_results(user)
