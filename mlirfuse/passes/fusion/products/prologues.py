"""Lets each block of a thin product compute its small operand itself, such as a norm's result.

That repeats little work, while the first weights are on their way, and it saves a launch.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from mlirfuse.fragments import FRAGMENT_ROWS, LONGEST_PROLOGUE
from mlirfuse.ir.views.nodes import (
    Buffer,
    Node,
    NodeTable,
    Reduction,
    ReductionKind,
    Store,
    has_matmul,
    has_thin_product,
)
from mlirfuse.passes.fusion.inlining import point_of
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import forwarded
from mlirfuse.sizes import Atom, Expr, dense_strides, offset_of, product

# Elements, over all blocks. More take longer than the launch that they save.
MOST_REPEATED = 1 << 22

Point = Mapping[Atom, Expr]


def is_prologue(nest: Nest) -> bool:
    """Whether it reduces a few static rows, and may give an operand that depends on the results."""
    is_plain = nest.reduction_kinds == {ReductionKind.REDUCE} and not has_matmul(nest.nodes)
    size = product(axis.bound for axis in nest.axes).constant
    return (
        is_plain and len(nest.reduced) == 1 and (size or LONGEST_PROLOGUE + 1) <= LONGEST_PROLOGUE
    )


def with_prologue(thin: Nest, source: Nest, inputs: Collection[Buffer]) -> Nest | None:
    """The product, with no load of what the source writes."""
    blocks = thin.points // source.points // FRAGMENT_ROWS
    if not has_thin_product(thin.nodes) or blocks * source.points > MOST_REPEATED:
        return None
    stores = {store.buffer: store for store in forwarded(source, inputs, source.accesses).stores}
    loads = [load for load in thin.loads if load.buffer in stores]
    store = stores[loads[0].buffer]
    points = [point_of(source, store, load) for load in loads]
    found = [point for point in points if point and point.keys() == set(source.axes)]
    is_plain = all(load.buffer is store.buffer and not load.operands for load in loads)
    if not is_plain or len(found) < len(loads) or not _cover_a_row(found, source, thin):
        return None
    values: dict[Node, Node] = dict(zip(loads, _values(source, store, found), strict=True))
    stores_of_both = thin.space.table.rebuild_stores(thin.stores, replaced=values)
    return replace(thin, stores=stores_of_both, locations=thin.locations + source.locations)


def _cover_a_row(points: Sequence[Point], source: Nest, thin: Nest) -> bool:
    """Whether one sweep of the product meets each element of one of the source's rows once."""
    (along,), axes = source.reduced, [axis for axis in thin.axes if axis in thin.reduced]
    extents = [axis.bound for axis in axes]
    first = offset_of([axis.expr for axis in axes], dense_strides(extents)) * len(points)
    rows = {tuple(point[axis] for axis in source.parallel) for point in points}
    is_one_row = len(rows) == 1 and all(thin.reduced.isdisjoint(i.atoms) for i in rows.pop())
    is_whole = product(extents) * len(points) == along.bound
    neighbours = {first + number for number in range(len(points))}
    return is_one_row and is_whole and {point[along] for point in points} == neighbours


def _values(source: Nest, store: Store, points: Sequence[Point]) -> list[Node]:
    """What is stored at each point. A reduction takes all of them in one step."""
    table, totals = source.space.table, dict[Node, Node]()
    for node in replace(source, stores=(store,)).nodes:
        if isinstance(node, Reduction):
            state, *terms = [_at(table, node.operands, point, totals) for point in points]
            for others in terms:
                state = table.inline(node.combiner.results, [*state, *others])
            totals[node] = table.add(replace(node, operands=tuple(state)))
    return [_at(table, store.operands, point, totals)[0] for point in points]


def _at(
    table: NodeTable, roots: Sequence[Node], point: Point, totals: Mapping[Node, Node]
) -> list[Node]:
    return table.rebuild(roots, lambda n: n.with_exprs(lambda e: e.substitute(point)), totals)
