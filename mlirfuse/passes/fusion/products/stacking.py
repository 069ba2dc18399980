"""Lets thin products of one input share a launch, as one product with all their weights."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from mlirfuse.ir.views.nodes import Access, Addressed, Index, Load, Node, Reduction, in_order
from mlirfuse.passes.fusion.inlining import unrolled
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.products.pairing import PAIR
from mlirfuse.sizes import ZERO, Atom, Expr, product, unflatten


@dataclass(frozen=True)
class _Piece:
    """A nest that takes the range from `start` to `end` of the axis `whole`."""

    nest: Nest
    axes: tuple[Atom, ...]
    whole: Atom
    start: Expr
    end: Expr

    def placed(self, node: Node) -> Node:
        values = {old: new.expr for old, new in zip(self.nest.axes, self.axes, strict=True)}
        values[_stacked_axis(self.nest)] = position = self.whole.expr - self.start
        node = node.with_exprs(lambda value: value.substitute(values))
        if not isinstance(node, Access) or self.whole not in node.offset.atoms:
            return node
        guards = (g for g in (position, self.end - 1 - self.whole.expr) if not ZERO.at_most(g))
        return replace(node, guards=(*node.guards, *guards))


def with_one_stacked_axis(nest: Nest) -> Nest:
    """It joins the parallel axes along which the weights change, such as heads and their width."""
    loads = (node for node in _sums(nest) if isinstance(node, Load))
    weights = max(loads, key=nest.space.traffic)
    axes = nest.space.by_stride((a for a in nest.parallel if a in weights.offset.atoms), [weights])
    extents = [axis.bound for axis in axes]
    if len(axes) > 1 and product(extents).constant is not None:
        joined = nest.space.new_axis(product(extents))
        indices = unflatten(joined.expr, extents)
        nest, axes = nest.substituted(dict(zip(axes, indices, strict=True))), [joined]
    order = sorted(nest.axes, key=lambda axis: (axis in nest.reduced, axis in axes))
    return replace(nest, axes=tuple(order))


def as_pairs(nest: Nest) -> Nest:
    """With twice the sums, if its stacked axis can be halved. It may then be like a paired one."""
    stacked = _stacked_axis(nest) if nest.parallel else None
    is_even = stacked is not None and (stacked.bound.constant or 1) % PAIR == 0
    return unrolled(nest, stacked, PAIR) if stacked and is_even else nest


def likeness(nest: Nest) -> Hashable | None:
    """Equal for products whose sums differ in nothing but their weights and the number of those."""
    if nest.nested or nest.scatter or not nest.parallel:
        return None
    stacked, numbers = _stacked_axis(nest), {node: n for n, node in enumerate(_sums(nest))}
    if any(stacked in e.atoms for node in in_order(nest.checks) for e in node.exprs):
        return None  # an index past a piece's end would be reported
    addressed = (node for node in numbers if isinstance(node, Addressed))
    if any(not isinstance(n, Load) or n.guards or n.operands for n in addressed):
        return None
    if stacked.bound.constant is None or any(stacked not in s.offset.atoms for s in nest.stores):
        return None

    def form(node: Node) -> tuple[object, ...]:
        if not isinstance(node, Load):
            return replace(node, operands=()).key(), *map(numbers.get, node.operands)
        is_weight = stacked in node.offset.atoms
        return is_weight or node.buffer, node.dtype, node.offset.stride(nest.axes[-1])

    axes = tuple((axis in nest.reduced, axis == stacked or axis.bound) for axis in nest.axes)
    return axes, tuple(map(form, numbers))


def stack(nests: Sequence[Nest]) -> Nest:
    """They are alike and independent. Each keeps what follows its sums."""
    first, table = nests[0], nests[0].space.table
    ends = list(itertools.accumulate(_stacked_axis(nest).bound for nest in nests))
    whole = first.space.new_axis(ends[-1])
    axes = tuple(whole if axis == _stacked_axis(first) else axis for axis in first.axes)
    ranges = zip(nests, [ZERO, *ends], ends, strict=False)
    pieces = [_Piece(nest, axes, whole, start, end) for nest, start, end in ranges]
    position = table.add(Index("i64", (), whole.expr, ()))

    def chosen(loads: Sequence[Node]) -> Node:
        *others, choice = (table.add(p.placed(n)) for p, n in zip(pieces, loads, strict=True))
        for load, end in reversed(list(zip(others, ends, strict=False))):
            is_before = table.compare("lt", position, table.constant(end.evaluate(()), "i64"))
            choice = load if load is choice else table.op("arith.select", is_before, load, choice)
        return choice

    twins = zip(*map(_sums, nests), strict=True)
    loads: dict[Node, Node] = {own[0]: chosen(own) for own in twins if isinstance(own[0], Load)}
    shared = table.rebuild(_sums(first), replaced=loads)
    stores = [
        store
        for piece in pieces
        for store in table.rebuild_stores(
            piece.nest.stores, piece.placed, _totals(_sums(piece.nest), shared)
        )
    ]
    locations = tuple(place for nest in nests for place in nest.locations)
    return replace(first, axes=axes, stores=tuple(stores), locations=locations)


def _totals(old: Sequence[Node], new: Sequence[Node]) -> dict[Node, Node]:
    return {a: b for a, b in zip(old, new, strict=True) if isinstance(a, Reduction)}


def _sums(nest: Nest) -> list[Node]:
    """Its reductions, and all that they need."""
    return in_order(node for node in nest.nodes if isinstance(node, Reduction))


def _stacked_axis(nest: Nest) -> Atom:
    return max(nest.parallel, key=lambda axis: nest.space.count([axis]))
