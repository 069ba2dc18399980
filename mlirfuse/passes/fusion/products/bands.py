"""Narrows a chain to the band of columns that its mask lets through, as a causal one does.

Columns are left out where they provably add the identity to every reduction, and nothing outside
the chain sees them.
"""

from dataclasses import replace

from mlirfuse.ir.views.nodes import Buffer, Reduction, ReductionKind
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.products.blocks import Blocks, Chain
from mlirfuse.passes.fusion.products.masks import Diagonal, Side
from mlirfuse.sizes import ZERO, Atom, Kind


def narrowed(chain: Chain) -> Chain:
    blocks, columns = chain.blocks, _column_axes(chain)
    diagonals = {stage: _diagonal(stage, axis, blocks) for stage, axis in columns.items()}
    reach = {}
    for sign in (-1, 1):
        sides = (side for diagonal in diagonals.values() for side in diagonal.sides(sign))
        idle = [side for side in sides if _is_idle(side, diagonals, columns, chain)]
        if idle:
            hints = chain.stages[0].space.hints
            reach[sign] = min((side.distance - 1 for side in idle), key=lambda n: n.evaluate(hints))
    if not reach:
        return chain

    def within_band(stage: Nest) -> Nest:
        if stage not in columns:
            return stage
        start = blocks.column.expr if -1 in reach else ZERO
        return stage.substituted(
            {columns[stage]: start + stage.space.new_axis(blocks.length.expr).expr}
        )

    blocks = replace(blocks, before=reach.get(-1, blocks.before), after=reach.get(1, blocks.after))
    return replace(chain, blocks=blocks, stages=tuple(map(within_band, chain.stages)))


def _column_axes(chain: Chain) -> dict[Nest, Atom]:
    """Of each stage that works along the first product's columns. Empty if one cannot be cut."""
    wide, written, found = set[Buffer](), set[Buffer](), {}
    for stage in chain.stages:
        if written.isdisjoint(stage.reads):  # the first product, or another source of scores
            wide.update(store.buffer for store in stage.stores)
        written.update(store.buffer for store in stage.stores)
        offsets = {access.offset for buffer in wide for access in stage.accesses.get(buffer, ())}
        if not offsets:
            continue
        row = [axis for axis in stage.axes if axis.bound == chain.blocks.count.expr]
        along = [axis for axis in stage.axes if axis.bound == chain.blocks.columns]
        places = {r.expr * chain.blocks.columns + axis.expr: axis for r in row for axis in along}
        if len(offsets) > 1 or offsets.isdisjoint(places) or stage.is_ordered:
            return {}
        axis = places[min(offsets)]
        stores = [store for store in stage.stores if axis in store.offset.of_kind(Kind.AXIS)]
        stores = [store for store in stores if store.buffer not in chain.totals]
        if any(
            store.buffer not in chain.scratch or store.offset not in offsets for store in stores
        ):
            return {}
        wide.update(store.buffer for store in stores)
        found[stage] = axis
    return found


def _diagonal(stage: Nest, column: Atom, blocks: Blocks) -> Diagonal:
    row = next(axis for axis in stage.axes if axis.bound == blocks.count.expr)
    gap = column.expr - blocks.first.expr - row.expr
    return Diagonal(stage.nodes, gap, column, set(blocks.symbols))


def _is_idle(
    side: Side, diagonals: dict[Nest, Diagonal], columns: dict[Nest, Atom], chain: Chain
) -> bool:
    buffers: dict[Buffer, float] = {}
    for stage, diagonal in diagonals.items():
        values, column = diagonal.values(side, buffers), columns[stage]
        adds = stage.stores[0].buffer in chain.totals
        for node in stage.nodes if column in stage.reduced or adds else ():
            if isinstance(node, Reduction) and node.kind is ReductionKind.REDUCE:
                pairs = zip(node.operands, node.combiner.identity, strict=True)
                if any(values.get(term) != identity.value for term, identity in pairs):
                    return False
        for store in (store for store in stage.stores if column in store.offset.atoms):
            buffers.pop(store.buffer, None)
            if store.operands[0] in values:
                buffers[store.buffer] = values[store.operands[0]]
    return True
