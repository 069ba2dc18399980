"""Finds the values of a row that cannot be infinite, and so may move out of a sum.

If `c` is infinite, `sum(a * c)` is not `sum(a) * c`: each has NaN where the other does not.
"""

import math
from dataclasses import dataclass

from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import Constant, Index, Node, Reduction, Result, Scalar
from mlirfuse.sizes import product

# A constant above this, or below its inverse, may be there to keep the summand in range.
_MODERATE = 2.0**32


@dataclass(frozen=True)
class Shift:
    """`element` measured from its maximum, or else from its mean."""

    element: Node
    by_maximum: bool


# A value is finite provided that the statistics behind these shifts are. None if it is unknown.
Provisos = frozenset[Shift] | None


class Finiteness:
    """NaN counts as finite, since it spoils a sum wherever it stands."""

    def __init__(self, kernel: Kernel) -> None:
        self._length = product(axis.bound for axis in kernel.reduced)
        self._provisos: dict[Node, Provisos] = {}
        for node in filter(kernel.is_per_row, kernel.nodes):
            self._provisos[node] = self._provisos_of(node)

    def holds(self, value: Node, *given: Shift) -> bool:
        provisos = self._provisos.get(value)
        return provisos is not None and provisos.issubset(given)

    def is_divisor(self, value: Node) -> bool:
        """Whether its inverse is finite."""
        return self._if_positive(value) == frozenset()

    def _provisos_of(self, node: Node) -> Provisos:
        if (provisos := self._if_positive(node)) is not None:
            return provisos
        match node:
            case Constant(value=value) if not value or 1 / _MODERATE <= -value <= _MODERATE:
                return frozenset()
            case Result(reduction=Reduction(operands=(element,), combiner=combiner)) if (
                combiner.single_op in ("arith.maximumf", "arith.addf")
            ):
                return frozenset([Shift(element, combiner.single_op == "arith.maximumf")])
            case Scalar(name="arith.addf" | "arith.subf" | "arith.mulf" | "arith.negf"):
                return _union(*map(self._provisos.get, node.operands))
            case Scalar(name="arith.select", operands=(_, a, b)):
                return _union(self._provisos.get(a), self._provisos.get(b))
            case Scalar(name="arith.divf", operands=(a, b)):
                return _union(self._provisos.get(a), self._if_positive(b))
            case Scalar(name="math.log", operands=(a,)):
                return self._if_positive(a)
        return None

    def _if_positive(self, node: Node) -> Provisos:
        """The provisos under which the value is finite and well above zero."""
        match node:
            case Constant(value=value) if 1 / _MODERATE <= value <= _MODERATE:
                return frozenset()
            case Scalar(name="arith.sitofp", operands=(Constant() as number,)):
                return self._if_positive(number)
            case Scalar(name="arith.sitofp", operands=(Index(offset=size),)):
                return frozenset() if size == self._length else None
            case Result(
                reduction=Reduction(operands=(Scalar(name="math.exp", operands=(exponent,)),))
            ) if node.reduction.combiner.single_op == "arith.addf":
                return _if_largest_is_zero(exponent)
        return None


def _if_largest_is_zero(exponent: Node) -> Provisos:
    match exponent:
        case Scalar(name="arith.subf", operands=(x, by)) if _is_maximum(by, x):
            return frozenset()
        # Log-sum-exp puts a constant in place of an infinite maximum.
        case Scalar(
            name="arith.subf",
            operands=(x, Scalar(name="arith.select", operands=(test, Constant(), by))),
        ) if _is_maximum(by, x) and any(map(_is_infinity, test.operands)):
            return frozenset([Shift(x, by_maximum=True)])
    return None


def _is_maximum(node: Node, element: Node) -> bool:
    is_maximum = isinstance(node, Result) and node.reduction.combiner.single_op == "arith.maximumf"
    return is_maximum and node.operands[0].operands == (element,)


def _is_infinity(node: Node) -> bool:
    return isinstance(node, Constant) and math.isinf(node.value)


def _union(*provisos: Provisos) -> Provisos:
    known = [each for each in provisos if each is not None]
    return frozenset().union(*known) if len(known) == len(provisos) else None
