"""Writes a region's nodes as calls of ATen, for the arguments that its kernels cannot take."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from mlirfuse.frontend.importer.symbols import evaluator, sympy_of
from mlirfuse.frontend.partition.partitioner import Region
from mlirfuse.frontend.partition.support import is_number, is_update
from mlirfuse.runtime.eager_graph import EagerGraph, EagerGraphBuilder, Slot, with_strides


def eager_region(
    region: Region, sizes: Sequence[sympy.Symbol], numbers: Sequence[fx.Node], *, wide: bool = False
) -> EagerGraph:
    """It has the signature of the compiled region: sizes, inputs, then `numbers`.

    With `wide`, float64 replaces every floating-point type that a node names.
    """
    graph = EagerGraphBuilder(len(sizes) + len(region.inputs) + len(numbers))
    given_sizes, given = graph.arguments[: len(sizes)], graph.arguments[len(sizes) :]
    values = dict(zip(region.inputs, given, strict=False))
    by_value = zip(numbers, given[len(region.inputs) :], strict=True)
    known = {sympy_of(node.meta["val"]): slot for node, slot in by_value}

    def value_of(node: fx.Node) -> Slot:
        if not is_number(node):
            return values[node]
        if (number := sympy_of(node.meta["val"])) not in known:
            computed = graph.call(evaluator([number], sizes), *given_sizes)
            known[number] = graph.call(operator.getitem, computed, 0)
        return known[number]

    def as_traced(node: fx.Node) -> Slot:
        """Whoever takes a view of the result counts on its strides."""
        strides = node.meta["val"].stride()
        if not all(type(stride) is int for stride in strides):
            traced = list(map(sympy_of, strides))
            if not all(stride.free_symbols <= set(sizes) for stride in traced):
                return values[node]
            strides = graph.call(evaluator(traced, sizes), *given_sizes)
        return graph.call(with_strides, values[node], strides)

    for node in sorted(region.nodes, key=is_update):  # updates come after all reads
        positional, keywords = fx.node.map_arg((node.args, node.kwargs), value_of)
        if wide:
            positional, keywords = fx.node.map_aggregate((positional, keywords), _wide)
        values[node] = graph.call(node.target, *positional, **keywords)
    return graph.finish(tuple(map(as_traced, region.outputs)))


def _wide(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value
