"""Evaluates a nest's values far to one side of the diagonal, where an index mask has settled."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlirfuse.dtypes import is_float
from mlirfuse.ir.builders.values import FLOAT_PREDICATES, INTEGER_PREDICATES
from mlirfuse.ir.views.nodes import Buffer, Constant, Load, Node, Scalar
from mlirfuse.passes.fusion.products.positions import positions_among
from mlirfuse.sizes import Atom, Expr, Kind, expr

_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_COMPARISONS = {
    (op, codes[name]): test
    for op, codes in (("arith.cmpi", INTEGER_PREDICATES), ("arith.cmpf", FLOAT_PREDICATES))
    for name, test in _TESTS.items()
}
# They keep 0, 1 and the infinities, which are all that is followed.
_CASTS = {f"arith.{name}" for name in ("extf", "truncf", "extui", "trunci", "uitofp", "sitofp")}
_FOLLOWED = 0, 1, math.inf, -math.inf


@dataclass(frozen=True)
class Side:
    """The columns at least `distance` past their row, or if `sign` is -1, before it."""

    sign: int
    distance: Expr


class Diagonal:
    """Of `nodes` in their order, where `gap` is the column's position less the row's."""

    def __init__(self, nodes: Iterable[Node], gap: Expr, column: Atom, moving: set[Atom]) -> None:
        self.nodes = list(nodes)
        # For each comparison: 1 if its first operand gains along the columns, or else -1, and the
        # sides on which it is settled.
        self.comparisons: dict[Node, tuple[int, dict[int, Side]]] = {}
        positions = positions_among(self.nodes)
        for node in self.nodes:
            match node, [positions.get(operand) for operand in node.operands]:
                case Scalar(name="arith.cmpi"), [Expr() as a, Expr() as b]:
                    if found := _settled_sides(a - b, gap, column, moving):
                        self.comparisons[node] = found

    def sides(self, sign: int) -> Iterator[Side]:
        """From which on one of the comparisons no longer changes."""
        return (sides[sign] for _, sides in self.comparisons.values())

    def values(self, side: Side, buffers: Mapping[Buffer, float]) -> dict[Node, float]:
        """Those that are the same all over the side. `buffers` have such a value there."""
        known: dict[Node, float] = {}
        for node in self.nodes:
            value: float | None = None
            if isinstance(node, Constant):
                value = node.value
            elif isinstance(node, Load) and not node.guards:
                value = buffers.get(node.buffer)
            elif isinstance(node, Scalar) and node in self.comparisons:
                slope, sides = self.comparisons[node]
                test = _COMPARISONS.get((node.name, node.predicate or 0))
                if test and sides[side.sign].distance.at_most(side.distance):
                    value = test(slope * side.sign, 0)
            elif isinstance(node, Scalar):
                value = _applied(node, [known.get(operand) for operand in node.operands])
            if value is not None:
                known[node] = value
        return known


def _settled_sides(
    difference: Expr, gap: Expr, column: Atom, moving: set[Atom]
) -> tuple[int, dict[int, Side]] | None:
    """If it is a multiple of the gap, but for a rest that has no axis and no `moving` atom.

    A quotient, as in a mask of blocks, counts as the exact one less a fraction.
    """
    quotients = [q for q in difference.of_kind(Kind.QUOTIENT) if q.dividend.of_kind(Kind.AXIS)]
    scale = math.lcm(*(q.bound.constant or 0 for q in quotients))
    scaled, fractions = difference * scale, []
    for quotient in quotients if scale else ():
        weight = dict(scaled.terms).get((quotient,), 0) // quotient.bound.evaluate(())
        scaled += (quotient.dividend - quotient.expr * quotient.bound) * weight
        fractions.append(-weight * (quotient.bound.evaluate(()) - 1))
    slope = (scaled.stride(column) or expr(0)).constant
    rest = scaled - gap * (slope or 0)
    is_fixed = not rest.of_kind(Kind.AXIS) and rest.atoms.isdisjoint(moving)
    if not slope or not is_fixed or (abs(slope) > 1 and rest.constant is None):
        return None
    direction, sides = 1 if slope > 0 else -1, {}
    for sign in (-1, 1):
        against = sum(max(0, -fraction * direction * sign) for fraction in fractions)
        unsettled = against - rest * (direction * sign)
        sides[sign] = Side(sign, (unsettled // abs(slope) if abs(slope) > 1 else unsettled) + 1)
    return direction, sides


def _applied(node: Scalar, operands: list[float | None]) -> float | None:
    """What is unknown counts as finite: a mask is there to rule it out."""
    match node.name.partition(".")[2], operands:
        case "select", [condition, chosen, other] if condition is not None:
            return chosen if condition else other
        case "select", [_, chosen, other] if chosen == other:
            return chosen
        case "andi", both if 0 in both:
            return 0
        case "ori", both if node.dtype == "i1" and 1 in both:
            return 1
        case "andi" | "ori" | "xori" as name, [a, b] if a in (0, 1) and b in (0, 1):
            return float({"andi": a and b, "ori": a or b, "xori": a != b}[name] or 0)
        case "cmpi" | "cmpf", [a, b] if a in _FOLLOWED and b in _FOLLOWED:
            test = _COMPARISONS.get((node.name, node.predicate or 0))
            is_signed_bit = node.operands[0].dtype == "i1" and test not in (
                operator.eq,
                operator.ne,
            )
            return None if test is None or is_signed_bit else test(a, b)
        case "addf", [a, b] if -math.inf in (a, b) and math.inf not in (a, b):
            return -math.inf
        case "subf", [a, b] if a == -math.inf != b:
            return a
        case "mulf", both if 0 in both and all(x is None or math.isfinite(x) for x in both):
            return 0
        case "mulf" | "divf", [a, b] if a == -math.inf and b is not None and 0 < b < math.inf:
            return a
        case "addf" | "subf", [0, 0]:
            return 0
        case "negf", [0]:
            return 0
        case "divf", [0, b] if b != 0:
            return 0
        case "exp" | "exp2", [a] if a == -math.inf:
            return 0
        case _, [a] if node.name in _CASTS and a in _FOLLOWED:
            is_sign = node.name == "arith.sitofp" and node.operands[0].dtype == "i1"
            keeps = is_float(node.dtype) or not is_float(node.operands[0].dtype)
            return a if keeps and not is_sign else None
    return None
