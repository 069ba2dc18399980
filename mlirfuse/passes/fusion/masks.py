"""Evaluates a nest's values far to one side of the diagonal, where an index mask has settled."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlirfuse.dtypes import is_float
from mlirfuse.ir.builders.values import FLOAT_PREDICATES, INTEGER_PREDICATES
from mlirfuse.ir.views.nodes import Buffer, Constant, Index, Load, Node, Scalar
from mlirfuse.sizes import Atom, Expr, Kind, expr

_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_COMPARISONS = {
    (op, codes[name]): test
    for op, codes in (("arith.cmpi", INTEGER_PREDICATES), ("arith.cmpf", FLOAT_PREDICATES))
    for name, test in _TESTS.items()
}
_ARITHMETIC = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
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
        # Each comparison of `slope * gap + rest` with zero, where no `moving` atom is in the rest.
        self.comparisons: dict[Node, tuple[int, Expr]] = {}
        positions: dict[Node, Expr] = {}
        for node in self.nodes:
            given = [positions.get(operand) for operand in node.operands]
            match node, given:
                case Index(), _:
                    positions[node] = node.offset
                case Constant(dtype="i64"), _:
                    positions[node] = expr(int(node.value))
                case Scalar(name=name), [Expr() as a, Expr() as b] if name in _ARITHMETIC:
                    positions[node] = _ARITHMETIC[name](a, b)
                case Scalar(name="arith.cmpi"), [Expr() as a, Expr() as b]:
                    slope = ((a - b).stride(column) or expr(0)).constant
                    rest = a - b - gap * (slope or 0)
                    is_fixed = not rest.of_kind(Kind.AXIS) and rest.atoms.isdisjoint(moving)
                    if slope in (1, -1) and is_fixed:
                        self.comparisons[node] = slope, rest

    def sides(self, sign: int) -> Iterator[Side]:
        """From which on one of the comparisons no longer changes."""
        return (Side(sign, 1 - rest * (slope * sign)) for slope, rest in self.comparisons.values())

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
                slope, rest = self.comparisons[node]
                test = _COMPARISONS.get((node.name, node.predicate or 0))
                if test and (1 - rest * (slope * side.sign)).at_most(side.distance):
                    value = test(slope * side.sign, 0)
            elif isinstance(node, Scalar):
                value = _applied(node, [known.get(operand) for operand in node.operands])
            if value is not None:
                known[node] = value
        return known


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
