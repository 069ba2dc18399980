"""Has the backward pass compute again what the cut of a joint graph would save."""

from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mlirfuse.frontend.decompositions.random import is_draw
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import fake, is_size_query, objection
from mlirfuse.frontend.rewrites.aliases import (
    aliases_of,
    is_view,
    may_alias,
    updated_inputs,
    viewed,
)
from mlirfuse.torch_private import GradAOTOutput, free_unbacked_symbols

aten, prims = torch.ops.aten, torch.ops.prims

_DRAWS_QUICKLY = {"cuda"}
_GATHERS = aten.index.Tensor, aten.index_select.default, aten.embedding.default
_COUNTERS = aten.arange.default, aten.arange.start, aten.arange.start_step, prims.iota.default
_CASTS = aten._to_copy.default, prims.convert_element_type.default
# One instruction each, with the same bits in any kernel.
_CHEAP = *_CASTS, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.relu.default
_MOST_CHEAP_STEPS = 16
# An operand that is broadcast over so many elements costs nothing to save or to read.
_WIDE_BROADCAST = 16


def redraw_random_numbers(graph: fx.Graph) -> None:
    """A GPU draws a dropout mask again while it waits for memory, so only the seed is saved."""
    for node in graph.nodes:
        if is_draw(node) and node.meta["val"].device.type in _DRAWS_QUICKLY:
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def repeat_biases(graph: fx.Graph) -> None:
    """Add a convolution's bias afresh for each reader.

    The cut saves whatever reads a pointwise value long after others, as a gate on channels does.
    """
    for convolution in graph.find_nodes(op="call_function", target=aten.convolution.default):
        biased = next(iter(convolution.users), convolution)
        is_bias = biased.target is aten.add.Tensor and _is_row(biased.args[1])
        if is_bias and not any(map(may_alias, biased.users)):
            for reader in list(biased.users)[1:]:
                with graph.inserting_before(reader):
                    bias, copy = graph.node_copy(biased.args[1]), graph.node_copy(biased)
                    copy.update_arg(1, bias)
                    reader.replace_input_with(biased, copy)


def repeat_windows(graph: fx.Graph) -> None:
    """The cut would store a convolution's padded input, though padding fuses with its readers."""
    for node in graph.find_nodes(op="call_function", target=aten.unfold.default):
        readers = (reader for tap in node.users for reader in tap.users)
        if not any(map(_is_backward, readers)):
            continue
        while node.target in (aten.unfold.default, aten.constant_pad_nd.default):
            recompute(node)
            node = node.args[0]


def repeat_gathers(graph: fx.Graph) -> None:
    """The cut would store their results, even where those outweigh what they are taken from."""
    for node in (node for node in graph.nodes if node.target in _GATHERS):
        is_sized = not free_unbacked_symbols(fake(node))
        if is_sized and fake(node).is_floating_point() and elements(node) >= elements(node.args[0]):
            recompute(node)


def repeat_positions(graph: fx.Graph) -> None:
    """What follows from `arange` alone. A mask that was read from memory would rule out no tile."""
    positions: set[fx.Node] = set()
    for node in graph.nodes:
        sources = tensor_inputs(node)
        is_counted = node.target in _COUNTERS or (sources and positions.issuperset(sources))
        is_whole = (
            isinstance(value := node.meta.get("val"), torch.Tensor)
            and not value.is_floating_point()
        )
        if is_counted and is_whole and objection(node) is None:
            positions.add(node)
            recompute(node, CheckpointPolicy.MUST_RECOMPUTE)


def recompute(node: fx.Node, policy: CheckpointPolicy = CheckpointPolicy.PREFER_RECOMPUTE) -> None:
    if not _is_backward(node):
        node.meta.setdefault("recompute", policy)


def repeat_activations(graph: fx.Graph, eagerly_saved: Container[str]) -> None:
    """A stored result, as a norm's ReLU is, comes again from what the gradient reads anyway.

    The cut counts only what is saved, and would have one kernel read both tensors.
    """
    readers = [node for node in graph.nodes if _is_backward(node) and _is_pointwise(node)]
    read = {_before_casts(source) for node in readers for source in tensor_inputs(node)}
    updated, parameters = aliases_of(updated_inputs(graph)), _inputs_with_gradients(graph)

    def stays(operand: fx.Node) -> bool:
        """The caller may overwrite an input that eager does not save, but hardly a parameter."""
        base = viewed(operand)
        is_kept = base.op != "placeholder" or base.name in eagerly_saved or base in parameters
        return is_kept and operand not in updated

    copies: dict[fx.Node, fx.Node] = {}
    for reader in readers:
        for source in tensor_inputs(reader):
            steps = _cheap_steps(source, read) if _is_stored_by_forward(viewed(source)) else []
            operands = {each for step in steps for each in tensor_inputs(step)}.difference(steps)
            if not steps or not all(map(stays, operands)):
                continue
            for step in (step for step in steps if step not in copies):
                with graph.inserting_before(reader):
                    copies[step] = graph.node_copy(step, lambda node: copies.get(node, node))
                copies[step].meta["partitioner_tag"] = "must_be_in_backward"
            reader.replace_input_with(source, copies[source])


def _cheap_steps(result: fx.Node, read: Container[fx.Node]) -> list[fx.Node]:
    """The chain to it from a tensor that is `read` and no wider. Empty if there is none."""
    steps, node, stored = list[fx.Node](), result, viewed(result)
    while node is stored or node not in read:
        is_cheap = (node.target in _CHEAP or is_view(node)) and objection(node) is None
        if not is_cheap or "recompute" in node.meta or len(steps) == _MOST_CHEAP_STEPS:
            return []
        if any(free_unbacked_symbols(fake(source)) for source in tensor_inputs(node)):
            return []
        large = [s for s in tensor_inputs(node) if _WIDE_BROADCAST * elements(s) > elements(node)]
        if len(large) != 1 or elements(large[0]) != elements(node):
            return []
        steps.insert(0, node)
        node = large[0]
    return steps if fake(node).itemsize <= fake(stored).itemsize else []


def _inputs_with_gradients(graph: fx.Graph) -> set[fx.Node]:
    output = graph.output_node()
    results = zip(output.args[0], output.meta.get("desc") or (), strict=False)
    given = [each.grad_of for node, each in results if node and isinstance(each, GradAOTOutput)]
    return {node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in given}


def _is_stored_by_forward(node: fx.Node) -> bool:
    if node.target not in _CHEAP or _is_backward(node):
        return False
    users = (user for alias in aliases_of([node]) for user in alias.users)
    return any(objection(user) and not is_size_query(user) for user in users)


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and objection(node) is None


def _before_casts(node: fx.Node) -> fx.Node:
    while node.target in _CASTS or is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_row(operand: Any) -> bool:
    """Whether it is a vector, viewed so that it broadcasts."""
    is_view = isinstance(operand, fx.Node) and operand.target is aten.view.default
    return is_view and operand.args[0].meta["val"].dim() == 1
