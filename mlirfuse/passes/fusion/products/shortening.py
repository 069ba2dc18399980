"""Shortens the arithmetic on scores, whose count of instructions is a nested kernel's time.

Each rule moves a float32 result by an ulp or so, far less than the half type's rounding did.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from mlirfuse.ir.views.matrices import Product, terms_of
from mlirfuse.ir.views.nodes import Constant, Index, Node, NodeTable, Reduction, Result, Scalar
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.products.positions import positions_among
from mlirfuse.sizes import Expr, Kind

_MULTIPLY, _ADD, _SUBTRACT = "arith.mulf", "arith.addf", "arith.subf"
_SAFE_SCALES = 2.0**-16, 2.0**16  # two such factors neither overflow nor underflow together


def scores_among(nodes: Sequence[Node]) -> set[Node]:
    """The results of nested products, all that follows point by point, and its reductions."""
    found: set[Node] = set()
    for node in nodes:
        is_product = isinstance(node, Result) and bool(node.reduction.nested_axes)
        if is_product or (isinstance(node, (Scalar, Reduction)) and found & {*node.operands}):
            found.add(node)
    return found


def shortened(nest: Nest) -> Nest:
    table = nest.space.table
    positions: dict[Node, Node] = {  # which need only 32 bits
        node: table.add(Index("i64", (), position, ()))
        for node, position in positions_among(nest.nodes).items()
        if isinstance(node, Scalar) and node.dtype == "i64" and _is_small(position)
    }
    stores = table.rebuild_stores(nest.stores, lambda node: _simpler(table, node), positions)
    nest = replace(nest, stores=stores)
    scores = scores_among(nest.nodes)
    uses = Counter(operand for node in nest.nodes for operand in node.operands)
    # The difference from a row's maximum must be that of the very value that was compared.
    exponents = {n.operands[0] for n in scores if isinstance(n, Scalar) and n.name == "math.exp"}
    new: dict[Node, Node] = {}
    for node in nest.nodes:
        new[node] = table.add(replace(node, operands=tuple(new[o] for o in node.operands)))
        if node in scores and node not in exponents and _is(node, _ADD, _SUBTRACT):
            terms = [n for n, term in enumerate(node.operands) if _is(term, _MULTIPLY)]
            if lone := [n for n in terms if uses[node.operands[n]] == 1]:
                new[node] = _contracted(table, new[node], lone[0])
    return replace(nest, stores=tuple(new[store] for store in nest.stores))  # type: ignore[misc]


def _is_small(position: Expr) -> bool:
    """Whether it has an axis, and no factor that could take it far past one."""
    factors = (factor for monomial, factor in position.terms if monomial)
    return bool(position.of_kind(Kind.AXIS)) and all(abs(factor) == 1 for factor in factors)


def _is(node: Node, *names: str) -> bool:
    is_plain = isinstance(node, Scalar) and node.dtype == "f32" and not node.contracts
    return is_plain and isinstance(node, Scalar) and node.name in names


def _simpler(table: NodeTable, node: Node) -> Node:
    match node:
        case Scalar(
            name="arith.sitofp", operands=(Scalar(name="math.absi", operands=(Index() as x,)),)
        ):
            return table.op("math.absf", table.add(replace(node, operands=(x,))))
        case Scalar(operands=(Scalar(operands=(x, Constant(value=a))) as inner, Constant(value=b))):
            are_safe = all(_SAFE_SCALES[0] <= abs(n) <= _SAFE_SCALES[1] for n in (a, b))
            if _is(node, _MULTIPLY) and _is(inner, _MULTIPLY) and are_safe:
                return table.op(_MULTIPLY, x, table.constant(a * b, "f32"))
        case Result(reduction=Reduction(nested_axes=()) as total) if len(terms_of(total)) == 1:
            return _scaled_last(table, node, *terms_of(total))
        case Scalar(operands=(first, second)) if _is(node, _SUBTRACT):
            shared = [factor for factor in first.operands if factor in second.operands]
            if _is(first, _MULTIPLY) and _is(second, _MULTIPLY) and len(shared) == 1:
                rest = (term.operands[term.operands[0] is shared[0]] for term in (first, second))
                return table.op(_MULTIPLY, *shared, table.op(_SUBTRACT, *rest))
    return node


def _scaled_last(table: NodeTable, result: Node, term: Product) -> Node:
    """A constant factor of the weights moves out of their sum. bfloat16 has room at any scale."""
    for weights in (term.left, term.right):
        match weights:
            case Scalar(
                name="arith.truncf",
                dtype="bf16",
                operands=(Scalar(operands=(x, Constant(value=scale) as factor)) as scaled,),
            ):
                if _is(scaled, _MULTIPLY) and _SAFE_SCALES[0] <= abs(scale) <= _SAFE_SCALES[1]:
                    plain = table.rebuild(
                        [result], replaced={weights: table.op("arith.truncf", x, dtype="bf16")}
                    )
                    return table.op(_MULTIPLY, *plain, factor)
    return result


def _contracted(table: NodeTable, node: Node, position: int) -> Node:
    """A sum or difference as one fused multiply-add, of its operand at that position."""
    (a, b), other = node.operands[position].operands, node.operands[1 - position]
    if _is(node, _SUBTRACT):
        a, other = (
            (table.op("arith.negf", a), other) if position else (a, table.op("arith.negf", other))
        )
    return table.op("math.fma", a, b, other)
