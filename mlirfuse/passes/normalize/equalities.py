"""Unifies the sizes that ops force to be equal."""

from collections.abc import Sequence

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.sizes import ZERO, Atom, Expr, Kind, symbol


class Equalities:
    """Solves for symbols, latest first. The first `declared` ones are arguments, and stay."""

    def __init__(self, declared: int) -> None:
        self.declared = self.count = declared
        self._solved: dict[Atom, Expr] = {}

    def new_symbol(self) -> Expr:
        self.count += 1
        return symbol(self.count - 1).expr

    def require(self, a: Expr, b: Expr, location: ir.Location) -> None:
        """An equation that names no one symbol is the caller's to keep, as it is in linalg."""
        a, b = a.substitute(self._solved), b.substitute(self._solved)
        difference = a - b
        if difference.constant:
            raise LocatedError(f"a size would have to be both {a} and {b}", location)
        for atom in reversed(difference.of_kind(Kind.SYMBOL)):
            for value in (atom.expr - difference, atom.expr + difference):
                if atom.number >= self.declared and atom not in value.atoms and ZERO.at_most(value):
                    solved = {
                        known: e.substitute({atom: value}) for known, e in self._solved.items()
                    }
                    self._solved = solved | {atom: value}
                    return

    @property
    def free(self) -> list[Atom]:
        return [atom for atom in map(symbol, range(self.count)) if atom not in self._solved]

    def resolved(self, shape: Sequence[Expr]) -> tuple[Expr, ...]:
        """In the free symbols, numbered afresh."""
        numbers = {atom: symbol(number).expr for number, atom in enumerate(self.free)}
        return tuple(extent.substitute(self._solved).substitute(numbers) for extent in shape)
