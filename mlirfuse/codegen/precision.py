"""Finds where cheaper arithmetic cannot be told from the exact kind."""

import struct

from mlirfuse.dtypes import is_float, is_narrow_float
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import STEP_FUNCTIONS, Constant, Node, Reduction, Result, Scalar, Store

_PICKS_AN_OPERAND = {"arith.maximumf", "arith.minimumf", "arith.negf", "math.absf", "arith.select"}
_LONGEST_PROOF = 6


def coarse_nodes(kernel: Kernel) -> set[Node]:
    """Elementwise values that only end in a half type, whose rounding hides an error of 2**-20."""
    exact: set[Node] = set()
    for node in reversed(kernel.nodes):
        if isinstance(node, Scalar) and is_narrow_float(node.dtype):
            continue
        is_step = isinstance(node, Scalar) and node.name in STEP_FUNCTIONS
        smooth = is_float(node.dtype) and not is_step
        if node in exact or isinstance(node, Store) or not (smooth or isinstance(node, Reduction)):
            exact.update(node.operands)
    elementwise = (n for n in kernel.nodes if not kernel.reduced or not kernel.is_per_row(n))
    return {node for node in elementwise if node not in exact}


def is_representable(node: Node, dtype: str, depth: int = 0) -> bool:
    """Whether rounding this f32 value to the narrow `dtype` provably changes nothing."""
    match node:
        case Constant(value=value):
            if value in (0, 1, -1):
                return True
            return dtype == "bf16" and struct.pack("<f", value)[:2] == b"\0\0"
        case Scalar(name="arith.extf", operands=(source,)):
            return source.dtype == dtype
        case Scalar(name=name) if name in _PICKS_AN_OPERAND and depth < _LONGEST_PROOF:
            floats = (operand for operand in node.operands if is_float(operand.dtype))
            return all(is_representable(operand, dtype, depth + 1) for operand in floats)
        case Result() if node.reduction.combiner.single_op in _PICKS_AN_OPERAND:
            return is_representable(node.reduction.operands[0], dtype, depth + 1)
    return False
