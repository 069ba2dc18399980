"""The cost model for the CPU's matmul template in the default mode, which times nothing."""

import math

import torch
from torch import fx

from mlirfuse.frontend.partition.support import fake
from mlirfuse.targets import CpuTarget

FEWEST_TERMS = 1 << 24  # a smaller product gains less than its compile takes
SHORTEST_SIDE = 32
MOST_CORES = 8  # each packs operands for itself


def beats_library(product: fx.Node, target: CpuTarget) -> bool:
    """On AMD's processors, where MKL has slower kernels, if the left operand needs no packing."""
    left, right = fake(product.args[-2:])
    if not target.cpu.startswith("znver") or target.cores > MOST_CORES:
        return False
    if left.dtype != torch.float32 or left.dim() != 2 or right.dim() != 2:
        return False
    sides = (*left.shape, right.shape[1])
    if any(type(number) is not int for number in (*sides, *left.stride(), *right.stride())):
        return False
    is_large = min(sides) >= SHORTEST_SIDE and math.prod(sides) >= FEWEST_TERMS
    return is_large and left.stride(1) == 1 and 1 in right.stride()
