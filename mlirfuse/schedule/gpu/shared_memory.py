"""What a GPU plan keeps in shared memory, and how much room that takes."""

from typing import NamedTuple

from mlirfuse.schedule.facts import AccessFacts
from mlirfuse.sizes import Atom, Kind
from mlirfuse.tiling import Loop, tile_box
from mlirfuse.units import WARP, WORD, ceil_div, padded

SMALLEST_ASYNC_COPY = 4
PRIVATE_SCRATCH = 512


class Scratch(NamedTuple):
    """A block's shared memory for combining, in bytes. Cached or transposed tiles follow it."""

    exchange: int = 0  # where the blocks of a cluster leave their states
    private: int = 0  # pieces that are used once, and so need no barrier before they are written
    reused: int = 0


def scratch_of(
    rows: Loop, sweep: Loop, state_bytes: int, *, scans: bool, columns: bool, sorts: bool
) -> Scratch:
    """`columns` says that the kernel has column partials."""
    if not state_bytes and not sorts:
        return Scratch()
    width, states = rows.threads * rows.vector, state_bytes * (sweep.unroll if scans else 1)
    entries = width * sweep.threads if rows.fastest and sweep.threads > 1 else WARP
    threads = rows.threads * sweep.threads
    of_columns = threads * sweep.vector * 8 if columns and rows.threads > 1 else 0
    exchange = width * (rows.splits.constant or 0) * state_bytes if rows.cluster else 0
    padding = 4 * states  # each array starts at a multiple of 16 bytes
    keys = threads * sweep.vector * sweep.unroll * 8 if sorts and sweep.threads > WARP else 0
    reused = max(entries * states, of_columns, keys, WARP * 8) + padding
    return Scratch(padded(exchange and exchange + padding), PRIVATE_SCRATCH, padded(reused))


def can_be_cached(access: AccessFacts, alignment: int, vector: int, rank: int) -> bool:
    """Whether asynchronous copies can bring the operand's whole vectors to shared memory."""
    full = len(access.offset.of_kind(Kind.AXIS)) == rank
    wide = alignment == vector and alignment * access.itemsize >= SMALLEST_ASYNC_COPY
    plain = access.buffer is not None and not access.writes and not access.conditional
    forwards = all(access.offset.stride(axis) != -1 for axis in access.offset.of_kind(Kind.AXIS))
    return plain and full and wide and forwards


def runs_across(access: AccessFacts, rows: Loop, sweep: Loop, axes: tuple[Atom, ...]) -> bool:
    """Whether the operand is contiguous along the loop that has no vectors."""
    along, across = (rows, sweep) if rows.fastest else (sweep, rows)
    step, other = (access.offset.stride(axes[loop.axes[-1]]) for loop in (along, across))
    plain = access.buffer is not None and not access.conditional
    return plain and other == 1 and step not in (0, 1)


def transpose_pitch(rows: Loop, sweep: Loop, itemsize: int) -> int:
    """The bytes from line to line, skewed so that a warp which crosses them uses many banks."""
    (lines, length), word = tile_box(rows, sweep), max(WORD, itemsize)
    skew = ceil_div(ceil_div(WARP, lines) * itemsize, word) | 1
    return (2 * ceil_div(length * itemsize, 2 * word) + skew) * word


def transpose_bytes(rows: Loop, sweep: Loop, itemsize: int) -> int:
    return padded(tile_box(rows, sweep)[0] * transpose_pitch(rows, sweep, itemsize))
