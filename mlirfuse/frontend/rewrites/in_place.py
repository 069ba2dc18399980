"""Turns functional updates back into writes, where nothing reads the old value afterwards.

The graph stays in SSA form: each write gives a new *version* of its buffer, and later nodes read
that. A write lists the old version's aliases under `OVERWRITES`, for the partitioner to order.
"""

import copy
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.scatters import is_one_scatter
from mlirfuse.frontend.importer.rules.table import PRODUCTS
from mlirfuse.frontend.partition.support import (
    OVERWRITES,
    fake,
    is_number,
    is_size_query,
    is_update,
    objection,
    pinned,
)
from mlirfuse.frontend.rewrites.aliases import aliases_of, is_view, may_alias, viewed
from mlirfuse.frontend.rewrites.traced_layouts import (
    has_distinct_elements,
    has_size,
    is_writable,
    same_layout,
    surely_equal,
)

aten = torch.ops.aten

# Each of these writes its second operand to that view of its first.
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_INDEXED = """
    index_add index_copy index_fill index_put index_reduce masked_scatter put
    scatter scatter_add scatter_reduce
"""
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name in _INDEXED.split()
    for overload in getattr(aten, f"{name}_").overloads()
    if overload in getattr(aten, name).overloads()
} | {aten._unsafe_index_put.default: aten.index_put_.default}
_CUSTOM = ("auto_functionalized", "auto_functionalized_v2")


def with_updates_in_place(module: fx.GraphModule, *, writes_inputs: bool) -> fx.GraphModule:
    """A rewritten copy. `writes_inputs` says that each call checks them for shared memory."""
    if not any(_is_partial(n) or _is_custom(n) or is_update(n) for n in module.graph.nodes):
        return module
    graph = copy.deepcopy(module.graph)
    _Rewriter(graph, writes_inputs=writes_inputs).run()
    return fx.GraphModule(module, graph)


def _is_partial(node: fx.Node) -> bool:
    return node.target in _VIEW_OF or node.target in _IN_PLACE


def _is_custom(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in _CUSTOM


def _addresses_memory(node: fx.Node) -> bool:
    """By strides, which hold only for the layout that its operand was traced with."""
    places_view = _is_custom(node) and any(name.endswith("_stride") for name in node.kwargs)
    return places_view or "as_strided" in str(node.target)


def _is_stored(node: fx.Node) -> bool:
    """Whether a library call, or the graph's caller, gives or takes it."""
    source = node.args[0] if node.target is operator.getitem else node
    is_call = source.target in PRODUCTS or objection(source) is not None
    return is_call and not is_view(node) and not is_number(node)


def _needs_memory(node: fx.Node) -> bool:
    """For its result and its first operand, as a scatter does even in a kernel of ours."""
    return _is_stored(node) or node.target in _IN_PLACE


def _evaluated(node: fx.Node, source: torch.Tensor, target: Any = None, skip: int = 1) -> Any:
    """The fake value of the node's view, taken of another source."""
    return (target or node.target)(source, *fake(node.args[skip:]), **fake(node.kwargs))


@dataclass(frozen=True)
class _Update:
    """Functionalization spells a write to a view of a view as one scatter inside another."""

    nodes: tuple[fx.Node, ...]  # from the outermost to the one that writes

    @staticmethod
    def ending_at(node: fx.Node) -> "_Update":
        if node.target not in _VIEW_OF:
            return _Update((node,))
        views, inner = [], node.args[1]
        while is_view(inner) and len(inner.users) == 1:
            views.append(inner)
            inner = inner.all_input_nodes[0]
        if (
            _is_partial(inner)
            and len(inner.users) == 1
            and viewed(inner.args[0]) is viewed(node.args[0])
        ):
            try:
                place = fake(inner.args[0])
                for view in reversed(views):
                    place = _evaluated(view, place)
            except (RuntimeError, ValueError):  # those strides allow no such view
                return _Update((node,))
            if same_layout(place, _destination(node)):
                return _Update((node, *views, *_Update.ending_at(inner).nodes))
        return _Update((node,))


def _destination(scatter: fx.Node) -> torch.Tensor:
    return _evaluated(scatter, fake(scatter.args[0]), _VIEW_OF[scatter.target], skip=2)


class _Rewriter:
    def __init__(self, graph: fx.Graph, *, writes_inputs: bool) -> None:
        self.graph = graph
        # An input is ours to write until the copy that gives it its final value.
        self.final = {
            node.args[0]: node
            for node in graph.nodes
            if writes_inputs and is_update(node) and node.args[0].op == "placeholder"
        }
        self.buffer_of = {given: given for given in self.final}  # of each version
        self.latest = dict(self.buffer_of)  # the version of each buffer

    def run(self) -> None:
        updates: dict[fx.Node, _Update] = {}
        inner: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            if _is_partial(node) and node not in inner:
                updates[node] = _Update.ending_at(node)
                inner.update(updates[node].nodes)
        whole = {value: given for given in self.final for value in self._whole_values(given)}
        for node in list(self.graph.nodes):
            if node in updates and self._write_part(updates[node]):
                continue
            if _is_custom(node):
                self._call_in_place(node)
            elif node in whole:
                self._write_early(whole[node], node)
        for given, final in self.final.items():
            if self.latest[given] is not given:
                self._finish(given, final)
        for node in reversed(self.graph.find_nodes(op="call_function", target=pinned)):
            if not node.users:
                self.graph.erase_node(node)
            elif len(node.args) > 1:  # until it is read, other work may join the write's kernel
                min(node.users).prepend(node)

    def _whole_values(self, given: fx.Node) -> Iterable[fx.Node]:
        """The input's later values that need memory. Each is the first operand of the next."""
        chain, old = [self.final[given].args[1]], fake(given)
        while (operands := chain[-1].all_input_nodes) and has_size(operands[0], old):
            chain.append(operands[0])
        for node in chain[:-1] if chain[-1] is given else chain[:1]:
            if is_view(node) or _needs_memory(node) or fake(node).dtype != old.dtype:
                continue
            aliases = aliases_of([node], trusts_custom=True)
            is_sliced = not all(has_size(alias, old) for alias in aliases)
            if is_sliced or any(map(_needs_memory, _readers(aliases))):
                yield node

    def _old_aliases(
        self, base: fx.Node, at: fx.Node, own: Iterable[fx.Node]
    ) -> set[fx.Node] | None:
        """All that views the base's buffer, if `at` may overwrite it."""
        version = viewed(base)
        is_input = self.buffer_of.get(version) in self.final
        is_fresh = version.op == "call_function" and not may_alias(version)
        if not (is_fresh or version in self.buffer_of):
            return None
        if not is_writable(base) or not (is_input or has_distinct_elements(fake(version))):
            return None
        # Eager too gives an input's own memory to a custom operator, whatever that does with it.
        aliases = aliases_of([version], trusts_custom=is_input)
        aliases -= aliases_of([at]) if _is_custom(at) else set()
        later = {reader for reader in _readers(aliases) if reader > at} - set(own)
        if version in self.final:  # what is returned of the input shows its final value anyway
            later -= {self.final[version], self.graph.output_node()}
        return None if later else aliases

    def _adopts(self, base: fx.Node, result: fx.Node) -> bool:
        """Lay the result and its views out in the base's memory, if they can live there."""
        final = self.final.get(self.buffer_of.get(viewed(base), result))
        if final is None:
            return same_layout(fake(base), fake(result))
        aliases = sorted(aliases_of([result], trusts_custom=True))
        if any(r is not final and (r.op == "output" or is_update(r)) for r in _readers(aliases)):
            return False  # it must outlive the input's next value
        users = (user for alias in aliases for user in alias.users)
        if any(map(_addresses_memory, users)) and not same_layout(fake(base), fake(result)):
            return False
        values = {result: fake(base)}
        try:
            for view in aliases[1:]:
                if not is_view(view):
                    return False
                values[view] = _evaluated(view, values[view.all_input_nodes[0]])
        except (RuntimeError, ValueError):
            return False
        for node, value in values.items():
            node.meta["val"] = value
        return True

    def _write_part(self, update: _Update) -> bool:
        outer, leaf = update.nodes[0], update.nodes[-1]
        base, is_slice = outer.args[0], leaf.target in _VIEW_OF
        if viewed(base) not in self.buffer_of and not _pays(update):
            return False
        if leaf.target is aten.as_strided_scatter.default and not has_distinct_elements(
            _destination(leaf)
        ):
            return False
        aliases = self._old_aliases(base, outer, update.nodes)
        if aliases is None or not is_writable(leaf.args[0]) or not self._adopts(base, outer):
            return False
        with self.graph.inserting_before(outer):
            if is_slice and _copies_to_itself(leaf):
                write = None
            elif is_slice:
                view = self._call(
                    leaf, _VIEW_OF[leaf.target], leaf.args[0], *leaf.args[2:], **leaf.kwargs
                )
                view.meta["val"] = _destination(leaf)
                write = self._write(view, leaf.args[1], aliases, leaf)
            elif _scatters_in_place(leaf, aliases):
                value = self._call(leaf, leaf.target, *leaf.args, **leaf.kwargs)
                view = self._call(leaf.args[0], aten.alias.default, leaf.args[0])
                write = self._write(view, value, aliases, leaf)
            else:
                operands = fx.node.map_arg(
                    (leaf.args[1:], leaf.kwargs), lambda n: self._apart(n, aliases)
                )
                write = self._call(
                    leaf, _IN_PLACE[leaf.target], leaf.args[0], *operands[0], **operands[1]
                )
                write.meta |= {"val": fake(leaf.args[0]), OVERWRITES: aliases}
            if write is not None:
                is_whole = write.args[0] is base
                base = self._version(
                    base, write if is_whole else self._call(base, pinned, base, write)
                )
        outer.replace_all_uses_with(base)
        for node in update.nodes:
            self.graph.erase_node(node)
        return True

    def _write(
        self, view: fx.Node, value: fx.Node, aliases: set[fx.Node], model: fx.Node
    ) -> fx.Node:
        """A copy that a region can do. What reads just that view may stay in the same kernel."""
        alike = [n for n in aliases if _is_same_view(n, view)]
        value = self._apart(value, aliases)
        readers = [r for r in _readers(alike) if r < view and objection(r) is None and r <= value]
        place = self._call(view, pinned, view)
        write = self._call(model, aten.copy_.default, place, value)
        write.meta |= {"val": fake(view), OVERWRITES: aliases | {place}}
        # Only a view that exists before all of those readers can stand for the others.
        if readers and (first := min(alike)) < min(readers):
            place.args = (first,)
            min(readers).prepend(place)
            for reader in readers:
                for alias in alike:
                    reader.replace_input_with(alias, place)
        return write

    def _write_early(self, given: fx.Node, value: fx.Node) -> None:
        """So that the library reads the input, and no second copy of it."""
        base = self.latest[given]
        aliases, users = self._old_aliases(base, value, ()), list(value.users)
        computed = fake(value)
        if (
            aliases is None
            or not surely_equal(fake(base).shape, computed.shape)
            or not self._adopts(base, value)
        ):
            return
        value.meta["val"] = computed
        with self.graph.inserting_before(value.next):
            view = self._call(base, aten.alias.default, base)
            new = self._version(
                base, self._call(base, pinned, base, self._write(view, value, aliases, value))
            )
        for user in users:
            user.replace_input_with(value, new)

    def _finish(self, given: fx.Node, final: fx.Node) -> None:
        value, version = final.args[1], self.latest[given]
        if viewed(value) is not version or not same_layout(fake(value), fake(given)):
            with self.graph.inserting_before(final):
                if same_layout(fake(version), fake(given)):
                    view = self._call(version, aten.alias.default, version)
                else:
                    view = self._call(given, pinned, given, version)
                aliases = aliases_of([version], trusts_custom=True)
                self._write(view, value, aliases, final)
        final.replace_all_uses_with(given)
        self.graph.erase_node(final)

    def _call_in_place(self, node: fx.Node) -> None:
        """Torch's wrapper clones each tensor that the operator writes, unless it is told which."""
        if "_all_bases" in node.kwargs:
            option, bases = "_only_clone_these_bases", dict(enumerate(node.kwargs["_all_bases"]))
        else:
            written = (
                a for a in node.args[0]._schema.arguments if a.alias_info and a.alias_info.is_write
            )
            option, bases = (
                "_only_clone_these_tensors",
                {a.name: node.kwargs.get(a.name) for a in written},
            )
        operands: list[fx.Node] = []
        fx.node.map_arg(node.kwargs, operands.append)
        results, cloned = {user.args[1]: user for user in node.users}, []
        for position, (key, base) in enumerate(bases.items(), len(fake(node)) - len(bases)):
            aliases = self._old_aliases(base, node, ()) if isinstance(base, fx.Node) else None
            result = results.get(position)
            is_alone = aliases is not None and sum(map(aliases.__contains__, operands)) == 1
            if is_alone and result is not None and self._adopts(base, result):
                node.meta[OVERWRITES] = node.meta.get(OVERWRITES, set()) | aliases
                self._version(base, result)
            else:
                cloned.append(key)
                self.buffer_of.update({result: result} if result else {})
        node.update_kwarg(option, tuple(cloned))

    def _version(self, base: fx.Node, new: fx.Node) -> fx.Node:
        buffer = self.buffer_of[new] = self.buffer_of.get(viewed(base), viewed(base))
        self.latest[buffer] = new
        return new

    def _apart(self, operand: fx.Node, aliases: set[fx.Node]) -> fx.Node:
        """A source must not overlap the destination."""
        if operand not in aliases:
            return operand
        clone = self._call(operand, aten.clone.default, operand)
        clone.meta["val"] = fake(operand).clone()
        return clone

    def _call(self, model: fx.Node, target: Any, /, *arguments: Any, **keywords: Any) -> fx.Node:
        node = self.graph.call_function(target, arguments, keywords)
        kept = ("val", "stack_trace", "original_aten")
        node.meta = {name: model.meta[name] for name in kept if name in model.meta}
        return node


def _readers(aliases: Iterable[fx.Node]) -> set[fx.Node]:
    users = {user for alias in aliases for user in alias.users}
    return {user for user in users if not is_view(user) and not is_size_query(user)}


def _scatters_in_place(node: fx.Node, aliases: set[fx.Node]) -> bool:
    """Whether our kernel would touch only what it writes, and read none of the destination."""
    if objection(node) is not None or not is_one_scatter(node):
        return False
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args[1:], node.kwargs), operands.append)
    tainted, stack = set(aliases), list(aliases)
    while stack:
        fused = [
            u for u in stack.pop().users if u < node and u not in tainted and not _is_stored(u)
        ]
        tainted.update(fused)
        stack += fused
    return tainted.isdisjoint(filter(lambda operand: not is_number(operand), operands))


def _is_same_view(node: fx.Node, view: fx.Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and viewed(node) is viewed(view) and same_layout(fake(node), fake(view))


def _copies_to_itself(scatter: fx.Node) -> bool:
    """As `x[0] += 1` does in the end."""
    value = scatter.args[1]
    if value.target is not aten.copy.default or viewed(value.args[1]) is not viewed(
        scatter.args[0]
    ):
        return False
    return same_layout(fake(value.args[1]), _destination(scatter))


def _pays(update: _Update) -> bool:
    """Whether both values are in memory anyway. A slice that fuses costs nothing."""
    node = update.nodes[0]
    if any(map(_is_stored, update.nodes)):
        return True
    between = node
    while between is not viewed(node.args[0]) and not _is_stored(between):
        between = between.prev
    if not _is_stored(between):
        return False
    if update.nodes[-1].target in _IN_PLACE:  # a scatter stores its destination in any case
        return between is viewed(node.args[0]) or is_one_scatter(update.nodes[-1])
    while True:
        readers = _readers(aliases_of([node]))
        if any(map(_is_stored, readers)):
            return True
        following = [r for r in readers if _is_partial(r) and viewed(r.args[0]) is node]
        if not following:
            return False
        node = max(following)
