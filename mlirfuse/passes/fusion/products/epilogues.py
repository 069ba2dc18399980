"""Takes a product's epilogue off, so that a chain can run the product and leave that for later."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlirfuse.ir.views.nodes import Buffer, Load, Node, Result, Store
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import Atom, Expr, dense_strides, expr, offset_of, product


def _position(axes: Sequence[Atom]) -> Expr:
    return offset_of([a.expr for a in axes], dense_strides([a.bound for a in axes]))


def _sum_of(nest: Nest) -> Result:
    (total,) = (node for node in nest.nodes if isinstance(node, Result))
    return total


@dataclass(frozen=True)
class Detached:
    """The `product` leaves its sums in `buffer`, from where the `epilogue` takes them.

    There each batch has its `parts`, one after the other, which the epilogue adds up in order.
    """

    product: Nest
    epilogue: Nest
    buffer: Buffer
    part_size: Expr
    inner: Expr  # the offset within a part

    @staticmethod
    def of(nest: Nest, batch: Sequence[Atom] = (), parts: int = 1) -> "Detached":
        """`batch` are the outer of the nest's parallel axes."""
        table, total = nest.space.table, _sum_of(nest)
        inner = [axis for axis in nest.parallel if axis not in batch]
        size = product(axis.bound for axis in inner)
        buffer = Buffer(total.dtype, product(axis.bound for axis in nest.parallel) * parts)
        first = _position(batch) * size * parts + _position(inner)
        over = [nest.space.new_axis(expr(parts))] * (parts > 1)
        offset = first + _position(over) * size
        value: Node = table.add(Load(total.dtype, (), offset, (), buffer))
        if over:
            (value,) = table.reduction(total.reduction.kind, total.reduction.combiner, [value])
        epilogue = replace(
            nest,
            axes=(*nest.parallel, *over),
            reduced=frozenset(over),
            stores=table.rebuild_stores(nest.stores, replaced={total: value}),
        )
        store = table.add(Store(total.dtype, (total,), first, (), buffer))
        return Detached(replace(nest, stores=(store,)), epilogue, buffer, size, _position(inner))

    def adding_to(self, part: Expr) -> Nest:
        """The product, added to what the part with that number holds."""
        table, total = self.product.space.table, _sum_of(self.product)
        place = part * self.part_size + self.inner, (), self.buffer
        earlier = table.add(Load(total.dtype, (), *place))
        store = Store(total.dtype, (table.op("arith.addf", earlier, total),), *place)
        return replace(self.product, stores=(table.add(store),))

    def zeros(self) -> Nest:
        space, buffer = self.product.space, self.buffer
        each, zero = space.new_axis(buffer.size), space.table.constant(0, buffer.dtype)
        store = space.table.add(Store(buffer.dtype, (zero,), each.expr, (), buffer))
        return Nest(space, (each,), frozenset(), (store,), self.product.locations)
