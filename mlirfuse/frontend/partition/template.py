"""The cost model for the CPU's matmul template in the default mode, which times nothing."""

import math

import torch
from torch import fx

from mlirfuse.frontend.dynamo.sources import operator_name
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.support import fake
from mlirfuse.targets import CpuTarget, host_processor

# The fewest terms and the shortest side. A smaller product gains less than its compile takes.
_SMALLEST = 1 << 24, 32
_SMALLEST_CONVOLUTION = 1 << 18, 16  # which also saves a pass for its norm and activation
MOST_CORES = 8  # each packs operands for itself


def has_slow_library(target: CpuTarget) -> bool:
    """MKL has slower kernels on AMD's processors, and leaves their AVX-512 unused.

    A level names no maker, so an exported file is tuned for the processor that writes it.
    """
    is_amd = host_processor()[0].startswith("znver")
    return is_amd and "avx2" in target.features and target.cores <= MOST_CORES


def beats_library(product: fx.Node, target: CpuTarget) -> bool:
    """With AVX2 alone we gain a tenth, which packing the left operand or other sizes would lose."""
    left, right = fake(product.args[-2:])
    are_matrices = left.dtype == torch.float32 and left.dim() == right.dim() == 2
    if not are_matrices or not has_slow_library(target):
        return False
    convolves = operator_name(product) == "aten.convolution"
    fewest_terms, shortest_side = _SMALLEST_CONVOLUTION if convolves else _SMALLEST
    sides = [traced_size(side) for side in (*left.shape, right.shape[1])]
    if min(sides) < shortest_side or math.prod(sides) < fewest_terms:
        return False
    left_strides, right_strides = ([*map(traced_size, x.stride())] for x in (left, right))
    if 1 not in left_strides or 1 not in right_strides:
        return False
    is_static = all(type(side) is int for side in (*left.shape, *right.shape))
    return "avx512f" in target.features or (is_static and left_strides[1] == 1)
