"""Turns torch's symbolic sizes into size expressions over a region's own symbols."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch

from mlirfuse.ir.affine import UNHINTED_SIZE, Symbol
from mlirfuse.size_function import SizeFunction
from mlirfuse.sizes import Expr, expr, product, symbol
from mlirfuse.torch_private import Max, PythonPrinter

Size: TypeAlias = int | torch.SymInt


def sympy_of(size: Any) -> sympy.Expr:
    return (
        size.node.expr
        if isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool))
        else sympy.sympify(size)
    )


def traced_size(size: Size) -> int:
    """A guess that steers a choice, and adds no guard."""
    hint = size if isinstance(size, int) else size.node.hint
    return UNHINTED_SIZE if hint is None else int(hint)


def evaluator(values: Sequence[sympy.Expr], sizes: Sequence[sympy.Symbol]) -> SizeFunction:
    """A function from the `sizes` to the `values`."""
    printed = "".join(f"{PythonPrinter().doprint(value)}, " for value in values)
    return SizeFunction(f"lambda {', '.join(map(str, sizes))}: ({printed})")


@functools.lru_cache(maxsize=4096)
def _factors(value: sympy.Expr) -> tuple[int, tuple[tuple[sympy.Expr, int], ...]]:
    """A stride is a product of sizes, but sympy has multiplied it out."""
    if not value.has(sympy.Add):
        scale, rest = value.as_coeff_Mul()
        powers = list(rest.as_powers_dict().items())
    else:
        opaque = {part: sympy.Dummy() for part in value.atoms(sympy.Function)}
        scale, powers = sympy.factor_list(value.xreplace(opaque))
        restore = {dummy: part for part, dummy in opaque.items()}
        powers = [(base.xreplace(restore), power) for base, power in powers]
    if not (
        scale.is_Integer
        and scale > 0
        and all(sympy.Integer(1) * p in sympy.S.Naturals for _, p in powers)
    ):
        return 1, ((value, 1),)
    return int(scale), tuple((base, int(power)) for base, power in powers)


class SymbolTable:
    """Every size becomes a product of symbols, each of which the host evaluates at a call.

    So a sum, a quotient or a maximum is one symbol, and index arithmetic stays simple.
    """

    def __init__(self, shape_env: Any, user_hints: Mapping[sympy.Symbol, int]) -> None:
        self.shape_env, self.user_hints = shape_env, user_hints
        self.values: dict[sympy.Expr, Expr] = {}
        self.extents: set[Expr] = set()

    def size(self, size: Size | sympy.Expr) -> Expr:
        """Of something that is never negative."""
        if isinstance(size, int):
            return expr(size)
        value = sympy_of(size)
        if value.is_Integer:
            return expr(int(value))
        scale, powers = _factors(value)
        if any(self.shape_env.bound_sympy(base).lower < 0 for base, _ in powers if base != value):
            scale, powers = 1, ((value, 1),)
        return product(self._factor(base) for base, power in powers for _ in range(power)) * scale

    def _factor(self, value: sympy.Expr) -> Expr:
        """A size such as `s - 1` or `s // (s // 2)` keeps its form when a guard makes it 1 or 2.

        It then broadcasts, or is a pair of reals.
        """
        for number in () if value.is_Symbol or value in self.values else (1, 2):
            if self.shape_env._maybe_evaluate_static(sympy.Eq(value, number)) == sympy.true:
                return expr(number)
        return self.values.setdefault(value, symbol(len(self.values)).expr)

    def shape(self, tensor: torch.Tensor) -> tuple[Expr, ...]:
        shape = tuple(map(self.size, tensor.shape))
        self.extents.update(shape)
        return shape

    def strides(self, tensor: torch.Tensor) -> tuple[Expr, ...]:
        def plain(stride: Size) -> Size | sympy.Expr:
            # Max(1, n) only differs from n for a tensor with no elements.
            if isinstance(stride, int):
                return stride
            return sympy_of(stride).replace(
                lambda e: isinstance(e, Max) and e.args[:1] == (1,), lambda e: Max(*e.args[1:])
            )

        return tuple(self.size(plain(stride)) for stride in tensor.stride())

    def hint(self, size: sympy.Symbol) -> int | None:
        name = "backed_var_to_val" if hasattr(self.shape_env, "backed_var_to_val") else "var_to_val"
        known = getattr(self.shape_env, name)
        overrides = getattr(self.shape_env, "var_to_hint_override", {})
        hint = self.user_hints.get(size, overrides.get(size, known.get(size)))
        return None if hint is None else int(hint)

    def _hinted(self, value: sympy.Expr) -> int | None:
        sizes = list(value.free_symbols)
        hints = [self.hint(size) for size in sizes]
        if None in hints:
            return None
        try:
            return max(0, min(evaluator([value], sizes)(*hints)[0], 1 << 62))
        except ZeroDivisionError:  # the user's hint is a size that the graph cannot have
            return None

    def bounds(self, value: sympy.Expr) -> tuple[int, int | None]:
        bounds = self.shape_env.bound_sympy(value)
        lowest = max(0, int(bounds.lower)) if bounds.lower.is_Integer else 0
        is_bounded = bounds.upper.is_Integer and bounds.upper < 1 << 62
        return lowest, int(bounds.upper) if is_bounded else None

    def symbols(self) -> list[Symbol]:
        return [Symbol(self._hinted(value), *self.bounds(value)) for value in self.values]
