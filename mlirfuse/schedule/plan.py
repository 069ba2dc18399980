"""A plan: how a kernel's points are distributed over threads, vectors and loop iterations."""

import enum
from dataclasses import dataclass

from mlirfuse.tiling import Packing


class Promotion(enum.Enum):
    """Where a row is held between sweeps."""

    NOWHERE = "memory"  # each sweep reads it again
    REGISTERS = "registers"  # a thread's share is one tile
    SHARED = "shared"  # GPU: the operands are cached in shared memory, in their own types
    CACHE = "cache"  # CPU: costly values are cached in a buffer of the thread's own


@dataclass(frozen=True)
class ProductPlan:
    """A register tile is `rows` by `vectors` of `lanes` f32 each."""

    rows: int
    vectors: int
    lanes: int
    left: Packing
    right: Packing


@dataclass(frozen=True)
class MmaPlan:
    """A warp's fragments along each axis, and the tiles that are staged at once."""

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 1  # that multiply together: 4 for `wgmma`


@dataclass(frozen=True)
class Plan:
    """The axes `outer` merge into the loop over rows, and the axes `inner` into a row's sweep.

    A thread works on a tile of `unroll` vectors at a time. Vectors lie along the last inner axis,
    or `across` the rows, along the last outer one. A plan with a `product` has no other field.
    """

    outer: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()
    across: bool = False
    vector: int = 1
    streaming: bool = False  # CPU: whole vectors are stored past the caches
    unroll: int = 1
    transposed: bool = False  # a tile's vectors are neighbours, so loads can run the other way
    apart: bool = False  # CPU: they lie far apart in the row, so memory serves several streams
    staged: bool = False  # GPU: operands in the other layout are transposed in shared memory
    rows_per_tile: int = 1  # rows (or vectors of rows) that a block or a CPU thread takes at once
    threads_per_row: int = 1  # GPU threads that share a row in a block
    cluster: int = 1  # GPU blocks that share a row through shared memory
    blocks: int = 1  # GPU blocks that must fit a multiprocessor at once
    split: bool = False  # a row is split, into as many pieces as its size calls for
    online: bool = False  # dependent reductions share a sweep
    peeled: bool = False  # GPU: alignment peeling; each alignment has its own column partials
    levels: int = 1  # CPU: nested blocks of accumulators, which keep long sums accurate
    promotion: Promotion = Promotion.NOWHERE
    jam: tuple[int, ...] = ()  # CPU: for each parallel axis, the rows that share a sweep
    product: ProductPlan | None = None
    mma: MmaPlan | None = None  # GPU: the products run on tensor cores
    early: bool = False  # GPU: the kernel starts while the one before it ends
    listed: bool = False  # GPU: one launch serves the calls for many tensors

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_tile

    @property
    def vector_axis(self) -> int | None:
        axes = self.outer if self.across else self.inner
        return axes[-1] if axes else None


@dataclass(frozen=True)
class Choice:
    plan: Plan
    reason: str
