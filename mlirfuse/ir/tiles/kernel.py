"""A view of a tiled kernel: a parallel loop, the sweeps inside it, and where values wait."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import (
    Access,
    Load,
    Node,
    Partial,
    Reduction,
    ReductionKind,
    Result,
    Store,
    in_order,
)
from mlirfuse.launch import Launch
from mlirfuse.sizes import ZERO, Expr
from mlirfuse.tiling import Loop, Packing


class Scope(enum.Enum):
    LANES = "lanes"
    BLOCK = "block"
    CLUSTER = "cluster"
    GRID = "grid"


class Audience(enum.Enum):
    """Who gets what from a combine over the grid."""

    ALL = "all"
    ONE = "one"
    PREFIX = "prefix"


class Space(enum.Enum):
    REGISTERS = "registers"
    SHARED = "shared"
    CACHE = "cache"  # a CPU thread's own part of the workspace


@dataclass(frozen=True)
class Combine:
    scope: Scope
    audience: Audience = Audience.ALL
    offset: Expr = ZERO  # in the workspace


@dataclass(frozen=True)
class Memory:
    """Of a slot, or of an access that is staged."""

    space: Space
    offset: Expr = ZERO
    pitch: int = 0  # in shared memory: the bytes between lines, or between a slot's tiles
    packing: Packing = Packing.GATHER
    outgoing: bool = False  # the tile is on its way to a store
    sorted: bool = False  # a slot's row is put in order once it is whole


@dataclass(frozen=True)
class ScanStart:
    """Where a scan in splits gets the total of the splits before its own."""

    carry: int = -1  # from this one of the sweep's `carries`
    chained: bool = False  # from those splits as they finish, through the workspace at `offset`
    offset: Expr = ZERO


@dataclass(frozen=True)
class AccessForm:
    """`access` is its number in the size class, and `alignment` counts elements."""

    access: int = -1
    alignment: int = 1
    streaming: bool = False  # stored past the caches


@dataclass(frozen=True, eq=False)
class Slot:
    """Later sweeps get `value` from it."""

    value: Node
    memory: Memory

    @property
    def source(self) -> Node:
        """What is put into it."""
        return self.value.operands[0].operands[0] if self.memory.sorted else self.value


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass along the rows. `known` are the results of earlier sweeps."""

    loop: Loop
    reductions: tuple[Reduction, ...] = ()
    stores: tuple[Store, ...] = ()
    combines: tuple[Combine, ...] = ()
    known: frozenset[Node] = frozenset()
    puts: tuple[Slot, ...] = ()
    gets: tuple[Slot, ...] = ()
    carries: tuple[int, ...] = ()  # the sweeps whose states its scans start from

    @property
    def roots(self) -> list[Node]:
        return [*(slot.source for slot in self.puts), *self.reductions, *self.stores]

    @cached_property
    def _reached(self) -> list[Node]:
        return in_order(self.roots, self.known | {slot.value for slot in self.gets})

    @cached_property
    def inner_reductions(self) -> list[Reduction]:
        """Its scans and the reductions nested in it, which have a value at each point."""
        reductions = (node for node in self._reached if isinstance(node, Reduction))
        return [r for r in reductions if r.nested_axes or r.kind is ReductionKind.SCAN]

    @cached_property
    def nodes(self) -> list[Node]:
        """What it computes for each tile, outside the loops of nested reductions."""
        nested = (reduction for reduction in self.inner_reductions if reduction.nested_axes)
        return in_order(self.roots, {*self.known, *nested, *(slot.value for slot in self.gets)})

    @property
    def scans(self) -> list[Reduction]:
        return [node for node in self.inner_reductions if node.kind is ReductionKind.SCAN]

    @property
    def overall_partials(self) -> list[Partial]:
        """Its reductions across rows that leave one value, and not one for each column."""
        return [s for s in self.stores if isinstance(s, Partial) and not s.keeps_columns]

    @property
    def only_puts(self) -> bool:
        return not (self.reductions or self.stores)

    def combine_over(self, scope: Scope) -> Combine | None:
        return next((combine for combine in self.combines if combine.scope is scope), None)


@dataclass(frozen=True, kw_only=True)
class TiledKernel(Kernel):
    """For each tile of `rows`: the sweeps of `body`, and then the `final` stores."""

    rows: Loop
    body: tuple[Sweep, ...]
    final: tuple[Store, ...]
    forms: Mapping[Node, AccessForm] = field(default_factory=dict)
    staged: Mapping[Node, Memory] = field(default_factory=dict)
    scan_starts: Mapping[Node, ScanStart] = field(default_factory=dict)
    launch: Launch = field(default_factory=Launch)

    @cached_property
    def nodes(self) -> list[Node]:
        """With the totals that split scans start from, which no store reads."""
        return in_order([*self.stores, *(node for s in self.body for node in s.reductions)])

    @property
    def inner(self) -> Loop:
        """The shape that all sweeps have in common."""
        return self.body[0].loop

    @property
    def fastest(self) -> Loop:
        """The loop that vectors lie along."""
        return self.rows if self.rows.fastest else self.inner

    @cached_property
    def streams(self) -> frozenset[Access]:
        """The loads and stores that change along every axis of both loops, and no other."""
        axes = {self.axes[number] for number in (*self.rows.axes, *self.inner.axes)}
        axes = {axis for axis in axes if axis.bound != 1}
        accesses = (n for n in self.nodes if isinstance(n, Access) and not isinstance(n, Partial))
        return frozenset(node for node in accesses if self.axes_of[node] == axes)

    def form_of(self, node: Node) -> AccessForm:
        return self.forms.get(node, AccessForm())

    def early_loads(self, nodes: list[Node]) -> list[Load]:
        """Those of `nodes` that carry the traffic, and whose addresses wait for no reduction."""
        loads = (node for node in nodes if isinstance(node, Load) and node in self.streams)
        return [n for n in loads if not any(isinstance(o, Result) for o in in_order(n.operands))]
