"""Sizes and indices: integer polynomials over symbols, axes and floor divisions.

There is no remainder atom: `a % b` is `a - b * (a // b)`. So an index that a reshape took apart
falls together again by plain cancellation.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Kind(enum.IntEnum):
    SYMBOL = 0  # a size known at run time
    AXIS = 1  # a loop index below `bound`
    INDIRECT = 2  # an index that was read from memory
    QUOTIENT = 3  # `dividend // bound`


class Atom(NamedTuple):
    """A factor of a term. No atom is ever negative."""

    kind: Kind
    number: int
    bound: Expr
    dividend: Expr

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    def __str__(self) -> str:
        if self.kind is Kind.QUOTIENT:
            return f"(({self.dividend}) // ({self.bound}))"
        return f"{'sdt'[self.kind]}{self.number}"


Monomial = tuple[Atom, ...]


class Expr:
    """An immutable polynomial in normal form, so `==` decides equality of the polynomials."""

    __slots__ = ("_hash", "atoms", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = tuple(sorted(item for item in terms.items() if item[1]))
        self._hash = hash(self.terms)
        atoms = {atom for monomial, _ in self.terms for atom in monomial}
        for atom in [atom for atom in atoms if atom.kind is Kind.QUOTIENT]:
            atoms |= atom.dividend.atoms | atom.bound.atoms
        self.atoms: frozenset[Atom] = frozenset(atoms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Expr) and self.terms == other.terms

    def __lt__(self, other: Expr) -> bool:
        """An arbitrary total order, for the normal form. `at_most` compares values."""
        return self.terms < other.terms

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            shown = [str(factor)] if factor != 1 or not monomial else []
            return "*".join([*shown, *map(str, monomial)])

        return " + ".join(term(*item) for item in self.terms) or "0"

    @property
    def constant(self) -> int | None:
        return None if self.atoms else self.terms[0][1] if self.terms else 0

    @property
    def length(self) -> int:
        """How many terms it has when written out, those inside quotients included."""
        quotients = (a for m, _ in self.terms for a in m if a.kind is Kind.QUOTIENT)
        return len(self.terms) + sum(atom.dividend.length for atom in quotients)

    def of_kind(self, kind: Kind) -> list[Atom]:
        return sorted(atom for atom in self.atoms if atom.kind is kind)

    def __add__(self, other: Expr | int) -> Expr:
        return total([self, expr(other)])

    def __mul__(self, other: Expr | int) -> Expr:
        terms: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in expr(other).terms:
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Expr(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -expr(other)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __mod__(self, divisor: Expr | int) -> Expr:
        return self - self // divisor * divisor

    def __floordiv__(self, other: Expr | int) -> Expr:
        """The dividend must not be negative."""
        divisor = expr(other)
        if self.constant is not None and divisor.constant:
            return expr(self.constant // divisor.constant)
        whole, rest = self._split(divisor)
        if rest._is_below(divisor):
            return whole
        if not ZERO.at_most(rest):
            whole, rest = ZERO, self
        return whole + rest._quotient(divisor)

    def signed_quotient(self, divisor: Expr) -> Expr:
        """Floor division where the dividend may be negative: whole divisors are added first."""
        if ZERO.at_most(self):
            return self // divisor
        added = (-self)._ceiling()
        if by := divisor.constant:
            added = Expr({monomial: -(-factor // by) for monomial, factor in added.terms})
        return (self + added * divisor) // divisor - added

    def _ceiling(self) -> Expr:
        """A polynomial in the symbols that this never exceeds. It must hold no data."""

        def ceiling(atom: Atom) -> Expr:
            if atom.kind is Kind.SYMBOL:
                return atom.expr
            return (atom.bound if atom.kind is Kind.AXIS else atom.dividend)._ceiling()

        return total(product(map(ceiling, m)) * factor for m, factor in self.terms if factor > 0)

    def _quotient(self, divisor: Expr) -> Expr:
        for monomial, factor in self.terms:
            is_atom = factor == 1 and len(self.terms) == len(monomial) == 1
            if is_atom and monomial[0].kind is Kind.QUOTIENT:
                return monomial[0].dividend // (monomial[0].bound * divisor)
            # (step * high + low) // (step * n) is high // n, if low stays below step.
            step = Expr({tuple(a for a in monomial if a.kind is Kind.SYMBOL): abs(factor)})
            steps = divisor.divided_exactly(step)
            if step != 1 and steps is not None:
                high, low = self._split(step)
                if low._is_below(step):
                    return high // steps
        return Atom(Kind.QUOTIENT, 0, divisor, self).expr

    def _is_below(self, limit: Expr) -> bool:
        return self == 0 or (ZERO.at_most(self) and self.at_most(limit - 1))

    def _split(self, divisor: Expr) -> tuple[Expr, Expr]:
        """`whole` and `rest` such that this is `whole * divisor + rest`."""
        if len(divisor.terms) != 1:
            return (ONE, ZERO) if self == divisor else (ZERO, self)
        needed, by = divisor.terms[0]
        whole: dict[Monomial, int] = {}
        for monomial, factor in self.terms:
            left = list(monomial)
            if all(monomial.count(atom) >= needed.count(atom) for atom in needed):
                for atom in needed:
                    left.remove(atom)
                if factor % by == 0 or not monomial:
                    whole[tuple(left)] = factor // by
        return Expr(whole), self - Expr(whole) * divisor

    def divided_exactly(self, divisor: Expr | int) -> Expr | None:
        whole, rest = self._split(expr(divisor))
        return whole if rest == 0 else None

    def at_most(self, limit: Expr | int) -> bool:
        """Whether this provably never exceeds `limit`."""
        for_all_axes = []
        for monomial, factor in (limit - self).terms:
            term = expr(factor)
            for atom in monomial:
                if atom.kind is not Kind.AXIS:
                    term *= atom.expr
                else:
                    term *= atom.bound - 1 if factor < 0 else 0
            for_all_axes.append(term)
        return all(factor >= 0 for _, factor in total(for_all_axes).terms)

    def stride(self, axis: Atom) -> Expr | None:
        """The step in this for a step along `axis`; None if that is not the same everywhere."""
        if any(axis in atom.dividend.atoms for atom in self.atoms):
            return None
        return self._split(axis.expr)[0]

    def substitute(self, values: Mapping[Atom, Expr]) -> Expr:
        if self.atoms.isdisjoint(values):
            return self

        def replaced(atom: Atom) -> Expr:
            if atom.kind is Kind.QUOTIENT and atom not in values:
                return atom.dividend.substitute(values) // atom.bound.substitute(values)
            return values.get(atom, atom.expr)

        return total(product(map(replaced, monomial)) * factor for monomial, factor in self.terms)

    def evaluate(self, symbols: Sequence[int], other: Callable[[Atom], int] = lambda _: 0) -> int:
        """The value at these symbols. Axes and data are zero unless `other` says otherwise."""

        def value(atom: Atom) -> int:
            if atom.kind is Kind.QUOTIENT:
                divisor = max(1, atom.bound.evaluate(symbols, other))
                return atom.dividend.evaluate(symbols, other) // divisor
            return symbols[atom.number] if atom.kind is Kind.SYMBOL else other(atom)

        return sum(math.prod(map(value, monomial)) * factor for monomial, factor in self.terms)

    def magnitude(self, symbols: Sequence[int]) -> int:
        """The most that a sum of its terms can reach."""
        return sum(abs(t.evaluate(symbols, lambda a: a.bound.evaluate(symbols))) for t in self)

    def __iter__(self) -> Iterator[Expr]:
        """The terms, each as an expression."""
        return (Expr({monomial: factor}) for monomial, factor in self.terms)


def expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Expr({(): value})


ZERO, ONE = expr(0), expr(1)


def total(addends: Iterable[Expr]) -> Expr:
    terms: dict[Monomial, int] = {}
    for addend in addends:
        for monomial, factor in addend.terms:
            terms[monomial] = terms.get(monomial, 0) + factor
    return Expr(terms)


def product(factors: Iterable[Expr]) -> Expr:
    result = ONE
    for factor in factors:
        result = factor if result is ONE else result * factor
    return result


def symbol(number: int) -> Atom:
    return Atom(Kind.SYMBOL, number, ZERO, ZERO)


def axis(number: int, extent: Expr) -> Atom:
    return Atom(Kind.AXIS, number, extent, ZERO)


def indirect(number: int) -> Atom:
    return Atom(Kind.INDIRECT, number, ZERO, ZERO)


def axes_of(shape: Sequence[Expr]) -> list[Atom]:
    return [axis(number, extent) for number, extent in enumerate(shape)]


def indices_of(shape: Sequence[Expr]) -> list[Expr]:
    """An index for each dimension: its axis, or zero where there is only one element."""
    return [ZERO if atom.bound == 1 else atom.expr for atom in axes_of(shape)]


def dense_strides(shape: Sequence[Expr], outer_to_inner: Sequence[int] | None = None) -> list[Expr]:
    strides, step = [ZERO] * len(shape), ONE
    for dimension in reversed(outer_to_inner or range(len(shape))):
        strides[dimension], step = step, step * shape[dimension]
    return strides


def offset_of(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return total(index * stride for index, stride in zip(indices, strides, strict=True))


def unflatten(position: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The row-major indices of `position`."""
    indices, outer = [], ZERO
    for extent, stride in zip(shape, dense_strides(shape), strict=True):
        inner = outer if extent == 1 else position // stride
        indices.append(inner - outer * extent)
        outer = inner
    return indices


def evaluated(values: Sequence[Expr], symbols: Sequence[int]) -> tuple[int, ...]:
    return tuple(value.evaluate(symbols) for value in values)
