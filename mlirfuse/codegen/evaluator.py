"""Evaluates a kernel's nodes at a point. A target supplies its vector accesses and its errors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mlirfuse.codegen import philox
from mlirfuse.codegen.arguments import Arguments
from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.points import Point, Tile, both
from mlirfuse.codegen.precision import coarse_nodes
from mlirfuse.codegen.scalars import ScalarOps, from_stored, stored_type, to_stored
from mlirfuse.codegen.vectors import any_lane, concatenated, flipped, iota, transposed
from mlirfuse.dtypes import is_narrow_float
from mlirfuse.ir.builders.control import branch, when
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import Value, constant, from_lanes, larger, select
from mlirfuse.ir.tiles.kernel import TiledKernel
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Access,
    Addressed,
    Constant,
    Index,
    Load,
    Node,
    Parameter,
    Random,
    Reduction,
    Result,
    Scalar,
    Store,
    Update,
    in_order,
)
from mlirfuse.sizes import Atom, Expr, Kind
from mlirfuse.tiling import Edges, Spacing

PHILOX_WORDS = 4


class Evaluator(ABC):
    """`index_type` is for addresses. `narrow_type` holds any index of this size class."""

    def __init__(
        self, kernel: TiledKernel, arguments: Arguments, math: MathLibrary, index_type: str
    ) -> None:
        self.kernel, self.arguments, self.index_type = kernel, arguments, index_type
        self.narrow_type = f"i{kernel.launch.index_bits}"
        self.ops = ScalarOps(math, coarse_nodes(kernel))

    @abstractmethod
    def load_vector(self, point: Point, node: Load, offset: Value, guard: Value | None) -> Value:
        """Neighbouring elements in their stored type. `guard` has a condition for each lane."""

    @abstractmethod
    def load_run(self, node: Load, offset: Value, lanes: int) -> Value:
        """Neighbouring elements that all exist."""

    @abstractmethod
    def store_vector(
        self, point: Point, node: Store, offset: Value, value: Value, guard: Value | None
    ) -> None:
        """The counterpart of `load_vector`."""

    @abstractmethod
    def accumulate(self, node: Update, offset: Value, value: Value, mask: Value | None) -> None:
        """Fold into neighbouring elements."""

    @abstractmethod
    def report_bad_index(self) -> None: ...

    # Index arithmetic

    def index(self, number: int) -> Value:
        return constant(number, self.index_type)

    def size(self, value: Expr) -> Value:
        return self.position(value, Point({}))

    def in_workspace(self, offset: Expr) -> Value:
        start = self.position(offset, Point({}), dtype="i64")
        return advance(self.arguments.workspace, start, "i8")

    def position(
        self,
        value: Expr,
        point: Point,
        indirect: Sequence[Value] = (),
        *,
        lanes: bool = False,
        dtype: str = "",
    ) -> Value:
        """At the point's first lane, or with `lanes` at each. `indirect` are loaded indices."""
        dtype = dtype or self.index_type

        def of(atom: Atom) -> Value:
            match atom.kind:
                case Kind.SYMBOL:
                    return self.arguments.sizes[atom.number].to(dtype)
                case Kind.INDIRECT:
                    return indirect[atom.number].to(dtype)
                case Kind.QUOTIENT:
                    return total(atom.dividend) // larger(total(atom.bound), 1)
            first = point.indices[atom.number].to(dtype)
            is_vector = lanes and atom.number == point.axis
            return first + iota(point.lanes, dtype) if is_vector else first

        def total(polynomial: Expr) -> Value:
            terms = []
            for monomial, factor in polynomial.terms:
                term = constant(factor, dtype)
                for atom in monomial:
                    term *= of(atom)
                terms.append(term)
            terms.sort(key=lambda term: term.lanes)
            return sum(terms[1:], terms[0]) if terms else constant(0, dtype)

        return total(value)

    def varies(self, point: Point, node: Node) -> bool:
        return point.lanes > 1 and any(a.number == point.axis for a in self.kernel.axes_of[node])

    def runs_along(self, node: Access | Random, number: int, step: int = 1) -> bool:
        atom = self.kernel.axes[number]
        return node.offset.stride(atom) == step and atom not in self.kernel.gathered_axes(node)

    def _guards(
        self, point: Point, node: Addressed, indirect: Sequence[Value]
    ) -> tuple[Value | None, Value | None]:
        """The condition for the whole vector, and that for each lane."""
        conditions: dict[bool, Value | None] = {False: None, True: None}
        for guard in node.guards:
            varies = not self.is_uniform(guard, point)
            holds = self.position(guard, point, indirect, lanes=varies) >= 0
            conditions[holds.lanes > 1] = both(conditions[holds.lanes > 1], holds)
        return conditions[False], conditions[True]

    def is_uniform(self, guard: Expr, point: Point) -> bool:
        """Whether the guard only changes between vectors, as at a well-placed concatenation."""
        if point.axis is None or point.mask is not None:
            return False
        if self.kernel.fastest.edges is Edges.SHIFTED:
            return False  # vectors then start anywhere in a row
        atom = self.kernel.axes[point.axis]
        step = guard.stride(atom)
        if step not in (1, -1):
            return False
        boundary = guard.substitute({atom: atom.expr * 0}) + (step == -1)
        return boundary.divided_exactly(point.lanes) is not None

    # Values

    def value(self, point: Point, root: Node) -> Value:
        for node in in_order([root], point):
            point.values[node] = self._compute(point, node)
        return point[root]

    def hoist(self, scope: Point, roots: Iterable[Node]) -> list[Node]:
        """Evaluate at `scope` all that the roots need and that it can know. Gives those values."""
        known: set[Node] = set()
        nodes = in_order(roots, scope)
        for node in nodes:
            ready = all(operand in known or operand in scope for operand in node.operands)
            placed = all(atom.number in scope.indices for atom in self.kernel.axes_of[node])
            if ready and placed and not isinstance(node, (Reduction, Result, Store)):
                known.add(node)
                scope.values[node] = self._compute(scope, node)
        used = (o for node in nodes if node not in known for o in node.operands if o in scope)
        return list(dict.fromkeys(used))

    def _compute(self, point: Point, node: Node) -> Value:
        operands = [point[operand] for operand in node.operands]
        match node:
            case Constant():
                return self.ops.constant(node)
            case Parameter():
                return self.arguments.scalars[node.position]
            case Index():
                return self.narrow_index(point, node).to("i64")
            case Load():
                return from_stored(self._load(point, node, operands), node.dtype)
            case Random():
                return self._random(point, node, operands[0])
            case Scalar(name=name) if name == CHECKED_INDEX:
                return self._checked(point, *operands)
            case Scalar(name="arith.extf", operands=(Scalar(name="arith.truncf") as down,)):
                (wide,) = down.operands
                is_round_trip = node.dtype == wide.dtype == "f32" and is_narrow_float(down.dtype)
                if is_round_trip and wide in point:
                    return self.ops.rounded(down, point[wide])
        assert isinstance(node, Scalar), f"{type(node).__name__} must be bound before it is used"
        return self.apply(node, operands)

    def apply(self, node: Scalar, operands: Sequence[Value]) -> Value:
        return self.ops.apply(node, operands)

    def narrow_index(self, point: Point, node: Index) -> Value:
        return self.position(node.offset, point, lanes=True, dtype=self.narrow_type)

    def _checked(self, point: Point, index: Value, size: Value) -> Value:
        bad = index.compare("uge", size)
        real = both(bad, point.mask if bad.lanes > 1 else None)
        assert real is not None
        with when(both(any_lane(real), point.active)):
            self.report_bad_index()
        return select(bad, 0, index)

    def _random(self, point: Point, node: Random, seed: Value) -> Value:
        alignment = self.kernel.form_of(node).alignment
        in_fours = alignment % PHILOX_WORDS == point.lanes % PHILOX_WORDS == 0
        if in_fours and point.axis is not None and self.runs_along(node, point.axis):
            # A shift keeps the sign, and a shifted row's first vector starts before the row.
            first = self.position(node.offset, point).to("i64") >> PHILOX_WORDS.bit_length() - 1
            groups = point.lanes // PHILOX_WORDS
            words = concatenated(philox.uniform(seed, first + iota(groups, "i64")))
            picks = [i % PHILOX_WORDS * groups + i // PHILOX_WORDS for i in range(point.lanes)]
            return words.shuffle(picks)
        position = self.position(node.offset, point, lanes=True).to("i64")
        first, *others = philox.uniform(seed, position // PHILOX_WORDS)
        for number, word in enumerate(others, 1):
            first = select((position % PHILOX_WORDS).eq(number), word, first)
        return first

    # Memory

    def address(self, node: Access, offset: Value) -> Value:
        return advance(self.arguments.pointers[node.buffer], offset, node.dtype)

    def address_at(self, node: Access, point: Point, indirect: Sequence[Value] = ()) -> Value:
        return self.address(node, self.position(node.offset, point, indirect))

    def offset_at(self, node: Access, point: Point) -> Value:
        return self.position(node.offset, point, [self.value(point, n) for n in node.indices])

    def load_flags(self, node: Load) -> tuple[str, ...]:
        return () if node.buffer in self.kernel.overwritten else ("invariant",)

    def _load_one(self, node: Load, offset: Value, condition: Value | None) -> Value:
        def read() -> list[Value]:
            address = self.address(node, offset)
            return [load(address, stored_type(node.dtype), 1, 0, *self.load_flags(node))]

        if condition is None:
            return read()[0]
        return branch(condition, read, lambda: [constant(0, stored_type(node.dtype))])[0]

    def _mirrored(
        self, point: Point, node: Access, indirect: Sequence[Value], guard: Value | None
    ) -> tuple[Point, Value, Value | None]:
        """The point, offset and guard of an access that runs backwards, as if it ran forwards."""
        mask, guard = (None if each is None else flipped(each) for each in (point.mask, guard))
        lowest = self.position(node.offset, point, indirect) - (point.lanes - 1)
        return replace(point, mask=mask), lowest, guard

    def _load(self, point: Point, node: Load, indirect: Sequence[Value]) -> Value:
        condition, guard = self._guards(point, node, indirect)
        if not self.varies(point, node):
            return self._load_one(node, self.position(node.offset, point, indirect), condition)

        def read() -> list[Value]:
            if point.axis is not None and self.runs_along(node, point.axis, -1):
                mirror, lowest, allowed = self._mirrored(point, node, indirect, guard)
                return [flipped(self.load_vector(mirror, node, lowest, allowed))]
            is_run = point.axis is not None and self.runs_along(node, point.axis)
            offset = self.position(node.offset, point, indirect, lanes=not is_run)
            return [(self.load_vector if is_run else self.load_lanes)(point, node, offset, guard)]

        if condition is None:
            return read()[0]
        dtype = stored_type(node.dtype)
        return branch(condition, read, lambda: [constant(0, dtype, point.lanes)])[0]

    def load_lanes(self, point: Point, node: Load, offsets: Value, guard: Value | None) -> Value:
        """One element at a time. Lanes past the edge read the buffer's first element."""
        if guard is not None:
            guard = both(guard, point.mask)
        elif point.mask is not None:
            offsets = select(point.mask, offsets, 0)
        conditions = [None if guard is None else guard[lane] for lane in range(point.lanes)]
        return from_lanes([self._load_one(node, offsets[i], c) for i, c in enumerate(conditions)])

    def load_transposed(self, tile: Tile, nodes: Iterable[Node]) -> None:
        """Load what runs along the tile, not along its vectors, and transpose it in registers."""
        first, depth, sweep = tile.points[0], len(tile.points), self.kernel.inner
        is_adjacent = sweep.spacing is Spacing.ADJACENT and depth > 1
        if not is_adjacent or first.mask is not None or first.axis is None:
            return
        for node in (n for n in nodes if isinstance(n, Load) and self.varies(first, n)):
            if node.guards or node.operands:
                continue
            if self.runs_along(node, sweep.axes[-1]) and not self.runs_along(node, first.axis):
                starts = self.position(node.offset, first, lanes=True)
                runs = [self.load_run(node, starts[lane], depth) for lane in range(first.lanes)]
                for point, vector in zip(tile.points, transposed(runs), strict=True):
                    point.values[node] = from_stored(vector, node.dtype)

    def store_all(self, point: Point, stores: Sequence[Store]) -> None:
        """All values come first, since a store may overwrite what another one's value reads."""
        values = [self.value(point, node.operands[0]) for node in stores]
        for node, value in zip(stores, values, strict=True):
            self.store(point, node, value)

    def store(
        self, point: Point, node: Store, value: Value, indirect: Sequence[Value] = ()
    ) -> None:
        if isinstance(node, Update):
            indirect = [self.value(point, index) for index in node.indices]
        condition, guard = self._guards(point, node, indirect)
        with when(both(condition, point.active)):
            if isinstance(node, Update) and not node.combiner.overwrites:
                self._accumulate(point, node, value, indirect, both(guard, point.mask))
            else:
                self._write(point, node, to_stored(value), indirect, guard)

    def _write(
        self, point: Point, node: Store, value: Value, indices: Sequence[Value], guard: Value | None
    ) -> None:
        if point.axis is None or point.lanes == 1:
            store(value, self.address_at(node, point, indices))
        elif self.runs_along(node, point.axis):
            offset = self.position(node.offset, point, indices)
            self.store_vector(point, node, offset, value.splat(point.lanes), guard)
        elif self.runs_along(node, point.axis, -1):
            mirror, lowest, guard = self._mirrored(point, node, indices, guard)
            self.store_vector(mirror, node, lowest, flipped(value.splat(point.lanes)), guard)
        else:
            offsets = self.position(node.offset, point, indices, lanes=True)
            self.store_lanes(point, node, offsets, value, guard)

    def _accumulate(
        self, point: Point, node: Update, value: Value, indices: Sequence[Value], mask: Value | None
    ) -> None:
        if point.axis is None or point.lanes == 1 or self.runs_along(node, point.axis):
            offset = self.position(node.offset, point, indices)
            self.accumulate(node, offset, value.splat(point.lanes), mask)
            return
        offsets = self.position(node.offset, point, indices, lanes=True)
        for lane in range(point.lanes):
            with when(None if mask is None else mask[lane]):
                self.accumulate(node, offsets[lane], value[lane], None)

    def read_back(self, point: Point, node: Store, indirect: Sequence[Value]) -> Value:
        """What `store` left there, one element at a time."""
        offsets = self.position(node.offset, point, indirect, lanes=True)
        offsets = offsets if point.mask is None else select(point.mask, offsets, 0)
        addresses = (self.address(node, offsets[lane]) for lane in range(point.lanes))
        stored = from_lanes([load(address, stored_type(node.dtype)) for address in addresses])
        return from_stored(stored, node.dtype)

    def store_lanes(
        self, point: Point, node: Store, offsets: Value, value: Value, guard: Value | None
    ) -> None:
        mask = both(guard, point.mask)
        for lane in range(point.lanes):
            with when(None if mask is None else mask[lane]):
                store(value[lane], self.address(node, offsets[lane]))
