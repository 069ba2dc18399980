"""Lets a kernel write a result over a buffer that nobody needs afterwards."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from mlirfuse.ir.views.nodes import Access, Buffer, Load, Node, Partial, Store, Update, in_order
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import Kind


def choose_reuses(
    nests: Collection[Nest], donated: Iterable[Buffer], inputs: Collection[Buffer]
) -> dict[Buffer, Buffer]:
    """The donated buffer that can hold each new one. `nests` are final, and in their order."""
    writers = Counter(store.buffer for nest in nests for store in nest.stores)
    last_reader = {buffer: nest for nest in nests for buffer in nest.reads}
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


def with_scatters_in_place(
    nests: Sequence[Nest], reuses: Mapping[Buffer, Buffer]
) -> dict[Buffer, Buffer]:
    """`reuses`, and one buffer for each chain of scatters and their first contents."""
    homes = dict(reuses)
    scatters = [(n.starts_as, n.scatter.buffer) for n in nests if n.starts_as and n.scatter]
    for before, after in scatters:
        if before in homes:
            homes[after] = homes[before]
    for before, after in reversed(scatters):  # the last one may be a result
        homes.setdefault(before, homes.get(after, after))
    return homes


def sources_of_checks(nests: Sequence[Nest]) -> set[Buffer]:
    """What indices and divisors are computed from. After a bad one, eager reads it again."""
    found: set[Buffer] = set()
    for nest in reversed(nests):
        roots = [*nest.checks, *(store for store in nest.stores if store.buffer in found)]
        found.update(node.buffer for node in in_order(roots) if isinstance(node, Load))
        if nest.starts_as and nest.scatter and nest.scatter.buffer in found:
            found.add(nest.starts_as)
    return found


def _replaces_each_element(nest: Nest, store: Store, old: Buffer) -> bool:
    """Whether each point writes just the element of `old` that it alone has read."""
    alike = (store.buffer.dtype, store.buffer.size) == (old.dtype, old.size)
    if not alike or isinstance(store, (Partial, Update)):
        return False
    in_step = not store.guards and all(a.offset == store.offset for a in nest.accesses[old])
    return in_step and set(store.offset.of_kind(Kind.AXIS)) == set(nest.axes)


def with_reuses(nest: Nest, reuses: Mapping[Buffer, Buffer]) -> Nest:
    def moved(node: Node) -> Node:
        if isinstance(node, Access) and node.buffer in reuses:
            return replace(node, buffer=reuses[node.buffer])
        return node

    if reuses.keys().isdisjoint(nest.accesses):
        return nest
    stores = nest.space.table.rebuild_stores(nest.stores, moved)
    return replace(nest, stores=tuple(store for store in stores if not _copies_to_itself(store)))


def _copies_to_itself(store: Store) -> bool:
    value = store.operands[0]
    is_copy = type(store) is Store and isinstance(value, Load) and value.buffer is store.buffer
    return is_copy and value.exprs == store.exprs
