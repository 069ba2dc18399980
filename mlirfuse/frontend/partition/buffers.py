"""The memory of a graph's nodes, and how much of it eager holds, at the sizes that were traced."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import fx

from mlirfuse.frontend.partition.partitioner import Partitioner, elements, tensor_inputs
from mlirfuse.frontend.partition.support import is_size_query, mutates, pinned
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.torch_private import has_free_symbols

# Half of the tenth that is promised, since eager's peak is only estimated.
GROWTH = 1.05
# Less than this isn't worth a launch. Dynamic sizes may grow, so they get no such allowance.
NEGLIGIBLE_BYTES = 1 << 18
# Dynamo's names for calls such as `x.relu_()` and `x += y`.
_IN_PLACE = re.compile(r"[a-z]_$|function i(add|sub|mul|truediv|pow|and|or)>")


def held_bytes(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """At each time, from each buffer's first time, last time and size."""
    changes = [0] * (length + 1)
    for first, last, size in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def _eager_operator(node: fx.Node) -> object:
    """Equal for the nodes that one of our rewrites added. Tracing gives each node its own copy."""
    sources = [source.name for source in node.meta.get("from_node", ())]
    return node.meta.get("original_aten"), node.meta.get("seq_nr"), sources


def _was_in_place(node: fx.Node) -> bool:
    return any(_IN_PLACE.search(str(source.target)) for source in node.meta.get("from_node", ()))


class Buffers:
    """A view's `owner` is the node whose memory it is. Only owners have a `size` and `readers`.

    `frees_inputs` says that the graph holds the last reference to its arguments.
    """

    def __init__(self, partitioner: Partitioner, *, frees_inputs: bool) -> None:
        self.fusible, self.slack = partitioner.waits_for, NEGLIGIBLE_BYTES
        self.frees_inputs = frees_inputs
        self.owner: dict[fx.Node, fx.Node] = {}
        self.size: dict[fx.Node, int] = defaultdict(int)
        self.readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # in the graph's order
        for node in partitioner.nodes:
            sources, value = tensor_inputs(node), node.meta.get("val")
            is_alias = sources and (is_view(node) or mutates(node) or node.target is pinned)
            self.owner[node] = self.owner[sources[0]] if is_alias else node
            if not is_view(node) and not is_size_query(node):
                for source in sources:
                    self.readers[self.owner[source]].append(node)
            is_ours = node.op == "call_function" or (frees_inputs and node.op == "placeholder")
            if is_ours and not is_alias and isinstance(value, torch.Tensor) and not value.is_nested:
                self.size[node] = elements(node) * value.itemsize
                self.slack *= not has_free_symbols(tuple(value.shape))

    def bytes_of(self, nodes: Iterable[fx.Node]) -> int:
        return sum(self.size[node] for node in nodes)

    def budget(
        self,
        nodes: Sequence[fx.Node],
        dying: Collection[fx.Node] = (),
        kept: Collection[fx.Node] = (),
    ) -> int:
        """What may be held while the nodes run, counting the `dying`, which exist at the start."""
        time, spans = {node: number for number, node in enumerate(nodes)}, []
        for node in (*dying, *filter(self._exists_in_eager, nodes)):
            reads = [time[reader] for reader in self.readers[node] if reader in time]
            first = time.get(node, 0)
            last = len(nodes) - 1 if node in kept else max(reads, default=first)
            sources = tensor_inputs(nodes[last])
            is_overwritten = (
                _was_in_place(nodes[last]) and sources and self.owner[sources[0]] is node
            )
            spans.append((first, last - bool(is_overwritten and last > first), self.size[node]))
        return int(GROWTH * max(held_bytes(spans, len(nodes)))) + self.slack

    def _exists_in_eager(self, node: fx.Node) -> bool:
        own = _eager_operator(node)
        return node not in self.fusible or any(
            reader not in self.fusible or _eager_operator(reader) != own
            for reader in self.readers[node]
        )
