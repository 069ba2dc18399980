"""Lets a product read several weights from one word, as nibbles are stored.

The axis that counts within a word is unrolled, so vectors lie along the words. The other operand
would then be read at a stride, so for a CPU it is copied once into the order in which it is needed.
"""

import functools
from dataclasses import replace

from mlirfuse.ir.views.nodes import Buffer, Load, Node, Reduction, Store
from mlirfuse.passes.fusion.inlining import settled
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import Atom, Kind, expr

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
    table, count = nest.space.table, axis.bound.evaluate(())

    def summed(node: Node) -> Node:
        if not isinstance(node, Reduction):
            return node
        terms = [settled(table, node.operands, {axis: expr(n)})[0] for n in range(count)]
        add = node.combiner.results
        total = functools.reduce(lambda a, b: table.inline(add, [a, b])[0], terms)
        return replace(node, operands=(total,))

    axes = tuple(other for other in nest.axes if other != axis)
    stores = table.rebuild_stores(nest.stores, summed)
    return replace(nest, axes=axes, reduced=nest.reduced - {axis}, stores=stores)


def _deinterleaving(product: Nest, source: Buffer, copy: Buffer, count: int) -> Nest:
    space, length = product.space, source.size // count
    place, stores = space.new_axis(length), []
    for run in range(count):
        value = space.table.add(Load(source.dtype, (), place.expr * count + run, (), source))
        store = Store(source.dtype, (value,), length * run + place.expr, (), copy)
        stores.append(space.table.add(store))
    return Nest(space, (place,), frozenset(), tuple(stores), product.locations[:1])
