"""The shape of a loop over tiles: the attributes of `fuse.parallel` and `fuse.sweep`."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlirfuse.sizes import ONE, ZERO, Expr
from mlirfuse.units import Count, ceil_div

# In a shifted row, the first vector and this many last ones may be cut.
WRAPPED_STEPS = 2
# The blocks of one level of accumulators that the next level adds up. Short chains stay accurate.
BLOCKS_PER_LEVEL = 32
LONGEST_SEGMENT = 2048  # elements; a CPU's threads share a row by segments, so they must be many
# A product's left operand is packed this many register tiles at a time: whole cache lines.
STRIPS_PER_PACK = 8
# A GPU reads a vector with such a stride as the whole run of memory that holds it.
SMALL_STRIDES = 2, 4, 8


class Edges(enum.Enum):
    """How vectors meet the ends of the axis that they lie along."""

    WHOLE = "whole"  # every vector is full
    TAIL = "tail"  # the last one may be cut short
    SHIFTED = "shifted"  # they lie at aligned addresses of the anchor, so the first may be cut too


class Spacing(enum.Enum):
    """Where the unrolled steps of one thread lie."""

    INTERLEAVED = "interleaved"  # between those of the other threads
    ADJACENT = "adjacent"  # side by side, so that an operand can be read along them and transposed
    STREAMS = "streams"  # far apart, so that memory serves several streams


class Packing(enum.Enum):
    """How a tile is copied to faster memory. A product's read their operand in that direction."""

    IN_PLACE = "in-place"  # f32 only: a left operand along the depth, or a panel on the right
    ALONG_DEPTH = "along-depth"  # read in vectors along the summed axis
    ALONG_WIDTH = "along-width"  # read in vectors along the left's rows or the right's columns
    GATHER = "gather"  # read one element at a time


@dataclass(frozen=True)
class Loop:
    """Runs over `axes` as if they were one. Each pass of the tile level fills in its own fields.

    A *step* is a vector along the last axis. A *tile* is what all threads take in one iteration.
    """

    # fuse-tile
    axes: tuple[int, ...]
    fastest: bool = False  # neighbouring lanes and threads take neighbouring steps of this loop
    unroll: int = 1
    spacing: Spacing = Spacing.INTERLEAVED
    levels: int = 1  # of accumulators, nested to keep a long sum accurate
    backwards: bool = False
    splits: Expr = ONE  # each tile is run so many times, and its sweeps are shared among them
    groups: Expr = ZERO  # if not zero, the tiles are run in so many sequential groups
    block: tuple[Expr, ...] = ()  # a product's: the tile's extent along each axis
    # A product's. On a CPU: rows, and vectors in a row. On a GPU: the fragments of `MmaTile`.
    register_tile: tuple[int, ...] = ()
    warpgroups: bool = False  # four warps multiply their fragments together
    # The sweeps need only so many elements before and after a row's own.
    band: tuple[Expr, ...] = ()
    # fuse-distribute
    threads: int = 1  # of a GPU block
    cluster: bool = False  # the splits are the blocks of a cluster
    pooled: bool = False  # a CPU's threads share the tiles
    routed: bool = False  # each goes to the thread that owns what it scatters to
    # fuse-vectorize
    vector: int = 1
    edges: Edges = Edges.WHOLE
    anchor: int = 0  # the access at whose aligned addresses shifted vectors lie
    peeled: bool = False  # a thread only takes rows that start at the same place in a vector
    # fuse-promote
    once: bool = False  # a single iteration covers each split
    lookahead: bool = False  # the first sweep runs one tile of rows ahead of the others
    stages: int = 1  # the tiles of staged operands that shared memory holds at once

    @property
    def vector_axis(self) -> int | None:
        return self.axes[-1] if self.fastest and self.axes else None

    @property
    def steps_per_tile(self) -> int:
        if self.block:
            return 1
        return self.threads * (1 if self.spacing is Spacing.ADJACENT else self.unroll)

    @property
    def segment_length(self) -> int:
        """Elements of a row that a CPU sweeps with one set of accumulators."""
        step = self.vector * self.unroll
        return step * min(BLOCKS_PER_LEVEL, LONGEST_SEGMENT // step)

    @property
    def alignment_classes(self) -> int:
        """Rows that are this far apart start at the same place in a vector."""
        return self.vector if self.peeled else 1

    def step_size(self, axis: int) -> int:
        """In elements. Adjacent steps count as one."""
        if axis != self.axes[-1]:
            return 1
        return self.vector * (self.unroll if self.spacing is Spacing.ADJACENT else 1)

    def steps_along(self, axis: int, extent: Count) -> Count:
        if self.block:
            assert isinstance(extent, Expr)
            return ceil_div(extent, self.block[self.axes.index(axis)])
        is_shifted = self.edges is Edges.SHIFTED and axis == self.axes[-1]
        return ceil_div(extent + is_shifted * (self.vector - 1), self.step_size(axis))

    def step_count(self, extents: Sequence[Count], one: Count) -> Count:
        """`extents` are the whole kernel's, and `one` is the product of none."""
        return math.prod((self.steps_along(axis, extents[axis]) for axis in self.axes), start=one)

    def tile_count(self, extents: Sequence[Count], one: Count) -> Count:
        return ceil_div(self.step_count(extents, one), self.steps_per_tile)


def tile_box(rows: Loop, sweep: Loop) -> tuple[int, int]:
    """A GPU block's tile: how many lines run along its vectors, and the elements of each."""
    steps = sweep.threads * sweep.unroll
    if rows.fastest:
        return steps, rows.threads * rows.vector
    return rows.threads, steps * sweep.vector
