"""The tile of a kernel on tensor cores, in the fragments that `mma.sync` multiplies.

A warp's fragment has 16 rows. A *quad* of threads holds two of them, 8 apart, and each thread of
it one vector of every *chunk* of the sweep. On Hopper, a *warpgroup* of four warps may
multiply its fragments at once with `wgmma`, which reads the other operand from shared memory.
"""

from dataclasses import dataclass

from mlirfuse.tiling import Loop
from mlirfuse.units import LINE, WARP, WIDEST_ACCESS, WORD, padded

FRAGMENT_ROWS, FRAGMENT_COLUMNS, FRAGMENT_DEPTH = 16, 8, 16
QUAD = 4
HALF = 2  # the bytes of an operand's element
STAGED_LANES = WIDEST_ACCESS // HALF
# The axes of such a kernel, once it is tiled. Those of its sweeps follow, and then its depth.
BATCH, ROW, COLUMN = range(3)
FIRST_STAGE = 16  # shared memory before it is for a flag
WARPGROUP = 4
LONGEST_GROUP_TILE = 256  # the most columns of one `wgmma`
# A swizzle permutes the 16-byte pieces within each of 8 lines of 64 elements.
SWIZZLE_WIDTH, SWIZZLE_LINES = 64, 8
SWIZZLE_BYTES = SWIZZLE_WIDTH * SWIZZLE_LINES * HALF
# Elements that a block computes ahead of a thin product. Its threads hold them all in registers.
LONGEST_PROLOGUE = 1 << 13


@dataclass(frozen=True)
class MmaTile:
    """A warp has `row_fragments` by `column_fragments`, and sums `depth_fragments` in a nest."""

    row_warps: int
    sweep_warps: int
    row_fragments: int
    column_fragments: int
    depth_fragments: int
    lanes: int
    chunks: int
    warpgroups: bool

    @staticmethod
    def of(rows: Loop, sweep: Loop) -> "MmaTile":
        warps = rows.threads // (WARP // QUAD), sweep.threads // QUAD
        row_fragments, column_fragments, depth_fragments = rows.register_tile
        fragments = row_fragments, column_fragments, depth_fragments
        return MmaTile(*warps, *fragments, sweep.vector, sweep.unroll, rows.warpgroups)

    @property
    def rows(self) -> int:
        return self.row_warps * self.row_fragments * FRAGMENT_ROWS

    @property
    def columns(self) -> int:
        return self.column_fragments * FRAGMENT_COLUMNS

    @property
    def depth(self) -> int:
        return self.depth_fragments * FRAGMENT_DEPTH

    @property
    def length(self) -> int:
        """Along the sweep. A staged operand has so many lines."""
        return self.sweep_warps * self.chunks * QUAD * self.lanes

    @property
    def first_stage(self) -> int:
        """Warpgroups need no flag, and their stages are aligned."""
        return 0 if self.warpgroups else FIRST_STAGE

    def stage_bytes(self, used: int) -> int:
        return padded(used, SWIZZLE_BYTES if self.warpgroups else WIDEST_ACCESS)

    def pitch(self, width: int) -> int:
        """Eight staged lines lie in different banks, by a swizzle or by padding."""
        return width * HALF + (0 if self.warpgroups else WIDEST_ACCESS)

    @staticmethod
    def operand_pitch(length: int) -> int:
        """Between the columns of a computed operand, so that two quads read different banks."""
        return padded(length * HALF, LINE) + LINE // 2

    @staticmethod
    def prologue_scratch(values: int) -> int:
        """Each warp's share of so many statistics."""
        return values * WARP * 2 * WORD

    def state_bytes(self, products: int, statistics: int) -> int:
        """Of all rows, with so many sums for each column and so many values for each row."""
        return padded(self.rows * (products * self.columns * WORD + statistics * 2 * WORD))
