"""Size expressions as affine maps, and the symbols of a function."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.builders.values import number_attribute
from mlirfuse.sizes import Atom, Expr, Kind, expr, symbol

SYMBOL = "fuse.symbol"
# What a size is planned for when it has no hint and its range says nothing.
UNHINTED_SIZE = 8192


@dataclass(frozen=True)
class Symbol:
    """A run-time size. The range is a fact; the hint is a guess, and may be missing."""

    hint: int | None = None
    min: int = 0
    max: int | None = None

    @property
    def expected(self) -> int:
        guess = UNHINTED_SIZE if self.hint is None else self.hint
        return max(self.min, guess if self.max is None else min(guess, self.max))

    def attribute(self) -> ir.Attribute:
        known = {name: n for name, n in vars(self).items() if n is not None}
        return ir.DictAttr.get({name: number_attribute(n, "i64") for name, n in known.items()})

    @staticmethod
    def read(attribute: ir.DictAttr) -> "Symbol":
        return Symbol(**{n: attribute[n].value for n in ("hint", "min", "max") if n in attribute})


def _to_affine(value: Expr, rank: int) -> ir.AffineExpr:
    def factor(atom: Atom) -> ir.AffineExpr:
        if atom.kind is Kind.QUOTIENT:
            divisor, by = _to_affine(atom.bound, rank), atom.bound.constant
            if by and any(scale % by == 0 for _, scale in atom.dividend.terms):
                # MLIR takes multiples out of a floordiv, and what is left could be negative.
                lowered = _to_affine(atom.dividend - (by - 1), rank)
                return ir.AffineExpr.get_ceil_div(lowered, divisor)
            return ir.AffineExpr.get_floor_div(_to_affine(atom.dividend, rank), divisor)
        if atom.kind is Kind.SYMBOL:
            return ir.AffineSymbolExpr.get(atom.number)
        return ir.AffineDimExpr.get(atom.number + (rank if atom.kind is Kind.INDIRECT else 0))

    terms = [
        functools.reduce(operator.mul, map(factor, monomial), ir.AffineConstantExpr.get(scale))
        for monomial, scale in value.terms
    ]
    terms.sort(key=lambda term: isinstance(term, ir.AffineConstantExpr))
    return functools.reduce(operator.add, terms) if terms else ir.AffineConstantExpr.get(0)


def map_attribute(results: Sequence[Expr], rank: int = 0, data: int = 0) -> ir.Attribute:
    """A map whose dimensions are `rank` axes and then `data` indices from memory."""
    used = [atom.number for result in results for atom in result.of_kind(Kind.SYMBOL)]
    exprs = [_to_affine(result, rank) for result in results]
    return ir.AffineMapAttr.get(ir.AffineMap.get(rank + data, max(used, default=-1) + 1, exprs))


def read_map(
    attribute: ir.AffineMapAttr,
    dimensions: Sequence[Expr] = (),
    symbols: Sequence[Expr] | None = None,
    *,
    foreign: bool = False,
) -> list[Expr]:
    """The map's results at `dimensions`. Its symbols are the function's unless given.

    Only a map that another tool wrote may divide a negative number.
    """
    quotient = Expr.signed_quotient if foreign else Expr.__floordiv__
    binary: dict[type, Callable[[Expr, Expr], Expr]] = {
        ir.AffineAddExpr: operator.add,
        ir.AffineMulExpr: operator.mul,
        ir.AffineFloorDivExpr: quotient,
        ir.AffineModExpr: lambda a, b: a - quotient(a, b) * b,
        ir.AffineCeilDivExpr: lambda a, b: quotient(a + b - 1, b),
    }

    def read(part: ir.AffineExpr) -> Expr:
        if isinstance(part, ir.AffineConstantExpr):
            return expr(part.value)
        if isinstance(part, ir.AffineDimExpr):
            return dimensions[part.position]
        if isinstance(part, ir.AffineSymbolExpr):
            return symbol(part.position).expr if symbols is None else symbols[part.position]
        return binary[type(part)](read(part.lhs), read(part.rhs))

    return [read(result) for result in attribute.value.results]
