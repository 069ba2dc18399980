"""Tests a would-be combiner for the laws that let a reduction run in any order.

The laws cannot be proved of any body at all, so they are tried on sample states.
"""

import itertools
import math
import operator
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlirfuse.dtypes import is_float
from mlirfuse.ir.views.nodes import Constant, Node, Scalar, in_order

State = list[Any]

_SAMPLES = 12  # each pair of them is tried, with a third for associativity
_TOLERANCE = 1e-7  # samples are evaluated in double precision, and span six decades
_MAGNITUDES = (1, 1, 2, 3, 7, 40, 1000)  # few, so that ties are common
_EXTREMES = (math.nan, math.inf, -math.inf)


def _or_nan(choose: Callable[[float, float], float]) -> Callable[[float, float], float]:
    return lambda a, b: math.nan if math.isnan(a) or math.isnan(b) else choose(a, b)


def _or_number(choose: Callable[[float, float], float]) -> Callable[[float, float], float]:
    return lambda a, b: b if math.isnan(a) else a if math.isnan(b) else choose(a, b)


# These only ever pick among their operands, or combine truths.
CHOICES: dict[str, Callable[..., Any]] = {
    "arith.select": lambda condition, a, b: a if condition else b,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.maximumf": _or_nan(max),
    "arith.minimumf": _or_nan(min),
    "arith.maxnumf": _or_number(max),
    "arith.minnumf": _or_number(min),
    "arith.maxsi": max,
    "arith.minsi": min,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"arith.{op}{kind}": getattr(operator, op) for op in ("add", "sub", "mul") for kind in "fi"},
    **{f"math.{op}": getattr(math, op) for op in ("exp", "log", "log1p", "sqrt")},
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.sitofp"), float),
    "arith.divf": operator.truediv,
    "arith.negf": operator.neg,
    "math.absf": abs,
    "math.fma": lambda a, b, c: a * b + c,
}
COMPARISONS = ("arith.cmpf", "arith.cmpi")
_RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_FLOAT_RELATIONS = (operator.eq, operator.gt, operator.ge, operator.lt, operator.le, operator.ne)
# arith.cmpf's predicates are `false`, six ordered ones, `ord`, six unordered ones, `uno`, `true`.
_ORDERED, _TRUE = 7, 15


def _compared(node: Scalar, a: Any, b: Any) -> bool:
    code = node.predicate or 0
    if node.name == "arith.cmpi":
        if code >= len(_RELATIONS):  # unsigned
            a, b, code = a % (1 << 64), b % (1 << 64), code - 4
        return bool(_RELATIONS[code](a, b))
    if math.isnan(a) or math.isnan(b):
        return code > _ORDERED
    if code == _TRUE or code % _ORDERED == 0:
        return code in (_ORDERED, _TRUE)
    return bool(_FLOAT_RELATIONS[code % _ORDERED - 1](a, b))


def evaluate(roots: Sequence[Node], given: Mapping[Node, Any]) -> State:
    """Raises `KeyError` on an op that is not known here."""
    values = dict(given)
    for node in in_order(roots, given):
        if isinstance(node, Constant):
            values[node] = bool(node.value) if node.dtype == "i1" else node.value
            continue
        if not isinstance(node, Scalar):
            raise KeyError(node)
        operands = [values[operand] for operand in node.operands]
        if node.name in COMPARISONS:
            values[node] = _compared(node, *operands)
            continue
        try:
            values[node] = (CHOICES.get(node.name) or _ARITHMETIC[node.name])(*operands)
        except (ArithmeticError, ValueError):
            values[node] = math.nan
    return [values[root] for root in roots]


class Laws:
    """Of `results`, as a function of the states `left` and `right`."""

    def __init__(
        self, results: Sequence[Node], left: Sequence[Node], right: Sequence[Node]
    ) -> None:
        self.results, self.arguments = results, [*left, *right]
        names = {n.name for n in in_order(results, set(self.arguments)) if isinstance(n, Scalar)}
        self.only_chooses = names <= {*CHOICES, *COMPARISONS}
        generator = random.Random(0)
        self.samples = [[self._sample(generator, n.dtype) for n in left] for _ in range(_SAMPLES)]

    def _sample(self, generator: random.Random, dtype: str) -> Any:
        if dtype == "i1":
            return generator.random() < 0.5
        pool: list[float] = list(_MAGNITUDES)
        if self.only_chooses or len(self.results) == 1:  # other tuples hold counts and weights
            pool += [0, *(-n for n in _MAGNITUDES[::2])]
        if self.only_chooses and is_float(dtype):
            pool += _EXTREMES
        return float(generator.choice(pool)) if is_float(dtype) else generator.choice(pool)

    def _combine(self, a: State, b: State) -> State:
        return evaluate(self.results, dict(zip(self.arguments, a + b, strict=True)))

    def _same(self, a: State, b: State) -> bool:
        return all(
            math.isclose(x, y, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
            or (self.only_chooses and math.isnan(x) and math.isnan(y))
            for x, y in zip(a, b, strict=True)
        )

    def allow_any_order(self) -> bool:
        combine, pairs = self._combine, itertools.combinations(self.samples, 2)
        try:
            return all(
                self._same(combine(a, b), combine(b, a))
                and self._same(combine(combine(a, b), c), combine(a, combine(b, c)))
                for (a, b), c in zip(pairs, itertools.cycle(self.samples))
            )
        except KeyError:
            return False

    def is_identity(self, constants: Sequence[Constant]) -> bool:
        """A start such as -1e30 for a maximum passes too. Folding it in again changes nothing."""
        state = evaluate(constants, {})
        return all(self._same(self._combine(state, s), s) for s in [state, *self.samples])
