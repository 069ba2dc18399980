"""The units in which hardware moves data, and rounding to them."""

from typing import TypeVar

from mlirfuse.sizes import Expr

WARP = 32
WORD, WIDEST_ACCESS = 4, 16  # the bytes of a GPU register, and the most that one instruction moves
SECTOR, LINE = 32, 128  # the bytes that a GPU's memory moves at least, and at best
CACHE_LINE = 64  # a CPU's

Count = TypeVar("Count", int, Expr)
# Leaves room for the last tile of the largest grid to overshoot.
LARGEST_32_BIT_INDEX = (1 << 31) - (1 << 26)


def ceil_div(a: Count, b: Count | int) -> Count:
    return (a + b - 1) // b


def padded(size: Count, unit: int = WIDEST_ACCESS) -> Count:
    """Rounded up, by default so that whatever follows so many bytes is aligned on a GPU."""
    return ceil_div(size, unit) * unit


def power_of_two_above(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(0, n - 1).bit_length()


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most `n`, and at least 1."""
    return 1 << (max(1, n).bit_length() - 1)
