"""Arranges a nest that reads windows, so that each load is a vector and serves several results."""

from dataclasses import replace

from mlirfuse.ir.views.nodes import Buffer, Load, Node, Store, has_matmul
from mlirfuse.passes.fusion.merging import MOST_OPS, Limits
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import ZERO, Atom, Expr

FEWEST_TAPS = 3
# How many neighbouring results one point may take, the best first. More would spill.
FACTORS = 4, 5, 3, 2
MOST_SHARED_LOADS = 48
LEAST_SAVING = 0.25  # of the loads for each result


def with_weights_transposed(nest: Nest, limits: Limits) -> list[Nest]:
    """A copy of each small operand whose taps lie between the lanes of a vector, and the nest."""
    space, axis = nest.space, nest.fastest_axis
    if axis is None or nest.points < limits.stencil or has_matmul(nest.nodes):
        return [nest]
    copies, moved = [], dict[Node, Node]()
    for buffer in dict.fromkeys(load.buffer for load in nest.loads):
        loads, taps = nest.accesses[buffer], buffer.size.divided_exactly(axis.bound)
        if len(loads) < FEWEST_TAPS or taps is None or (taps.constant or 0) < len(loads):
            continue
        places = [load.offset - axis.expr * taps for load in loads]
        are_plain = all(type(load) is Load and not load.operands for load in loads)
        are_taps = all(
            axis not in p.atoms and ZERO.at_most(p) and p.at_most(taps - 1) for p in places
        )
        if (
            are_plain
            and are_taps
            and buffer.size.evaluate(space.hints) ** 2 <= nest.points * (taps.constant or 0)
        ):
            copies.append(copy := _transposing(nest, buffer, axis.bound, taps))
            for load, place in zip(loads, places, strict=True):
                offset = place * axis.bound + axis.expr
                moved[load] = space.table.add(
                    replace(load, buffer=copy.stores[0].buffer, offset=offset)
                )
    return (
        [*copies, replace(nest, stores=space.table.rebuild_stores(nest.stores, replaced=moved))]
        if copies
        else [nest]
    )


def _transposing(reader: Nest, source: Buffer, lanes: Expr, taps: Expr) -> Nest:
    space, copy = reader.space, Buffer(source.dtype, source.size)
    tap, lane = space.new_axis(taps), space.new_axis(lanes)
    value = space.table.add(Load(source.dtype, (), lane.expr * taps + tap.expr, (), source))
    store = space.table.add(Store(source.dtype, (value,), tap.expr * lanes + lane.expr, (), copy))
    return Nest(space, (tap, lane), frozenset(), (store,), reader.locations[:1])


def with_loads_shared(nest: Nest, limits: Limits) -> Nest:
    """Unroll the parallel axis along which the most loads of neighbouring results coincide."""
    nest = nest.coalesced()
    is_plain = all(type(store) is Store for store in nest.stores) and not has_matmul(nest.nodes)
    if not is_plain or nest.is_ordered or nest.points < limits.stencil:
        return nest
    if max(map(len, nest.accesses.values())) < FEWEST_TAPS or nest.fastest_axis in nest.reduced:
        return nest
    best, fewest = nest, _loads_in(nest) * (1 - LEAST_SAVING)
    for axis in nest.parallel[:-1]:
        factors = (n for n in FACTORS if axis.bound.divided_exactly(n) not in (None, 1))
        for factor in factors if _slides_along(nest, axis) else ():
            unrolled = _unrolled(nest, axis, factor)
            loads = _loads_in(unrolled)
            if loads <= MOST_SHARED_LOADS and len(unrolled.nodes) <= MOST_OPS:
                best, fewest = min(
                    (best, fewest), (unrolled, loads / factor), key=lambda pair: pair[1]
                )
                break
    return best


def _loads_in(nest: Nest) -> int:
    """Those of whole vectors."""
    return sum(nest.parallel[-1] in load.offset.atoms for load in nest.loads)


def _slides_along(nest: Nest, axis: Atom) -> bool:
    places = {(load.buffer, load.offset) for load in nest.loads if axis in load.offset.atoms}
    return any((b, offset.substitute({axis: axis.expr + 1})) in places for b, offset in places)


def _unrolled(nest: Nest, axis: Atom, factor: int) -> Nest:
    outer, stores = nest.space.new_axis(axis.bound // factor), list[Store]()
    for number in range(factor):

        def moved(node: Node, index: Expr = outer.expr * factor + number) -> Node:
            node = node.with_exprs(lambda value: value.substitute({axis: index}))
            if not isinstance(node, Load):
                return node
            return replace(node, guards=tuple(g for g in node.guards if not ZERO.at_most(g)))

        stores += nest.space.table.rebuild_stores(nest.stores, moved)
    axes = tuple(outer if other == axis else other for other in nest.axes)
    return replace(nest, axes=axes, stores=tuple(stores))
