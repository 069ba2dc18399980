"""Keeps memory busy: a core's own prefetchers stop at each page, and idle while it computes.

A prefetch never faults, so nothing here tests a bound.
"""

from collections.abc import Container

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.segments import start_of_row, unflattened
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import loop
from mlirfuse.ir.builders.memory import advance, prefetch
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.tiles.kernel import Sweep
from mlirfuse.ir.views.nodes import Access, Load, Node, Result, Store, in_order
from mlirfuse.sizes import product
from mlirfuse.tiling import Spacing
from mlirfuse.units import CACHE_LINE, ceil_div

# Memory's latency times one core's bandwidth, with room to spare.
BYTES_AHEAD = 2048
# The row in hand and the next one take at most this share of the core's cache each.
ROW_SHARE_OF_CACHE = 4
# Nothing in the hardware foresees a row whose address comes from an index. Its first lines are
# fetched this many rows early, and the hardware then follows on.
ROWS_AHEAD, LINES_OF_ROW = 6, 8
GATHERED_LINES_AHEAD = 32  # of a sum across rows, which spends only a few cycles on each
_PACE_BITS = 8  # of the fraction in a number of bytes for each element


def _streams(evaluator: CpuEvaluator) -> list[Access]:
    """The accesses that bring in new memory at every point, in the order of its addresses."""
    kernel, axis = evaluator.kernel, evaluator.kernel.fastest.vector_axis
    accesses = [n for n in kernel.accesses if isinstance(n, Access) and n in kernel.streams]
    accesses = [node for node in accesses if not node.indices]
    runs = [node for node in accesses if axis is not None and evaluator.runs_along(node, axis)]
    return [n for n in runs if not (isinstance(n, Store) and evaluator.streams(n))]


def gathered_rows(evaluator: CpuEvaluator) -> list[Access]:
    """The accesses that run along the vectors from an index in memory, which can be read early."""
    kernel, axis = evaluator.kernel, evaluator.kernel.fastest.vector_axis

    def is_known_early(node: Access) -> bool:
        nodes = in_order(node.indices)
        read = {n.buffer for n in nodes if isinstance(n, Load)}
        waits = any(isinstance(n, Result) for n in nodes)
        return bool(read) and not waits and kernel.overwritten.isdisjoint(read)

    accesses = (node for node in kernel.accesses if isinstance(node, Access))
    return [
        n
        for n in accesses
        if axis is not None and evaluator.runs_along(n, axis) and is_known_early(n)
    ]


def prefetch_row(evaluator: CpuEvaluator, row: Value, *, skips_rows: bool = False) -> None:
    """For vectors along a row. A thread that `skips_rows` has no streams for the hardware."""
    kernel, point = evaluator.kernel, start_of_row(evaluator, row)
    for node in [*gathered_rows(evaluator), *(_streams(evaluator) if skips_rows else ())]:
        start = evaluator.address(node, evaluator.offset_at(node, point))
        length = evaluator.size(kernel.extents[kernel.inner.axes[-1]]) * size_of(node.dtype)
        with loop(0, smaller(length, LINES_OF_ROW * CACHE_LINE), CACHE_LINE) as byte:
            prefetch(advance(start, byte, "i8"), level=1)


class RowPrefetcher:
    """Each sweep of a short row fetches its share of the next row. Long rows just look ahead."""

    def __init__(self, evaluator: CpuEvaluator, sweep: Sweep, row: Value) -> None:
        kernel, shape = evaluator.kernel, sweep.loop
        self.evaluator, self.sweep, self.streams = evaluator, sweep, _streams(evaluator)
        self.apart, self.sweeps = shape.spacing is Spacing.STREAMS, len(kernel.body)
        self.distance = BYTES_AHEAD // (shape.unroll if self.apart else 1)
        self.by_rows = self.sweeps > 1 and bool(kernel.rows.axes) and kernel.rows.splits == 1
        if self.by_rows:
            self.next_row = unflattened(evaluator, row + 1, kernel.rows.axes)
            length = evaluator.size(product(kernel.extents[axis] for axis in shape.axes))
            row_bytes = length * sum(size_of(node.dtype) for node in self.streams)
            self.is_short = row_bytes <= evaluator.target.cache // ROW_SHARE_OF_CACHE

    def run(self, tile: Tile) -> None:
        for points in ([point] for point in tile.points) if self.apart else [tile.points]:
            for node in self.streams:
                first = points[0]
                lines = ceil_div(len(points) * first.lanes * size_of(node.dtype), CACHE_LINE)
                if self.by_rows:
                    start, lines = self._paced(node, first), ceil_div(lines, self.sweeps)
                elif node in self.sweep.nodes:
                    here = self.evaluator.address_at(node, first)
                    start = advance(here, self.distance, "i8")
                else:
                    continue
                for line in range(lines):
                    prefetch(advance(start, line * CACHE_LINE, "i8"), level=1 + self.by_rows)

    def _paced(self, node: Access, point: Point) -> Value:
        """The address to prefetch. All but its last step is loop-invariant, so LLVM hoists it."""
        evaluator, kernel, axis = self.evaluator, self.evaluator.kernel, self.sweep.loop.axes[-1]
        start = evaluator.size(kernel.extents[axis]) * kernel.body.index(self.sweep) // self.sweeps
        share = evaluator.address_at(node, point.inside(self.next_row | {axis: start}))
        ahead = evaluator.address_at(node, point.inside({axis: evaluator.index(0)}))
        origin = select(self.is_short, share, advance(ahead, self.distance, "i8"))
        full_pace = size_of(node.dtype) << _PACE_BITS
        pace = select(self.is_short, evaluator.index(full_pace // self.sweeps), full_pace)
        return advance(origin, point.indices[axis] * pace >> _PACE_BITS, "i8")


def prefetch_shared_rows(evaluator: CpuEvaluator, sweep: Sweep, point: Point, place: Value) -> None:
    """Where a run of rows shares an operand, each fetches its part of the next run's.

    `place` is the point's among the elements of its row.
    """
    kernel = evaluator.kernel
    moving = [axis for axis in kernel.rows.axes if kernel.extents[axis] != 1]
    if len(moving) < 2 or not any(each.combiner.contracts for each in sweep.reductions):
        return
    *_, outer, within = moving
    length = evaluator.size(product(kernel.extents[axis] for axis in sweep.loop.axes))
    share = (point.indices[within] * length + place) // evaluator.size(kernel.extents[within])
    start = point.inside(dict.fromkeys(sweep.loop.axes, evaluator.index(0)))
    start.indices[outer] += 1
    for node in sweep.nodes:
        if isinstance(node, Load) and not node.indices:
            is_shared = kernel.axes_of[node] >= {kernel.axes[outer], *kernel.reduced}
            if is_shared and kernel.axes[within] not in kernel.axes_of[node]:
                prefetch(advance(evaluator.address_at(node, start), share, node.dtype))


def prefetch_next_lines(evaluator: CpuEvaluator, tile: Tile, used: Container[Node]) -> None:
    """For vectors across rows: the same columns of the lines that come after the tile's."""
    axis = evaluator.kernel.inner.axes[-1]
    for node in _streams(evaluator):
        for point in tile.points if node in used else ():
            later = point.inside({axis: point.indices[axis] + len(tile.points)})
            prefetch(evaluator.address_at(node, later), level=1)
