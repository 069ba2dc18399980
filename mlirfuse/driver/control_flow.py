"""Compiles the bodies of branches, loops and repeated regions, each as a graph of its own.

Torch's own operators still choose the branch and run the loop, so those behave as in eager.
"""

import copy
import operator
from collections.abc import Callable, Hashable

from torch import fx

from mlirfuse.frontend.partition.support import tensors_in
from mlirfuse.runtime.program import Body, Program
from mlirfuse.torch_private import OperatorBase

_OPERATORS = {
    "cond",
    "invoke_subgraph",
    "map_impl",
    "scan",
    "while_loop",
    "while_loop_stack_output",
}


def is_control_flow(node: fx.Node) -> bool:
    """Also inside the wrappers that give it a token, or let it update its operands."""
    callees = (node.target, *node.args[:2])
    return any(isinstance(op, OperatorBase) and op.name() in _OPERATORS for op in callees)


class Bodies:
    """Those of one graph. Equal ones compile once. `compile_graph` also takes a body's name."""

    def __init__(
        self, owner: fx.GraphModule, compile_graph: Callable[[fx.GraphModule, str], Program]
    ) -> None:
        self.owner, self.compile_graph, self._compiled = (
            owner,
            compile_graph,
            dict[Hashable, Body](),
        )

    def outlined(self, module: fx.GraphModule) -> Program:
        """The work on one tensor of a list."""
        if module not in self._compiled:
            program = self.compile_graph(module, f"list_{len(self._compiled)}")
            self._compiled[module] = Body(program, gives_one=False)
        return self._compiled[module].program

    def named_by(self, node: fx.Node) -> Body | None:
        if node.op != "get_attr" or not all(map(is_control_flow, node.users)):
            return None
        module = operator.attrgetter(node.target)(self.owner)
        if not isinstance(module, fx.GraphModule):
            return None
        if (key := _structure(module)) not in self._compiled:
            graph = copy.deepcopy(module.graph)
            (results,) = (output := graph.output_node()).args
            is_single = not isinstance(results, (list, tuple))
            output.args = ((results,) if is_single else results,)
            program = self.compile_graph(fx.GraphModule(module, graph), node.target)
            self._compiled[key] = Body(program, gives_one=is_single)
        return self._compiled[key]


def _structure(module: fx.GraphModule) -> Hashable:
    if module.graph.find_nodes(op="get_attr"):  # the text doesn't say what an attribute holds
        return module
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return str(module.graph), str(values), str([t.stride() for t in tensors_in(values)])
