"""Lets small pointwise nests of different lengths share a launch, under guards."""

from dataclasses import replace

from mlirfuse.ir.views.nodes import Access, Node, Store
from mlirfuse.passes.fusion.merging import why_too_large
from mlirfuse.passes.fusion.nest import Nest


def pack(first: Nest, second: Nest) -> Nest | None:
    """Run two independent nests along the longer one's axis, if both are flat and static."""
    short, long = sorted((first.coalesced(), second.coalesced()), key=lambda nest: nest.points)
    flat = len(short.axes) == len(long.axes) == 1 and not short.reduced and not long.reduced
    if not flat or any(nest.axes[0].bound.constant is None for nest in (short, long)):
        return None
    if why_too_large(short, long) or short.nested or long.nested:
        return None
    if short.checks_indices or long.checks_indices:
        return None  # an index past the short nest's end would be reported
    (own,), (shared,) = short.axes, long.axes
    room = own.bound - 1 - shared.expr

    def guarded(node: Node) -> Node:
        if not isinstance(node, Access) or any(guard.at_most(room) for guard in node.guards):
            return node  # or guards would pile up as one nest after another is packed
        if not isinstance(node, Store) and not node.offset.atoms:
            return node
        return replace(node, guards=(*node.guards, room))

    moved = short.substituted({own: shared.expr})
    stores = long.space.table.rebuild_stores(moved.stores, guarded)
    return replace(long, stores=(*long.stores, *stores), locations=long.locations + short.locations)
