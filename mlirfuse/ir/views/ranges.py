"""What the ops that make an integer prove of its value."""

from collections.abc import Iterable, Mapping, Sequence

from mlirfuse.dtypes import BITS, is_float
from mlirfuse.ir.builders.values import INTEGER_PREDICATES
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Constant,
    Index,
    Node,
    NodeTable,
    Scalar,
    in_order,
)

Range = tuple[int, int]  # the least and the greatest, as signed numbers; an i1 is 0 or 1

_CODES = {code: name for name, code in INTEGER_PREDICATES.items()}


def whole_range(dtype: str) -> Range:
    return (0, 1) if dtype == "i1" else (-1 << BITS[dtype] - 1, (1 << BITS[dtype] - 1) - 1)


def ranges_of(
    nodes: Iterable[Node], given: Mapping[Node, Range] | None = None
) -> dict[Node, Range]:
    """Of the integers among the nodes, which come after their operands."""
    found = dict(given or {})
    for node in nodes:
        if node.dtype and not is_float(node.dtype) and node not in found:
            least, greatest = whole = whole_range(node.dtype)
            operands = [found.get(operand, whole) for operand in node.operands]
            own = _wrapped(node, found) or _range(node, operands)
            found[node] = own if own and least <= own[0] and own[1] <= greatest else whole
    return found


def _wrapped(node: Node, found: Mapping[Node, Range]) -> Range | None:
    """Of `x + size if x < 0 else x`, which is how a negative index counts from the end."""
    match node:
        case Scalar(
            name="arith.select",
            operands=(
                Scalar(name="arith.cmpi", operands=(tested, Constant(value=0))) as test,
                Scalar(name="arith.addi", operands=(summand, size)),
                x,
            ),
        ) if tested is summand is x and test.predicate == INTEGER_PREDICATES["lt"]:
            (low, high), (least, most) = found[x], found[size]
            return found[x] if low >= 0 else (min(0, low + least), max(high, most - 1))
    return None


def _arithmetic(name: str, operands: Sequence[Range]) -> Range | None:
    match name, operands:
        case "arith.addi", [(a, b), (c, d)]:
            return a + c, b + d
        case "arith.subi", [(a, b), (c, d)]:
            return a - d, b - c
        case "arith.muli", [first, second]:
            products = [a * b for a in first for b in second]
            return min(products), max(products)
        case "arith.minsi", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "arith.maxsi", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "math.absi", [(low, high)]:
            return max(0, low, -high), max(-low, high)
        case "arith.divsi", [(low, high), (least, _)] if least >= 0:  # a zero divides as a one
            return -(max(0, -low) // max(1, least)), max(0, high) // max(1, least)
        case "arith.remsi", [(low, high), (least, most)] if 0 <= least <= most > 0:
            return min(0, max(low, 1 - most)), max(0, min(high, most - 1))
        case _, [(_, high), (least, most)] if name == CHECKED_INDEX and least >= 0:
            return 0, max(0, min(high, most - 1))  # a bad index becomes zero
    return None


def _comparison(predicate: str, first: Range, second: Range) -> Range | None:
    (a, b), (c, d) = first, second
    are_apart, are_equal = b < c or d < a, a == b == c == d
    outcomes = {"eq": (are_equal, are_apart), "ne": (are_apart, are_equal)}
    outcomes |= {"lt": (b < c, a >= d), "le": (b <= c, a > d)}
    outcomes |= {"gt": (a > d, b <= c), "ge": (a >= d, b < c)}
    always, never = outcomes.get(predicate, (False, False))
    return int(always), int(not never)


def _range(node: Node, operands: Sequence[Range]) -> Range | None:
    if isinstance(node, Constant):
        return int(node.value), int(node.value)
    if isinstance(node, Index) and (position := node.offset.constant) is not None:
        return position, position
    match node.name if isinstance(node, Scalar) else "", operands:
        case "arith.extui", [(low, _)] if low < 0:
            return 0, (1 << BITS[node.operands[0].dtype]) - 1
        case "arith.extui" | "arith.trunci", [same]:
            return same
        case "arith.extsi", [same] if node.operands[0].dtype != "i1":
            return same
        case "arith.andi", [(a, b), (c, d)] if a == b and c == d:
            return a & c, a & c
        case "arith.andi", both if any(low >= 0 for low, _ in both):
            return 0, min(high for low, high in both if low >= 0)
        case "arith.shrsi", [(low, high), (distance, most)] if distance == most >= 0:
            return low >> distance, high >> distance
        case "arith.select", [(low, high), chosen, other]:
            either = min(chosen[0], other[0]), max(chosen[1], other[1])
            return chosen if low else either if high else other
        case "arith.cmpi", [first, second] if node.operands[0].dtype != "i1":
            assert isinstance(node, Scalar)
            return _comparison(_CODES.get(node.predicate or 0, ""), first, second)
        case name, _ if node.dtype != "i1":
            return _arithmetic(name, operands)
    return None


def folded(table: NodeTable, root: Node) -> Node:
    """With a constant for each integer that has just one value, and without the dead choices."""
    known = ranges_of(in_order([root]))
    settled: dict[Node, Node] = {
        node: table.constant(low, node.dtype) for node, (low, high) in known.items() if low == high
    }

    def chosen(node: Node) -> Node:
        match node:
            case Scalar(name="arith.select", operands=(Constant(value=holds), first, second)):
                return first if holds else second
        return node

    return table.rebuild([root], chosen, settled)[0]
