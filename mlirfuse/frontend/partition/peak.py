"""Keeps the memory that a graph's steps hold within that of eager, at the sizes that were traced.

The partitioner is greedy for fusion: it computes a value as late as it can, or as early as it can
share a read. Only if that costs memory is it asked again, under the constraints found here.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import fx

from mlirfuse.frontend.partition.partitioner import (
    Constraints,
    Partitioner,
    Region,
    elements,
    tensor_inputs,
)
from mlirfuse.frontend.partition.support import is_size_query, mutates, pinned, tensors_in
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.passes.fusion.peak import allowed_bytes
from mlirfuse.torch_private import has_free_symbols

# A remedy changes the regions, which can call for another. Each round partitions the graph anew.
MOST_ROUNDS = 3

Step = fx.Node | Region


def lean_steps(partitioner: Partitioner, *, frees_inputs: bool) -> list[Step]:
    """`frees_inputs` says that the graph holds the last reference to its arguments."""
    buffers = _Buffers(partitioner, frees_inputs=frees_inputs)
    best = _Timeline(buffers, Constraints())
    for _ in range(MOST_ROUNDS):
        start = best
        for remedy in (_Timeline.with_less_early, _Timeline.with_less_late, _Timeline.with_cuts):
            if best.excess and (constraints := remedy(best)) != best.constraints:
                best = min(best, _Timeline(buffers, constraints), key=lambda line: line.excess)
        if best is start:
            break
    return best.steps


def _eager_operator(node: fx.Node) -> object:
    """Equal for the nodes that one operator was decomposed into."""
    sources = [source.name for source in node.meta.get("from_node", ())]
    return node.meta.get("original_aten"), node.meta.get("seq_nr"), sources


def _held(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """The bytes at each time, from each buffer's first time, last time and size."""
    changes = [0] * (length + 1)
    for first, last, size in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


class _Buffers:
    """Each node's memory, and the `budget` that follows from running the nodes one by one."""

    def __init__(self, partitioner: Partitioner, *, frees_inputs: bool) -> None:
        self.partitioner, position = partitioner, partitioner.position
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
            is_counted = node.op == "call_function" or (frees_inputs and node.op == "placeholder")
            if is_counted and not is_alias and hasattr(value, "itemsize") and not value.is_nested:
                self.size[node] = elements(node) * value.itemsize
        spans = [
            (position[node], position[(self.readers[node] or [node])[-1]], size)
            for node, size in self.size.items()
            if self._exists_in_eager(node)
        ]
        is_static = not has_free_symbols([t.numel() for n in self.size for t in tensors_in(n.meta["val"])])
        self.budget = allowed_bytes(max(_held(spans, len(position))), is_static=is_static)

    def _exists_in_eager(self, node: fx.Node) -> bool:
        own = _eager_operator(node)
        return node not in self.partitioner.waits_for or any(
            reader not in self.partitioner.waits_for or _eager_operator(reader) != own
            for reader in self.readers[node]
        )

    def bytes_of(self, nodes: Iterable[fx.Node]) -> int:
        return sum(self.size[node] for node in nodes)


class _Timeline:
    """The steps under some constraints. `excess` sums what each step holds beyond the budget."""

    def __init__(self, buffers: _Buffers, constraints: Constraints) -> None:
        self.buffers, self.constraints, self.position = buffers, constraints, buffers.partitioner.position
        self.steps = list(buffers.partitioner.steps(constraints))
        self.first: dict[fx.Node, int] = {}
        self.last: dict[fx.Node, int] = {}
        for time, step in enumerate(self.steps):
            if isinstance(step, Region):
                made, read = step.outputs, step.inputs
            else:
                is_part = step.target is operator.getitem and step.args[0] in self.first
                self.first[step] = self.first[step.args[0]] if is_part else time
                made, read = (step,), () if is_size_query(step) else tuple(tensor_inputs(step))
            self.first |= {node: time for node in made if node not in self.first}
            self.last.update((buffers.owner[node], time) for node in (*made, *read))
        spans = ((time, self.last.get(n, time), buffers.size[n]) for n, time in self.first.items())
        self.held = _held(spans, len(self.steps))
        for time, step in enumerate(self.steps):
            if isinstance(step, Region):
                self.held[time] -= self._reused(step, time)
        self.excess = sum(max(0, held - buffers.budget) for held in self.held)

    def _reused(self, region: Region, time: int) -> int:
        """A result may overwrite a dying input of its type and size."""
        def layouts(nodes: Iterable[fx.Node]) -> dict[str, list[int]]:
            found = defaultdict(list)
            for node in nodes:
                value = node.meta["val"]
                found[str((value.dtype, value.numel()))].append(self.buffers.size[node])
            return found

        dying = layouts(n for n in region.inputs if self.last.get(n) == time)
        return sum(sum(dying[key][: len(sizes)]) for key, sizes in layouts(region.outputs).items())

    def _crowded_calls(self) -> Iterator[tuple[int, int, int]]:
        """The time and position of each ATen call, and the most bytes until the next one."""
        calls = [time for time, step in enumerate(self.steps) if not isinstance(step, Region)]
        for time, following in itertools.pairwise([*calls, len(self.steps)]):
            if (most := max(self.held[time:following])) > self.buffers.budget:
                yield time, self.position[self.steps[time]], most

    def _live(self, time: int) -> list[fx.Node]:
        return [n for n, first in self.first.items() if first < time <= self.last.get(n, first)]

    def with_less_early(self) -> Constraints:
        """Leave in their place the values that wait in memory for their turn."""
        deferred = set(self.constraints.deferred)
        for time, position, held in self._crowded_calls():
            early = [node for node in self._live(time) if self.position[node] > position]
            held -= self.buffers.bytes_of(deferred.intersection(early))
            for node in sorted(set(early) - deferred, key=lambda n: (-self.buffers.size[n], -self.position[n])):
                if held > self.buffers.budget:
                    deferred.add(node)
                    held -= self.buffers.size[node]
        return replace(self.constraints, deferred=frozenset(deferred))

    def with_less_late(self) -> Constraints:
        """Store a value if that frees the larger ones from which it would be computed later."""
        stored, freed = set(self.constraints.stored), set[fx.Node]()
        added: set[fx.Node] = set()
        for time, position, _ in self._crowded_calls():
            readers = self.buffers.readers
            dead = [
                node
                for node in (*self._live(time), *added)
                if node not in freed and readers[node] and self.position[readers[node][-1]] < position
            ]
            for sources, values in self._awaited(dead, time, position, added):
                if self.buffers.bytes_of(values) < self.buffers.bytes_of(sources):
                    added |= values
                    freed |= sources
        return replace(self.constraints, stored=frozenset(stored | added))

    def _awaited(
        self, dead: Sequence[fx.Node], time: int, position: int, stored: set[fx.Node]
    ) -> list[tuple[set[fx.Node], set[fx.Node]]]:
        """Groups of the buffers, each with the values of theirs that eager holds at the position."""
        groups: list[tuple[set[fx.Node], set[fx.Node]]] = []
        for source in dead:
            sources, values, stack, seen = {source}, set(), [source], set()
            while stack:
                for node in set(self.buffers.readers[stack.pop()]) - seen - stored:
                    seen.add(node)
                    if self.first.get(node, time) >= time and self.position[node] < position:
                        stack.append(node)
                        later = [r for r in self.buffers.readers[node] if self.position[r] >= position]
                        values.update([node] * bool(later))
            for group in [group for group in groups if group[1] & values]:
                groups.remove(group)
                sources, values = sources | group[0], values | group[1]
            groups.append((sources, values))
        return groups

    def with_cuts(self) -> Constraints:
        """A region holds all of its inputs to its end, so end it where it has finished with some."""
        cuts, size = set(self.constraints.cuts), self.buffers.size
        for time, region in enumerate(self.steps):
            if not isinstance(region, Region) or self.held[time] <= self.buffers.budget:
                continue
            dying = {o for o in map(self.buffers.owner.get, region.inputs) if o and self.last[o] == time}
            last_read = _last_reads(region, dying, self.buffers.owner)
            held = self.held[time] + self._reused(region, time) - self.buffers.bytes_of(region.outputs)
            for previous, output in itertools.pairwise(region.outputs):
                held += size[previous]
                done = {node for node in dying if last_read[node] <= previous}
                if done and held + size[output] > self.buffers.budget:
                    cuts.add(previous)
                    held, dying = held - self.buffers.bytes_of(done), dying - done
        return replace(self.constraints, cuts=frozenset(cuts))


def _last_reads(
    region: Region, buffers: set[fx.Node], owner: Mapping[fx.Node, fx.Node]
) -> dict[fx.Node, fx.Node]:
    return {owner[s]: n for n in region.nodes for s in tensor_inputs(n) if owner[s] in buffers}
