"""Transcendentals and activations."""

import functools
import math

from mlirfuse.frontend.importer.rules.base import FLOATS, Rules, aten
from mlirfuse.frontend.importer.rules.promotion import pointwise
from mlirfuse.frontend.importer.terms import Operand, Term

RULES = Rules()
unary = functools.partial(pointwise, RULES)
binary = functools.partial(pointwise, RULES, operands=2)

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

unary(aten.exp2)(lambda x: x.math("exp2"))
unary(aten.erfc)(lambda x: x.math("erfc"))
unary(aten.relu, only=FLOATS)(lambda x: x.maximum(0))
unary(aten.silu)(lambda x: x / (1 + (-x).aten("exp")))
binary(aten.sigmoid_backward)(lambda gradient, y: gradient * (1 - y) * y)
binary(aten.tanh_backward)(lambda gradient, y: gradient * (1 - y * y))
binary(aten.threshold_backward)(lambda gradient, x, threshold: (x <= threshold).where(0, gradient))


@binary(aten.silu_backward)
def silu_backward(gradient: Term, x: Term) -> Term:
    gate = x.aten("sigmoid")
    return gradient * gate * (1 + x * (1 - gate))


@unary(aten.leaky_relu)
def leaky_relu(x: Term, negative_slope: Operand = 0.01) -> Term:
    return (x > 0).where(x, x * negative_slope)


def _gelu_gate(x: Term, approximate: str) -> Term:
    """From -1 to 1."""
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).aten("tanh")
    return (x * math.sqrt(0.5)).aten("erf")


@unary(aten.gelu)
def gelu(x: Term, approximate: str = "none") -> Term:
    return x * 0.5 * (1 + _gelu_gate(x, approximate))


@binary(aten.gelu_backward)
def gelu_backward(gradient: Term, x: Term, approximate: str = "none") -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 0.5 * (1 - gate * gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        slope = (x * x * -0.5).aten("exp") * (_GELU_SCALE / 2)
    return gradient * (0.5 * (1 + gate) + x * slope)
