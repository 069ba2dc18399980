"""What the launch of a kernel needs: the attributes of `fuse.launch`.

Every kernel takes, in this order: its symbols, the planner's `parameters`, the reciprocals of
`divisors`, its scalars, its buffers, the workspace and the counters. Each is 8 bytes wide. Sizes
here are over the first two groups.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlirfuse.sizes import ONE, ZERO, Expr

# Some of the planner's numbers. `THREADS` is the most of a CPU's that have enough work.
SPLITS, GROUPS, THREADS = "splits", "groups", "threads"
# A `listed` kernel's one argument: the number of entries, the block at which each ends, and then
# the usual arguments of each. CUDA takes up to 32,764 bytes.
TABLE_WORDS = 4088


@dataclass(frozen=True)
class Launch:
    parameters: tuple[str, ...] = ()
    divisors: tuple[Expr, ...] = ()
    index_bits: int = 64
    workspace_bytes: Expr = ZERO
    # The symbols that count the partial results of reductions across rows, and their values.
    partial_symbols: tuple[int, ...] = ()
    partial_counts: tuple[Expr, ...] = ()
    # A CPU's
    thread_bytes: Expr = ZERO  # of workspace for each thread, after the rest
    # A GPU's
    blocks: Expr = ONE
    threads: int = 1
    cluster: int = 1
    resident_blocks: int = 1  # that must fit a multiprocessor at once
    shared_bytes: Expr = ZERO
    scratch: tuple[int, ...] = (
        0,
        0,
        0,
    )  # at its start: bytes for the cluster, used once, and reused
    counters: Expr = ZERO  # 32 bits each, and zero before and after a launch
    cooperative: bool = False  # blocks wait for each other, so all must be resident
    clears_workspace: bool = False
    listed: bool = False  # one grid has the blocks of many calls

    def sizes(self, symbols: Sequence[int], planned: Mapping[str, int]) -> list[int]:
        """The values of the symbols, with the counts of partial results, and of the parameters."""
        values = [*symbols, *(planned[name] for name in self.parameters)]
        for number, count in zip(self.partial_symbols, self.partial_counts, strict=True):
            values[number] = count.evaluate(values)
        return values

    def fixed_arguments(self, sizes: Sequence[int]) -> bytes:
        """Those that are the same for all launches at these sizes."""
        reciprocals = [_reciprocal(divisor.evaluate(sizes)) for divisor in self.divisors]
        return struct.pack(f"<{len(sizes) + len(reciprocals)}q", *sizes, *reciprocals)


def changing_arguments(scalars: Sequence[str], buffers: int) -> struct.Struct:
    """Packs the rest: scalars of these types, the buffers, the workspace and the counters."""
    codes = "".join("d" if dtype == "f64" else "q" for dtype in scalars)
    return struct.Struct(f"<{codes}{'Q' * (buffers + 2)}")


def _reciprocal(divisor: int) -> int:
    """Lets a kernel divide 31-bit numbers by multiplying: a shift above a multiplier."""
    divisor = min(max(1, divisor), 1 << 31)
    shift = (divisor - 1).bit_length()
    return shift << 32 | ((1 << 32) * ((1 << shift) - divisor) // divisor + 1)
