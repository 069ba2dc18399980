"""Finds the graphs from Dynamo whose meaning AOTAutograd's tracing would change."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from mlirfuse import torch_private
from mlirfuse.frontend.partition.support import tensors_in
from mlirfuse.torch_private import (
    OpOverload,
    OpOverloadPacket,
    guard_or_false,
    is_non_overlapping_and_dense_or_false,
)


def tracing_objection(module: fx.GraphModule, example_inputs: Sequence[Any]) -> str | None:
    """Why the graph has to run eagerly; None if it can be traced."""
    # Dynamo's guards tell one from other tensors, so no other graph meets one.
    if any(isinstance(x, torch.Tensor) and x._is_zerotensor() for x in example_inputs):
        return "an argument is a ZeroTensor, which has no memory"
    positions = inputs_written_through_views(module)
    viewed = [x for position, x in enumerate(example_inputs) if position in positions]
    if any(x.storage_offset() or not is_non_overlapping_and_dense_or_false(x) for x in viewed):
        return "a custom operator updates a view of an input that is a part of a larger tensor"
    for node in module.graph.nodes:
        name = _function_name(node)
        if name in ("set_", "shallow_copy_data_"):  # `x.data = y` is either, by torch's release
            return "it moves a tensor to other memory"
        if name == "as_strided" and _strays_from_an_updated_input(node):
            return "`as_strided` may reach the memory around an input that it updates"
        if name.startswith("_foreach_") and name.endswith("_") and _reads_its_own_update(node):
            return f"`{name}` meets a tensor that it has already updated"
    return None


def objection_behind(error: RuntimeError) -> str | None:
    """Why the graph has to run eagerly, if tracing refused what eager takes."""
    # AOTAutograd writes the whole input, where the user may have written one row of it.
    if re.search("refers to a single memory location|has internal overlap", str(error)):
        return "it updates a tensor that overlaps itself"
    if "mutation on a view chain" in str(error):
        return "it updates an `as_strided` view of a view"
    if "must have a last dimension with stride 1" in str(error):
        return "it updates a real view of complex numbers in another layout"
    return None


def inputs_written_through_views(module: fx.GraphModule) -> list[int]:
    """By custom operators. Tracing places such a view by its offset from the start of memory."""
    inputs = list(map(_example, module.graph.find_nodes(op="placeholder")))
    written = (source for node in module.graph.nodes for source in _written_by_custom(node))
    operands = tensors_in(list(map(_example, written)))
    return [
        position
        for position, given in enumerate(inputs)
        if isinstance(given, torch.Tensor)
        and any(x is not given and torch_private._is_alias_of(given, x) for x in operands)
    ]


def _schemas(node: fx.Node) -> list[Any]:
    if isinstance(node.target, OpOverload):
        return [node.target._schema]
    return list(node.target._schemas.values()) if isinstance(node.target, OpOverloadPacket) else []


def _written_by_custom(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    for schema in (each for each in _schemas(node) if not each.name.startswith("aten::")):
        given = dict(zip((p.name for p in schema.arguments), node.args, strict=False)) | node.kwargs
        written = (p for p in schema.arguments if p.alias_info and p.alias_info.is_write)
        fx.node.map_arg([given.get(parameter.name) for parameter in written], found.append)
    return found


def _function_name(node: fx.Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _strays_from_an_updated_input(node: fx.Node) -> bool:
    """Tracing keeps an input's new value in memory of its own, with no gaps and no offset."""
    view = _example(node)
    has_offset = len(node.args) > 3 or node.kwargs.get("storage_offset") is not None
    for given in tensors_in(list(map(_example, node.graph.find_nodes(op="placeholder")))):
        if torch_private._is_alias_of(given, view) and (given.is_inference() or given._version):
            steps = zip(view.shape, view.stride(), strict=True)
            last = view.storage_offset() + sum((size - 1) * stride for size, stride in steps)
            is_inside = guard_or_false(last < given.storage_offset() + given.numel())
            if has_offset or not is_inside or not is_non_overlapping_and_dense_or_false(given):
                return True
    return False


def _reads_its_own_update(node: fx.Node) -> bool:
    """Eager goes through the lists in order, and tracing computes all from the old values."""
    lists = [a for a in node.args if isinstance(a, (list, tuple))]
    updated: set[fx.Node] = set()
    for operands in zip(*lists, strict=False):
        if not updated.isdisjoint(operands):
            return True
        updated.add(operands[0])
    return False
