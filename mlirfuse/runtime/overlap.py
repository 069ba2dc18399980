"""Tells whether an argument that a graph updates shares memory with another, or with itself."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# The bytes of an element, the shape, and the strides.
_Layout = tuple[int, tuple[int, ...], tuple[int, ...]]
_Placed = tuple[int, _Layout]  # with its start in bytes


@dataclass(frozen=True)
class Operands:
    """A graph's tensor arguments by position: their layouts if static, and which it writes."""

    layouts: Mapping[int, _Layout | None]
    updated: frozenset[int]

    @staticmethod
    def of(traced: Sequence[Any], updated: Collection[int]) -> "Operands":
        """`traced` has the fake value of each argument."""

        def layout(fake: torch.Tensor) -> _Layout | None:
            is_static = all(type(number) is int for number in (*fake.shape, *fake.stride()))
            return (fake.itemsize, tuple(fake.shape), fake.stride()) if is_static else None

        tensors = {n: fake for n, fake in enumerate(traced) if isinstance(fake, torch.Tensor)}
        layouts = {n: layout(fake) for n, fake in tensors.items() if fake.layout == torch.strided}
        return Operands(layouts, frozenset(updated))


class OverlapCheck:
    """Guards fix the static sizes and strides.

    So a call mostly reads addresses and sorts them, and looks closer only where two ranges meet.
    """

    def __init__(self, operands: Operands) -> None:
        static = {n: layout for n, layout in operands.layouts.items() if layout is not None}
        self._dynamic, updated = [n for n in operands.layouts if n not in static], operands.updated
        self._positions, self._static = [*self._dynamic, *static], list(static.values())
        self._static_spans = list(map(_span, self._static))
        self._updated = {n for n, position in enumerate(self._positions) if position in updated}
        self._always = any(_overlaps_itself(static[p]) for p in static if p in updated)
        self._last_separate: object = None

    def __call__(self, arguments: Sequence[Any]) -> bool:
        at = arguments.__getitem__
        starts = list(map(torch.Tensor.data_ptr, map(at, self._positions)))
        dynamic = [(t.itemsize, t.shape, t.stride()) for t in map(at, self._dynamic)]
        if (starts, dynamic) == self._last_separate:
            return False
        written = (layout for n, layout in enumerate(dynamic) if n in self._updated)
        if self._always or any(map(_overlaps_itself, written)):
            return True
        ends = list(map(operator.add, starts, [*map(_span, dynamic), *self._static_spans]))
        if any(map(operator.gt, sorted(ends), sorted(starts)[1:])):
            layouts = [*dynamic, *self._static]
            for cluster in _clusters(starts, ends):
                if len(cluster) > 1 and not self._updated.isdisjoint(cluster):
                    placed = tuple((starts[n] - starts[cluster[0]], layouts[n]) for n in cluster)
                    if _collide(placed, tuple(n in self._updated for n in cluster)):
                        return True
        self._last_separate = starts, dynamic
        return False


def _steps(layout: _Layout) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each dimension that has several elements."""
    itemsize, shape, strides = layout
    return [(s * itemsize, size) for s, size in zip(strides, shape, strict=True) if size > 1]


@functools.lru_cache(maxsize=4096)
def _span(layout: _Layout, period: int | None = None) -> int:
    """Bytes from the first to past the last, leaving out the steps that `period` divides."""
    itemsize, shape, _ = layout
    last = sum(step * (size - 1) for step, size in _steps(layout) if not period or step % period)
    return last + itemsize if all(shape) else 0


@functools.lru_cache(maxsize=4096)
def _overlaps_itself(layout: _Layout) -> bool:
    """Whether two of its elements might have one address."""
    covered, shape, _ = layout
    for step, size in sorted(_steps(layout)) if all(shape) else ():
        if step < covered:
            return True
        covered += step * (size - 1)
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
def _collide(tensors: tuple[_Placed, ...], updated: tuple[bool, ...]) -> bool:
    """Whether an updated one might share a byte with another. They are sorted by their starts."""
    if _interleave(tensors):
        return False
    for n, (start, layout) in enumerate(tensors):
        for later, is_updated in zip(tensors[n + 1 :], updated[n + 1 :], strict=True):
            if later[0] >= start + _span(layout):
                break
            if (updated[n] or is_updated) and not _interleave((tensors[n], later)):
                return True
    return False


def _interleave(tensors: Sequence[_Placed]) -> bool:
    """Whether each keeps to its own part of some period, as a matrix's blocks of columns do."""
    for period in {step for _, layout in tensors[:2] for step, _ in _steps(layout) if step}:
        arcs = sorted((start % period, _span(layout, period)) for start, layout in tensors)
        limits = [start for start, _ in arcs[1:]] + [arcs[0][0] + period]
        if all(start + span <= limit for (start, span), limit in zip(arcs, limits, strict=True)):
            return True
    return False
