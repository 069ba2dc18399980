"""How many rows a CPU thread takes through a chain of kernels at a time."""

from mlirfuse.targets import CpuTarget
from mlirfuse.units import ceil_div, padded

# Each block packs a product's right operand anew, which takes as long as a dozen rows do.
FEWEST_ROWS, MOST_ROWS = 96, 768
ROWS_PER_TILE = 24  # a multiple of every register tile's height
SCRATCH_SHARE_OF_CACHE = 0.5  # the rest is for the packed operands
FEWEST_BLOCKS = 8  # or the blocks of all threads would be most of the tensor
LEAST_BUSY = 0.85  # the share of the cores' time that is used; each further part costs a total


def pays(batches: int, rows: int) -> bool:
    return batches * ceil_div(rows, FEWEST_ROWS) >= FEWEST_BLOCKS


def parts_per_batch(batches: int, rows: int, cores: int) -> int:
    """The fewest that keep the cores busy, if a thread must take a whole part."""
    most = max(1, min(cores, rows // FEWEST_ROWS))
    enough = (n for n in range(1, most) if batches * n >= LEAST_BUSY * padded(batches * n, cores))
    return next(enough, most)


def rows_per_block(batches: int, rows: int, row_bytes: int, parts: int, target: CpuTarget) -> int:
    """`row_bytes` is the scratch that each row needs."""
    fitting = int(target.cache * SCRATCH_SHARE_OF_CACHE) // max(1, row_bytes)
    blocks = ceil_div(rows, min(max(FEWEST_ROWS, fitting), MOST_ROWS))
    blocks = max(blocks, parts, ceil_div(target.cores, batches))
    return min(rows, padded(ceil_div(rows, blocks), ROWS_PER_TILE))
