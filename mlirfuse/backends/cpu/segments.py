"""Cuts a row into segments: stretches of its innermost axis, which threads and sums work in."""

from collections.abc import Sequence

from mlirfuse.codegen.evaluator import Evaluator
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.values import Value, larger, smaller
from mlirfuse.sizes import ONE, product


def unflattened(evaluator: Evaluator, position: Value, axes: Sequence[int]) -> dict[int, Value]:
    indices = {}
    for number in reversed(axes[1:]):
        extent = larger(evaluator.size(evaluator.kernel.axes[number].bound), 1)
        indices[number], position = position % extent, position // extent
    return indices | dict.fromkeys(axes[:1], position)


def start_of_row(evaluator: Evaluator, row: Value) -> Point:
    kernel = evaluator.kernel
    first = dict.fromkeys(kernel.inner.axes, evaluator.index(0))
    return Point(unflattened(evaluator, row, kernel.rows.axes) | first)


class Segments:
    def __init__(self, evaluator: Evaluator, axes: Sequence[int], length: int) -> None:
        self.evaluator, self.axes, self.length = evaluator, axes, length
        extents = [evaluator.kernel.axes[number].bound for number in axes]
        self.extent = extents[-1] if axes else ONE
        self.inner = evaluator.size(self.extent)
        self.per_line = (self.inner + (length - 1)) // length
        self.count = evaluator.size(product(extents[:-1])) * self.per_line

    def locate(self, number: Value) -> tuple[dict[int, Value], Value, Value, Value]:
        """The outer indices and their flat number, and the start and stop along the inner axis."""
        per_line = larger(self.per_line, 1)
        line = number // per_line if len(self.axes) > 1 else self.evaluator.index(0)
        start = (number - line * per_line) * self.length
        stop = smaller(start + self.length, self.inner)
        return unflattened(self.evaluator, line, self.axes[:-1]), line, start, stop

    def may_hold(self, step: int) -> bool:
        return self.extent.constant is None or self.extent.constant >= step

    def may_leave(self, step: int) -> bool:
        """Whether steps of this size can leave something over."""
        return self.extent.divided_exactly(step) is None
