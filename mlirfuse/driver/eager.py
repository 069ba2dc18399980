"""Runs a region's nodes one by one, through ATen."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from mlirfuse.frontend.importer.symbols import evaluator, sympy_of
from mlirfuse.frontend.partition.partitioner import Region
from mlirfuse.frontend.partition.support import is_number, is_update


def eager_runner(
    region: Region, sizes: Sequence[sympy.Symbol], numbers: Sequence[fx.Node], *, wide: bool = False
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function with the signature of the compiled region: sizes, inputs, then `numbers`.

    With `wide`, float64 replaces every floating-point type that a node names.
    """

    def run(*arguments: Any) -> tuple[torch.Tensor, ...]:
        given = arguments[len(sizes) :]
        values = dict(zip(region.inputs, given, strict=False))
        by_value = {
            sympy_of(n.meta["val"]): v
            for n, v in zip(numbers, given[len(region.inputs) :], strict=True)
        }

        def value_of(node: fx.Node) -> Any:
            if not is_number(node):
                return values[node]
            number = sympy_of(node.meta["val"])
            return (
                by_value[number]
                if number in by_value
                else evaluator([number], sizes)(*arguments[: len(sizes)])[0]
            )

        def as_traced(result: torch.Tensor, node: fx.Node) -> torch.Tensor:
            """Whoever takes a view of the result counts on its strides."""
            traced = list(map(sympy_of, node.meta["val"].stride()))
            if not all(stride.free_symbols <= set(sizes) for stride in traced):
                return result
            strides = tuple(evaluator(traced, sizes)(*arguments[: len(sizes)]))
            if result.stride() == strides:
                return result
            return result.new_empty_strided(result.shape, strides).copy_(result)

        for node in sorted(region.nodes, key=is_update):  # updates come after all reads
            positional, keywords = fx.node.map_arg((node.args, node.kwargs), value_of)
            if wide:
                positional, keywords = fx.node.map_aggregate((positional, keywords), _wide)
            values[node] = node.target(*positional, **keywords)
        return tuple(as_traced(values[node], node) for node in region.outputs)

    return run


def _wide(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value
