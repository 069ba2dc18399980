"""Joins a very short innermost axis with the next one, so that a vector can span both."""

from dataclasses import replace

from mlirfuse.ir.views.nodes import (
    Access,
    Buffer,
    Load,
    Node,
    Reduction,
    ReductionKind,
    Result,
    Store,
    has_matmul,
)
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import ZERO, Atom, Kind, dense_strides, expr, offset_of, product

# Pairs, colours and coordinates. A longer axis fills enough of a vector by itself.
LONGEST_SHORT_AXIS = 4
# A shorter axis that is not whole vectors wastes enough lanes to repay a copy of a small operand.
LONGEST_RAGGED_AXIS, FULL_VECTOR, FEWEST_REPEATS = 48, 8, 256
ODD_WIDTHS, ROWS_AS_ONE = (3, 5, 6, 7), 64


def with_short_axis_flattened(nest: Nest, *, shuffles: bool) -> Nest:
    """Loads then repeat a pattern along the axis. Unless it `shuffles`, only small ones may."""
    if not shuffles and (nest.reduced or nest.scatter):
        return nest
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
    large = (load for load in plain.loads if outer in load.offset.atoms)
    are_dense = all(load.offset.stride(outer) == length and not load.guards for load in large)
    if not shuffles and not (are_dense and length % 2):
        return nest
    flat = nest.space.new_axis(outer.bound * length)
    flattened = plain.substituted({outer: flat.expr // length, inner: flat.expr % length})
    return replace(flattened, axes=(*nest.axes[:-2], flat))


def with_narrow_columns_widened(nest: Nest) -> list[Nest]:
    """A few columns are reduced in two levels, of which the first takes many rows for one.

    No tile of a power of two would keep to the columns of one batch. The nest is as traced.
    """
    is_plain = nest.reduction_kinds == {ReductionKind.REDUCE} and not has_matmul(nest.nodes)
    if not is_plain or not isinstance(nest.stores[0].operands[0], Result):
        return [nest]
    if len((whole := nest.coalesced()).reduced) != 1:
        return [nest]
    (*batch, row), space = whole.axes, nest.space
    if len(batch) < 2 or (column := batch.pop()).bound.constant not in ODD_WIDTHS:
        return [nest]
    groups = row.bound.divided_exactly(expr(ROWS_AS_ONE))
    widest = max(whole.loads, key=space.traffic, default=None)
    is_dense = widest is not None and widest.offset.stride(row) == column.bound
    if groups is None or not is_dense or space.count([row]) < ROWS_AS_ONE**2:
        return [nest]
    group, member = space.new_axis(groups), space.new_axis(expr(ROWS_AS_ONE))
    whole = whole.substituted({row: group.expr * ROWS_AS_ONE + member.expr})
    (reduction,) = (node for node in whole.nodes if isinstance(node, Reduction))
    kept = [*batch, member, column]
    extents, table = [axis.bound for axis in kept], space.table
    offset = offset_of([axis.expr for axis in kept], dense_strides(extents))
    parts = table.reduction(reduction.kind, reduction.combiner, reduction.operands)
    stores = [Store(p.dtype, (p,), offset, (), Buffer(p.dtype, product(extents))) for p in parts]
    first = replace(whole, reduced=frozenset([group]), stores=tuple(map(table.add, stores)))
    loads = (table.add(Load(store.dtype, (), offset, (), store.buffer)) for store in stores)
    combine: Node = table.add(replace(reduction, operands=tuple(loads)))
    totals = table.rebuild_stores(whole.stores, replaced={reduction: combine})
    second = replace(whole, axes=tuple(kept), reduced=frozenset([member]), stores=totals)
    own = {axis: space.new_axis(axis.bound).expr for axis in kept}
    return [first.coalesced(), second.substituted(own).coalesced()]


def with_short_repeats_stored(nest: Nest) -> list[Nest]:
    """Copies of small operands that repeat along a ragged innermost axis, and then the nest.

    That axis can then merge with the next, as a group's channels do with the groups.
    """
    if len(nest.parallel) < 2 or nest.scatter or nest.is_ordered or has_matmul(nest.nodes):
        return [nest]
    whole, space = nest.coalesced(), nest.space
    if len(whole.parallel) < 2:
        return [nest]
    outer, inner = whole.parallel[-2:]
    length = inner.bound.constant or 0
    if not LONGEST_SHORT_AXIS < length < LONGEST_RAGGED_AXIS or length % FULL_VECTOR == 0:
        return [nest]
    copies, moved = [], dict[Node, Node]()
    for node in whole.nodes:
        steps = ((value.stride(outer), value.stride(inner)) for value in node.exprs)
        if all(low is not None and high == low * length for high, low in steps):
            continue
        if not isinstance(node, Load) or node.operands or node.guards or inner in node.offset.atoms:
            return [nest]
        axes = [axis for axis in whole.axes if axis in node.offset.atoms and axis != outer]
        axes += [outer, inner]
        if space.count(axes) * FEWEST_REPEATS > whole.points:
            return [nest]
        extents = [axis.bound for axis in axes]
        offset = offset_of([axis.expr for axis in axes], dense_strides(extents))
        buffer = Buffer(node.dtype, product(extents))
        moved[node] = space.table.add(Load(node.dtype, (), offset, (), buffer))
        store = space.table.add(Store(node.dtype, (node,), offset, (), buffer))
        copy = Nest(space, tuple(axes), frozenset(), (store,), nest.locations[:1])
        copies.append(copy.substituted({axis: space.new_axis(axis.bound).expr for axis in axes}))
    stores = space.table.rebuild_stores(whole.stores, replaced=moved)
    return [*copies, replace(whole, stores=stores).coalesced()] if copies else [nest]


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
