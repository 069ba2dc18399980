"""Finds the vectors in which a shifted, clamped or reflected index simply counts up.

Such an index is linear in pieces. If a vector's first and last lane lie in the same piece, so do
the lanes between them, and two scalar evaluations tell all.
"""

from collections.abc import Sequence

from mlirfuse.codegen.evaluator import Evaluator
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.values import INTEGER_PREDICATES, Value, constant
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Constant,
    Index,
    Load,
    Node,
    Parameter,
    Scalar,
    in_order,
)
from mlirfuse.sizes import indirect

_LINEAR = {"arith.addi", "arith.subi", "arith.select"}
_TWO_PIECES = {"arith.minsi", "arith.maxsi", "math.absi"}
_ORDERINGS = {INTEGER_PREDICATES[name] for name in ("lt", "le", "gt", "ge")}


def computed_index(
    evaluator: Evaluator, point: Point, node: Node, steps: Sequence[int] = (1,)
) -> Node | None:
    """That of a load whose lanes differ only by an index computed from the position.

    The index counts in one of these `steps` of elements.
    """
    if not isinstance(node, Load) or node.guards or point.axis is None:
        return None
    moving = [pair for pair in enumerate(node.operands) if evaluator.varies(point, pair[1])]
    if len(moving) != 1 or evaluator.kernel.axes[point.axis] in node.offset.atoms:
        return None
    ((number, index),) = moving
    nodes = in_order([index])
    is_computed = all(isinstance(n, (Constant, Parameter, Index, Scalar)) for n in nodes)
    step = node.offset.stride(indirect(number))
    return index if is_computed and step is not None and step.constant in steps else None


def is_piecewise_linear(evaluator: Evaluator, point: Point, index: Node) -> bool:
    def is_known(node: Node) -> bool:
        match node:
            case Index() if point.axis is not None:
                return node.offset.stride(evaluator.kernel.axes[point.axis]) is not None
            case Scalar(name="arith.cmpi", operands=(left, _)):
                return node.predicate in _ORDERINGS and left.dtype == "i64"
            case Scalar(name="arith.muli"):  # a larger factor could overflow between the ends
                return any(isinstance(n, Constant) and abs(n.value) == 1 for n in node.operands)
            case Scalar(name=name) if name in ("arith.remsi", CHECKED_INDEX):
                return not evaluator.varies(point, node.operands[1])
        return (
            isinstance(node, Scalar) and node.name in _LINEAR | _TWO_PIECES and node.dtype == "i64"
        )

    return all(is_known(node) for node in in_order([index]) if evaluator.varies(point, node))


def first_of_run(evaluator: Evaluator, point: Point, index: Node) -> tuple[Value, Value]:
    """The index in the first lane, and whether each further lane has the next one, in bounds."""
    assert point.axis is not None
    last = point.indices | {point.axis: point.indices[point.axis] + (point.lanes - 1)}
    ends, holds = (Point(point.indices), Point(last)), constant(1, "i1")
    for node in in_order([index]):
        if not evaluator.varies(point, node):
            ends[0].values[node] = ends[1].values[node] = evaluator.value(point, node)
            continue
        pieces = []
        for end in ends:
            operands = [end[operand] for operand in node.operands]
            if not isinstance(node, Scalar):
                end.values[node] = evaluator.value(end, node)
            elif node.name == CHECKED_INDEX:
                end.values[node] = operands[0]
                holds &= operands[0].compare("ult", operands[1])
            else:
                end.values[node] = evaluator.apply(node, operands)
                if node.name == "arith.cmpi":
                    pieces.append(end[node])
                elif node.name in _TWO_PIECES:
                    pieces.append(operands[0] < (operands[1] if operands[1:] else 0))
                elif node.name == "arith.remsi":
                    pieces.append(operands[0] - end[node])  # the multiple that was taken off
        holds = holds & pieces[0].eq(pieces[1]) if pieces else holds
    return ends[0][index], holds & (ends[1][index] - ends[0][index]).eq(point.lanes - 1)
