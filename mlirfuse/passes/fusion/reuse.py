"""Lets a kernel write a result over an input that nobody needs afterwards."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from mlirfuse.ir.views.nodes import Access, Buffer, Load, Node, Partial, Store, in_order
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import Kind


def choose_reuses(
    nests: Collection[Nest], donated: Iterable[Buffer], inputs: Collection[Buffer]
) -> dict[Buffer, Buffer]:
    """The donated buffer that can hold each new one. `nests` are final, and in their order."""
    writers = Counter(store.buffer for nest in nests for store in nest.stores)
    last_reader = {load.buffer: nest for nest in nests for load in nest.loads}
    reuses: dict[Buffer, Buffer] = {}
    for old in donated:
        nest = last_reader.get(old)
        for store in () if nest is None else nest.stores:
            new = store.buffer
            is_free = new not in reuses and new not in inputs and writers[new] == 1
            if is_free and nest is not None and _replaces_each_element(nest, store, old):
                reuses[new] = old
                break
    return reuses


def sources_of_checks(nests: Sequence[Nest]) -> set[Buffer]:
    """What indices and divisors are computed from. After a bad one, eager reads it again."""
    found: set[Buffer] = set()
    for nest in reversed(nests):
        roots = [*nest.checks, *(store for store in nest.stores if store.buffer in found)]
        found.update(node.buffer for node in in_order(roots) if isinstance(node, Load))
    return found


def _replaces_each_element(nest: Nest, store: Store, old: Buffer) -> bool:
    """Whether each point writes just the element of `old` that it alone has read."""
    alike = (store.buffer.dtype, store.buffer.size) == (old.dtype, old.size)
    if not alike or isinstance(store, Partial):
        return False
    in_step = all(a.offset == store.offset and not a.guards for a in (store, *nest.accesses[old]))
    return in_step and set(store.offset.of_kind(Kind.AXIS)) == set(nest.axes)


def with_reuses(nest: Nest, reuses: Mapping[Buffer, Buffer]) -> Nest:
    def moved(node: Node) -> Node:
        if isinstance(node, Access) and node.buffer in reuses:
            return replace(node, buffer=reuses[node.buffer])
        return node

    if reuses.keys().isdisjoint(nest.accesses):
        return nest
    stores = nest.space.table.rebuild_stores(nest.stores, moved)
    return replace(nest, stores=stores)
