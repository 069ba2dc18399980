"""Merges the equal calls of a joint graph, so that the cut saves each value once.

Torch's pass would merge some calls that give other values, and importing it takes half a second.
"""

from collections.abc import Hashable

import torch
from torch import fx

from mlirfuse.frontend.partition.support import mutates, tensors_in
from mlirfuse.frontend.rewrites.saved import is_late, is_random
from mlirfuse.torch_private import _has_storage, _storage_id


def merge_equal_calls(graph: fx.Graph) -> None:
    """Results stay apart, as the user may update one of them."""
    returned = {s for node in graph.output_node().all_input_nodes for s in _storages(node)}
    known: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if mutates(node):
            known.clear()
        elif _is_repeatable(node) and returned.isdisjoint(_storages(node)):
            # As text, 1 differs from 1.0 and True, and 0.0 from -0.0.
            first = known.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node and not node.meta.get("unbacked_bindings"):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_repeatable(node: fx.Node) -> bool:
    is_call = node.op == "call_function" and node.target is not torch.ops.aten.empty.memory_format
    return is_call and not is_random(node) and not is_late(node)


def _storages(node: fx.Node) -> list[int]:
    return [_storage_id(t) for t in tensors_in(node.meta.get("val")) if _has_storage(t)]
