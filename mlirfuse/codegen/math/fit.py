"""Derives the polynomials: `python -m mlirfuse.codegen.math.fit` rewrites coefficients.py."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mpmath  # type: ignore[import-untyped]
import numpy as np

Function = Callable[[Any], Any]

_SAMPLES, _ROUNDS = 400, 60  # more of either no longer changes an f32 coefficient's worth
_HALF_LN2 = 0.3467  # ln 2 / 2, and a little for the rounding of x / ln 2
_HALF_PI = 1.6  # pi / 2, and a little for the rounding of x / pi
erf, erfc, lgamma = map(np.vectorize, (math.erf, math.erfc, math.lgamma))

# Each is written out with its reason. The steps are short, so that their multiples are exact, and
# chosen so that the function is close to an f32 at the first two, where its rounding counts most.
LIMITS = {
    "TANH_SERIES_END": (0.875, "Beyond this, 1 - 2 / (exp(2x) + 1) cancels little enough."),
    "ERF_SERIES_END": (1.0, "Beyond this, 1 - erfc(x) cancels little enough."),
    "SINH_SERIES_END": (1.25, "Beyond this, exp(x) - exp(-x) cancels little enough."),
    "ASIN_SERIES_END": (0.5625, "Beyond this, pi / 2 - acos(x) cancels little enough."),
    "COARSE_SERIES_END": (0.25, "Beyond this, an absolute 2**-22 is a relative 2**-20."),
    "TANH_IS_ONE": (10.0, "tanh rounds to 1 from 9.02 on."),
    "ERF_IS_ONE": (4.0, "erf rounds to 1 from 3.92 on."),
    "TANH_IS_ONE_F64": (20.0, "In f64, from 19.1 on."),
    "ERF_IS_ONE_F64": (6.0, "In f64, from 5.93 on."),
    "ERF_TAIL_CENTRE": (3.5, "Halfway from the series' end to there."),
    "ERFINV_SERIES_END": (4.0, "Of -log(1 - x**2). Beyond this, erfinv is close to its root."),
    "ERFINV_TAIL_CENTRE": (0.3125, "Halfway along the inverse of that root, for any f32."),
    "HALF_LINE_MIDDLE": (4.0, "(x - this) / (x + this) takes the sizes to the range from -1 to 1."),
    "LGAMMA_SERIES_END": (0.5, "Beyond this, lgamma(1 + x) - log(x) cancels too much."),
    "LGAMMA_STIRLING_START": (8.0, "Beyond this, Stirling's series cancels little enough."),
    "TANH_STEP_32": (19 / 64, "The last of 32 pieces starts where tanh rounds to 1."),
    "ERF_STEP_32": (133 / 1024, "The last of 32 pieces starts where erf rounds to 1."),
    "ERF_STEP_8": (157 / 256, "The last of 8 pieces starts where erf rounds to 1."),
}


def minimax(
    function: Function,
    low: float,
    high: float,
    degree: int,
    *,
    known: Sequence[float] = (),
    tolerance: Function | None = None,
    dtype: type = np.float32,
) -> list[float]:
    """The polynomial with the least error relative to `tolerance`, by default the function.

    It starts with the `known` terms. Each further term is rounded to `dtype` before the rest
    are fitted again, so that they make up for it.
    """
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(_SAMPLES) + 0.5) / _SAMPLES)) / 2
    wanted, scale = function(x), np.abs((tolerance or function)(x))
    radius = max(abs(low), abs(high))
    basis = np.vander(x / radius, degree + 1, increasing=True) / scale[:, None]
    terms = list(known)
    for power in range(len(known), degree + 1):
        rest = (wanted - sum(term * x**k for k, term in enumerate(terms))) / scale
        terms.append(float(dtype(_lawson(basis[:, power:], rest)[0] / radius**power)))
    return terms


def _lawson(basis: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Least squares, with weight moved again and again to where the error is largest."""
    weight, tried = np.ones_like(wanted), []
    for _ in range(_ROUNDS):
        root = np.sqrt(weight)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
        error = np.abs(basis @ solution - wanted)
        tried.append((error.max(), solution))
        weight *= error + np.finfo(float).tiny
        weight /= weight.max()
    # Not simply the last: once the error is only rounding noise, the weights collapse.
    return min(tried, key=lambda attempt: attempt[0])[1]


def interpolate(function: Function, low: float, high: float, degree: int) -> list[float]:
    """Through Chebyshev's points, with enough digits for f64 terms."""
    with mpmath.workdps(50):
        return [float(term) for term in mpmath.chebyfit(function, [low, high], degree + 1)][::-1]


def odd_series(function: Function, end: float, degree: int, *known: float) -> list[float]:
    """P such that function(x) = x + x * P(x**2) up to `end`."""

    def ratio(square: np.ndarray) -> np.ndarray:
        return function(np.sqrt(square)) / np.sqrt(square)

    return minimax(lambda s: ratio(s) - 1, 0, end**2, degree, known=known, tolerance=ratio)


def table(function: Function, step: float, count: int, degree: int) -> list[list[float]]:
    """A row for each power and a column for each piece, from 0 at 0 to the constant 1."""

    def piece(centre: float) -> list[float]:
        # Rounded all at once, since no later term can make up for the constant one.
        half = step / 2
        terms = minimax(lambda x: function(centre + x), -half, half, degree, dtype=np.float64)
        return [float(np.float32(term)) for term in terms]

    columns = [minimax(function, 0, step / 2, degree, known=[0.0])]
    columns += [piece(index * step) for index in range(1, count - 1)]
    columns += [[1.0] + [0.0] * degree]
    return [list(row) for row in zip(*columns, strict=True)]


def erf_tail(start: float, degree: int) -> list[float]:
    """log2(erfc(x)). Its error counts as far as it shows in erf(x), or in 1 - erf(x) far out."""

    def tolerance(x: np.ndarray) -> np.ndarray:
        return np.minimum(1 / erfc(x), 2.0**21) * np.where(x < 1, 4, 1)

    end = LIMITS["ERF_IS_ONE"][0]
    return minimax(lambda x: np.log2(erfc(x)), start, end, degree, tolerance=tolerance)


def erfinv_ratio(depth: Any) -> Any:
    """erfinv(x) / x, where `depth` is -log(1 - x**2)."""
    with mpmath.workdps(80):
        x = mpmath.sqrt(-mpmath.expm1(-depth))
        return mpmath.erfinv(x) / x


def without_zeros(x: np.ndarray) -> Any:
    return lgamma(x) / (x - 1) / (x - 2)


def on_half_line(function: Function, degree: int) -> list[float]:
    """For every size, to the precision of an f32."""
    middle, end = LIMITS["HALF_LINE_MIDDLE"][0], 1 - 1e-9  # the fit also evaluates the ends
    return interpolate(lambda u: function(middle * (1 + u) / (1 - u)), -end, end, degree)


def special_polynomials() -> Iterator[tuple[str, str, list[Any]]]:
    half, centre = LIMITS["ERFINV_SERIES_END"][0] / 2, LIMITS["ERFINV_TAIL_CENTRE"][0]
    ratio = np.vectorize(lambda depth: float(erfinv_ratio(depth)))
    terms = minimax(lambda u: ratio(u + half), -half, half, 10)
    yield "ERFINV", "erfinv(x) / x, in -log(1 - x**2) about its centre", terms
    low, high = 104**-0.5 - centre, (2 * half) ** -0.5 - centre  # exp(-104) is no f32 any more
    terms = minimax(lambda u: ratio((u + centre) ** -2) * (u + centre), low, high, 11)
    yield "ERFINV_TAIL", "The same over the root, in its inverse about the centre", terms

    end, start = LIMITS["LGAMMA_SERIES_END"][0], LIMITS["LGAMMA_STIRLING_START"][0]
    terms = minimax(lambda x: lgamma(1 + x), 0, end, 7, known=[0], tolerance=lgamma)
    yield "LGAMMA_SMALL", "lgamma(1 + x) / x", terms[1:]
    terms = minimax(lambda u: without_zeros(np.exp(u)), math.log(end), math.log(start), 9)
    yield "LGAMMA", "lgamma(x) / (x - 1) / (x - 2), in log(x)", terms

    def scaled_bessel(order: int, x: Any) -> Any:
        return mpmath.besseli(order, x) * mpmath.exp(-x) * mpmath.sqrt(1 + x)

    terms = on_half_line(lambda x: mpmath.erfc(x) * mpmath.exp(x * x) * (1 + x), 12)
    yield "ERFCX", "erfcx(x) * (1 + x), on the half line", terms
    terms = on_half_line(lambda x: scaled_bessel(0, x), 21)
    yield "I0E", "i0e(x) * sqrt(1 + x), on the half line", terms
    terms = on_half_line(lambda x: scaled_bessel(1, x) * (1 + x) / x, 21)
    yield "I1E", "i1e(x) * (1 + x)**1.5 / x, on the half line", terms


def polynomials() -> Iterator[tuple[str, str, list[Any]]]:
    """The name, meaning and terms of each polynomial."""
    limit = {name: value for name, (value, _) in LIMITS.items()}
    short = limit["COARSE_SERIES_END"]
    yield "EXP", "exp(x)", minimax(np.exp, -_HALF_LN2, _HALF_LN2, 6, known=[1, 1])
    terms = interpolate(lambda x: (mpmath.expm1(x) - x) / x**2, -_HALF_LN2, _HALF_LN2, 9)
    yield "EXP_F64", "exp(x)", [1.0, 1.0, *terms]
    terms = minimax(np.expm1, -_HALF_LN2, _HALF_LN2, 7, known=[0, 1])
    yield "EXPM1", "(expm1(x) - x) / x**2", terms[2:]
    yield "EXP2", "2**x around 0", minimax(np.exp2, -0.5, 0.5, 6, known=[1])
    yield "EXP2_COARSE", "2**x around 0", minimax(np.exp2, -0.5, 0.5, 5, known=[1])
    yield "EXP2_COARSE_FLOOR", "2**x from 0 to 1", minimax(np.exp2, 0, 1, 5, known=[1])

    yield "LOG", "(log1p(x) - x) / x**2", minimax(np.log1p, -0.25, 0.5, 10, known=[0, 1])[2:]
    yield "LOG_COARSE", "log1p(x) / x", minimax(np.log1p, -short, short, 7, known=[0, 1])[1:]
    terms = minimax(lambda x: np.log1p(x) / x / np.log(2), -0.25, 0.5, 12, dtype=np.float64)
    yield "LOG2_FOR_POWER", "log2(1 + x) / x", terms
    terms = interpolate(lambda s: 2 * (mpmath.atanh(s**0.5) / s**0.5 - 1) / s, 0, 0.04, 7)
    yield "LOG_F64", "2 * (atanh(x) - x) / x**3, in x**2", terms

    yield "SIN", "sin(x) / x - 1, in x**2", odd_series(np.sin, _HALF_PI, 5, 0)
    yield "ASIN", "asin(x) / x - 1, in x**2", odd_series(np.arcsin, limit["ASIN_SERIES_END"], 6, 0)
    yield "ATAN", "atan(x) / x - 1, in x**2", odd_series(np.arctan, 1, 8, 0)
    yield "SINH", "sinh(x) / x - 1, in x**2", odd_series(np.sinh, limit["SINH_SERIES_END"], 4, 0)

    meaning = "tanh(x) / x - 1, in x**2"
    yield "TANH", meaning, odd_series(np.tanh, limit["TANH_SERIES_END"], 6, 0)
    yield "TANH_COARSE", meaning, odd_series(np.tanh, short, 2, 0)
    meaning = "erf(x) / x - 1, in x**2"
    yield "ERF", meaning, odd_series(erf, limit["ERF_SERIES_END"], 6)
    yield "ERF_COARSE", meaning, odd_series(erf, short, 2)
    yield "ERF_TAIL", "log2(erfc(x))", erf_tail(limit["ERF_SERIES_END"], 6)
    yield "ERF_TAIL_COARSE", "log2(erfc(x))", erf_tail(short, 6)

    end = limit["TANH_SERIES_END"] ** 2
    terms = interpolate(lambda s: (mpmath.tanh(s**0.5) / s**0.5 - 1) / s, 0, end, 13)
    yield "TANH_F64", "tanh(x) / x - 1, in x**2", [0.0, *terms]
    end, centre = limit["ERF_SERIES_END"], limit["ERF_TAIL_CENTRE"]
    yield "ERF_F64", meaning, interpolate(lambda s: mpmath.erf(s**0.5) / s**0.5 - 1, 0, end**2, 12)
    terms = interpolate(
        lambda u: mpmath.log(mpmath.erfc(u + centre)) + (u + centre) ** 2,
        end - centre,
        centre - end,
        25,
    )
    yield "ERF_TAIL_F64", "log(erfc(x)) + x**2, about the centre", terms

    meaning = "Piecewise: a row for each power, a column for each piece"
    yield "TANH_TABLE_32", meaning, table(np.tanh, limit["TANH_STEP_32"], 32, 6)
    yield "TANH_TABLE_32_COARSE", meaning, table(np.tanh, limit["TANH_STEP_32"], 32, 5)
    yield "ERF_TABLE_32", meaning, table(erf, limit["ERF_STEP_32"], 32, 5)
    yield "ERF_TABLE_32_COARSE", meaning, table(erf, limit["ERF_STEP_32"], 32, 4)
    yield "ERF_TABLE_8", meaning, table(erf, limit["ERF_STEP_8"], 8, 7)


def _listing(terms: list[Any], indent: str = "", room: int = 0) -> str:
    """On one line if that takes no more than `room` characters."""
    inner = indent + "    "
    if isinstance(terms[0], list):
        body = "\n".join(f"{inner}{_listing(row, inner, 95)}," for row in terms)
    else:
        words = [str(np.float32(t)) if float(np.float32(t)) == t else repr(t) for t in terms]
        if len(line := ", ".join(words)) + 2 <= room:
            return f"({line})"
        body = textwrap.fill(f"{line},", 100, initial_indent=inner, subsequent_indent=inner)
    return f"(\n{body}\n{indent})"


def main() -> None:
    lines = ['"""Polynomials, with the constant term first. Written by fit.py: edit that."""', ""]
    lines += [f"{name} = {value}  # {reason}" for name, (value, reason) in LIMITS.items()]
    lines += ["", "# fmt: off"]
    for name, meaning, terms in (*polynomials(), *special_polynomials()):
        lines += [f"# {meaning}", f"{name} = {_listing(terms, room=97 - len(name))}"]
    Path(__file__).with_name("coefficients.py").write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
