"""Tells whether an argument that a graph updates shares memory with another, or with itself."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import has_free_symbols

_address = torch.Tensor.data_ptr
_nbytes = operator.attrgetter("nbytes")


class OverlapCheck:
    """`traced` has the fake value of each argument, and `updated` the positions that are written.

    Dynamo's guards fix the static sizes and strides, and keep a dense tensor dense. So a call
    mostly reads addresses, and it compares them only if they are not those of the last call.
    """

    def __init__(self, traced: Sequence[Any], updated: Collection[int]) -> None:
        static, dense, strided = [], [], []
        for position, fake in enumerate(traced):
            if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
                continue
            if not has_free_symbols((*fake.shape, *fake.stride())):
                static.append(position)
            elif is_non_overlapping_and_dense_or_false(fake):
                dense.append(position)
            else:
                strided.append(position)
        self._positions = static + dense + strided
        self._static_spans = [_span(traced[position]) for position in static]
        self._dense = slice(len(static), len(static) + len(dense))
        self._strided = slice(self._dense.stop, None)
        self._updated = {n for n, position in enumerate(self._positions) if position in updated}
        self._updated_with_gaps = [
            n
            for n in self._updated
            if not is_non_overlapping_and_dense_or_false(traced[self._positions[n]])
        ]
        self._last_separate: object = None

    def __call__(self, arguments: Sequence[Any]) -> bool:
        tensors = [arguments[position] for position in self._positions]
        starts = list(map(_address, tensors))
        layouts = [(t.shape, t.stride()) for t in tensors[self._dense.start :]]
        if (starts, layouts) == self._last_separate:
            return False
        spans = [
            *self._static_spans,
            *map(_nbytes, tensors[self._dense]),
            *map(_span, tensors[self._strided]),
        ]
        ends = list(map(operator.add, starts, spans))
        ranges_meet = any(map(operator.gt, sorted(ends), sorted(starts)[1:]))
        if ranges_meet and self._an_update_is_shared(tensors, starts, ends):
            return True
        if any(_may_overlap_itself(tensors[n]) for n in self._updated_with_gaps):
            return True
        self._last_separate = starts, layouts
        return False

    def _an_update_is_shared(
        self, tensors: list[torch.Tensor], starts: list[int], ends: list[int]
    ) -> bool:
        """Sweeps the address ranges from the lowest, keeping those that have not ended."""
        read: list[int] = []
        written: list[int] = []
        for n in sorted(range(len(tensors)), key=starts.__getitem__):
            if not 0 < starts[n] < ends[n]:  # it has no memory
                continue
            rivals = written = [other for other in written if ends[other] > starts[n]]
            if n in self._updated:
                read = [other for other in read if ends[other] > starts[n]]
                rivals = written + read
            if not all(_interleave(tensors[n], tensors[other]) for other in rivals):
                return True
            (written if n in self._updated else read).append(n)
        return False


def _steps(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each dimension along which the address changes."""
    pairs = zip(map(int, tensor.stride()), map(int, tensor.shape), strict=True)
    return [(stride * tensor.itemsize, size) for stride, size in pairs if size > 1]


def _span(tensor: torch.Tensor, period: int | None = None) -> int:
    """Bytes from the first to past the last, leaving out the steps that `period` divides."""
    steps = [(stride, size) for stride, size in _steps(tensor) if not period or stride % period]
    last = sum(stride * (size - 1) for stride, size in steps)
    return last + tensor.itemsize if tensor.numel() else 0


def _interleave(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether each keeps to its own part of some period, as two blocks of columns do."""
    distance = second.data_ptr() - first.data_ptr()
    return any(
        _span(first, period) <= distance % period <= period - _span(second, period)
        for period, _ in _steps(first) + _steps(second)
        if period
    )


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    covered = tensor.itemsize
    for stride, size in sorted(_steps(tensor)) if tensor.numel() else ():
        if stride < covered:
            return True
        covered += stride * (size - 1)
    return False
