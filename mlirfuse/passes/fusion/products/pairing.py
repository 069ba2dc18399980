"""Lets work that mixes two results of a thin product follow in its kernel, as a rotation does.

The reader is unrolled until each of its points has a pair of results to itself. Both are then sums
of that point.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from mlirfuse.ir.views.nodes import Buffer, Load, Node, Reduction, has_thin_product
from mlirfuse.passes.fusion.inlining import point_of, unrolled
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import forwarded

PAIR = 2


def paired(product: Nest, reader: Nest, inputs: Collection[Buffer]) -> Nest | None:
    """One nest for both, which writes only what the reader does."""
    sums = sum(isinstance(node, Reduction) for node in product.nodes)
    if sums != 1 or not has_thin_product(product.nodes) or reader.reduced or reader.scatter:
        return None
    stores = {store.buffer: store for store in forwarded(product, inputs, product.accesses).stores}
    places = {load.offset for load in reader.loads if load.buffer in stores}
    if len(places) < PAIR or reader.points != product.space.count(product.parallel):
        return None
    table = reader.space.table

    def value_of(load: Load) -> Node | None:
        point = point_of(product, store := stores[load.buffer], load)
        if point is None or load.operands or point.keys() != set(product.parallel):
            return None
        return table.substitute(store.operands, point)[0]

    for halved in _halvings(reader):
        values = {load: value_of(load) for load in halved.loads if load.buffer in stores}
        known: dict[Node, Node] = {load: value for load, value in values.items() if value}
        if len(known) == len(values) and len({load.offset for load in values}) == PAIR:
            both = replace(
                product,
                axes=(*halved.axes, *(axis for axis in product.axes if axis in product.reduced)),
                stores=table.rebuild_stores(halved.stores, replaced=known),
                locations=product.locations + reader.locations,
            ).refined()
            if _largest_load(both) <= _largest_load(product):  # or the rows share no weights
                return both
    return None


def _largest_load(nest: Nest) -> int:
    loads = (load for load in nest.loads if not nest.reduced.isdisjoint(load.offset.atoms))
    return max(map(nest.space.traffic, loads))


def _halvings(nest: Nest) -> Iterator[Nest]:
    for axis in reversed(nest.axes):
        if axis.bound.constant and axis.bound.constant % PAIR == 0:
            yield from (unrolled(nest, axis, PAIR, interleaved=each) for each in (False, True))
