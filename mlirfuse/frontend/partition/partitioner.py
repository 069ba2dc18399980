"""Cuts a graph into regions for our kernels, with ATen calls between them.

ATen calls keep their order. A fusible node runs when an ATen call or the graph's result needs it,
or sooner if it can share a region with work that reads the same data.
"""

import heapq
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import THIN
from mlirfuse.frontend.importer.rules.table import PRODUCTS, rule_for
from mlirfuse.frontend.importer.symbols import sympy_of, traced_size
from mlirfuse.frontend.partition.support import (
    FUSED_OPERANDS,
    NESTED,
    OVERWRITES,
    STORED_SOURCES,
    is_number,
    is_size_query,
    is_update,
    mutates,
    objection,
    pinned,
    tensors_in,
)
from mlirfuse.frontend.rewrites.aliases import shares_memory
from mlirfuse.passes.fusion.materialize import RECOMPUTE_OPS, RECOMPUTE_TRAFFIC
from mlirfuse.torch_private import free_symbols

# Fusion's time grows faster than a region's length, so longer ones are cut.
LONGEST_REGION = 600
# In elements. Holding a smaller one costs less than storing a product that could have fused.
LARGE_OPERAND = 1 << 16


@dataclass(frozen=True)
class Region:
    """Nodes in the graph's order. `outputs` get buffers, and `updates` overwrite inputs.

    An output may take the memory of an input whose position is in `donated`.
    """

    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    updates: tuple[fx.Node, ...]
    donated: tuple[int, ...] = ()

    @property
    def device(self) -> torch.device:
        return _device(self.nodes[-1])


@dataclass(frozen=True)
class Constraints:
    """Limits on fusion, which save memory."""

    stored: frozenset[fx.Node] = frozenset()  # before the next ATen call or product
    deferred: frozenset[fx.Node] = frozenset()  # never computed ahead of their place


def _device(node: fx.Node) -> torch.device:
    return tensors_in(node.meta["val"])[0].device


def elements(node: fx.Node) -> int:
    """At the sizes that were traced."""
    return math.prod(map(traced_size, tensors_in(node.meta["val"])[0].shape))


def _bytes(node: fx.Node, at_most: int) -> int:
    return min(elements(node), at_most) * tensors_in(node.meta["val"])[0].dtype.itemsize


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not is_number(source)]


class Partitioner:
    """`steps` gives what to run, in order. `objections` says why each ATen call is one.

    A matrix product that has no reason `why_library` starts a region: its operands must be stored,
    but for its `FUSED_OPERANDS`. Products that are `NESTED` may share one, and so may thin ones
    whose operands are stored already.
    """

    def __init__(self, graph: fx.Graph, why_library: Callable[[fx.Node], str | None]) -> None:
        self.nodes, self.why_library = list(graph.nodes), why_library
        self.position = {node: number for number, node in enumerate(self.nodes)}
        self.objections: dict[fx.Node, str] = {}
        self.views: set[fx.Node] = set()
        self.reductions: set[fx.Node] = set()
        self.aliased: set[fx.Node] = set()  # what the result of an ATen call may view
        self.waits_for: dict[fx.Node, int] = {}  # the last ATen call that a fusible node needs
        self.given_symbols = set(
            free_symbols(
                [
                    n.meta.get("val")
                    for n in self.nodes
                    if n.op == "placeholder" and (is_number(n) or tensors_in(n.meta.get("val")))
                ]
            )
        )
        for node in self.nodes:
            self._classify(node)
        self.needed = {n for n in self.waits_for if is_update(n) or self._frees_an_operand(n)}
        for node in self.nodes:
            crossing = (
                s
                for s in tensor_inputs(node)
                if s in self.waits_for and not self._stays_inside(s, node)
            )
            bases = map(self.base_of, (*crossing, *node.meta.get(STORED_SOURCES, ())))
            self.needed.update(base for base in bases if base in self.waits_for)
        self.overwritten = {node.args[0] for node in self.nodes if mutates(node) and node.args}
        self.overwritten.update(*(node.meta.get(OVERWRITES, ()) for node in self.nodes))

    def _classify(self, node: fx.Node) -> None:
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, fx.Node) and source in self.waits_for:
            is_view, reduces = source in self.views, source in self.reductions
        elif (reason := self._objection(node)) is None and (rule := rule_for(node.target)):
            is_view, reduces = rule.is_view, rule.reduces
        else:
            self.objections[node] = reason or ""
            self.aliased.update(
                self.base_of(s) for s in tensor_inputs(node) if shares_memory(node, s)
            )
            return
        self.views.update([node] * is_view)
        self.reductions.update([node] * reduces)
        awaited = (s for s in node.all_input_nodes if not self._is_given(s))
        last = max((self.waits_for.get(s, self.position[s]) for s in awaited), default=-1)
        stays = node.target in PRODUCTS or OVERWRITES in node.meta
        self.waits_for[node] = self.position[node] if stays else last

    def _objection(self, node: fx.Node) -> str | None:
        """A region takes its inputs for separate, and could write one before it reads another."""
        if is_update(node) and node.args[0] in self.aliased:
            return "the input that it updates is also visible through the result of an ATen call"
        return objection(node) or self.why_library(node)

    def _frees_an_operand(self, node: fx.Node) -> bool:
        """Whether it is a product that would hold a larger temporary for as long as it waits."""
        if node.target not in PRODUCTS:
            return False
        stored = self._stored_operands(node)
        made = (s for s in stored if s.op == "call_function" and s.target is not pinned)
        least = max(elements(node), LARGE_OPERAND)
        return any(not mutates(source) and elements(source) > least for source in made)

    def _stored_operands(self, node: fx.Node) -> set[fx.Node]:
        crossing = (s for s in tensor_inputs(node) if not self._stays_inside(s, node))
        return set(map(self.base_of, (*crossing, *node.meta.get(STORED_SOURCES, ()))))

    def _is_given(self, node: fx.Node) -> bool:
        """Whether the graph's arguments alone settle it."""
        if is_number(node):
            return bool(sympy_of(node.meta["val"]).free_symbols <= self.given_symbols)
        return node.op == "placeholder"

    def _stays_inside(self, source: fx.Node, user: fx.Node) -> bool:
        if user in self.waits_for:
            is_read = user.target not in PRODUCTS or source in user.meta.get(FUSED_OPERANDS, ())
            return _device(source) == _device(user) and is_read
        return is_size_query(user)

    def base_of(self, node: fx.Node) -> fx.Node:
        while node in self.views:
            (node,) = tensor_inputs(node)
        return node

    def steps(self, constraints: Constraints) -> Iterator[fx.Node | Region]:
        """Views outside regions are left out: whoever runs a step makes those that it needs."""
        self.constraints, self.anchors = constraints, self.needed | constraints.stored
        self.ready: set[fx.Node] = set()  # what exists as a tensor
        self.done: set[fx.Node] = set()  # what some region has computed
        pending: list[fx.Node] = []
        for node in self.nodes:
            overwritten = node.meta.get(OVERWRITES, set())
            pending += self._late_readers(overwritten, node)
            if node in self.waits_for:
                # A region orders a write with the reads of that very tensor, but of no alias.
                others = overwritten - {node.args[0]} if overwritten else ()
                early = self._late_readers(others, node, after=0)
                if early or self._starts_region(node, pending):
                    yield from self._flush(pending + early, self.position[node])
                    pending = []
                pending += [node] * (node in self.anchors)
                continue
            if mutates(node) and not overwritten:  # nothing may wait to read the old contents
                here = self.position[node]
                live = (
                    n for n in self.waits_for if self.position[n] < here and n not in self.views
                )
                pending += [
                    n
                    for n in live
                    if any(
                        self.position[u] > here and u.target is not operator.getitem
                        for u in self._readers(n)
                    )
                ]
            if self._ends_region(node, pending):
                yield from self._flush(pending, self.position[node])
                pending = []
            self.ready.add(node)
            yield node

    def _starts_region(self, node: fx.Node, pending: list[fx.Node]) -> bool:
        if node.target not in PRODUCTS or NESTED in node.meta:
            return False
        is_sibling = THIN in node.meta and self._stored_operands(node) <= self.ready
        return not (is_sibling and self.constraints.stored.isdisjoint(pending))

    def _ends_region(self, node: fx.Node, pending: list[fx.Node]) -> bool:
        if node.target is pinned:
            return not self.ready.issuperset(map(self.base_of, tensor_inputs(node)))
        is_free = node.target is operator.getitem or is_size_query(node)
        makes_room = not is_number(node) and not self.constraints.stored.isdisjoint(pending)
        return node.op == "output" or (not is_free and (makes_room or bool(tensor_inputs(node))))

    def _late_readers(
        self, tensors: Iterable[fx.Node], write: fx.Node, after: int = 1
    ) -> list[fx.Node]:
        """What is not yet computed from the tensors, and is read `after` steps past the write."""
        here, found = self.position[write], []
        stack = [tensor for tensor in tensors if tensor in self.position]
        seen = set(stack)
        while stack:
            for user in set(stack.pop().users) - seen:
                if user in self.waits_for and self.position[user] < here and user not in self.ready:
                    seen.add(user)
                    stack.append(user)
                    readers = (r for r in self._readers(user) if r.target is not operator.getitem)
                    is_late = any(self.position[reader] >= here + after for reader in readers)
                    found += [user] * (user not in self.views and (is_late or user in self.anchors))
        return found

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """The users, looking through views."""
        stack = list(node.users)
        while stack:
            user = stack.pop()
            if user in self.views:
                stack += user.users
            else:
                yield user

    def _by_device(self, wanted: list[fx.Node]) -> list[set[fx.Node]]:
        """Scalars on the CPU feed kernels on the GPU, so they come first and their updates last."""
        shared = {
            _device(node)
            for node in filter(is_update, wanted)
            for reader in self._readers(tensor_inputs(node)[0])
            if reader in self.waits_for and _device(reader) != _device(node)
        }
        groups: dict[tuple[bool, str], set[fx.Node]] = {}
        for node in wanted:
            is_late = is_update(node) and _device(node) in shared
            groups.setdefault((is_late, str(_device(node))), set()).add(node)
        return [groups[key] for key in sorted(groups)]

    def _flush(self, wanted: list[fx.Node], now: int) -> Iterator[Region]:
        for group in self._by_device(wanted):
            roots = group - self.ready
            members = self._cone(roots, set())
            self._pull_siblings(members, now)
            self._pull_forward(members, roots, now)
            ordered = sorted(members, key=self.position.__getitem__)
            while ordered:
                cut = next(
                    (
                        n
                        for n in range(LONGEST_REGION, len(ordered))
                        if ordered[n].target is not operator.getitem
                    ),
                    len(ordered),
                )
                piece, ordered = ordered[:cut], ordered[cut:]
                if region := self._region(piece, roots, must_export=bool(ordered)):
                    yield region

    def _cone(self, roots: Iterable[fx.Node], members: set[fx.Node]) -> set[fx.Node]:
        """Add to `members` all that the roots need and that is not there yet."""
        stack = list(roots)
        while stack:
            node = stack.pop()
            if node not in members and node not in self.ready:
                members.add(node)
                stack += [
                    s
                    for s in tensor_inputs(node)
                    if s in self.waits_for and _device(s) == _device(node)
                ]
                if node in self.reductions:
                    stack += [user for user in node.users if user.target is operator.getitem]
        return members

    def _pull_siblings(self, members: set[fx.Node], now: int) -> None:
        """Take in the earlier thin products of an input that one of the members multiplies."""
        inputs = {self.base_of(node.args[-2]) for node in members if THIN in node.meta}
        for node in (reader for source in inputs for reader in self._readers(source)):
            is_due = THIN in node.meta and self.position[node] < now and node not in self.done
            if is_due and node not in members and self.base_of(node.args[-2]) in inputs:
                self._take_in(node, members, now)

    def _take_in(self, root: fx.Node, members: set[fx.Node], now: int) -> bool:
        """With all that it needs, if that can run now."""
        grown = self._cone([root], set(members))
        can_run = self._can_run(grown - members, grown, now)
        members |= grown if can_run else set()
        return can_run

    def _pull_forward(self, members: set[fx.Node], roots: set[fx.Node], now: int) -> None:
        """Take in later anchors that read the region's data and wait for no ATen call."""
        sources = {
            source
            for node in members
            for source in (node, *tensor_inputs(node))
            if _device(source) == _device(node)
        }
        queue = sorted(
            (self.position[user], user) for user in self._users_worth_following(sources, members)
        )
        seen = {user for _, user in queue} | members
        while queue:
            node = heapq.heappop(queue)[1]
            if node not in self.waits_for or self.waits_for[node] >= now or node in self.ready:
                continue
            if node in self.anchors and node not in members and self._take_in(node, members, now):
                roots.add(node)
            for user in set(self._users_worth_following([node], members | {node})) - seen:
                seen.add(user)
                heapq.heappush(queue, (self.position[user], user))

    def _users_worth_following(
        self, sources: Iterable[fx.Node], members: set[fx.Node]
    ) -> set[fx.Node]:
        """Sharing a small operand, such as a mask or a table, saves nothing."""

        def is_worth_it(source: fx.Node, user: fx.Node) -> bool:
            if user not in self.waits_for or user in members or _device(user) != _device(source):
                return False
            is_fresh = source in members and self.waits_for[source] >= 0
            return is_fresh or source in self.reductions or elements(user) <= elements(source)

        return {user for source in sources for user in source.users if is_worth_it(source, user)}

    def _can_run(self, added: set[fx.Node], members: set[fx.Node], now: int) -> bool:
        for node in added:
            if node in self.constraints.deferred and self.position[node] > now:
                return False
            foreign = (s for s in tensor_inputs(node) if s not in members)
            if any(self.base_of(source) not in self.ready for source in foreign):
                return False
            if is_update(node):
                readers = self._readers(node.args[0])
                if any(reader not in members and reader not in self.done for reader in readers):
                    return False
        return True

    def _region(
        self, nodes: list[fx.Node], roots: set[fx.Node], *, must_export: bool
    ) -> Region | None:
        members = self._cone(nodes, set())  # views that an earlier piece also had
        nodes = sorted(members, key=self.position.__getitem__)
        self.done |= members
        exported = {node for node in nodes if node in roots or node in self.anchors}
        wanted = {
            n for n in nodes if any(u not in self.done and u in self.waits_for for u in n.users)
        }
        cheap = set() if must_export else self._cheap(nodes, exported)
        for node in reversed(nodes):
            if node in wanted and node not in exported:
                if node in cheap or node in self.views:
                    wanted.update(tensor_inputs(node))
                else:
                    exported.add(node)
        self.ready |= exported
        inputs = dict.fromkeys(s for node in nodes for s in tensor_inputs(node) if s not in members)
        outputs = tuple(n for n in nodes if n in exported and not is_update(n))
        updates = tuple(filter(is_update, nodes))
        return Region(tuple(nodes), tuple(inputs), outputs, updates) if exported else None

    def _cheap(self, nodes: list[fx.Node], exported: set[fx.Node]) -> set[fx.Node]:
        """The nodes that a later region had better compute again than read."""
        cheap: set[fx.Node] = set()
        reads: dict[fx.Node, frozenset[fx.Node]] = {}
        ops: dict[fx.Node, int] = {}
        for node in nodes:
            sources = tensor_inputs(node)
            own = frozenset().union(*(reads.get(source, [source]) for source in sources))
            count = sum(ops.get(source, 0) for source in sources) + (node not in self.views)
            if node in self.views:
                reads[node], ops[node] = own, count
                continue
            if node in exported or not self.overwritten.isdisjoint(own):
                continue
            if node.meta.get(NESTED):
                cheap.add(node)
                reads[node], ops[node] = own, count
            if node in cheap or node in self.reductions:
                continue
            size = elements(node)
            is_epilogue = any(read in self.reductions and elements(read) >= size for read in own)
            traffic = sum(_bytes(read, size) for read in own)
            if (
                not is_epilogue
                and count <= RECOMPUTE_OPS
                and traffic <= RECOMPUTE_TRAFFIC * _bytes(node, size)
            ):
                cheap.add(node)
                reads[node], ops[node] = own, count
        return cheap
