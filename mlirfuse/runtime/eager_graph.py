"""A graph of calls as a plain value, which runs them one by one."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx


@dataclass(frozen=True)
class Slot:
    """Values are numbered: the arguments, then the steps."""

    number: int


@dataclass(frozen=True)
class Step:
    callee: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class EagerGraph:
    """Operands and `results` are nests of slots and constants."""

    steps: tuple[Step, ...]
    results: Any

    def __call__(self, *arguments: Any) -> Any:
        values = list(arguments)

        def value_of(operand: Any) -> Any:
            return values[operand.number] if type(operand) is Slot else operand

        for number, step in enumerate(self.steps):
            positional, keywords = _mapped((step.arguments, step.keywords), value_of)
            values.append(step.callee(*positional, **keywords))
            for dead in self._dying.get(number, ()):
                values[dead] = None
        return _mapped(self.results, value_of)

    @functools.cached_property
    def _dying(self) -> dict[int, list[int]]:
        """For each step, the values that nothing reads after it."""
        uses = [*((step.arguments, step.keywords) for step in self.steps), self.results]
        last = {slot.number: n for n, operands in enumerate(uses) for slot in _slots(operands)}
        dying: dict[int, list[int]] = {}
        for value, step in last.items():
            dying.setdefault(step, []).append(value)
        return dying


class EagerGraphBuilder:
    def __init__(self, argument_count: int) -> None:
        self.arguments = [Slot(number) for number in range(argument_count)]
        self._steps: list[Step] = []

    def call(self, callee: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Slot:
        self._steps.append(Step(callee, arguments, keywords))
        return Slot(len(self.arguments) + len(self._steps) - 1)

    def finish(self, results: Any) -> EagerGraph:
        return EagerGraph(tuple(self._steps), results)


def eager_graph_of(module: fx.GraphModule) -> EagerGraph:
    inputs = module.graph.find_nodes(op="placeholder")
    graph = EagerGraphBuilder(len(inputs))
    values: dict[fx.Node, Any] = dict(zip(inputs, graph.arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            values[node] = eager_graph_of(held) if isinstance(held, fx.GraphModule) else held
        elif node.op.startswith("call"):
            callee = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = graph.call(callee, *arguments, **keywords)
    return graph.finish(fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__))


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    if tensor.stride() == tuple(strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _mapped(nest: Any, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(nest, function)


def _slots(nest: Any) -> list[Slot]:
    leaves: list[Any] = []
    _mapped(nest, leaves.append)
    return [leaf for leaf in leaves if type(leaf) is Slot]
