"""What the ops that make an integer prove of its value."""

from collections.abc import Iterable, Sequence

from mlirfuse.dtypes import BITS, is_float
from mlirfuse.ir.builders.values import INTEGER_PREDICATES
from mlirfuse.ir.views.nodes import Constant, Index, Node, NodeTable, Scalar, in_order

Range = tuple[int, int]  # the least and the greatest, as signed numbers; an i1 is 0 or 1

_CODES = {code: name for name, code in INTEGER_PREDICATES.items()}


def _whole(dtype: str) -> Range:
    return (0, 1) if dtype == "i1" else (-1 << BITS[dtype] - 1, (1 << BITS[dtype] - 1) - 1)


def ranges_of(nodes: Iterable[Node]) -> dict[Node, Range]:
    """Of the integers among the nodes, which come after their operands."""
    found: dict[Node, Range] = {}
    for node in nodes:
        if node.dtype and not is_float(node.dtype):
            least, greatest = whole = _whole(node.dtype)
            own = _range(node, [found.get(operand, whole) for operand in node.operands])
            found[node] = own if own and least <= own[0] and own[1] <= greatest else whole
    return found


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
        case "arith.cmpi", [(a, b), (c, d)] if a == b and c == d and node.operands[0].dtype != "i1":
            assert isinstance(node, Scalar)
            outcomes = {"eq": a == c, "ne": a != c, "lt": a < c, "le": a <= c}
            holds = (outcomes | {"gt": a > c, "ge": a >= c}).get(_CODES[node.predicate or 0])
            return None if holds is None else (int(holds), int(holds))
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
