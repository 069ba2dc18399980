"""A plan: how a kernel's points are dealt to threads, vectors and loop iterations."""

import enum
from dataclasses import dataclass

WARP = 32
WORD, WIDEST_ACCESS = 4, 16  # the bytes of a GPU register, and the most that one instruction moves
SECTOR, LINE = 32, 128  # the bytes that a GPU's memory moves at least, and at best


class Promotion(enum.Enum):
    """Where a row waits between sweeps."""

    NOWHERE = "memory"  # each sweep reads it again
    REGISTERS = "registers"  # a thread's share is one tile
    SHARED = "shared"  # GPU: the operands wait in shared memory, in their own types
    CACHE = "cache"  # CPU: costly values wait in a buffer of the thread's own


@dataclass(frozen=True)
class Plan:
    """The axes `rows` merge into one loop and the axes `swept` into another.

    A thread works on a tile of `unroll` vectors at a time. Vectors lie along the last swept axis,
    or `across` the rows, along the last row axis.
    """

    outer: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()
    across: bool = False
    vector: int = 1
    streaming: bool = False  # CPU: whole vectors are stored past the caches
    unroll: int = 1
    transposed: bool = False  # a tile's vectors are neighbours, so loads can run the other way
    apart: bool = False  # CPU: they lie far apart in the row, so memory serves several streams
    staged: bool = False  # GPU: operands that lie across the vectors turn in shared memory
    rows_per_tile: int = 1  # rows (or vectors of rows) that a block or a CPU thread takes at once
    threads_per_row: int = 1  # GPU threads that share a row in a block
    cluster: int = 1  # GPU blocks that share a row through shared memory
    blocks: int = 1  # GPU blocks that must fit a multiprocessor at once
    split: bool = False  # a row is dealt into parts, whose number follows the size
    online: bool = False  # dependent reductions share a sweep
    peeled: bool = False  # GPU: rows that start at different places in a vector are totalled apart
    levels: int = 1  # CPU: nested blocks of accumulators, which keep long sums accurate
    promotion: Promotion = Promotion.NOWHERE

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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(size: int) -> int:
    """In bytes, so that whatever follows it in a GPU's memory is aligned."""
    return ceil_div(size, WIDEST_ACCESS) * WIDEST_ACCESS


def power_of_two_above(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(0, n - 1).bit_length()


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most `n`, and at least 1."""
    return 1 << (max(1, n).bit_length() - 1)
