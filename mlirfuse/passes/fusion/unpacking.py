"""Lets a product read several weights from one word, as nibbles are stored.

The axis that counts within a word is unrolled, so vectors lie along the words. The other operand
would then be read at a stride, so for a CPU it is copied once into the order in which it is needed.
"""

import functools
from dataclasses import replace

from mlirfuse.ir.views.nodes import Buffer, Load, Node, NodeTable, Reduction, Store
from mlirfuse.ir.views.ranges import folded
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import ZERO, Atom, Kind, expr

MOST_PER_WORD = 8


def unpacked(nest: Nest, *, copies_rows: bool) -> list[Nest]:
    """The copies that the product needs, and then the product."""
    weights = max(
        nest.loads, key=lambda load: nest.space.count(load.offset.of_kind(Kind.AXIS)), default=None
    )
    within = [
        axis
        for axis in nest.axes
        if axis in nest.reduced and weights and axis not in weights.offset.atoms
        if 1 < (axis.bound.constant or 0) <= MOST_PER_WORD
    ]
    if weights is None or len(within) != 1 or len(nest.reduced) == 1:
        return [nest]
    nest, count = _unrolled(nest, *within), within[0].bound.evaluate(())
    largest = nest.space.traffic(weights)
    strided = [
        buffer
        for buffer in nest.reads
        if all(_is_strided(load, count) for load in nest.accesses[buffer])
        and buffer.size.divided_exactly(count) is not None
        and buffer.size.evaluate(nest.space.hints) < largest
        and buffer is not weights.buffer
    ]
    copies = {buffer: Buffer(buffer.dtype, buffer.size) for buffer in strided if copies_rows}

    def redirected(node: Node) -> Node:
        if not isinstance(node, Load) or node.buffer not in copies:
            return node
        run, place = node.offset % count, node.offset // count
        return replace(
            node, buffer=copies[node.buffer], offset=run * (node.buffer.size // count) + place
        )

    product = replace(nest, stores=nest.space.table.rebuild_stores(nest.stores, redirected))
    return [*(_deinterleaving(nest, *pair, count) for pair in copies.items()), product.coalesced()]


def _is_strided(load: Node, count: int) -> bool:
    assert isinstance(load, Load)
    steps = [load.offset.stride(axis) for axis in load.offset.of_kind(Kind.AXIS)]
    is_plain = not load.operands and not load.guards
    return is_plain and (load.offset % count).constant is not None and expr(count) in steps


def _unrolled(nest: Nest, axis: Atom) -> Nest:
    table = nest.space.table

    def summed(node: Node) -> Node:
        if not isinstance(node, Reduction):
            return node
        terms = [_term_at(table, node.operands[0], axis, n) for n in range(axis.bound.evaluate(()))]
        add = node.combiner.results
        total = functools.reduce(lambda a, b: table.inline(add, [a, b])[0], terms)
        return replace(node, operands=(total,))

    axes = tuple(other for other in nest.axes if other != axis)
    stores = table.rebuild_stores(nest.stores, summed)
    return replace(nest, axes=axes, reduced=nest.reduced - {axis}, stores=stores)


def _term_at(table: NodeTable, term: Node, axis: Atom, position: int) -> Node:
    """The guards that chose among the pieces of a word are settled by now."""

    def settled(node: Node) -> Node:
        node = node.with_exprs(lambda value: value.substitute({axis: expr(position)}))
        if not isinstance(node, Load):
            return node
        if any(guard.at_most(-1) for guard in node.guards):
            return table.constant(0, node.dtype)
        return replace(node, guards=tuple(g for g in node.guards if not ZERO.at_most(g)))

    return folded(table, table.rebuild([term], settled)[0])


def _deinterleaving(product: Nest, source: Buffer, copy: Buffer, count: int) -> Nest:
    space, length = product.space, source.size // count
    place, stores = space.new_axis(length), []
    for run in range(count):
        value = space.table.add(Load(source.dtype, (), place.expr * count + run, (), source))
        store = Store(source.dtype, (value,), length * run + place.expr, (), copy)
        stores.append(space.table.add(store))
    return Nest(space, (place,), frozenset(), tuple(stores), product.locations[:1])
