"""Turns a final nest into a kernel with symbols, parameters and axes of its own."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import (
    Buffer,
    Load,
    Node,
    NodeTable,
    Parameter,
    Reduction,
    Store,
    in_order,
)
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import Kind, axis, symbol


@dataclass(frozen=True)
class Outlined:
    """A kernel, and what the caller passes for its symbols, parameters and buffers."""

    kernel: Kernel
    symbols: tuple[int, ...]
    parameters: tuple[int, ...]
    buffers: tuple[Buffer, ...]


def forwarded(nest: Nest, inputs: Container[Buffer], needed: Container[Buffer]) -> Nest:
    """Read the nest's own results from its values, and write only the `needed` buffers."""
    table = nest.space.table
    written = {s.buffer: s for s in nest.stores if s.buffer not in inputs}
    values: dict[Node, Node] = {}
    pending = [load for load in nest.loads if load.buffer in written]
    while pending:
        value = written[pending[-1].buffer].operands[0]
        unresolved = (n for n in in_order([value], values) if isinstance(n, Load))
        if waiting := [load for load in unresolved if load.buffer in written]:
            pending += waiting
        else:
            values[pending.pop()] = table.rebuild([value], replaced=values)[0]
    stores = table.rebuild_stores([s for s in nest.stores if s.buffer in needed], replaced=values)
    return replace(nest, stores=stores)


def outline(nest: Nest, symbols: Sequence[Symbol]) -> Outlined:
    nest = nest.coalesced()
    buffers = list(dict.fromkeys(access.buffer for access in (*nest.loads, *nest.stores)))
    old_axes = (*nest.axes, *sorted(nest.nested))
    exprs = [atom.bound for atom in old_axes] + [buffer.size for buffer in buffers]
    exprs += [e for node in nest.nodes for e in node.exprs]
    used = list(dict.fromkeys(atom for e in exprs for atom in e.of_kind(Kind.SYMBOL)))
    renamed = {atom: symbol(number).expr for number, atom in enumerate(used)}
    axes = [axis(number, atom.bound.substitute(renamed)) for number, atom in enumerate(old_axes)]
    own_buffers = {b: Buffer(b.dtype, b.size.substitute(renamed)) for b in buffers}
    renamed |= {old: new.expr for old, new in zip(old_axes, axes, strict=True)}
    numbers = {old.number: number for number, old in enumerate(old_axes)}
    parameters = [node for node in nest.nodes if isinstance(node, Parameter)]

    def localized(node: Node) -> Node:
        if isinstance(node, Parameter):
            return replace(node, position=[p.position for p in parameters].index(node.position))
        if isinstance(node, Reduction):
            return replace(node, nested_axes=tuple(numbers[n] for n in node.nested_axes))
        if isinstance(node, (Load, Store)):
            node = replace(node, buffer=own_buffers[node.buffer])
        return node.with_exprs(lambda e: e.substitute(renamed))

    stores = NodeTable().rebuild_stores(nest.stores, localized)
    kernel = Kernel(
        symbols=tuple(symbols[atom.number] for atom in used),
        parameters=tuple(parameter.dtype for parameter in parameters),
        buffers=tuple(own_buffers.values()),
        axes=tuple(axes),
        parallel_rank=len(nest.parallel),
        stores=stores,
        nested_rank=len(nest.nested),
    )
    positions = tuple(parameter.position for parameter in parameters)
    return Outlined(kernel, tuple(atom.number for atom in used), positions, tuple(buffers))
