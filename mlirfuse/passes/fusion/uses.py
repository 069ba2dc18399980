"""How each tensor of a program is read, at the hinted sizes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from mlirfuse.ir.views.program import Definition, Input, Program, Scatter, TensorReduction, View
from mlirfuse.passes.fusion.cones import is_free
from mlirfuse.sizes import Kind

# A gather of fewer neighbouring elements waits for memory at each slice.
SHORTEST_SLICE = 32
BEYOND_CACHES = 1 << 22  # elements


def _pads(tensor: Definition) -> bool:
    return isinstance(tensor, View) and bool(tensor.guards)


class Uses:
    """What reads a view or a widening cast counts as reading its operand."""

    def __init__(self, program: Program, tensors: Sequence[Definition]) -> None:
        self.elements = {t: math.prod(n.evaluate(program.hints) for n in t.shape) for t in tensors}
        self.readers: Counter[Definition] = Counter()
        self.broadcast: dict[Definition, int] = {}  # to the most elements that it is spread over
        self.gathered: dict[Definition, set[int]] = defaultdict(set)  # along which dimensions
        self.picked: Counter[Definition] = Counter()  # elements gathered in short, far slices
        self.viewed: Counter[Definition] = Counter()  # at how many places views read it
        self.reach: Counter[Definition] = Counter()  # the most elements of what depends on it
        self.tapped: set[Definition] = set()  # padded, and then read at several places
        self._paddings_of_taps: set[Definition] = set()
        self.reduced_again: set[Definition] = set()
        self._from_memory: set[Definition] = set()
        for tensor in tensors:
            if isinstance(tensor, Input) or not self._from_memory.isdisjoint(tensor.operands):
                self._from_memory.add(tensor)
        for tensor in reversed(tensors):
            if isinstance(tensor, TensorReduction) or tensor in self.reduced_again:
                self.reduced_again.update(tensor.operands)
            for operand in set(tensor.operands):
                self._note(tensor, operand)
            if isinstance(tensor, View) and len(tensor.operands) > 1:
                by_data = (d for d, i in enumerate(tensor.indices) if i.of_kind(Kind.INDIRECT))
                self._note_gather(tensor, set(by_data), program.hints)

    def _note_gather(self, gather: View, by_data: set[int], hints: Sequence[int]) -> None:
        source = gather.operands[0]
        self.gathered[source].update(by_data)
        if not by_data or self._from_memory.isdisjoint(gather.operands[1:]):
            return  # a computed index mostly counts up
        extents = [extent.evaluate(hints) for extent in source.shape]
        is_short = math.prod(extents[max(by_data) + 1 :]) < SHORTEST_SLICE
        if is_short and math.prod(extents[min(by_data) :]) >= BEYOND_CACHES:
            self.picked[source] += min(self.elements[gather], self.elements[source])

    def _note(self, reader: Definition, operand: Definition) -> None:
        free, own, read = is_free(reader), self.elements[reader], self.elements[operand]
        self.reach[operand] = max(self.reach[operand], self.reach[reader], own)
        self.readers[operand] += max(1, self.readers[reader]) if free else 1
        if free:
            self.picked[operand] += self.picked[reader] if own == read else 0
            self.viewed[operand] += max(isinstance(reader, View), self.viewed[reader])
        if _pads(operand) and self.viewed[reader] > 1:
            self._paddings_of_taps.add(operand)
        if reader in self._paddings_of_taps or (free and reader in self.tapped):
            self.tapped.add(operand)
        grows = read < own and not isinstance(reader, Scatter)
        if _pads(reader):  # which by itself repeats nothing
            grows = 2 * read <= own
        if grows or (free and reader in self.broadcast):
            spreads = (self.broadcast.get(tensor, 0) for tensor in (reader, operand))
            self.broadcast[operand] = max(own, *spreads)
