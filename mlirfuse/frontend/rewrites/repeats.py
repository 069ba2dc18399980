"""Computes once the small values that an inference graph repeats, such as each layer's mask."""

from torch import fx

from mlirfuse.frontend.partition.buffers import NEGLIGIBLE_BYTES
from mlirfuse.frontend.partition.partitioner import elements
from mlirfuse.frontend.partition.support import mutates, objection, tensors_in
from mlirfuse.frontend.rewrites.aliases import is_view, may_leave_graph


def drop_small_repeats(graph: fx.Graph) -> None:
    """Each costs a launch. A large one is cheaper to compute again than to hold."""
    first: dict[object, fx.Node] = {}
    for node in graph.nodes:
        if mutates(node):
            first.clear()
        elif node.op == "call_function":
            known = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if known is node or objection(node) or may_leave_graph(node) or may_leave_graph(known):
                continue
            size = elements(node) * tensors_in(node.meta["val"])[0].itemsize
            if is_view(node) or size <= NEGLIGIBLE_BYTES:
                node.replace_all_uses_with(known)
                graph.erase_node(node)
