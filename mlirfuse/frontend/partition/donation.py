"""Finds the tensors that a region may overwrite: those of the graph's own that it reads last."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import fx

from mlirfuse.frontend.partition.partitioner import (
    Partitioner,
    Region,
    elements,
    tensor_inputs,
)
from mlirfuse.frontend.partition.support import is_size_query
from mlirfuse.frontend.rewrites.aliases import may_leave_graph
from mlirfuse.frontend.rewrites.saved import PRIVATE
from mlirfuse.torch_private import TracingContext

aten = torch.ops.aten

# A schema doesn't always own up to an alias, so only these are trusted to give new memory and to
# keep no hold on their operands.
_TRUSTED = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
}


def donated_arguments(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Saved tensors, if AOTAutograd sees to it that this backward pass is their only one."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    donated = set(getattr(metadata, "bw_donated_idxs", None) or ())
    arguments = (node for node in nodes if node.op == "placeholder")
    return {node for n, node in enumerate(arguments) if n in donated and node.meta.get(PRIVATE)}


def donations(
    partitioner: Partitioner, steps: Sequence[fx.Node | Region], *, is_backward: bool
) -> dict[int, tuple[int, ...]]:
    """For each region's number among the steps, the positions of its inputs that die there."""
    # These may lie in an argument, which no result may: a CUDA graph could not hand that out.
    borrowed = donated_arguments(partitioner.nodes) if is_backward else set()
    owned, last_use = set(borrowed), dict[fx.Node, int]()
    for number, step in enumerate(steps):
        if isinstance(step, Region):
            last_use.update(dict.fromkeys(map(partitioner.base_of, step.inputs), number))
            owned.update(step.outputs)
        elif step.target is operator.getitem and step.args[0] in owned:
            owned.add(step)
        elif step.target in _TRUSTED:
            last_use.update(dict.fromkeys(map(partitioner.base_of, tensor_inputs(step)), number))
            owned.add(step)
        elif not is_size_query(step):
            owned.difference_update(map(partitioner.base_of, tensor_inputs(step)))

    def dying(number: int, region: Region) -> tuple[int, ...]:
        uses = Counter(map(partitioner.base_of, region.inputs))
        free = {n for n in region.inputs if n in owned and last_use[n] == number and uses[n] == 1}
        if lent := free & borrowed:
            leaving = {elements(node) for node in region.outputs if may_leave_graph(node)}
            free -= {node for node in lent if elements(node) in leaving}
            sizes = set(map(elements, lent)) - leaving
            borrowed.update(node for node in region.outputs if elements(node) in sizes)
        return tuple(position for position, node in enumerate(region.inputs) if node in free)

    return {n: dying(n, step) for n, step in enumerate(steps) if isinstance(step, Region)}
