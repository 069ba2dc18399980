"""Finds the integers that are computed from the position alone, as a mask's are."""

import operator
from collections.abc import Callable, Iterable, Sequence

from mlirfuse.ir.builders.values import INTEGER_PREDICATES
from mlirfuse.ir.views.nodes import CHECKED_INDEX, Constant, Index, Node, Scalar
from mlirfuse.sizes import ONE, ZERO, Expr, Kind, expr

_ARITHMETIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
_DIVISIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "arith.divsi": operator.floordiv,
    "arith.remsi": operator.mod,
}


def positions_among(nodes: Iterable[Node]) -> dict[Node, Expr]:
    """The nodes are in their order. A condition that is settled has the position 0 or 1."""
    found: dict[Node, Expr] = {}
    for node in (node for node in nodes if node.dtype in ("i1", "i64")):
        if (own := _position(node, [found.get(operand) for operand in node.operands])) is not None:
            found[node] = own
    return found


def _position(node: Node, given: Sequence[Expr | None]) -> Expr | None:
    if isinstance(node, (Index, Constant)):
        return node.offset if isinstance(node, Index) else expr(int(node.value))
    if not isinstance(node, Scalar):
        return None
    is_wide = node.operands[-1].dtype == "i64"
    match node.name, given:
        case name, [Expr() as a, Expr() as b] if name in _ARITHMETIC and is_wide:
            return _ARITHMETIC[name](a, b)
        case name, [Expr() as a, Expr() as b] if name in _DIVISIONS and (b.constant or 0) > 0:
            return _DIVISIONS[name](a, b) if _is_natural(a) else None
        case name, [Expr() as a, Expr() as b] if name == CHECKED_INDEX:
            return a if _is_natural(a) and a.at_most(b - 1) else None
        case "arith.cmpi", [Expr() as a, Expr() as b] if is_wide:
            return _compared(node, a - b)
        case "arith.select", [Expr() as holds, chosen, other]:
            return chosen if holds == ONE else other
        case "arith.extui", [bit] if node.operands[0].dtype == "i1":
            return bit
        case "arith.andi", both if not is_wide and ZERO in both:
            return ZERO
        case "arith.xori", [Expr() as a, Expr() as b] if not is_wide:
            return expr(int(a != b))
    return None


def _is_natural(position: Expr) -> bool:
    """Whether it is never negative. A remainder never is, though its terms do not show that."""
    quotients = position.of_kind(Kind.QUOTIENT)
    return ZERO.at_most(position) or any(position == q.dividend % q.bound for q in quotients)


def _compared(node: Scalar, difference: Expr) -> Expr | None:
    if node.predicate == INTEGER_PREDICATES["lt"] and _is_natural(difference):
        return ZERO
    is_equality = node.predicate == INTEGER_PREDICATES["eq"] and difference.constant is not None
    return expr(int(difference == ZERO)) if is_equality else None
