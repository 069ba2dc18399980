"""Nests a short product in the nests that read its result, so that a GPU never stores that.

The result is *wide*, and so is each tensor that is computed from it point by point. A reader gets
their values in place of its loads. Rows' statistics stay in buffers, and may merge as any others.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.matrices import NoMatrices, matrices_of, terms_of
from mlirfuse.ir.views.nodes import Addressed, Buffer, Load, Node, Reduction, Result, Store
from mlirfuse.passes.fusion.inlining import point_of
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import outline
from mlirfuse.passes.fusion.products.unrounding import unrounded
from mlirfuse.schedule.products.gpu import DEEPEST
from mlirfuse.sizes import ZERO, Atom, Expr, Kind, dense_strides, offset_of, product

# A reader of less than this share of a wide tensor, such as of its diagonal, needs no tensor cores.
FEW_ELEMENTS = 1 / 64


def with_products_nested(
    nests: Sequence[Nest], needed: Collection[Buffer], symbols: Sequence[Symbol], *, trains: bool
) -> list[Nest]:
    """`nests` are as traced. Those that are left write the `needed` buffers, or what these need."""
    wide: dict[Buffer, Nest] = {}
    depths: dict[Expr, Atom] = {}
    changed = []
    for nest in nests:
        sources = [wide[buffer] for buffer in nest.reads if buffer in wide]
        if not sources and (scores := _as_nested(nest, depths)):
            wide[nest.stores[0].buffer] = scores
        elif sources and nest.points <= FEW_ELEMENTS * sources[0].points:
            *picks, nest = _with_picks_apart(nest, wide)
            changed += [_recomputing(pick, wide) or pick for pick in picks]
        elif sources and (reader := _recomputing(nest, wide)):
            if not nest.reduced and nest.points == sources[0].points:
                wide[nest.stores[0].buffer] = reader
            nest = _on_tensor_cores(reader, symbols) or nest
        changed.append(nest)
    live, read = list[Nest](), set(needed)
    for nest in reversed(changed):
        if any(store.buffer in read or store.buffer not in wide for store in nest.stores):
            live.append(nest)
            read.update(nest.reads)
    return unrounded(live[::-1], trains=trains) if wide else list(nests)


def why_no_tensor_cores(nest: Nest, symbols: Sequence[Symbol]) -> str | None:
    try:
        matrices_of(outline(nest, symbols).kernel)
    except NoMatrices as reason:
        return str(reason)
    return None


def _as_nested(nest: Nest, depths: dict[Expr, Atom]) -> Nest | None:
    """A short product as a map. Products of one depth share its axis."""
    total = nest.stores[0].operands[0]
    if not isinstance(total, Result) or len(nest.reduced) != 1 or not terms_of(total.reduction):
        return None
    (axis,), space = nest.reduced, nest.space
    if total.reduction.combiner.contracts or space.count([axis]) > DEEPEST:
        return None
    depth = depths.setdefault(axis.bound, space.new_axis(axis.bound))

    def nested(node: Node) -> Node:
        if isinstance(node, Reduction):
            return replace(node, nested_axes=(depth.number,))
        return node.with_exprs(lambda value: value.substitute({axis: depth.expr}))

    stores = space.table.rebuild_stores(nest.stores, nested)
    return replace(nest, axes=tuple(nest.parallel), reduced=frozenset(), stores=stores)


def _with_picks_apart(reader: Nest, wide: Collection[Buffer]) -> list[Nest]:
    """A map for each of its loads of a wide tensor, and then the reader of those."""
    picks, loads, table = list[Nest](), dict[Node, Node](), reader.space.table
    for load in (load for load in reader.loads if load.buffer in wide and not load.guards):
        extents = [axis.bound for axis in reader.axes]
        offset = offset_of([axis.expr for axis in reader.axes], dense_strides(extents))
        buffer = Buffer(load.dtype, product(extents))
        loads[load] = table.add(Load(load.dtype, (), offset, (), buffer))
        store = table.add(Store(load.dtype, (load,), offset, (), buffer))
        pick = Nest(reader.space, reader.axes, frozenset(), (store,), reader.locations[:1])
        picks.append(pick.substituted({a: reader.space.new_axis(a.bound).expr for a in pick.axes}))
    return [*picks, replace(reader, stores=table.rebuild_stores(reader.stores, replaced=loads))]


def _recomputing(reader: Nest, wide: dict[Buffer, Nest]) -> Nest | None:
    if reader.scatter or reader.is_ordered:
        return None
    values: dict[Node, Node] = {}
    for load in (load for load in reader.loads if load.buffer in wide):
        if (value := _value_at(wide[load.buffer], load)) is None:
            return None
        values[load] = value
    sources = dict.fromkeys(wide[buffer] for buffer in reader.reads if buffer in wide)
    locations = (*reader.locations, *(place for source in sources for place in source.locations))
    stores = reader.space.table.rebuild_stores(reader.stores, replaced=values)
    return replace(reader, stores=stores, locations=locations).refined().coalesced()


def _value_at(source: Nest, load: Load) -> Node | None:
    """What the source stores where that load reads."""
    (store,), space = source.stores, source.space
    if (indices := point_of(source, store, load)) is None:
        return None
    addressed = (node for node in source.nodes if isinstance(node, Addressed) and node is not store)
    if load.operands and any(type(node) is not Load or node.operands for node in addressed):
        return None  # only a plain load can take on an index from memory

    def moved(node: Node) -> Node:
        node = node.with_exprs(lambda value: value.substitute(indices))
        is_gather = load.operands and any(e.of_kind(Kind.INDIRECT) for e in node.exprs)
        return replace(node, operands=load.operands) if is_gather else node

    return space.table.rebuild(store.operands, moved)[0]


def _on_tensor_cores(reader: Nest, symbols: Sequence[Symbol]) -> Nest | None:
    """A map gets a sweep, along which it stores."""
    if not reader.reduced:
        fastest = (a for a in reader.axes if (reader.stores[0].offset.stride(a) or ZERO) == 1)
        reader = replace(reader, reduced=frozenset(fastest))
    return None if why_no_tensor_cores(reader, symbols) else reader
