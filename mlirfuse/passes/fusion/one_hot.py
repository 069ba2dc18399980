"""A sum in which a comparison with the position picks one term needs no loop."""

from collections.abc import Sequence

from mlirfuse.ir.builders.values import INTEGER_PREDICATES
from mlirfuse.ir.views.nodes import (
    Constant,
    Index,
    Node,
    NodeTable,
    ReductionKind,
    Scalar,
    in_order,
)
from mlirfuse.ir.views.program import TensorReduction
from mlirfuse.sizes import Atom

_KEEP_ZERO = ("arith.extf", "arith.truncf")


def _before_casts(node: Node) -> Node:
    while isinstance(node, Scalar) and node.name in _KEEP_ZERO:
        node = node.operands[0]
    return node


def _is_zero(node: Node) -> bool:
    return isinstance(plain := _before_casts(node), Constant) and plain.value == 0


def sum_of_one_hot(
    table: NodeTable, reduction: TensorReduction, inputs: Sequence[Node], reduced: Sequence[Atom]
) -> Node | None:
    """Rewrites `sum(v if j == t else 0 for j in range(n))` as `v if 0 <= t < n else 0`."""
    if (
        reduction.kind is not ReductionKind.REDUCE
        or reduction.combiner.single_op != "arith.addf"
        or len(reduced) != 1
    ):
        return None
    (axis,) = reduced
    match _before_casts(inputs[0]):
        case Scalar(
            name="arith.select", operands=(Scalar(name="arith.cmpi") as test, value, other)
        ) if _is_zero(other):
            others = [
                n for n in test.operands if not (isinstance(n, Index) and n.offset == axis.expr)
            ]
            moves = any(axis in e.atoms for node in in_order([value, *others]) for e in node.exprs)
            if test.predicate == INTEGER_PREDICATES["eq"] and len(others) == 1 and not moves:
                inside = table.compare(
                    "ult", others[0], table.add(Index("i64", (), axis.bound, ()))
                )
                picked = table.rebuild(inputs, replaced={test: inside})
                return table.inline(
                    reduction.combiner.results, [*reduction.combiner.identity, *picked]
                )[0]
    return None
