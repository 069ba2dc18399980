"""Which nodes of a graph share memory, and what that asks of the graph's results."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from mlirfuse import torch_private
from mlirfuse.frontend.partition.support import is_opaque, is_update, mutates, tensors_in
from mlirfuse.torch_private import InputMutationAOTOutput, OpOverload


def is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    target = getattr(source, "target", None)
    return target is torch.ops.aten._unsafe_view.default or getattr(target, "is_view", False)


def viewed(node: fx.Node) -> fx.Node:
    """The node at the start of a chain of views."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def may_alias(node: fx.Node) -> bool:
    """Whether its result might share memory with its operands."""
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return True
    return "unsafe" in str(target) or any(r.alias_info for r in target._schema.returns)


def shares_memory(node: fx.Node, source: fx.Node, *, trusts_custom: bool = False) -> bool:
    """Whether a result of `node` might be memory of its operand `source`."""
    results = tensors_in(node.meta.get("val"))
    if node.target is operator.getitem or is_view(node) or (is_opaque(node) and not trusts_custom):
        return bool(results)
    operands = tensors_in(source.meta.get("val"))
    return any(
        torch_private._is_alias_of(result, operand) for result in results for operand in operands
    )


def aliases_of(nodes: Iterable[fx.Node], *, trusts_custom: bool = False) -> set[fx.Node]:
    """The nodes, and all that might view them. A custom operator may break its schema's promise."""
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [u for u in node.users if shares_memory(u, node, trusts_custom=trusts_custom)]
    return found


def _whole_tensor(description: Any) -> Any:
    """AOTAutograd describes the parts of a tensor subclass by way of the whole."""
    while type(description).__name__.startswith("SubclassGetAttr"):
        description = description.base
    return description


def updated_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Those that the graph writes, and those that AOTAutograd writes with the graph's results."""
    results = map(_whole_tensor, graph.output_node().meta.get("desc") or ())
    written_after = {r.mutated_input for r in results if isinstance(r, InputMutationAOTOutput)}
    return {
        node
        for node in graph.find_nodes(op="placeholder")
        if _whole_tensor(node.meta.get("desc")) in written_after
        or any(mutates(user) and user.args[0] is node for user in node.users)
    }


def may_leave_graph(node: fx.Node) -> bool:
    """Whether the graph might return the node's memory, or save it for the backward pass."""
    stack, seen = [node], set()
    while stack:
        for user in filter(may_alias, stack.pop().users):
            if user.op == "output":
                return True
            if user not in seen:
                seen.add(user)
                stack.append(user)
    return False


def view_updated_inputs(graph: fx.Graph) -> None:
    """Make a result that views an updated input a view of that input, and not of its new value.

    With dynamic shapes, AOTAutograd rebuilds such a result on the input from the strides that the
    graph returns. Those of the new value are wrong for an input with gaps in it.
    """
    output = graph.output_node()
    updated = {
        node.args[1]: node.args[0]
        for node in filter(is_update, graph.nodes)
        if getattr(node.args[0], "op", None) == "placeholder"
    }
    for result in output.all_input_nodes if updated else ():
        chain, base = [], result
        while is_view(base) and base not in updated:
            chain.append(base)
            base = base.all_input_nodes[0]
        if base not in updated:
            continue
        view = updated[base]
        with graph.inserting_before(output):
            for link in reversed(chain):
                copy = graph.node_copy(link)
                copy.update_arg(0, view)
                view = copy
        output.replace_input_with(result, view)
