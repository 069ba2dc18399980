"""Plans the CPU's matmul template: its register tile, its packing and its cache blocks."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlirfuse.errors import OptionError
from mlirfuse.schedule.plan import ceil_div
from mlirfuse.sizes import Expr
from mlirfuse.targets import CpuTarget

F32_BYTES = 4
# By the width of a register: rows, and vectors in a row. The accumulators, one row of the right
# operand and one broadcast fill the 32 or 16 registers. Without FMA the products need some too.
_TILES = {64: (8, 3), 32: (6, 2), 16: (4, 2)}
# The left operand is packed this many tiles at a time, which makes whole vectors and cache lines.
STRIPS_PER_PACK = 8
# No accumulator takes more products than this in a row, which keeps the rounding error near
# ATen's. Blocks of 512 measured 1.6 times its error, and deeper ones were no faster.
DEEPEST_BLOCK = 384
# The packed right operand takes this share of a core's cache. The rest is for what streams by.
RIGHT_SHARE_OF_CACHE = 0.5
# With this many rows, packing the right operand is under 2% of a block's time. More would only
# make the partial sums larger.
TALLEST_BLOCK = 1152
# Fetching an element of an operand from far memory takes as long as this many multiply-adds.
FETCH_COST = 24
# Multiply-adds that one core does in the few microseconds that waking the others takes.
LEAST_PARALLEL_WORK = 1 << 18


class Packing(enum.Enum):
    """How an operand reaches the register tile. All but `GATHER` make a demand on its layout."""

    IN_PLACE = "in-place"  # the left operand only: f32 is broadcast from where it lies
    ALONG_DEPTH = "along-depth"  # read in vectors along the summed axis
    ALONG_WIDTH = "along-width"  # read in vectors along the left's rows or the right's columns
    GATHER = "gather"  # read one element at a time


class Strides(NamedTuple):
    """Of an operand. `width` is along the rows of the left one, or the columns of the right."""

    batch: Expr
    width: Expr
    depth: Expr


class Extents(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class GemmPlan:
    """A register tile is `rows` by `vectors` of `lanes` f32 each."""

    rows: int
    vectors: int
    lanes: int
    left: Packing
    right: Packing

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def packed_rows(self) -> int:
        return self.rows * STRIPS_PER_PACK

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.vectors}x{self.lanes}"
        return f"gemm(tile={tile}, left={self.left.value}, right={self.right.value})"

    @staticmethod
    def parse(text: str) -> "GemmPlan":
        packing = "|".join(choice.value for choice in Packing)
        tile = r"([1-9]\d?)x([1-8])x(4|8|16)"
        found = re.fullmatch(rf"gemm\(tile={tile}, left=({packing}), right=({packing})\)", text)
        if found is None:
            example = GemmPlan(8, 3, 16, Packing.IN_PLACE, Packing.GATHER)
            raise OptionError(f"expected a plan such as '{example}', not '{text}'")
        rows, vectors, lanes, left, right = found.groups()
        return GemmPlan(int(rows), int(vectors), int(lanes), Packing(left), Packing(right))


def choose_plan(dtype: str, left: Strides, right: Strides, target: CpuTarget) -> GemmPlan:
    def packing(strides: Strides) -> Packing:
        if strides.depth == 1:
            return Packing.ALONG_DEPTH
        return Packing.ALONG_WIDTH if strides.width == 1 else Packing.GATHER

    rows, vectors = _TILES[target.vector_bytes]
    in_place = dtype == "f32" and left.depth == 1
    lanes = target.vector_bytes // F32_BYTES
    return GemmPlan(
        rows, vectors, lanes, Packing.IN_PLACE if in_place else packing(left), packing(right)
    )


def unmet_demand(
    plan: GemmPlan, dtypes: Sequence[str], left: Strides, right: Strides
) -> str | None:
    """Why the plan would misread operands with these strides; None if it would not."""
    if plan.right is Packing.IN_PLACE:
        return "the right operand cannot be read in place"
    if plan.left is Packing.IN_PLACE and dtypes[0] != "f32":
        return f"left=in-place needs an f32 operand, not {dtypes[0]}"
    sides = ("left", "rows", plan.left, left), ("right", "columns", plan.right, right)
    for side, width, packing, strides in sides:
        along_width = packing is Packing.ALONG_WIDTH
        axis, stride = (width, strides.width) if along_width else ("depth", strides.depth)
        if packing is not Packing.GATHER and stride != 1:
            return f"{side}={packing.value} needs a stride of 1 along the {axis}, not {stride}"
    return None


class Blocking(NamedTuple):
    """What a launch is told. The last three count f32s in each thread's part of the workspace.

    Only `depth_block` affects the order of summation, and it depends on the depth alone.
    """

    threads: int
    row_blocks: int
    column_blocks: int
    depth_block: int
    left_start: int
    sums_start: int
    workspace: int


def blocking_of(plan: GemmPlan, extents: Extents, threads: int, target: CpuTarget) -> Blocking:
    batch, rows, columns, depth = extents
    if batch * (rows + FETCH_COST) * columns * depth < LEAST_PARALLEL_WORK:
        threads = 1
    # A multiple of the widest vector keeps every part of the workspace on a cache line.
    unit = max(_TILES) // F32_BYTES
    depth_block = ceil_div(ceil_div(depth, ceil_div(depth, DEEPEST_BLOCK)), unit) * unit
    strips, panels = ceil_div(rows, plan.rows), ceil_div(columns, plan.columns)
    panel_bytes = depth_block * plan.columns * F32_BYTES
    most_panels = max(1, int(target.cache * RIGHT_SHARE_OF_CACHE) // panel_bytes)

    def counts(tiles: int, most_in_block: int) -> range:
        fewest = ceil_div(tiles, most_in_block)
        return range(fewest, min(tiles, fewest + threads - 1) + 1)

    def largest(blocks: tuple[int, int]) -> tuple[int, int]:
        return ceil_div(strips, blocks[0]) * plan.rows, ceil_div(panels, blocks[1]) * plan.columns

    def slowest_thread(blocks: tuple[int, int]) -> int:
        height, width = largest(blocks)
        turns = ceil_div(batch * blocks[0] * blocks[1], threads)
        return turns * (height * width + FETCH_COST * (height + width))

    row_counts = counts(strips, TALLEST_BLOCK // plan.rows)
    choices = ((r, c) for r in row_counts for c in counts(panels, most_panels))
    blocks = min(choices, key=slowest_thread)
    height, width = largest(blocks)
    left_start = depth_block * width
    sums_start = left_start + (depth_block + unit) * plan.packed_rows
    sums = height * width if depth > depth_block else plan.rows * plan.columns
    workspace = sums_start + ceil_div(sums, unit) * unit
    return Blocking(threads, *blocks, depth_block, left_start, sums_start, workspace)
