"""Cuts a region whose kernels would hold too much memory.

A region keeps its inputs to its end, and fusion inside it may keep many intermediates at once.
"""

import operator
from collections.abc import Callable, Iterator

from torch import fx

from mlirfuse.frontend.partition.buffers import Buffers, held_bytes
from mlirfuse.frontend.partition.partitioner import Region, tensor_inputs
from mlirfuse.frontend.rewrites.aliases import is_view


def pieces_that_fit(
    region: Region,
    room: int,
    dying: set[fx.Node],
    buffers: Buffers,
    allocates: Callable[[Region], int],
) -> Iterator[Region]:
    """The region may allocate `room` bytes. It is the last to read the `dying` buffers."""
    unfused = buffers.budget(region.nodes, dying, region.outputs) - buffers.bytes_of(dying)
    if allocates(region) <= max(room, unfused) or not (halves := _halves(region, buffers)):
        yield region
        return
    first, second = halves
    needed = {buffers.owner[node] for node in second.inputs}
    yield from pieces_that_fit(first, room, dying - needed, buffers, allocates)
    room += buffers.bytes_of(dying - needed) - buffers.bytes_of(first.outputs)
    dying = (dying & needed) | (set(first.outputs) - set(region.outputs))
    yield from pieces_that_fit(second, room, dying, buffers, allocates)


def _halves(region: Region, buffers: Buffers) -> tuple[Region, Region] | None:
    """Cut in the middle third, where the fewest bytes cross."""
    nodes = [node for node in region.nodes if not is_view(node)]
    time = {node: number for number, node in enumerate(nodes)}
    last = {n: max((time.get(r, 0) for r in buffers.readers[n]), default=0) for n in nodes}
    spans = ((time[n] + 1, last[n], buffers.size[n]) for n in nodes if last[n] > time[n])
    crossing = held_bytes(spans, len(nodes))
    middle = range(max(1, len(nodes) // 3), min(len(nodes), len(nodes) * 2 // 3 + 1))
    parts = {time[n]: time[n.args[0]] for n in nodes if n.target is operator.getitem}
    cuts = [cut for cut in middle if not any(whole < cut <= part for part, whole in parts.items())]
    if not cuts:
        return None
    cut = min(cuts, key=lambda cut: (crossing[cut], abs(2 * cut - len(nodes))))
    passed = [node for node in nodes[:cut] if last[node] >= cut]
    second = _piece(region, nodes[cut:], [], set())
    first = _piece(region, nodes[:cut], passed, set(map(buffers.owner.get, second.inputs)))
    is_whole = all(piece.outputs or piece.updates for piece in (first, second))
    return (first, second) if is_whole else None


def _piece(
    region: Region, nodes: list[fx.Node], passed: list[fx.Node], spared: set[fx.Node | None]
) -> Region:
    """With the views that the nodes read through. Inputs that are `spared` stay as they are."""
    members, inside = set(nodes), set(region.nodes)
    for node in reversed(region.nodes):
        if node in members:
            members.update(s for s in tensor_inputs(node) if s in inside and is_view(s))
    ordered = tuple(node for node in region.nodes if node in members)
    inputs = tuple(dict.fromkeys(s for n in ordered for s in tensor_inputs(n) if s not in members))
    outputs = tuple(node for node in nodes if node in region.outputs or node in passed)
    free = {region.inputs[position] for position in region.donated} | (inside - set(region.outputs))
    donated = tuple(n for n, node in enumerate(inputs) if node in free and node not in spared)
    return Region(
        ordered, inputs, outputs, tuple(n for n in region.updates if n in members), donated
    )
