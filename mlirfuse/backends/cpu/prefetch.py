"""Keeps memory busy: a core's own prefetchers stop at each page, and idle while it computes.

A prefetch never faults, so nothing here tests a bound.
"""

from collections.abc import Container, Sequence

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.segments import unflattened
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.memory import advance, prefetch
from mlirfuse.ir.builders.values import Value, select
from mlirfuse.ir.views.kernel import Sweep
from mlirfuse.ir.views.nodes import Access, Node, Partial, Store
from mlirfuse.schedule.cpu.planner import CACHE_LINE
from mlirfuse.schedule.plan import ceil_div
from mlirfuse.sizes import product

# Memory's latency times one core's bandwidth, with room to spare.
BYTES_AHEAD = 2048
# The row in hand and the next one take at most this share of the core's cache each.
ROW_SHARE_OF_CACHE = 4
_PACE_BITS = 8  # of the fraction in a number of bytes for each element


def _streams(evaluator: CpuEvaluator) -> list[Access]:
    """The accesses that touch new memory at every point, in order."""
    kernel, axis = evaluator.kernel, evaluator.plan.vector_axis
    plain = (n for n in kernel.accesses if isinstance(n, Access) and not isinstance(n, Partial))
    if axis is None:
        return []
    full = (node for node in plain if set(kernel.axes) <= node.offset.atoms)
    in_order = (node for node in full if node.offset.stride(kernel.axes[axis]) == 1)
    return [
        node
        for node in in_order
        if not (evaluator.streams(node) if isinstance(node, Store) else node.operands)
    ]


def _address(evaluator: CpuEvaluator, node: Access, indices: dict[int, Value]) -> Value:
    return evaluator.address(node, evaluator.position(node.offset, Point(indices)))


class RowPrefetcher:
    """Each sweep of a short row fetches its share of the next row. Long rows just look ahead."""

    def __init__(self, evaluator: CpuEvaluator, sweep: Sweep, row: Value) -> None:
        kernel, plan = evaluator.kernel, evaluator.plan
        self.evaluator, self.streams = evaluator, _streams(evaluator)
        self.used = (
            set(kernel.computed_in(sweep))
            if sweep in kernel.sweeps
            else set(kernel.nodes) - set(kernel.stores)
        )
        self.distance = BYTES_AHEAD // (plan.unroll if plan.apart else 1)
        self.by_rows = len(kernel.sweeps) > 1 and bool(plan.outer) and not plan.split
        if self.by_rows:
            self.number, self.next_row = (
                kernel.sweeps.index(sweep),
                unflattened(evaluator, row + 1, plan.outer),
            )
            length = evaluator.size(product(atom.bound for atom in kernel.reduced))
            row_bytes = length * sum(size_of(node.dtype) for node in self.streams)
            self.is_short = row_bytes <= evaluator.target.cache // ROW_SHARE_OF_CACHE

    def run(self, points: Sequence[Point]) -> None:
        """For vectors that follow each other in a row."""
        evaluator, first = self.evaluator, points[0]
        for node in self.streams:
            lines = ceil_div(len(points) * first.lanes * size_of(node.dtype), CACHE_LINE)
            if self.by_rows:
                start, lines = (
                    self._paced(node, first),
                    ceil_div(lines, len(evaluator.kernel.sweeps)),
                )
            else:
                start = advance(_address(evaluator, node, first.indices), self.distance, "i8")
            for line in range(lines if self.by_rows or node in self.used else 0):
                prefetch(advance(start, line * CACHE_LINE, "i8"), level=1 + self.by_rows)

    def _paced(self, node: Access, point: Point) -> Value:
        """All but the last step is the same along a row, and so leaves the loop."""
        evaluator, axis = self.evaluator, self.evaluator.plan.inner[-1]
        sweeps, extent = (
            len(evaluator.kernel.sweeps),
            evaluator.size(evaluator.kernel.axes[axis].bound),
        )
        share = point.indices | self.next_row | {axis: extent * self.number // sweeps}
        ahead = _address(evaluator, node, point.indices | {axis: evaluator.index(0)})
        origin = select(
            self.is_short, _address(evaluator, node, share), advance(ahead, self.distance, "i8")
        )
        full_pace = size_of(node.dtype) << _PACE_BITS
        pace = select(self.is_short, evaluator.index(full_pace // sweeps), full_pace)
        return advance(origin, point.indices[axis] * pace >> _PACE_BITS, "i8")


def prefetch_next_lines(evaluator: CpuEvaluator, tile: Tile, used: Container[Node]) -> None:
    """For vectors across rows: the same columns of the lines that come after the tile's."""
    axis = evaluator.plan.inner[-1]
    for node in _streams(evaluator):
        for point in tile.points if node in used else ():
            later = point.indices | {axis: point.indices[axis] + len(tile.points)}
            prefetch(_address(evaluator, node, later), level=1)
