"""Finds the layout in which a scan or a sort must leave its results.

Its kernel cannot transpose, so another does: before it or after, wherever the bytes are fewer.
"""

from collections.abc import Mapping

from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.ir.views.nodes import ReductionKind
from mlirfuse.ir.views.program import (
    Definition,
    Elementwise,
    Output,
    Program,
    ReductionResult,
    TensorReduction,
)
from mlirfuse.passes.fusion.cones import is_free
from mlirfuse.sizes import indices_of


def narrow_operands(program: Program) -> Mapping[TensorReduction, tuple[Definition, Shape]]:
    """The operand of each that has fewer bytes than the program's results, and their strides."""
    results: dict[TensorReduction, list[Output]] = {}
    for output in (each for each in program.outputs if each.destination is None):
        tensor = output.value
        while _is_conversion(tensor):
            (tensor,) = tensor.operands
        if isinstance(tensor, ReductionResult) and isinstance(tensor.operands[0], TensorReduction):
            results.setdefault(tensor.operands[0], []).append(output)
    found = {}
    for reduction, outputs in results.items():
        operand, strides = reduction.operands[0], outputs[0].strides
        while _is_conversion(operand) and is_free(operand):
            (operand,) = operand.operands
        is_narrow = size_of(operand.dtype) < sum(size_of(each.value.dtype) for each in outputs)
        is_ordered = reduction.kind is not ReductionKind.REDUCE
        if is_ordered and is_narrow and all(each.strides == strides for each in outputs):
            found[reduction] = operand, strides
    return found


def _is_conversion(tensor: Definition) -> bool:
    """Of one tensor, element by element."""
    if not isinstance(tensor, Elementwise) or len(tensor.operands) != 1:
        return False
    return (
        list(tensor.indices[0]) == indices_of(tensor.shape) == indices_of(tensor.operands[0].shape)
    )
