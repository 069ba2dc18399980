"""The common functions of `torch.special`, for results no wider than f32.

On the CPU, those whose terms cancel work in f64, and so need no care near their zeros. Most GPUs
are slow in f64, so they work in f32, as eager's kernels there do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.codegen.math import coefficients
from mlirfuse.frontend.importer.formulas import Scalar, applied
from mlirfuse.frontend.importer.rules.base import Rules, Site, aten
from mlirfuse.frontend.importer.rules.promotion import promoted
from mlirfuse.frontend.importer.terms import Term

RULES = Rules()
Formula = Callable[[Scalar], Scalar]

# From here on, Stirling's series with these Bernoulli numbers is good to 1e-14.
_STIRLING_START = 8
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Taylor's series of sin(pi x) / x and cos(pi x) in x**2, which are as good up to a half.
_SIN_PI = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(9)]
_COS_PI = [(-1) ** k * math.pi ** (2 * k) / math.factorial(2 * k) for k in range(10)]


def _objection(x: torch.Tensor) -> str | None:
    is_wide = (x.dtype if x.is_floating_point() else torch.get_default_dtype()) == torch.float64
    return "it is compiled only up to float32" if is_wide else None


def _function(operator: Any, cpu_dtype: torch.dtype) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        @RULES.of(operator, objection=_objection)
        def build(site: Site, x: Term) -> Term:
            x = promoted(site, x, site.fake_arguments[0], site.dtype)
            return applied(formula, x.to(torch.float32 if site.for_gpu else cpu_dtype))

        return formula

    return register


def _raised(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """x + n where Stirling's series holds; then x (x + 1) ... (x + n - 1), and its derivative."""
    product, slope = x, x.of(1)
    for step in range(1, _STIRLING_START):
        product, slope = product * (x + step), slope.math("fma", x + step, product)
    is_small = x < _STIRLING_START
    return (
        is_small.where(x + _STIRLING_START, x),
        is_small.where(product, 1),
        is_small.where(slope, 0),
    )


def _from_whole(x: Scalar) -> Scalar:
    return x - x.math("roundeven")


def _lgamma_f32(x: Scalar) -> Scalar:
    """The zeros at 1 and 2 are factors, so nothing cancels above zero. Fewer terms fill an f32."""
    size, turn = abs(x), abs(_from_whole(x))
    log, inverse = size.math("log"), size.coarse_inverse()
    small = size.math("fma", size.polynomial(coefficients.LGAMMA_SMALL), -log)
    zeros = (size - 1).math("fma", size - 2, 0)  # adding zero makes each of them positive
    middle = zeros * log.polynomial(coefficients.LGAMMA)
    terms = [number / (k * (k - 1)) for k, number in _BERNOULLI.items() if k <= 4]
    rest = inverse.math("fma", (inverse * inverse).polynomial(terms), _LOG_ROOT_TWO_PI - 0.5)
    stirling = (size - 0.5).math("fma", log - 1, rest)
    result = (size < coefficients.LGAMMA_STIRLING_START).where(middle, stirling)
    result = (size < coefficients.LGAMMA_SERIES_END).where(small, result)
    sine = turn * (turn * turn).polynomial([term / math.pi for term in _SIN_PI[:6]])
    reflected = (turn > 0).where(-sine.math("log") - (log + result), math.inf)
    return (x < 0).where(reflected, result)


@_function(aten.lgamma, torch.float64)
def lgamma(x: Scalar) -> Scalar:
    """Below zero, by gamma(x) gamma(-x) = -pi / (x sin(pi x))."""
    if x.node.dtype == "f32":
        return _lgamma_f32(x)
    size, turn = abs(x), abs(_from_whole(x))
    z, product, _ = _raised(size)
    terms, inverse = [number / (k * (k - 1)) for k, number in _BERNOULLI.items()], 1 / z
    stirling = (z - 0.5) * z.math("log") - z + _LOG_ROOT_TWO_PI
    stirling += inverse * (inverse * inverse).polynomial(terms)
    reflection = size * turn * (turn * turn).polynomial(_SIN_PI) * (1 / math.pi)
    result = stirling - (product / (x < 0).where(reflection, 1)).math("log")
    result = x.eq(1).where(0, x.eq(2).where(0, (x < 0).where(-result, result)))
    return size.eq(math.inf).where(size, result)


@_function(aten.digamma, torch.float64)
def digamma(x: Scalar) -> Scalar:
    """Below zero, by psi(1 - x) - psi(x) = pi cot(pi x)."""
    z, product, slope = _raised((x < 0).where(1 - x, x))
    terms, inverse = [0.0, *(number / k for k, number in _BERNOULLI.items())], 1 / z
    stirling = z.math("log") - 0.5 * inverse - (inverse * inverse).polynomial(terms)
    turn = _from_whole(x)
    sine, cosine = turn * (turn * turn).polynomial(_SIN_PI), (turn * turn).polynomial(_COS_PI)
    reflection = turn.eq(0).where(math.nan, math.pi * cosine / sine)
    return stirling - slope / product - (x < 0).where(reflection, 0)


def _erfinv(x: Scalar, depth: Scalar) -> Scalar:
    """`depth` is -log(1 - x**2), which the caller can form without cancelling."""
    end, root = coefficients.ERFINV_SERIES_END, depth.math("sqrt")
    middle = (depth - end / 2).polynomial(coefficients.ERFINV)
    tail = root * (1 / root - coefficients.ERFINV_TAIL_CENTRE).polynomial(coefficients.ERFINV_TAIL)
    return x * (depth < end).where(middle, tail)


@_function(aten.erfinv, torch.float32)
def erfinv(x: Scalar) -> Scalar:
    return _erfinv(x, -((1 - x) * (1 + x)).math("log"))


@_function(aten.special_ndtri, torch.float32)
def ndtri(p: Scalar) -> Scalar:
    return math.sqrt(2) * _erfinv(2 * p - 1, -(4 * p * (1 - p)).math("log"))


def _of_any_size(size: Scalar, terms: tuple[float, ...]) -> Scalar:
    """A polynomial in a variable that runs from -1 to 1 as the size runs from 0 to infinity."""
    middle = coefficients.HALF_LINE_MIDDLE
    return (1 - 2 * middle / (size + middle)).polynomial(terms)


def _erfcx_of_size(x: Scalar) -> Scalar:
    return _of_any_size(abs(x), coefficients.ERFCX) / (1 + abs(x))


@_function(aten.special_erfcx, torch.float64)
def erfcx(x: Scalar) -> Scalar:
    return (x < 0).where(2 * (x * x).math("exp") - _erfcx_of_size(x), _erfcx_of_size(x))


@_function(aten.special_log_ndtr, torch.float64)
def log_ndtr(x: Scalar) -> Scalar:
    scaled, exponent = 0.5 * _erfcx_of_size(x * math.sqrt(0.5)), -0.5 * x * x
    tail = scaled * exponent.math("exp")
    if x.node.dtype == "f32":
        return (x < 0).where(scaled.math("log") + exponent, (-tail).math("log1p"))
    logarithm = (x < 0).where(scaled, 1 - tail).math("log")
    is_tiny = tail < 2.0**-26  # then log(1 - tail) is -tail, and 1 - tail would lose it
    return (x < 0).where(logarithm + exponent, is_tiny.where(-tail, logarithm))


@_function(aten.special_i0e, torch.float64)
def i0e(x: Scalar) -> Scalar:
    return _of_any_size(abs(x), coefficients.I0E) / (1 + abs(x)).math("sqrt")


@_function(aten.special_i1e, torch.float64)
def i1e(x: Scalar) -> Scalar:
    ramp = abs(x).eq(math.inf).where(x.of(1).math("copysign", x), x / (1 + abs(x)))
    return ramp * _of_any_size(abs(x), coefficients.I1E) / (1 + abs(x)).math("sqrt")


def _growth(x: Scalar) -> Scalar:
    """Eager forms it in f32, so it overflows a little before the result would."""
    if x.node.dtype == "f32":
        return abs(x).math("exp")
    return abs(x).op("arith.truncf", dtype="f32").math("exp").op("arith.extf", dtype="f64")


_function(aten.i0, torch.float64)(lambda x: _growth(x) * i0e(x))
_function(aten.special_i1, torch.float64)(lambda x: _growth(x) * i1e(x))
