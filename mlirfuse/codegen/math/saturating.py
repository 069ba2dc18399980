"""tanh and erf: odd functions that level off at 1.

Both reach exactly 1 and keep an absolute error near 2**-24 on the way there, even when coarse,
because GELU adds 1 to their negative tail.
"""

from collections.abc import Sequence

from mlirfuse.codegen.math import coefficients
from mlirfuse.codegen.math.exponential import LOG2_E, exp
from mlirfuse.codegen.math.formats import F32
from mlirfuse.codegen.math.primitives import Primitives, bits_of, magnitude, with_sign_of
from mlirfuse.ir.builders.values import Value, select

Table = Sequence[Sequence[float]]


def _piecewise(target: Primitives, x: Value, step: float, table: Table) -> Value:
    """A polynomial about the nearest multiple of `step`. The last piece is the constant 1."""
    size = target.at_most(magnitude(x), step * (target.table_size - 1))
    rounded = target.fma(size, 1 / step, F32.rounder)
    offset = target.fma(rounded - F32.rounder, -step, size)
    terms = [target.lookup(row, bits_of(rounded)) for row in table]
    return with_sign_of(x, target.polynomial(offset, terms))


def _tanh(target: Primitives, x: Value, series_end: float, terms: Sequence[float]) -> Value:
    size = magnitude(x)
    growth = target.exp2_in_range(target.at_most(size, coefficients.TANH_IS_ONE) * (2 * LOG2_E))
    far = target.fma(target.reciprocal(growth + 1.0), -2.0, 1.0)
    return with_sign_of(x, select(size < series_end, target.odd_series(size, terms), far))


def tanh(target: Primitives, x: Value) -> Value:
    if target.table_size == 32:
        return _piecewise(target, x, coefficients.TANH_STEP_32, coefficients.TANH_TABLE_32)
    return _tanh(target, x, coefficients.TANH_SERIES_END, coefficients.TANH)


def coarse_tanh(target: Primitives, x: Value) -> Value:
    if target.table_size == 32:
        return _piecewise(target, x, coefficients.TANH_STEP_32, coefficients.TANH_TABLE_32_COARSE)
    return _tanh(target, x, coefficients.COARSE_SERIES_END, coefficients.TANH_COARSE)


def tanh_f64(target: Primitives, x: Value) -> Value:
    size = target.at_most(magnitude(x), coefficients.TANH_IS_ONE_F64)
    near, far = (
        target.odd_series(size, coefficients.TANH_F64),
        1.0 - 2.0 / (exp(target, size + size) + 1.0),
    )
    return with_sign_of(x, select(size < coefficients.TANH_SERIES_END, near, far))


def erf_f64(target: Primitives, x: Value) -> Value:
    size = target.at_most(magnitude(x), coefficients.ERF_IS_ONE_F64)
    offset, terms = size - coefficients.ERF_TAIL_CENTRE, coefficients.ERF_TAIL_F64
    # Even and odd terms apart, so that two chains of half the length run side by side.
    tail = target.polynomial(
        offset, [target.polynomial(offset * offset, terms[i::2]) for i in (0, 1)]
    )
    near, far = (
        target.odd_series(size, coefficients.ERF_F64),
        1.0 - exp(target, target.fma(-size, size, tail)),
    )
    return with_sign_of(x, select(size < coefficients.ERF_SERIES_END, near, far))


def _erf(
    target: Primitives, x: Value, series_end: float, terms: Sequence[float], tail: Sequence[float]
) -> Value:
    """`tail` fits log2(erfc(x))."""
    size = target.at_most(magnitude(x), coefficients.ERF_IS_ONE)
    far = 1.0 - target.exp2_in_range(target.polynomial(size, tail))
    return with_sign_of(x, select(size < series_end, target.odd_series(size, terms), far))


def erf(target: Primitives, x: Value) -> Value:
    if target.table_size == 32:
        return _piecewise(target, x, coefficients.ERF_STEP_32, coefficients.ERF_TABLE_32)
    if target.table_size == 8:
        return _piecewise(target, x, coefficients.ERF_STEP_8, coefficients.ERF_TABLE_8)
    return _erf(target, x, coefficients.ERF_SERIES_END, coefficients.ERF, coefficients.ERF_TAIL)


def coarse_erf(target: Primitives, x: Value) -> Value:
    if target.table_size == 32:
        return _piecewise(target, x, coefficients.ERF_STEP_32, coefficients.ERF_TABLE_32_COARSE)
    if target.table_size == 8:
        return erf(target, x)
    series_end = coefficients.COARSE_SERIES_END
    return _erf(target, x, series_end, coefficients.ERF_COARSE, coefficients.ERF_TAIL_COARSE)
