"""Simplification never changes a value, and what is proved of sizes holds."""

import itertools
import operator

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from mlirfuse.ir.affine import map_attribute, read_map
from mlirfuse.ir.context import mlir_context
from mlirfuse.sizes import (
    ZERO,
    Kind,
    axes_of,
    dense_strides,
    expr,
    indices_of,
    offset_of,
    product,
    symbol,
    unflatten,
)

M, N = symbol(0).expr, symbol(1).expr
AXES = axes_of([M, N, expr(4), M * 2])
LEAVES = [M, N, *(atom.expr for atom in AXES)]
checked = settings(max_examples=150, deadline=None, derandomize=True, database=None)

# A formula is an expression, with the plain function of the leaves' values that it stands for.
numbers = st.integers(1, 8).map(lambda n: (expr(n), lambda _: n))
symbols = st.integers(0, 1).map(lambda k: (LEAVES[k], operator.itemgetter(k)))
leaves = st.integers(0, len(LEAVES) - 1).map(lambda k: (LEAVES[k], operator.itemgetter(k)))


def applied(op, left, right):
    def build(pair):
        (a, f), (b, g) = pair
        return op(a, b), lambda values: op(f(values), g(values))

    return st.tuples(left, right).map(build)


factors = numbers | symbols
divisors = (
    factors | applied(operator.mul, factors, factors) | applied(operator.add, symbols, factors)
)
# Indices that are never negative, though a flipped one has negative terms.
flipped = st.sampled_from(
    [(M - 1 - LEAVES[2], lambda v: v[0] - 1 - v[2]), (3 - LEAVES[4], lambda v: 3 - v[4])]
)
formulas = st.recursive(
    numbers | leaves | flipped,
    lambda inner: st.one_of(
        applied(operator.add, inner, inner),
        applied(operator.mul, inner, factors),
        applied(operator.floordiv, inner, divisors),
        applied(operator.mod, inner, divisors),
    ),
    max_leaves=6,
)
sizes = st.tuples(st.integers(1, 4), st.integers(1, 5))


def points(size):
    """The leaves' values at every point of the axes."""
    ranges = [range(atom.bound.evaluate(size)) for atom in AXES]
    return [(*size, *point) for point in itertools.product(*ranges)]


def value_at(value, point):
    """Kernels divide without a sign, so no dividend may be negative."""
    for atom in value.of_kind(Kind.QUOTIENT):
        assert value_at(atom.dividend, point) >= 0
    return value.evaluate(point[:2], lambda atom: point[2 + atom.number])


@checked
@given(formulas, sizes)
def test_simplification_never_changes_a_value(formula, size):
    value, plain = formula
    for point in points(size)[::-5]:
        assert value_at(value, point) == plain(point)


@checked
@given(formulas, st.sampled_from([M - 1, N - 1, M * N, M * 4 - 1, expr(3), expr(7)]), sizes)
def test_a_proved_bound_holds(formula, limit, size):
    value, plain = formula
    if value.at_most(limit):
        assert all(plain(point) <= limit.evaluate(size) for point in points(size))


@checked
@given(formulas, sizes)
def test_a_stride_is_the_step_everywhere(formula, size):
    value, plain = formula
    stride = value.stride(AXES[2])
    assume(stride is not None)
    for point in (p for p in points(size)[::7] if p[4] < 3):
        following = (*point[:4], point[4] + 1, point[5])
        assert plain(following) - plain(point) == value_at(stride, point)


@checked
@given(formulas, sizes)
def test_substitution_is_evaluation(formula, size):
    value, plain = formula
    point = points(size)[-1]
    known = dict(zip([symbol(0), symbol(1), *AXES], map(expr, point), strict=True))
    assert value.substitute(known).constant == plain(point)


@checked
@given(formulas, formulas, divisors, sizes)
def test_a_signed_quotient_rounds_down(left, right, divisor, size):
    (a, f), (b, g), (c, h) = left, right, divisor
    quotient = (a - b).signed_quotient(c)
    for point in points(size)[::-11]:
        assert value_at(quotient, point) == (f(point) - g(point)) // h(point)


@checked
@given(formulas, sizes)
@example(((LEAVES[3] + 3 - LEAVES[4]) // 3, lambda v: (v[3] + 3 - v[4]) // 3), (1, 1))
def test_an_affine_map_keeps_the_value(formula, size):
    value, plain = formula
    with mlir_context():
        (read,) = read_map(map_attribute([value], len(AXES)), LEAVES[2:])
    for point in points(size)[::-11]:
        assert value_at(read, point) == plain(point)


@pytest.mark.parametrize("shape", [(M, N), (M, expr(3), N), (expr(2), expr(1), M * 4)], ids=str)
def test_a_reshape_and_its_inverse_cancel(shape):
    place = indices_of(shape)
    assert unflatten(offset_of(place, dense_strides(shape)), shape) == place
    (position,) = indices_of([product(shape)])
    assert offset_of(unflatten(position, shape), dense_strides(shape)) == position


def test_bounds_are_proved_only_where_they_hold():
    i, j = indices_of([M, N])
    assert (i * N + j).at_most(M * N - 1)
    assert not (i * N + j).at_most(M * N - 2)
    assert ZERO.at_most(M - 1 - i)
    assert not M.at_most(N)


def test_exact_division():
    assert (M * N * 6 + M * 3).divided_exactly(M * 3) == N * 2 + 1
    assert (M * N + 1).divided_exactly(M) is None


def test_dense_strides_in_any_order():
    shape = [expr(n) for n in (2, 3, 5)]
    assert dense_strides(shape) == [15, 5, 1]
    assert dense_strides(shape, [2, 0, 1]) == [3, 1, 6]
