"""Keeps the memory that a graph's steps hold within that of eager, at the sizes that were traced.

The partitioner is greedy for fusion: it computes a value as late as it can, or as early as it can
share a read. Only if that costs memory is it asked again, under the constraints found here.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import fx

from mlirfuse.frontend.importer.rules.table import PRODUCTS
from mlirfuse.frontend.partition.buffers import Buffers, held_bytes
from mlirfuse.frontend.partition.cuts import pieces_that_fit
from mlirfuse.frontend.partition.donation import donations
from mlirfuse.frontend.partition.partitioner import Constraints, Partitioner, Region, tensor_inputs
from mlirfuse.frontend.partition.support import is_size_query

# A remedy changes the regions, which can call for another. Each round partitions the graph anew.
MOST_ROUNDS = 3


def lean_steps(
    partitioner: Partitioner,
    allocates: Callable[[Region], int],
    *,
    is_backward: bool,
    donates: bool,
) -> Iterator[fx.Node | Region]:
    """`allocates` gives the most bytes that a region's own buffers take, once it is fused."""
    buffers = Buffers(partitioner, frees_inputs=is_backward)
    budget = buffers.budget(partitioner.nodes)
    timeline = functools.partial(_Timeline, partitioner, buffers, budget)
    best = timeline(Constraints())
    for remedy in (_Timeline.with_less_early, _Timeline.with_less_late) * MOST_ROUNDS:
        if best.excess and (constraints := remedy(best)) != best.constraints:
            best = min(best, timeline(constraints), key=lambda line: line.excess)
    for time, step in enumerate(best.steps):
        if isinstance(step, Region):
            room = budget - best.held[time] + buffers.bytes_of(step.outputs)
            region = replace(step, donated=best.donated[time] if donates else ())
            dying = {o for o in (buffers.owner[n] for n in step.inputs) if best.last[o] == time}
            yield from pieces_that_fit(region, room, dying, buffers, allocates)
        else:
            yield step


class _Timeline:
    """The steps under some constraints. `excess` sums what each step holds beyond the budget."""

    def __init__(
        self, partitioner: Partitioner, buffers: Buffers, budget: int, constraints: Constraints
    ) -> None:
        self.buffers, self.budget, self.constraints = buffers, budget, constraints
        self.steps, self.position = list(partitioner.steps(constraints)), partitioner.position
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
        self.held = held_bytes(spans, len(self.steps))
        self.donated = donations(partitioner, self.steps, is_backward=buffers.frees_inputs)
        self.likely = list(self.held)  # if each result overwrites a donated input of its size
        for time, step in enumerate(self.steps):
            if isinstance(step, Region):
                old = Counter(buffers.size[step.inputs[n]] for n in self.donated[time])
                new = Counter(buffers.size[node] for node in step.outputs)
                self.likely[time] -= sum((old & new).elements())
        self.excess = sum(max(0, held - budget) for held in self.likely)

    def _crowded_calls(self) -> Iterator[tuple[int, int, int]]:
        """The time and position of each call, and the most bytes until the next one.

        A product of ours counts as a call, since it too ends the region before it.
        """
        calls: dict[int, int] = {}
        for time, step in enumerate(self.steps):
            if not isinstance(step, Region):
                calls[time] = self.position[step]
            elif products := [node for node in step.nodes if node.target in PRODUCTS]:
                calls[time] = self.position[products[-1]]
        for time, following in itertools.pairwise([*calls, len(self.steps)]):
            if (most := max(self.likely[time:following])) > self.budget:
                yield time, calls[time], most

    def _live(self, time: int) -> list[fx.Node]:
        return [n for n, first in self.first.items() if first < time <= self.last.get(n, first)]

    def with_less_early(self) -> Constraints:
        """Leave in their place the values that wait in memory for their turn."""
        deferred = set(self.constraints.deferred)
        for time, position, held in self._crowded_calls():
            early = [node for node in self._live(time) if self.position[node] > position]
            held -= self.buffers.bytes_of(deferred.intersection(early))
            for node in sorted(
                set(early) - deferred, key=lambda n: (-self.buffers.size[n], -self.position[n])
            ):
                if held > self.budget:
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
                if node not in freed
                and readers[node]
                and self.position[readers[node][-1]] < position
            ]
            for sources, values in self._awaited(dead, time, position, added):
                if self.buffers.bytes_of(values) < self.buffers.bytes_of(sources):
                    added |= values
                    freed |= sources
        return replace(self.constraints, stored=frozenset(stored | added))

    def _awaited(
        self, dead: Sequence[fx.Node], time: int, position: int, stored: set[fx.Node]
    ) -> list[tuple[set[fx.Node], set[fx.Node]]]:
        """Groups of the buffers, each with their results that eager holds at the position."""
        groups: list[tuple[set[fx.Node], set[fx.Node]]] = []
        for source in dead:
            sources, values, stack, seen = {source}, set(), [source], set[fx.Node]()
            while stack:
                for node in set(self.buffers.readers[stack.pop()]) - seen - stored:
                    seen.add(node)
                    if self.first.get(node, time) >= time and self.position[node] < position:
                        stack.append(node)
                        later = [
                            r for r in self.buffers.readers[node] if self.position[r] >= position
                        ]
                        values.update([node] * bool(later))
            for group in [group for group in groups if group[1] & values]:
                groups.remove(group)
                sources, values = sources | group[0], values | group[1]
            groups.append((sources, values))
        return groups
