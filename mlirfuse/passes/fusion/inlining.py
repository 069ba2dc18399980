"""Gives a nest the values of another in place of its loads, and settles what a position decides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlirfuse.ir.views.nodes import Access, Load, Node, NodeTable, Store
from mlirfuse.ir.views.ranges import folded
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import ZERO, Atom, Expr, Kind, unflatten


def point_of(source: Nest, store: Store, load: Load) -> dict[Atom, Expr] | None:
    """Where the store writes the element that the load reads, along each axis that it has."""
    axes = source.space.by_stride(store.offset.of_kind(Kind.AXIS), [store])
    point = dict(zip(axes, unflatten(load.offset, [axis.bound for axis in axes]), strict=True))
    is_exact = store.offset.substitute(point) == load.offset
    return point if is_exact and not load.guards and not store.guards else None


def settled(table: NodeTable, roots: Sequence[Node], point: Mapping[Atom, Expr]) -> list[Node]:
    """At a point that decides some guards and choices, and without what those rule out."""

    def at_point(node: Node) -> Node:
        node = node.with_exprs(lambda value: value.substitute(point))
        if not isinstance(node, Access):
            return node
        if isinstance(node, Load) and any(guard.at_most(-1) for guard in node.guards):
            return table.constant(0, node.dtype)
        return replace(node, guards=tuple(g for g in node.guards if not ZERO.at_most(g)))

    return [folded(table, root) for root in table.rebuild(roots, at_point)]


def unrolled(nest: Nest, axis: Atom, count: int, *, interleaved: bool = False) -> Nest:
    """A point does the work of `count` along a parallel axis: neighbours, or one of each part."""
    rest = axis.bound // count
    short = [] if rest == 1 else [nest.space.new_axis(rest)]
    start = short[0].expr if short else ZERO
    places = (start * count + n if interleaved else start + rest * n for n in range(count))
    copies = (settled(nest.space.table, nest.stores, {axis: place}) for place in places)
    stores = tuple(store for copy in copies for store in copy if isinstance(store, Store))
    axes = tuple(new for old in nest.axes for new in (short if old == axis else [old]))
    return replace(nest, axes=axes, stores=stores)
