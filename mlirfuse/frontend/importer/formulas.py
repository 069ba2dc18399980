"""Scalars with Python's operators, for a rule whose formula is long.

The whole formula becomes the body of one op, so fusion never stores a step of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlirfuse.frontend.importer.terms import Term
from mlirfuse.ir.views.nodes import Node, NodeTable


class Scalar:
    """A float or a condition. Comparisons with NaN are false."""

    def __init__(self, table: NodeTable, node: Node) -> None:
        self.table, self.node = table, node

    def of(self, other: Scalar | float) -> Scalar:
        if isinstance(other, Scalar):
            return other
        return Scalar(self.table, self.table.constant(other, self.node.dtype))

    def op(self, name: str, *others: Scalar | float, dtype: str = "") -> Scalar:
        operands = (self.of(other).node for other in others)
        return Scalar(self.table, self.table.op(name, self.node, *operands, dtype=dtype))

    def math(self, name: str, *others: Scalar | float) -> Scalar:
        return self.op(f"math.{name}", *others)

    def __add__(self, other: Scalar | float) -> Scalar:
        return self.op("arith.addf", other)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self.op("arith.mulf", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self.op("arith.subf", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.of(other) - self

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.op("arith.divf", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.of(other) / self

    def coarse_inverse(self) -> Scalar:
        one = self.of(1).node
        return Scalar(self.table, self.table.op("arith.divf", one, self.node, approximate=True))

    def __neg__(self) -> Scalar:
        return self.op("arith.negf")

    def __abs__(self) -> Scalar:
        return self.math("absf")

    def _compare(self, predicate: str, other: Scalar | float) -> Scalar:
        return Scalar(self.table, self.table.compare(predicate, self.node, self.of(other).node))

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self._compare("lt", other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self._compare("gt", other)

    def eq(self, other: Scalar | float) -> Scalar:
        return self._compare("eq", other)

    def where(self, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
        model = if_true if isinstance(if_true, Scalar) else if_false
        assert isinstance(model, Scalar)
        return self.op("arith.select", model.of(if_true), model.of(if_false))

    def polynomial(self, terms: Sequence[float]) -> Scalar:
        """Horner's rule. `terms` starts with the constant one."""
        total = self.of(terms[-1])
        for term in reversed(terms[:-1]):
            total = total.math("fma", self, term)
        return total


def applied(formula: Callable[[Scalar], Scalar], x: Term) -> Term:
    return x.mapped(lambda table, argument: formula(Scalar(table, argument)).node)
