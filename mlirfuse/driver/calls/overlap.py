"""Tells whether an argument that a graph updates shares memory with another, or with itself."""

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import has_free_symbols

_address = torch.Tensor.data_ptr
_nbytes = operator.attrgetter("nbytes")


class OverlapCheck:
    """`traced` has the fake value of each argument, and `updated` the positions that are written.

    Dynamo's guards fix the static sizes and strides, and keep a dense tensor dense. So a call
    mostly reads addresses and sorts them, and looks closer only where two address ranges meet.
    """

    def __init__(self, traced: Sequence[Any], updated: Collection[int]) -> None:
        static, dense, gapped = [], [], []
        for position, fake in enumerate(traced):
            if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
                continue
            if not has_free_symbols((*fake.shape, *fake.stride())):
                static.append(position)
            elif is_non_overlapping_and_dense_or_false(fake):
                dense.append(position)
            else:
                gapped.append(position)
        self._positions = static + dense + gapped
        self._static_spans = [_Layout.of(traced[position]).span() for position in static]
        self._dense, self._gapped = dense, gapped
        self._updated = {n for n, position in enumerate(self._positions) if position in updated}
        self._updated_gapped = [position for position in gapped if position in updated]
        self._always = any(_Layout.of(traced[n]).may_overlap() for n in static if n in updated)
        self._last_separate: object = None

    def __call__(self, arguments: Sequence[Any]) -> bool:
        at = arguments.__getitem__
        starts = list(map(_address, map(at, self._positions)))
        spans = self._static_spans
        if self._dense:
            spans = [*spans, *map(_nbytes, map(at, self._dense))]
        if self._gapped:
            spans = [*spans, *(_Layout.of(at(position)).span() for position in self._gapped)]
            if any(_Layout.of(at(position)).may_overlap() for position in self._updated_gapped):
                return True
        elif (starts, spans) == self._last_separate:
            return False
        ends = list(map(operator.add, starts, spans))
        ranges_meet = any(map(operator.gt, sorted(ends), sorted(starts)[1:]))
        if self._always or (ranges_meet and self._shares_an_update(arguments, starts, ends)):
            return True
        self._last_separate = starts, spans
        return False

    def _shares_an_update(
        self, arguments: Sequence[Any], starts: list[int], ends: list[int]
    ) -> bool:
        for cluster in _clusters(starts, ends):
            if len(cluster) > 1 and not self._updated.isdisjoint(cluster):
                layouts = tuple(
                    _Layout.of(arguments[self._positions[n]], starts[n] - starts[cluster[0]])
                    for n in cluster
                )
                if _collide(layouts, tuple(n in self._updated for n in cluster)):
                    return True
        return False


class _Layout(NamedTuple):
    """Where a tensor's elements lie. `start` is in bytes."""

    start: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int = 0) -> "_Layout":
        return cls(start, tensor.itemsize, tensor.shape, tensor.stride())

    def steps(self) -> list[tuple[int, int]]:
        """The stride in bytes and the size of each dimension that has several elements."""
        pairs = zip(map(int, self.strides), map(int, self.shape), strict=True)
        return [(stride * self.itemsize, size) for stride, size in pairs if size > 1]

    def span(self, period: int | None = None) -> int:
        """Bytes from the first to past the last, leaving out the steps that `period` divides."""
        steps = ((stride, size) for stride, size in self.steps() if not period or stride % period)
        last = sum(stride * (size - 1) for stride, size in steps)
        return last + self.itemsize if all(self.shape) else 0

    def may_overlap(self) -> bool:
        """Whether two of its own elements might have one address."""
        covered = self.itemsize
        for stride, size in sorted(self.steps()) if all(self.shape) else ():
            if stride < covered:
                return True
            covered += stride * (size - 1)
        return False


def _clusters(starts: list[int], ends: list[int]) -> Iterator[list[int]]:
    """Groups the address ranges that meet, directly or through others, each from its lowest."""
    cluster: list[int] = []
    end = 0
    for n in sorted(range(len(starts)), key=starts.__getitem__):
        if not 0 < starts[n] < ends[n]:  # it has no memory
            continue
        if starts[n] >= end:
            yield cluster
            cluster = []
        cluster.append(n)
        end = max(end, ends[n])
    yield cluster


@functools.lru_cache(maxsize=1024)
def _collide(layouts: tuple[_Layout, ...], updated: tuple[bool, ...]) -> bool:
    """Whether an updated one might share a byte with another. They are sorted by their starts."""
    if _interleave(layouts):
        return False
    for n, first in enumerate(layouts):
        end = first.start + first.span()
        for second, is_updated in zip(layouts[n + 1 :], updated[n + 1 :], strict=True):
            if second.start >= end:
                break
            if (updated[n] or is_updated) and not _interleave((first, second)):
                return True
    return False


def _interleave(layouts: Sequence[_Layout]) -> bool:
    """Whether each keeps to its own part of some period, as a matrix's blocks of columns do."""
    for period in {stride for layout in layouts[:2] for stride, _ in layout.steps() if stride}:
        arcs = sorted((layout.start % period, layout.span(period)) for layout in layouts)
        limits = [start for start, _ in arcs[1:]] + [arcs[0][0] + period]
        if all(start + span <= limit for (start, span), limit in zip(arcs, limits, strict=True)):
            return True
    return False
