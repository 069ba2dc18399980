"""Outlines the work on each tensor of a list, so that tensors of any shapes share one body.

A body takes its dense operands of one layout as flat, with a run-time length. Arithmetic on tensors
with no dimensions, such as an optimizer's step counters, is repeated in each body that reads it.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.symbols import sympy_of
from mlirfuse.frontend.partition.support import (
    OVERWRITES,
    fake,
    is_number,
    is_update,
    mutates,
    objection,
)
from mlirfuse.frontend.rewrites.aliases import aliases_of, is_view
from mlirfuse.frontend.rewrites.foreach import LISTED, expanded, is_pointwise
from mlirfuse.torch_private import (
    FakeTensorMode,
    LocalSource,
    ShapeEnv,
    free_unbacked_symbols,
    is_non_overlapping_and_dense_or_false,
)

# In the `meta` of a call of `outlined`: its `Call`.
CALL = "call"
# In the `meta` of a body's module, which must not be outlined again.
_BODY = "body"
# So many results with no dimensions share a launch.
SCALARS_PER_CALL = 16
# The length that a body is fused for. Its plans follow the run-time length.
LENGTH_HINT = 1 << 20


def outlined(*operands: Any) -> Any:
    """Stands for a call of a body, which the driver compiles."""
    raise NotImplementedError


@dataclass(frozen=True)
class Call:
    """The body takes the length, if there is one, and then the operands, each flat."""

    body: fx.GraphModule
    length: int | torch.SymInt | None
    written: tuple[int, ...]  # positions among the operands


def with_lists_outlined(module: fx.GraphModule, *, writes_inputs: bool) -> fx.GraphModule:
    """A rewritten copy. `writes_inputs` says that each call checks their strides and overlap."""
    if _BODY in module.meta or (graph := expanded(module.graph)) is None:
        return module
    tail = list(itertools.dropwhile(lambda n: not mutates(n) and n.op != "output", graph.nodes))
    # Work is moved down to the tail, so nothing may be written before that.
    if not all(_is_final_update(n) or is_view(n) or is_number(n) for n in tail[:-1]):
        return module
    _Outliner(graph, writes_inputs=writes_inputs).run(tail)
    return fx.GraphModule(module, graph)


def mark_writes(graph: fx.Graph) -> None:
    """For the partitioner, once the graph is no longer copied."""
    for node in graph.find_nodes(op="call_function", target=outlined):
        node.meta[OVERWRITES] = aliases_of(node.args[n] for n in node.meta[CALL].written)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions of a dense tensor, from the outermost."""
    strides = [s if isinstance(s, int) else s.node.hint for s in tensor.stride()]
    return sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True)


def _is_final_update(node: fx.Node) -> bool:
    return is_update(node) and node.args[0].op == "placeholder"


def _value(node: fx.Node) -> Any:
    return node.meta["val"]


def _layout(tensor: torch.Tensor) -> Hashable:
    pairs = zip(map(str, tensor.shape), map(str, tensor.stride()), strict=True)
    return tuple((extent, extent != "1" and stride) for extent, stride in pairs)


class _Outliner:
    """A *group* of members is what is connected by whole tensors. It runs when a result is read."""

    def __init__(self, graph: fx.Graph, *, writes_inputs: bool) -> None:
        self.graph, self.writes_inputs = graph, writes_inputs
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.members: dict[fx.Node, None] = {}
        self.scalars: dict[fx.Node, None] = {}  # members that touch nothing with a dimension
        self.groups: dict[fx.Node, list[fx.Node]] = {}  # of the other members, until they have run
        self.stored: dict[fx.Node, fx.Node] = {}  # a member's value, as a call gave it
        self.bodies: dict[Hashable, fx.GraphModule] = {}
        for node in graph.nodes:
            self._classify(node)

    def _classify(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        if LISTED not in node.meta:
            if self.members.keys().isdisjoint(sources) or any(map(is_number, sources)):
                return
            if is_update(node):
                if not self.writes_inputs or node.args[1] not in self.members:
                    return
            elif not is_pointwise(node):
                return
        if objection(node):
            return
        whole = [t for t in fake([node, *sources]) if t.dim()]
        is_listed = LISTED in node.meta
        if not whole:
            if is_listed or all(s in self.scalars for s in sources[is_update(node) :]):
                self.members[node] = self.scalars[node] = None
        elif (
            (is_listed or any(s in self.members and _value(s).dim() for s in sources))
            and len(set(map(_layout, whole))) == 1
            and not free_unbacked_symbols(whole[0])
            and is_non_overlapping_and_dense_or_false(whole[0])
        ):
            self.members[node] = None

    def _is_inner(self, source: fx.Node, user: fx.Node) -> bool:
        """Whether the user can share a body with this member."""
        if user not in self.members or _value(source).device != _value(user).device:
            return False
        return source in self.scalars or bool(_value(source).dim())

    def run(self, tail: list[fx.Node]) -> None:
        for node, position in self.position.items():
            for source in node.all_input_nodes if position < self.position[tail[0]] else ():
                if source not in self.members or source in self.stored:
                    continue
                if not self._is_inner(source, node):
                    earlier = (n for n in self.scalars if self.position[n] < position)
                    group = self.groups.get(source)
                    self._emit([group] if group else self._batches(earlier), node)
            if node in self.members and node not in self.scalars:
                self._join(node)
        groups = {id(group): group for group in self.groups.values()}
        self._emit(self._ordered([*groups.values(), *self._batches(self.scalars)]), tail[0])
        for node, value in self.stored.items():
            node.replace_all_uses_with(value, lambda user: user not in self.members)
        for node in reversed(self.members):
            self.graph.erase_node(node)

    def _join(self, node: fx.Node) -> None:
        group: list[fx.Node] = []
        for source in node.all_input_nodes:
            if self.groups.get(source, group) is not group:
                group += self.groups[source]
                self.groups.update(dict.fromkeys(group, group))
        group.append(node)
        self.groups[node] = group

    def _batches(self, scalars: Iterable[fx.Node]) -> list[list[fx.Node]]:
        """Of those that are written to an input, or read outside the bodies that repeat them."""
        by_device: dict[torch.device, list[fx.Node]] = {}
        for node in scalars:
            is_wanted = is_update(node) or not all(self._is_inner(node, u) for u in node.users)
            if is_wanted and node not in self.stored:
                by_device.setdefault(_value(node).device, []).append(node)
        size = SCALARS_PER_CALL
        return [ns[n : n + size] for ns in by_device.values() for n in range(0, len(ns), size)]

    def _ordered(self, groups: list[list[fx.Node]]) -> list[list[fx.Node]]:
        """Leaves an update to the graph if the old value is read after its call, or by an alias."""
        read_later = {node.args[1] for node in self.position if is_update(node)}
        for group in reversed(groups):
            read = {s for node in self._cone(group) for s in node.all_input_nodes}
            for update in list(filter(is_update, group)):
                target, value = update.args
                aliases = aliases_of([target])
                if aliases & read_later or aliases & read != {target}:
                    del self.members[update]
                    group.remove(update)
                    group += [value] * (value in self.scalars and value not in self.stored)
                else:
                    update.replace_all_uses_with(target)  # the graph may return it
            read_later |= read
        return groups

    def _cone(self, group: list[fx.Node]) -> list[fx.Node]:
        """With the scalars that it needs, operands first. Equal work gets an equal order."""
        found, stack = set(group), list(group)
        while stack:
            for source in stack.pop().all_input_nodes:
                if source in self.scalars and source not in self.stored and source not in found:
                    found.add(source)
                    stack.append(source)
        ordered: dict[fx.Node, None] = {}
        for root in sorted(group, key=self._rank):
            stack = [root]
            while stack:
                waiting = [s for s in stack[-1].all_input_nodes if s in found and s not in ordered]
                if waiting:
                    stack += reversed(waiting)
                else:
                    ordered[stack.pop()] = None
        return sorted(ordered, key=is_update)

    def _rank(self, node: fx.Node) -> tuple[int, int]:
        """The graph has its updates in the order of its inputs, which is arbitrary."""
        return is_update(node), self.position[node.args[1] if is_update(node) else node]

    def _emit(self, groups: list[list[fx.Node]], at: fx.Node) -> None:
        for group in filter(None, groups):
            nodes, own = self._cone(group), set(group)
            inside = set(nodes)
            inputs = [*{s: 0 for n in nodes for s in n.all_input_nodes if s not in inside}]
            results = [
                n
                for n in nodes
                if n in own
                and n not in self.stored
                and any(u not in inside or not self._is_inner(n, u) for u in n.users)
            ]
            floats = [(*n.args, *n.kwargs.values())[-1] for n in nodes if n.meta.get(LISTED)]
            whole = (t for t in map(_value, inputs) if t.dim())
            length = next((math.prod(t.shape) for t in whole), None)
            written = tuple(inputs.index(n.args[0]) for n in nodes if is_update(n))
            with self.graph.inserting_before(at):
                operands = (*(self.stored.get(s, s) for s in inputs), *floats)
                call = self.graph.call_function(outlined, operands)
                body = self._body(nodes, inputs, results, length)
                call.meta = {"val": fake(results), CALL: Call(body, length, written)}
                for number, node in enumerate(results):
                    self.stored[node] = self.graph.call_function(operator.getitem, (call, number))
                    self.stored[node].meta["val"] = _value(node)
            for node in group:
                self.groups.pop(node, None)

    def _body(
        self, nodes: list[fx.Node], inputs: list[fx.Node], results: list[fx.Node], length: Any
    ) -> fx.GraphModule:
        numbering = {node: f"%{number}" for number, node in enumerate((*inputs, *nodes))}
        calls = [_flat_arguments(n, numbering, itertools.repeat("$")) for n in nodes]
        is_one = length is not None and sympy_of(length) == 1  # torch takes a symbol for 2 or more
        key = (
            tuple((_value(n).dtype, _value(n).device, not _value(n).dim()) for n in numbering),
            tuple(node.target for node in nodes),
            repr((calls, [numbering[node] for node in results], is_one)),
        )
        if key not in self.bodies:
            self.bodies[key] = _flat_body(nodes, inputs, results, length, is_one=is_one)
        return self.bodies[key]


def _flat_arguments(node: fx.Node, values: dict[fx.Node, Any], floats: Any) -> Any:
    arguments, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    keywords = {name: value for name, value in keywords.items() if name != "memory_format"}
    if node.meta.get(LISTED) and keywords:
        keywords["value"] = next(floats)
    elif node.meta.get(LISTED):
        arguments = (*arguments[:-1], next(floats))
    return tuple(arguments), keywords


def _flat_body(
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    results: Sequence[fx.Node],
    length: Any,
    *,
    is_one: bool,
) -> fx.GraphModule:
    graph, sizes, values = fx.Graph(), ShapeEnv(), dict[fx.Node, fx.Node]()
    mode, extent = FakeTensorMode(shape_env=sizes), 1

    def placeholder(value: Any) -> fx.Node:
        node = graph.placeholder(f"operand_{len(graph.nodes)}")
        node.meta["val"] = value
        return node

    def flat(node: fx.Node) -> torch.Tensor:
        model = _value(node)
        shape, dtype, device = [extent] * bool(model.dim()), model.dtype, model.device
        with mode:
            return torch.empty(shape, dtype=dtype, device=device)

    if length is not None:
        if not is_one:
            symbol = sizes.create_symbol(LENGTH_HINT, LocalSource("length"))
            extent = sizes.create_symintnode(symbol, hint=LENGTH_HINT)
        placeholder(extent)
    values |= {node: placeholder(flat(node)) for node in inputs}
    floats = iter(
        [placeholder(sizes.create_unbacked_symfloat()) for n in nodes if n.meta.get(LISTED)]
    )
    for node in nodes:
        values[node] = graph.call_function(node.target, *_flat_arguments(node, values, floats))
        values[node].meta = node.meta | {"val": flat(node)}
    graph.output(tuple(values[node] for node in results))
    body = fx.GraphModule({}, graph)
    body.meta[_BODY] = True
    return body
