"""A view of one kernel: its axes, its buffers, and the sweeps that its stores need."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    COSTLY_OPS,
    Access,
    Buffer,
    Load,
    Node,
    Partial,
    Random,
    Reduction,
    ReductionKind,
    Scalar,
    Store,
    Update,
    in_order,
)
from mlirfuse.sizes import Atom, Expr, Kind

AXES = "fuse.axes"  # the extents: the parallel axes, then the reduced ones
PARALLEL_RANK = "fuse.kept"  # how many axes are parallel
NESTED_RANK = (
    "fuse.nested"  # how many of the last axes are reduced anew at each point of the others
)
OPS = "fuse.ops"  # the operators that went into the kernel


@dataclass(frozen=True)
class Sweep:
    """One pass along a row: what it reduces, and what it writes on the way."""

    reductions: tuple[Reduction, ...]
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Node]:
        return [*self.reductions, *self.stores]


@dataclass(frozen=True)
class Kernel:
    """The function takes the symbols, then the scalar parameters, then the buffers."""

    symbols: tuple[Symbol, ...]
    parameters: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    axes: tuple[Atom, ...]
    parallel_rank: int
    stores: tuple[Store, ...]
    planned: tuple[str, ...] = ()  # the planner's numbers, which follow the symbols in maps
    nested_rank: int = 0

    @property
    def fields(self) -> dict[str, Any]:
        """For building a view that extends this one."""
        return {field.name: getattr(self, field.name) for field in fields(Kernel)}

    @property
    def extents(self) -> tuple[Expr, ...]:
        return tuple(atom.bound for atom in self.axes)

    @property
    def reduced(self) -> tuple[Atom, ...]:
        return self.axes[self.parallel_rank : len(self.axes) - self.nested_rank]

    @property
    def nested(self) -> tuple[Atom, ...]:
        return self.axes[len(self.axes) - self.nested_rank :]

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.stores)

    @cached_property
    def accesses(self) -> list[Access | Random]:
        """In an order that rewriting the values between them does not change."""
        found = (node for node in self.nodes if isinstance(node, (Access, Random)))

        def key(node: Access | Random) -> tuple[object, ...]:
            buffer = self.buffers.index(node.buffer) if isinstance(node, Access) else -1
            return buffer, isinstance(node, Store), node.exprs, sorted(self.axes_of[node])

        return sorted(found, key=key)

    @cached_property
    def axes_of(self) -> dict[Node, frozenset[Atom]]:
        """The axes along which each node changes."""
        found: dict[Node, frozenset[Atom]] = {}
        for node in self.nodes:
            own = (atom for e in node.exprs for atom in e.atoms if atom.kind is Kind.AXIS)
            axes = frozenset(own).union(*(found[operand] for operand in node.operands))
            if isinstance(node, Reduction):
                along = [self.axes[number] for number in node.nested_axes] or self.reduced
                axes = axes.union(along) if node.kind.keeps_axis else axes.difference(along)
            found[node] = axes
        return found

    def is_per_row(self, node: Node) -> bool:
        """Whether the node has one value for a whole row."""
        if isinstance(node, Partial):
            return not node.elementwise
        return self.axes_of[node].isdisjoint(self.axes[self.parallel_rank :])

    @cached_property
    def ready_after(self) -> dict[Node, int]:
        """How many sweeps must end before each node has its value."""
        found: dict[Node, int] = {}
        for node in self.nodes:
            found[node] = max((found[operand] for operand in node.operands), default=0)
            is_reduction = isinstance(node, Reduction) and node.kind is not ReductionKind.SCAN
            if isinstance(node, Reduction) and is_reduction and not node.nested_axes:
                found[node] = 1 if node.kind is ReductionKind.MERGE else found[node] + 1
        return found

    @cached_property
    def piecewise(self) -> frozenset[Node]:
        """The nodes inside merges, whose values hold for one piece of a row only."""
        merges = [
            n for n in self.nodes if isinstance(n, Reduction) and n.kind is ReductionKind.MERGE
        ]
        inside = in_order(operand for merge in merges for operand in merge.operands)
        return frozenset(node for node in inside if self.ready_after[node])

    @cached_property
    def scans(self) -> list[Reduction]:
        return [n for n in self.nodes if isinstance(n, Reduction) and n.kind is ReductionKind.SCAN]

    @cached_property
    def sorts(self) -> list[Reduction]:
        return [n for n in self.nodes if isinstance(n, Reduction) and n.kind is ReductionKind.SORT]

    @cached_property
    def partials(self) -> list[Partial]:
        return [store for store in self.stores if isinstance(store, Partial)]

    @cached_property
    def updates(self) -> list[Update]:
        return [store for store in self.stores if isinstance(store, Update)]

    @cached_property
    def colliding_axes(self) -> frozenset[int]:
        """Those along which two points may update one element."""
        return frozenset(a.number for a in self.axes for u in self.updates if u.collides_along(a))

    @cached_property
    def overwritten(self) -> frozenset[Buffer]:
        """The buffers that the kernel both reads and writes."""
        read = {node.buffer for node in self.nodes if isinstance(node, Load)}
        read.update(update.buffer for update in self.updates)
        return frozenset(store.buffer for store in self.stores if store.buffer in read)

    @cached_property
    def checks_indices(self) -> bool:
        return any(isinstance(n, Scalar) and n.name == CHECKED_INDEX for n in self.nodes)

    @property
    def indexes_by_data(self) -> bool:
        """Also where an earlier kernel has checked the indices, and this one trusts them."""
        indices = (index for n in self.nodes if isinstance(n, Access) for index in n.indices)
        return self.checks_indices or any(isinstance(n, Load) for n in in_order(indices))

    @cached_property
    def row_stores(self) -> list[Store]:
        """Those that happen once for a row, after its sweeps."""
        return [store for store in self.stores if self.reduced and self.is_per_row(store)]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        ready = self.ready_after
        reductions = [
            n for n in self.nodes if isinstance(n, Reduction) and n.kind is not ReductionKind.SCAN
        ]
        reductions = [n for n in reductions if n not in self.piecewise and not n.nested_axes]
        stores = [store for store in self.stores if store not in self.row_stores]
        count = max(
            [ready[reduction] for reduction in reductions] + [ready[s] + 1 for s in stores],
            default=0,
        )

        def sweep_of(store: Store) -> int:
            # An earlier sweep must not overwrite what a later one reads again.
            return count - 1 if store.buffer in self.overwritten else ready[store]

        return [
            Sweep(
                tuple(reduction for reduction in reductions if ready[reduction] == number + 1),
                tuple(store for store in stores if sweep_of(store) == number),
            )
            for number in range(count)
        ]

    def gathered_axes(self, access: Access | Random) -> frozenset[Atom]:
        """The axes along which an index from memory, or a seed, changes."""
        indices = access.indices if isinstance(access, Access) else access.operands
        return frozenset().union(*(self.axes_of[index] for index in indices))

    @cached_property
    def costly_repeats(self) -> list[Node]:
        """The last costly values that a sweep computes and a later one needs again."""
        costly: set[Node] = set()
        for node in self.nodes:
            slow = isinstance(node, Random) or (
                isinstance(node, Scalar) and node.name in COSTLY_OPS
            )
            if not self.is_per_row(node) and (slow or costly.intersection(node.operands)):
                costly.add(node)
        seen: set[Node] = set()
        repeats: dict[Node, None] = {}
        for sweep in self.sweeps:
            fresh = in_order(sweep.roots, seen)
            reused = (operand for node in fresh for operand in node.operands if operand in seen)
            repeats.update(
                (n, None) for n in reused if n in costly and not isinstance(n, Reduction)
            )
            seen.update(node for node in fresh if node not in self.piecewise)
        return list(repeats)

    def computed_in(self, sweep: Sweep) -> list[Node]:
        """What the sweep evaluates, given the results of earlier ones."""
        earlier = self.sweeps[: self.sweeps.index(sweep)]
        return in_order(
            sweep.roots, {reduction for before in earlier for reduction in before.reductions}
        )
