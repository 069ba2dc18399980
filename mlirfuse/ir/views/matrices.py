"""A view of a kernel whose products of half types can run on tensor cores.

An *inner* product is nested: it sums along the depth, and gives a score for each row and each point
of the sweep. An *outer* one sums along the sweep, and gives a value for each row and column.
Attention has both, with reductions of the rows between them. A thin product is an outer one alone.
Its small operand may wait for a *prologue*: reductions that are the same for all rows.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from mlirfuse.fragments import COLUMN, FRAGMENT_ROWS, LONGEST_PROLOGUE, ROW
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import (
    Load,
    Node,
    NodeTable,
    Reduction,
    ReductionKind,
    Result,
    Scalar,
    in_order,
)
from mlirfuse.sizes import Atom, Expr, axes_of, product, unflatten

HALF_TYPES = ("bf16", "f16")


class NoMatrices(Exception):  # noqa: N818 - an answer, not an error
    """Why tensor cores cannot run the kernel."""


@dataclass(frozen=True)
class Product:
    """A term of `total`, with its operands in their half type. All rows share the `right` one."""

    total: Reduction
    left: Node
    right: Node

    def flipped(self) -> "Product":
        return Product(self.total, self.right, self.left)


@dataclass(frozen=True)
class Matrices:
    """The kernel's parallel axes other than its `rows` and `columns` are the batch."""

    inner: tuple[Product, ...]
    outer: tuple[Product, ...]
    rows: tuple[Atom, ...]
    columns: tuple[Atom, ...]
    depth: tuple[Atom, ...]  # the nested axis, if there is one

    @property
    def computed(self) -> list[Node]:
        """The right operands that wait for the prologue."""
        return list(dict.fromkeys(p.right for p in self.outer if not _is_given(p.right)))

    @property
    def prologue(self) -> list[Reduction]:
        return [node for node in in_order(self.computed) if isinstance(node, Reduction)]

    @property
    def staged(self) -> dict[Load, Atom]:
        """The right operands that go through shared memory, and the axis along their lines."""
        found = {p.right: self.depth[0] for p in self.inner if isinstance(p.right, Load)}
        for right in (term.right for term in self.outer):
            if (
                len(self.columns) == 1
                and isinstance(right, Load)
                and _lies_along(right, *self.columns)
            ):
                found[right] = self.columns[0]
        return found

    def vectors(self, kernel: Kernel) -> list[Load]:
        """What is read along a nested kernel's sweep for all rows alike, such as statistics."""
        others = {*self.rows, *self.columns, *self.depth}
        loads = (n for n in kernel.nodes if isinstance(n, Load) and not n.operands and self.inner)
        alike = (load for load in loads if others.isdisjoint(kernel.axes_of[load]))
        return [n for n in alike if len(kernel.reduced) == 1 and _lies_along(n, *kernel.reduced)]

    @property
    def twins(self) -> dict[Load, Load]:
        """For an outer product's staged operand, an inner one's that has the same elements."""
        pairs = zip(self.columns, self.depth, strict=False)
        values = {column: depth.expr for column, depth in pairs if column.bound == depth.bound}
        inner = {load.key(): load for load, axis in self.staged.items() if axis in self.depth}
        keys = {n: n.with_exprs(lambda e: e.substitute(values)).key() for n in self.staged}
        return {n: inner[key] for n, key in keys.items() if inner.get(key, n) is not n}


def terms_of(total: Reduction) -> list[Product]:
    """Empty unless it is a sum of products of one half type. Their operands are in any order."""

    def terms(node: Node) -> list[Product] | None:
        match node:
            case Scalar(name="arith.addf", contracts=True, operands=(a, b)):
                first, second = terms(a), terms(b)
                return first and second and first + second
            case Scalar(
                name="arith.mulf",
                contracts=True,
                operands=(
                    Scalar(name="arith.extf", operands=(a,)),
                    Scalar(name="arith.extf", operands=(b,)),
                ),
            ) if a.dtype == b.dtype in HALF_TYPES:
                return [Product(total, a, b)]
        return None

    is_sum = total.kind is ReductionKind.REDUCE and total.combiner.single_op == "arith.addf"
    return (terms(total.operands[0]) if is_sum else None) or []


def matrices_of(kernel: Kernel) -> Matrices:
    inner, outer = _products(kernel)
    if inner:
        outer = [p if _is_given(p.right) else p.flipped() for p in outer]
    else:
        outer = [p if _suits_left(kernel, p.left, p.right) else p.flipped() for p in outer]
    totals, rights = {p.total for p in outer}, [p.right for p in (*inner, *outer)]
    prologue = {node for node in in_order(rights) if isinstance(node, Reduction)}
    others = [n for n in kernel.nodes if isinstance(n, Reduction) and n not in totals | prologue]
    others = [node for node in others if node.kind is ReductionKind.REDUCE]
    if prologue and (others or not _runs_ahead(kernel, prologue, outer)):
        raise NoMatrices("an operand that all rows share can only wait for a few short rows")
    swept = [*(p.left for p in outer), *others, *set(kernel.stores).difference(kernel.row_stores)]
    if not totals.isdisjoint(in_order(swept)):
        raise NoMatrices("a sweep cannot use the result of a product along it")
    parallel = kernel.axes[: kernel.parallel_rank]
    rows = [axis for axis in parallel if axis not in _axes(kernel, rights)]
    columns = [a for a in parallel if a not in rows and a not in _axes(kernel, swept)]
    longest = sorted(rows, key=lambda axis: _count(kernel, [axis]))[-1:]
    if kernel.nested and _count(kernel, longest) >= 4 * FRAGMENT_ROWS:
        rows = longest  # so that a mask can be told from its position
    lines = [a for a in columns if any(_lies_along(product.right, a) for product in outer)]
    return Matrices(
        tuple(inner), tuple(outer), tuple(rows), tuple(lines[:1] or columns), kernel.nested
    )


def _runs_ahead(kernel: Kernel, prologue: set[Reduction], outer: Sequence[Product]) -> bool:
    """Whether a block can do those reductions once, and only the right operands need them."""
    rights = {product.right for product in outer}
    size = product(axis.bound for axis in _axes(kernel, rights).union(kernel.reduced)).constant
    is_short = size is not None and size <= LONGEST_PROLOGUE
    is_apart = prologue.isdisjoint(in_order(kernel.stores, rights))
    is_last = len(kernel.row_stores) == len(kernel.stores)
    return is_short and is_apart and is_last and len(set(map(kernel.ready_after.get, rights))) == 1


def tiled_matrices(kernel: Kernel) -> Matrices:
    """Of a kernel that has been through `over_batch_row_column`."""
    (inner, outer), row, column = _products(kernel), kernel.axes[ROW], kernel.axes[COLUMN]

    def is_in_order(product: Product) -> bool:
        is_apart = row not in kernel.axes_of[product.right]
        is_ready = _is_given(product.right) or not inner
        return is_apart and column not in kernel.axes_of[product.left] and is_ready

    outer = [product if is_in_order(product) else product.flipped() for product in outer]
    return Matrices(tuple(inner), tuple(outer), (row,), (column,), kernel.nested)


def _products(kernel: Kernel) -> tuple[list[Product], list[Product]]:
    if kernel.scans or kernel.sorts or kernel.partials or not kernel.reduced:
        raise NoMatrices("it must reduce its rows, and neither scan nor sort them")
    reductions = [node for node in kernel.nodes if isinstance(node, Reduction)]
    inner = [_nested(kernel, reduction) for reduction in reductions if reduction.nested_axes]
    outer = [term for each in reductions if not each.nested_axes for term in terms_of(each)]
    if not inner and not outer:
        raise NoMatrices("it has no product of half types")
    return inner, outer


def _nested(kernel: Kernel, total: Reduction) -> Product:
    terms = terms_of(total)
    for term in (*terms, terms[0].flipped()) if len(terms) == kernel.nested_rank == 1 else ():
        left, right = (kernel.axes_of[side] for side in (term.left, term.right))
        is_plain = isinstance(term.right, Load) and not term.right.guards and _is_given(term.left)
        meets = left.isdisjoint(kernel.reduced) and not right.isdisjoint(kernel.reduced)
        if is_plain and meets and _is_given(term.right):
            return term
    raise NoMatrices("a nested sum must multiply a row's halves by some that the sweep loads")


def _is_given(operand: Node) -> bool:
    return not any(isinstance(node, Result) for node in in_order([operand]))


def _axes(kernel: Kernel, nodes: Iterable[Node]) -> set[Atom]:
    return {axis for node in nodes for axis in kernel.axes_of[node]}


def _count(kernel: Kernel, axes: Collection[Atom]) -> int:
    hints = [symbol.expected for symbol in kernel.symbols]
    return math.prod(axis.bound.evaluate(hints) for axis in axes)


def _lies_along(operand: Node, axis: Atom) -> bool:
    return isinstance(operand, Load) and not operand.guards and operand.offset.stride(axis) == 1


def _suits_left(kernel: Kernel, first: Node, second: Node) -> bool:
    """The larger operand is read straight into fragments, if it lies along the sweep."""
    sizes = {n: _count(kernel, kernel.axes_of[n] - set(kernel.reduced)) for n in (second, first)}
    larger = max(sizes, key=sizes.__getitem__)
    loads = [node for node in in_order([larger]) if isinstance(node, Load)]
    most = max(loads, key=lambda load: _count(kernel, kernel.axes_of[load]), default=None)
    is_along = most is None or most.offset.stride(kernel.reduced[-1]) == 1
    return (larger is first) == is_along


def over_batch_row_column(
    kernel: Kernel, rows: Sequence[Atom], columns: Sequence[Atom]
) -> tuple[Kernel, dict[Node, Node]]:
    """The same kernel with just those three parallel axes, and what became of each node."""
    parallel, rest = kernel.axes[: kernel.parallel_rank], kernel.axes[kernel.parallel_rank :]
    batch = [axis for axis in parallel if axis not in (*rows, *columns)]
    groups: list[Sequence[Atom]] = [batch, rows, columns, *([axis] for axis in rest)]
    axes = axes_of([product(axis.bound for axis in group) for group in groups])
    values: dict[Atom, Expr] = {}
    for merged, group in zip(axes, groups, strict=True):
        indices = unflatten(merged.expr, [axis.bound for axis in group])
        values.update(zip(group, indices if len(group) > 1 else [merged.expr], strict=False))
    nested = tuple(range(len(axes) - kernel.nested_rank, len(axes)))

    def moved(node: Node) -> Node:
        if isinstance(node, Reduction) and node.nested_axes:
            return replace(node, nested_axes=nested)
        return node.with_exprs(lambda value: value.substitute(values))

    new = dict(zip(kernel.nodes, NodeTable().rebuild(kernel.nodes, moved), strict=True))
    stores = tuple(new[store] for store in kernel.stores)
    return replace(kernel, axes=tuple(axes), parallel_rank=3, stores=stores), new  # type: ignore[arg-type]
