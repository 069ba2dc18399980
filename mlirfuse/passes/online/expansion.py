"""Expands a summand that depends on earlier reductions into terms that do not.

An element `x` that is shifted by a reduction of itself is written as `d = x - reference`, where the
reference can be found for any piece of the row. A summand then becomes a polynomial in such `d`,
their exponentials and plain elements, with finite coefficients that are the same all along a row.
"""

from dataclasses import dataclass, replace

from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import Argument, Node, NodeTable, Reduction, Scalar, in_order
from mlirfuse.passes.online.finiteness import Finiteness, Shift

MOST_TERMS = 8
# Higher powers of a deviation could overflow where the user's normalised form does not.
HIGHEST_POWER = 2


class NoOnlineForm(Exception):  # noqa: N818 - an answer, not an error
    """The summand depends on earlier reductions in a way that cannot be corrected afterwards."""


@dataclass(frozen=True)
class Term:
    """The product of `deviations`, of the exponentials of `exponents`, and of plain `factors`.

    In a matrix product, that is then rounded to a half type and multiplied by the `operand`.
    """

    deviations: tuple[Shift, ...] = ()
    exponents: tuple[Shift, ...] = ()
    factors: tuple[Node, ...] = ()
    operand: Node | None = None


# Maps each term to its coefficient. None is one.
Polynomial = dict[Term, Node | None]


class Expander:
    """In coefficients, argument `i` stands for the reference of shift `i` of `references`."""

    def __init__(self, kernel: Kernel, table: NodeTable, dtype: str) -> None:
        self.kernel, self.table, self.dtype = kernel, table, dtype
        self.references: dict[Shift, Node] = {}
        self._position = {node: number for number, node in enumerate(kernel.nodes)}
        self._finiteness = Finiteness(kernel)
        self._expanded: dict[Node, Polynomial] = {}

    def expand_summand(self, summand: Node) -> Polynomial:
        weights, operand = self._as_product(summand)
        polynomial = {replace(t, operand=operand): c for t, c in self._expand(weights).items()}
        for term in polynomial:
            # A bare factor may be there to keep the sum in range, as in sum((x / amax) ** 2).
            # And a deviation changes its sign from piece to piece, where a factor may be infinite.
            if (term.factors or operand) and (term.deviations or not term.exponents):
                raise NoOnlineForm
        return polynomial

    def _as_product(self, summand: Node) -> tuple[Node, Node | None]:
        """Beside a nested product, the weights of a matrix product may round at another scale."""
        if self.kernel.nested and isinstance(summand, Scalar) and summand.contracts:
            for weights, other in (summand.operands, summand.operands[::-1]):
                match weights:
                    case Scalar(
                        name="arith.extf", operands=(Scalar(name="arith.truncf", operands=(wide,)),)
                    ) if not self.kernel.ready_after[other] and other.operands:
                        return wide, other
        return summand, None

    def _expand(self, node: Node) -> Polynomial:
        """Once for each node, however many paths lead to it."""
        if node not in self._expanded:
            self._expanded[node] = self._polynomial(node)
        return dict(self._expanded[node])

    def _polynomial(self, node: Node) -> Polynomial:
        if self.kernel.is_per_row(node):
            if not self._finiteness.holds(node):
                raise NoOnlineForm
            return {Term(): node}
        if not self.kernel.ready_after[node]:
            return {Term(factors=(node,)): None}
        match node:
            case Scalar(name="arith.subf", operands=(x, by)) if shift := self._shift(x, by):
                remainder = self.table.op("arith.subf", self._reference(shift), by)
                return {Term(deviations=(shift,)): None, Term(): remainder}
            case Scalar(name="arith.addf", operands=(a, b)):
                return self._sum(self._expand(a), self._expand(b))
            case Scalar(name="arith.subf", operands=(a, b)):
                return self._sum(self._expand(a), self._negated(b))
            case Scalar(name="arith.negf", operands=(a,)):
                return self._negated(a)
            case Scalar(name="arith.mulf", operands=(a, b)):
                return self._product(self._expand(a), self._expand(b))
            case Scalar(name="arith.divf", operands=(a, b)) if self._finiteness.is_divisor(b):
                inverse = self.table.op("arith.divf", self.table.constant(1, b.dtype), b)
                return self._product(self._expand(a), {Term(): inverse})
            case Scalar(name="math.exp", operands=(a,)):
                return self._exponential(self._expand(a))
        raise NoOnlineForm

    def _shift(self, element: Node, by: Node) -> Shift | None:
        if self.kernel.ready_after[element] or not self.kernel.is_per_row(by):
            return None
        reductions = (node for node in in_order([by]) if isinstance(node, Reduction))
        ops = {node.combiner.single_op for node in reductions if node.operands == (element,)}
        ops &= {"arith.maximumf", "arith.addf"}
        # Tensor cores add to a running state, which a piece's own mean would not fit.
        ops -= {"arith.addf"} if self.kernel.nested else set()
        shift = Shift(element, "arith.maximumf" in ops)
        # Where its own statistic is infinite, an element's deviations are not finite either.
        return shift if ops and self._finiteness.holds(by, shift) else None

    def _reference(self, shift: Shift) -> Node:
        placeholder = Argument(shift.element.dtype, (), len(self.references))
        return self.references.setdefault(shift, self.table.add(placeholder))

    def _negated(self, node: Node) -> Polynomial:
        return self._product(self._expand(node), {Term(): self.table.constant(-1, node.dtype)})

    def _sum(self, a: Polynomial, b: Polynomial) -> Polynomial:
        total = dict(a)
        for term, coefficient in b.items():
            if term in total:
                one = self.table.constant(1, self.dtype)
                total[term] = self.table.op("arith.addf", total[term] or one, coefficient or one)
            else:
                total[term] = coefficient
        if len(total) > MOST_TERMS:
            raise NoOnlineForm
        return total

    def _product(self, a: Polynomial, b: Polynomial) -> Polynomial:
        def ordered(shifts: tuple[Shift, ...]) -> tuple[Shift, ...]:
            return tuple(sorted(shifts, key=lambda shift: self._position[shift.element]))

        total: Polynomial = {}
        for left, x in a.items():
            for right, y in b.items():
                term = Term(
                    ordered(left.deviations + right.deviations),
                    ordered(left.exponents + right.exponents),
                    tuple(sorted(left.factors + right.factors, key=self._position.__getitem__)),
                )
                if len(term.deviations) > HIGHEST_POWER:
                    raise NoOnlineForm
                coefficient = self.table.op("arith.mulf", x, y) if x and y else x or y
                total = self._sum(total, {term: coefficient})
        return total

    def _exponential(self, exponent: Polynomial) -> Polynomial:
        """Only of one deviation from a maximum, which cannot overflow, plus a constant."""
        constant = exponent.pop(Term(), None)
        match list(exponent.items()):
            case [(Term((Shift(by_maximum=True) as shift,), exponents=(), factors=()), None)]:
                return {Term(exponents=(shift,)): constant and self.table.op("math.exp", constant)}
        raise NoOnlineForm
