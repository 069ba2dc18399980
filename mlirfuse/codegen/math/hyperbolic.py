"""sinh, cosh and the inverse hyperbolic functions, in terms of exp and log1p."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from mlirfuse.codegen.math import coefficients, exponential
from mlirfuse.codegen.math.logarithm import log1p
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, with_sign_of
from mlirfuse.ir.builders.values import Value, apply, select

_OVERFLOWS = 90.0  # sinh and cosh are infinite from 89.42 on
_ROOT_IS_X = 2.0**24  # beyond this, x + 1, x - 1 and the root of x**2 + 1 all round to about x


def _half_exp(target: Primitives, size: Value) -> Value:
    """exp(size) / 2, which is finite for longer than exp is."""
    rounder = exponential.scaling_rounder("f32") - 1
    rounded, _, rest = exponential.reduce_by_ln2(target, target.at_most(size, _OVERFLOWS), rounder)
    return exponential.scaled(target.polynomial(rest, coefficients.EXP), bits_of(rounded))


def cosh(target: Primitives, x: Value) -> Value:
    half = _half_exp(target, magnitude(x))
    return target.fma(target.reciprocal(half), 0.25, half)


def sinh(target: Primitives, x: Value) -> Value:
    size = magnitude(x)
    half = _half_exp(target, size)
    far = target.fma(target.reciprocal(half), -0.25, half)
    near = target.odd_series(size, coefficients.SINH)
    return with_sign_of(x, select(size < coefficients.SINH_SERIES_END, near, far))


def _square_root(x: Value) -> Value:
    return apply("math.sqrt", x)


@dataclass(frozen=True)
class Inverses:
    """The inverse functions, as precise as the three that they are made of."""

    log1p: Callable[[Primitives, Value], Value] = log1p
    root: Callable[[Value], Value] = _square_root
    divide: Callable[[Value, Value], Value] = operator.truediv

    @property
    def rules(self) -> dict[str, Callable[..., Value]]:
        return {"math.asinh": self.asinh, "math.acosh": self.acosh, "math.atanh": self.atanh}

    def _log_of_sum(self, target: Primitives, size: Value, excess: Value) -> Value:
        """log(1 + size + excess), where `excess` approaches `size` and may overflow on the way."""
        huge = size > _ROOT_IS_X
        result = self.log1p(target, select(huge, size, size + excess))
        return select(huge, result + math.log(2), result)

    def asinh(self, target: Primitives, x: Value) -> Value:
        size = magnitude(x)
        excess = self.divide(size * size, self.root(target.fma(size, size, 1.0)) + 1.0)
        return with_sign_of(x, self._log_of_sum(target, size, excess))

    def acosh(self, target: Primitives, x: Value) -> Value:
        offset = select(x < 1.0, math.nan, x - 1.0)
        root = self.root(target.fma(offset, offset, offset + offset))
        return self._log_of_sum(target, offset, root)

    def atanh(self, target: Primitives, x: Value) -> Value:
        size = select(magnitude(x) > 1.0, math.nan, magnitude(x))
        twice = size + size
        # 2x / (1 - x), with its leading term kept exact.
        ratio = twice + self.divide(twice * size, 1.0 - size)
        return with_sign_of(x, self.log1p(target, ratio) * 0.5)
