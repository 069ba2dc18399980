"""The cost model for the CPU's matmul template in the default mode, which times nothing."""

import math

import torch
from torch import fx

from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.support import fake
from mlirfuse.targets import CpuTarget, host_processor

FEWEST_TERMS = 1 << 24  # a smaller product gains less than its compile takes
SHORTEST_SIDE = 32
MOST_CORES = 8  # each packs operands for itself


def beats_library(product: fx.Node, target: CpuTarget) -> bool:
    """On AMD's processors, where MKL has slower kernels.

    It leaves AVX-512 unused there. With AVX2 we gain a tenth, which packing the left operand or
    a size that was not the traced one would lose.
    """
    left, right = fake(product.args[-2:])
    # A level names no maker, so an exported file is tuned for the processor that writes it.
    is_amd = host_processor()[0].startswith("znver")
    if not is_amd or "avx2" not in target.features or target.cores > MOST_CORES:
        return False
    if left.dtype != torch.float32 or left.dim() != 2 or right.dim() != 2:
        return False
    sides = [traced_size(side) for side in (*left.shape, right.shape[1])]
    if min(sides) < SHORTEST_SIDE or math.prod(sides) < FEWEST_TERMS:
        return False
    left_strides, right_strides = ([*map(traced_size, x.stride())] for x in (left, right))
    if 1 not in left_strides or 1 not in right_strides:
        return False
    is_static = all(type(side) is int for side in (*left.shape, *right.shape))
    return "avx512f" in target.features or (is_static and left_strides[1] == 1)
