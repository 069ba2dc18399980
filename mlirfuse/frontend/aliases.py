"""Makes a result that views an updated input a view of that input, and not of its new value.

With dynamic shapes, AOTAutograd rebuilds such a result on the input from the strides that the graph
returns. Those of the new value are wrong for an input with gaps in it.
"""

import operator

from torch import fx

from mlirfuse.frontend.support import is_update


def _is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(getattr(source, "target", None), "is_view", False)


def view_updated_inputs(graph: fx.Graph) -> None:
    output = graph.output_node()
    updated = {
        node.args[1]: node.args[0]
        for node in filter(is_update, graph.nodes)
        if getattr(node.args[0], "op", None) == "placeholder"
    }
    for result in output.all_input_nodes if updated else ():
        chain, base = [], result
        while _is_view(base) and base not in updated:
            chain.append(base)
            base = base.all_input_nodes[0]
        if not chain or base not in updated:
            continue
        view = updated[base]
        with graph.inserting_before(output):
            for link in reversed(chain):
                copy = graph.node_copy(link)
                copy.update_arg(0, view)
                view = copy
        output.replace_input_with(result, view)
