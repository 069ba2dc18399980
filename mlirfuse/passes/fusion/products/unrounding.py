"""Drops the roundings between a nested product and the reductions that consume it.

Eager rounds each step to a half type only because it stores each. Where a score is compared or
ranked, ties depend on those roundings, and they all stay. The rows' statistics must be those of the
very scores that they are used with. So where scores are stored, or another pass computes them
again, only the roundings after an exponential go.
"""

from collections.abc import Sequence
from dataclasses import replace

from mlirfuse.dtypes import is_float
from mlirfuse.ir.views.matrices import HALF_TYPES
from mlirfuse.ir.views.nodes import (
    COSTLY_OPS,
    STEP_FUNCTIONS,
    Constant,
    Index,
    Node,
    NodeTable,
    Reduction,
    Result,
    Scalar,
)
from mlirfuse.passes.fusion.nest import Nest


def unrounded(nests: Sequence[Nest], *, trains: bool) -> list[Nest]:
    scores = _scores(nodes := [node for nest in nests for node in nest.nodes])
    is_stored = any(store.operands[0] in scores for nest in nests for store in nest.stores)
    if any(map(_is_a_step, scores)):
        return list(nests)
    free = _after_exponentials(nodes) & scores if trains or is_stored else scores
    return [_Unrounding(n.space.table).of(n, free) if n.nested else n for n in nests]


def _after_exponentials(nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in (node for node in nodes if isinstance(node, Scalar)):
        if node.name == "math.exp" or found & {*node.operands}:
            found.add(node)
    return found


def _scores(nodes: Sequence[Node]) -> set[Node]:
    """The results of nested products, all that follows point by point, and its reductions."""
    found: set[Node] = set()
    for node in nodes:
        is_product = isinstance(node, Result) and bool(node.reduction.nested_axes)
        if is_product or (isinstance(node, (Scalar, Reduction)) and found & {*node.operands}):
            found.add(node)
    return found


def _is_a_step(score: Node) -> bool:
    if isinstance(score, Reduction):
        return len(score.operands) > 1
    return not is_float(score.dtype) or (isinstance(score, Scalar) and score.name in STEP_FUNCTIONS)


class _Unrounding:
    def __init__(self, table: NodeTable) -> None:
        self.table = table

    def of(self, nest: Nest, free: set[Node]) -> Nest:
        """Only the `free` nodes lose a rounding."""
        scores, new = _scores(nest.nodes), dict[Node, Node]()
        for node in nest.nodes:
            operands = [new[operand] for operand in node.operands]
            if isinstance(node, Scalar) and node.contracts and node.name == "arith.mulf":
                pairs = zip(node.operands, operands, strict=True)
                operands = [self._rounded(own, old) if old in scores else own for old, own in pairs]
            copy = self.table.add(replace(node, operands=tuple(operands)))
            is_widening = isinstance(node, Scalar) and node.name == "arith.extf"
            if is_widening and node in free and operands[0].dtype in HALF_TYPES:
                copy = self._before_rounding(operands[0]) if node.dtype == "f32" else copy
            new[node] = self._folded(copy)
        return replace(nest, stores=tuple(new[store] for store in nest.stores))  # type: ignore[misc]

    def _rounded(self, value: Node, old: Node) -> Node:
        """Tensor cores need an operand in its half type."""
        if not isinstance(old, Scalar) or old.name != "arith.extf":
            return value
        narrow = self.table.op("arith.truncf", value, dtype=old.operands[0].dtype)
        return self.table.op("arith.extf", narrow, dtype="f32")

    def _before_rounding(self, narrow: Node) -> Node:
        match narrow:
            case Scalar(name="arith.truncf", operands=(Scalar(dtype="f32") | Result() as wide,)):
                return self._coarse(wide)
            case Scalar(name="arith.select", operands=(holds, *choices)):
                return self.table.op("arith.select", holds, *map(self._before_rounding, choices))
            case Constant(value=value):
                return self.table.constant(value, "f32")
        return self.table.op("arith.extf", narrow, dtype="f32")

    def _coarse(self, wide: Node) -> Node:
        """Eager's own rounding would have hidden the error of a cheaper function."""
        is_costly = isinstance(wide, Scalar) and wide.name in COSTLY_OPS
        return self.table.add(replace(wide, approximate=True)) if is_costly else wide  # type: ignore[call-arg]

    def _folded(self, node: Node) -> Node:
        """A difference of positions is a position, which needs only 32 bits."""
        match node:
            case Scalar(name="arith.subi", operands=(Index(offset=a), Index(offset=b))):
                return self.table.add(Index("i64", (), a - b, ()))
        return node
