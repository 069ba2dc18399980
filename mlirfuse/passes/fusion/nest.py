"""A loop nest that writes buffers: what fusion merges, and what becomes a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch_mlir import ir

from mlirfuse.dtypes import size_of
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Access,
    Buffer,
    Load,
    Node,
    NodeTable,
    Reduction,
    ReductionKind,
    Scalar,
    Store,
    Update,
    in_order,
)
from mlirfuse.sizes import ZERO, Atom, Expr, Kind, axis

# Fusion's axes are numbered from here, clear of the axes of any tensor's own shape.
_FIRST_AXIS = 1000


def axes_walked_by(access: Access) -> set[Atom]:
    """Those along which its address changes, also by way of an index from memory."""
    indices = access.indices if access.offset.of_kind(Kind.INDIRECT) else ()
    exprs = [access.offset, *(e for node in in_order(indices) for e in node.exprs)]
    return {axis for expr in exprs for axis in expr.of_kind(Kind.AXIS)}


class Workspace:
    """What the nests of one function share."""

    def __init__(self, hints: Sequence[int]) -> None:
        self.hints = list(hints)
        self.table = NodeTable()
        self._numbers = itertools.count(_FIRST_AXIS)

    def new_axis(self, extent: Expr) -> Atom:
        return axis(next(self._numbers), extent)

    def count(self, axes: Iterable[Atom]) -> int:
        """The hinted number of points."""
        return math.prod(atom.bound.evaluate(self.hints) for atom in axes)

    def traffic(self, access: Access) -> int:
        """The hinted number of bytes."""
        touched = self.count(access.offset.of_kind(Kind.AXIS))
        if access.offset.of_kind(Kind.INDIRECT) and isinstance(access, (Load, Update)):
            touched = access.buffer.size.evaluate(self.hints)
        return touched * size_of(access.dtype)

    def by_stride(self, axes: Iterable[Atom], accesses: Iterable[Access]) -> list[Atom]:
        """Outermost first, as the largest access lies in memory. Stores win a tie."""

        def weight(access: Access) -> tuple[int, bool]:
            return self.count(walked[access]), isinstance(access, Store)

        def step_along(atom: Atom, access: Access) -> Expr | None:
            """An axis that changes a gather's index moves it by whole slices."""
            is_own = atom in access.offset.atoms
            return access.offset.stride(atom if is_own else access.offset.of_kind(Kind.INDIRECT)[0])

        walked = {access: axes_walked_by(access) for access in accesses}
        ranked = sorted(walked, key=weight, reverse=True)

        def stride(atom: Atom) -> float:
            steps = (step_along(atom, access) for access in ranked if atom in walked[access])
            step = next(steps, ZERO)  # an axis that no access walks costs nothing innermost
            return math.inf if step is None else abs(step.evaluate(self.hints))

        return sorted(axes, key=stride, reverse=True)


@dataclass(frozen=True, eq=False)
class Nest:
    """A load of a buffer that another nest writes stands for that nest's value.

    So each buffer has one writer. A scatter's is new too, and `starts_as` names the buffer that
    holds its first contents. The two become one once the nests have their order.
    """

    space: Workspace
    axes: tuple[Atom, ...]
    reduced: frozenset[Atom]
    stores: tuple[Store, ...]
    locations: tuple[ir.Location, ...]
    starts_as: Buffer | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.stores)

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def reads(self) -> list[Buffer]:
        first = [] if self.starts_as is None else [self.starts_as]
        return list(dict.fromkeys([*first, *(load.buffer for load in self.loads)]))

    @property
    def scatter(self) -> Update | None:
        """A nest has at most one. An update whose points are distinct counts as a plain store."""
        return next((s for s in self.stores if isinstance(s, Update) and not s.distinct), None)

    @cached_property
    def accesses(self) -> dict[Buffer, list[Access]]:
        found: dict[Buffer, list[Access]] = {}
        for access in (*self.stores, *self.loads):
            found.setdefault(access.buffer, []).append(access)
        return found

    @cached_property
    def nested(self) -> frozenset[Atom]:
        """The depth of its nested products, which is none of its own axes."""
        numbers = {
            n for node in self.nodes if isinstance(node, Reduction) for n in node.nested_axes
        }
        axes = (axis for load in self.loads if numbers for axis in load.offset.of_kind(Kind.AXIS))
        return frozenset(axis for axis in axes if axis.number in numbers)

    @cached_property
    def reduction_kinds(self) -> set[ReductionKind]:
        return {node.kind for node in self.nodes if isinstance(node, Reduction)}

    @property
    def is_ordered(self) -> bool:
        """Whether it scans or sorts, and so needs its reduced axis in one piece."""
        return any(kind.keeps_axis for kind in self.reduction_kinds)

    @property
    def checks(self) -> list[Scalar]:
        return [n for n in self.nodes if isinstance(n, Scalar) and n.name == CHECKED_INDEX]

    @property
    def checks_indices(self) -> bool:
        return bool(self.checks)

    @property
    def parallel(self) -> list[Atom]:
        return [atom for atom in self.axes if atom not in self.reduced]

    @property
    def points(self) -> int:
        return self.space.count(self.axes)

    @cached_property
    def fastest_axis(self) -> Atom | None:
        ordered = self._outermost_first()
        return ordered[-1] if ordered else None

    def substituted(self, values: Mapping[Atom, Expr]) -> Nest:
        """Each axis in `values` gives way to the axes of its expression, which keep its kind."""
        if not values:
            return self

        def replaced(atoms: Iterable[Atom]) -> list[Atom]:
            exprs = (values.get(atom, atom.expr) for atom in atoms)
            return list(dict.fromkeys(a for e in exprs for a in e.of_kind(Kind.AXIS)))

        stores = self.space.table.substitute(self.stores, values)
        return replace(
            self,
            axes=tuple(replaced(self.axes)),
            reduced=frozenset(replaced(self.reduced)),
            stores=tuple(store for store in stores if isinstance(store, Store)),
        )

    def _exprs(self) -> set[Expr]:
        return {e for node in self.nodes for e in node.exprs}

    def refined(self) -> Nest:
        """Split axes wherever that removes a division, as a reshape leaves them."""
        fixed = self.reduced if self.is_ordered else self.nested
        for quotient in sorted({q for e in self._exprs() for q in e.of_kind(Kind.QUOTIENT)}):
            for atom in quotient.dividend.of_kind(Kind.AXIS):
                step = quotient.dividend.stride(atom)
                if step is None or step == 0 or atom in fixed:
                    continue
                inner = quotient.bound.divided_exactly(step if ZERO.at_most(step) else -step)
                outer = None if inner is None else atom.bound.divided_exactly(inner)
                if inner is not None and outer is not None and 1 not in (inner, outer):
                    high, low = self.space.new_axis(outer), self.space.new_axis(inner)
                    return self.substituted({atom: high.expr * inner + low.expr}).refined()
        return self

    def _outermost_first(self) -> list[Atom]:
        """A scatter follows its destination, and values that may collide keep their order."""
        if (update := self.scatter) is None:
            return self.space.by_stride(self.axes, (*self.stores, *self.loads))

        def stride(atom: Atom) -> int:
            return (update.offset.stride(atom) or ZERO).evaluate(self.space.hints)

        indexed = max(map(stride, update.offset.of_kind(Kind.INDIRECT)), default=0)
        return sorted(
            self.axes, key=lambda a: -(indexed if update.collides_along(a) else stride(a))
        )

    def coalesced(self) -> Nest:
        """Order the axes by stride, kept before reduced, and merge those that are contiguous."""
        ordered = sorted(self._outermost_first(), key=lambda atom: atom in self.reduced)
        nest, exprs = replace(self, axes=tuple(ordered)), self._exprs()
        for outer, inner in itertools.pairwise(ordered):
            if (outer in self.reduced) != (inner in self.reduced):
                continue
            steps = [(e.stride(outer), e.stride(inner)) for e in exprs]
            if all(low is not None and high == low * inner.bound for high, low in steps):
                merged = self.space.new_axis(outer.bound * inner.bound)
                return nest.substituted({outer: ZERO, inner: merged.expr}).coalesced()
        return nest
