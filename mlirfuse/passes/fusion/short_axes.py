"""Flattens a very short innermost axis into the next one, so that a vector can span both."""

from dataclasses import replace

from mlirfuse.ir.views.nodes import Access, Load, Node, ReductionKind, Store, has_matmul
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import ZERO, Atom, Kind, expr

# Pairs, colours and coordinates. A longer axis fills enough of a vector by itself.
LONGEST_SHORT_AXIS = 4


def with_short_axis_flattened(nest: Nest) -> Nest:
    """Loads then repeat a pattern along the axis, which a back end turns into shuffles."""
    nest = nest.coalesced()
    if len(nest.axes) < 2 or ReductionKind.SCAN in nest.reduction_kinds or has_matmul(nest.nodes):
        return nest
    outer, inner = nest.axes[-2:]
    length = inner.bound.constant or 0
    is_alike = (outer in nest.reduced) == (inner in nest.reduced)
    if not is_alike or not 1 < length <= LONGEST_SHORT_AXIS:
        return nest
    stores = nest.space.table.rebuild_stores(nest.stores, lambda node: _unguarded(node, inner))
    plain = replace(nest, stores=stores)
    if not all(_stays_in_vectors(a, outer, inner) for a in (*plain.loads, *plain.stores)):
        return nest
    flat = nest.space.new_axis(outer.bound * length)
    flattened = plain.substituted({outer: flat.expr // length, inner: flat.expr % length})
    return replace(flattened, axes=(*nest.axes[:-2], flat))


def _unguarded(node: Node, inner: Atom) -> Node:
    """A piece of a `stack` is read at one place of the axis, and that address serves them all."""
    if not isinstance(node, Load) or node.operands or inner in node.offset.atoms:
        return node
    own = [guard for guard in node.guards if guard.atoms == {inner}]
    places = ({inner: expr(index)} for index in range(inner.bound.constant or 0))
    valid = [at for at in places if all(ZERO.at_most(guard.substitute(at)) for guard in own)]
    if len(valid) != 1:
        return node
    return replace(node, guards=tuple(g.substitute(valid[0]) for g in node.guards if g not in own))


def _stays_in_vectors(access: Access, outer: Atom, inner: Atom) -> bool:
    high, low = access.offset.stride(outer), access.offset.stride(inner)
    if high is None or low is None:
        return False
    alternates = any(inner in g.atoms and outer not in g.atoms for g in access.guards)
    if alternates or access.offset.of_kind(Kind.INDIRECT):
        return False
    is_dense = low.constant in (0, 1) and high == low * inner.bound
    return is_dense or not isinstance(access, Store)
