"""Transcendentals, and the activations that are common enough to skip decomposing."""

import functools
import math

from mlirfuse.frontend.importer.rules.base import Rules, aten
from mlirfuse.frontend.importer.rules.promotion import pointwise
from mlirfuse.frontend.importer.terms import Operand, Term

RULES = Rules()
unary = functools.partial(pointwise, RULES)
binary = functools.partial(pointwise, RULES, operands=2)

_IN_MATH_DIALECT = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

for _name in _IN_MATH_DIALECT.split():
    unary(getattr(aten, _name))(lambda x, name=_name: x.math(name))
binary(aten.atan2)(lambda y, x: y.math("atan2", x))
unary(aten.relu)(lambda x: x.maximum(0))
unary(aten.silu)(lambda x: x / (1 + (-x).math("exp")))
binary(aten.sigmoid_backward)(lambda gradient, y: gradient * (1 - y) * y)
binary(aten.tanh_backward)(lambda gradient, y: gradient * (1 - y * y))
binary(aten.threshold_backward)(lambda gradient, x, threshold: (x <= threshold).where(0, gradient))


@unary(aten.sigmoid)
def sigmoid(x: Term) -> Term:
    return 1.0 / (1 + (-x).math("exp"))


@binary(aten.silu_backward)
def silu_backward(gradient: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


@unary(aten.leaky_relu)
def leaky_relu(x: Term, negative_slope: Operand = 0.01) -> Term:
    return (x > 0).where(x, x * negative_slope)


def _gelu_gate(x: Term, approximate: str) -> Term:
    """From -1 to 1."""
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).math("tanh")
    return (x * math.sqrt(0.5)).math("erf")


@unary(aten.gelu)
def gelu(x: Term, approximate: str = "none") -> Term:
    return x * 0.5 * (1 + _gelu_gate(x, approximate))


@binary(aten.gelu_backward)
def gelu_backward(gradient: Term, x: Term, approximate: str = "none") -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 0.5 * (1 - gate * gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        slope = (x * x * -0.5).math("exp") * (_GELU_SCALE / 2)
    return gradient * (0.5 * (1 + gate) + x * slope)
