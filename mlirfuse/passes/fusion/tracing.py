"""Gives each stored tensor its buffer and its loop nest.

This is where views fold away, by substituting their indices into what they read, and the one
place where a buffer gets its layout.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Buffer,
    Index,
    Load,
    Node,
    Random,
    ReductionKind,
    Scalar,
    Store,
    Update,
    has_matmul,
    in_order,
)
from mlirfuse.ir.views.program import (
    Chunks,
    Definition,
    Elementwise,
    Input,
    Positions,
    Program,
    ReductionResult,
    Scatter,
    TensorReduction,
    View,
)
from mlirfuse.passes.fusion.materialize import choose_stored, definitions_in_order
from mlirfuse.passes.fusion.merging import Limits
from mlirfuse.passes.fusion.nest import Nest, Workspace
from mlirfuse.passes.fusion.one_hot import sum_of_one_hot
from mlirfuse.passes.fusion.ordered_layouts import narrow_operands
from mlirfuse.passes.fusion.products.unpacking import unpacked
from mlirfuse.sizes import (
    ZERO,
    Atom,
    Expr,
    Kind,
    axes_of,
    dense_strides,
    expr,
    indirect,
    offset_of,
    product,
    unflatten,
)

# Data atoms are numbered from here while tracing, clear of any one op's own.
_FIRST_INDIRECT = 1000
# A reshape after a transpose can triple the terms of an index. Past this many, a tensor is stored.
LONGEST_INDEX = 24
# The terms also grow while their sum stays small. They may reach this many times the extent.
LARGEST_INDEX_SWELL = 1 << 12


@dataclass(frozen=True)
class Layout:
    buffer: Buffer
    shape: Shape
    strides: Shape

    @staticmethod
    def of(dtype: str, shape: Shape, strides: Sequence[Expr]) -> "Layout":
        span = offset_of([extent - 1 for extent in shape], strides) + 1
        return Layout(Buffer(dtype, span), shape, tuple(strides))


class Tracer:
    """Traces a whole program. `nests` is in the order of its ops; `updates` overwrite inputs."""

    def __init__(self, program: Program, limits: Limits) -> None:
        self.space = Workspace(program.hints)
        self.homes: dict[Definition, Layout] = {
            tensor: Layout.of(tensor.dtype, tensor.shape, tensor.strides)
            for tensor in program.arguments
            if isinstance(tensor, Input)
        }
        self.results: list[Layout] = []
        self.nests: list[Nest] = []
        self.updates: list[Nest] = []
        self._wanted: dict[Definition, Layout] = {}
        self._values: dict[tuple[Definition, Shape, Shape], Node] = {}
        self._locations: dict[Definition, ir.Location] = {}
        self._data: dict[Node, Atom] = {}
        self._data_numbers = itertools.count(_FIRST_INDIRECT)
        self._trace(program, limits)

    def _trace(self, program: Program, limits: Limits) -> None:
        copies = []
        for output in program.outputs:
            if output.destination is not None:
                continue
            layout = Layout.of(output.value.dtype, output.value.shape, output.strides)
            self.results.append(layout)
            if (
                output.value in self.homes
                or self._wanted.setdefault(output.value, layout) != layout
            ):
                copies.append((output.value, layout))
        tensors = definitions_in_order(program)
        stored, narrow = choose_stored(program, tensors, limits), narrow_operands(program)
        uses = Counter(operand for tensor in tensors for operand in tensor.operands)
        uses.update(output.value for output in program.outputs)
        updated: dict[Definition, Definition] = {
            o.destination: o.value for o in program.outputs if o.destination is not None
        }
        for tensor in tensors:
            if isinstance(tensor, Scatter):
                if updated.get(tensor.destination) is not tensor or uses[tensor] > 1:
                    self._scatter_to_copy(tensor, is_last_use=uses[tensor.destination] == 1)
            elif isinstance(tensor, TensorReduction) and tensor in stored:
                results = [
                    t for t in tensors if isinstance(t, ReductionResult) and tensor in t.operands
                ]
                if tensor in narrow:
                    nest = self._trace_transposed(tensor, results, *narrow[tensor])
                else:
                    nest = self._trace_reduction(tensor, results)
                is_thin, copies_rows = tensor.combiner.contracts, not limits.tensor_cores
                self.nests += unpacked(nest, copies_rows=copies_rows) if is_thin else [nest]
            elif tensor in stored and tensor not in self.homes:
                self.nests.append(self._trace_map(tensor, self._wanted.get(tensor)))
        self.nests += [self._trace_map(tensor, layout) for tensor, layout in copies]
        for destination, value in updated.items():
            if isinstance(value, Scatter) and value not in self.homes:
                self._scatter_in_place(value, updated.keys(), limits)
            else:
                self._update(value, self.homes[destination])

    def _update(self, value: Definition, destination: Layout) -> None:
        # The new value comes from a buffer that no update overwrites, so updates can't wait for
        # each other. That buffer disappears wherever the copy can fuse.
        if isinstance(value, Input):
            home = self.homes[value]
            self._snapshot(value)
            self.updates.append(self._trace_map(value, destination))
            self.homes[value] = home
        else:
            self.updates.append(self._trace_map(value, destination))

    def _snapshot(self, tensor: Definition) -> None:
        """From now on, read the tensor from a copy."""
        layout = Layout.of(tensor.dtype, tensor.shape, dense_strides(tensor.shape))
        self.nests.append(self._trace_map(tensor, layout))
        self.homes[tensor] = layout

    def _trace_transposed(
        self,
        reduction: TensorReduction,
        results: list[ReductionResult],
        tensor: Definition,
        strides: Shape,
    ) -> Nest:
        """It reads the tensor from a copy with these strides, if the tensor lies across them."""
        place, home = self._start(tensor), self.homes.get(tensor)
        nodes, axes = in_order([self._value(tensor, place, ())]), _axes(place)
        loads = [n for n in nodes if isinstance(n, Load) and n.offset.atoms.issuperset(axes)]
        axes = self.space.by_stride(axes, loads)
        if loads and axes and offset_of(place, strides).stride(axes[-1]) != 1:
            layout = Layout.of(tensor.dtype, tensor.shape, strides)
            copy = self._trace_map(tensor, layout)
            self.nests.append(replace(copy, locations=(reduction.location,)))
            self.homes[tensor] = layout
        nest = self._trace_reduction(reduction, results)
        if home is not None:
            self.homes[tensor] = home
        return nest

    def _scatter_to_copy(self, scatter: Scatter, *, is_last_use: bool) -> None:
        """A destination that is stored, and that nothing else reads, needs no copy."""
        old, shape = scatter.destination, scatter.shape
        before = self.homes.get(old) if is_last_use and not isinstance(old, Input) else None
        strides = before.strides if before else dense_strides(shape)
        after = self._wanted.get(scatter) or Layout.of(scatter.dtype, shape, strides)
        if before is None or before.strides != after.strides:
            before, place = Layout.of(scatter.dtype, shape, after.strides), self._start(old)
            copy = self._store_to(before, place, self._value(old, place, ()))
            self.nests.append(self._nest(place, [], [copy]))
        self.nests.append(replace(self._trace_scatter(scatter, after), starts_as=before.buffer))
        self.homes[scatter] = after

    def _scatter_in_place(
        self, scatter: Scatter, updated: Iterable[Definition], limits: Limits
    ) -> None:
        """An operand is stored first if it reads what is overwritten, or may raise."""
        homes, changing = dict(self.homes), {self.homes[tensor].buffer for tensor in updated}
        for operand in scatter.operands[:-1]:
            nodes = in_order([self._value(operand, self._start(operand), ())])
            may_raise = any(isinstance(n, Scalar) and n.name == CHECKED_INDEX for n in nodes)
            is_changed = any(isinstance(n, Load) and n.buffer in changing for n in nodes)
            if is_changed or (may_raise and limits.survives_errors):
                self._snapshot(_before_broadcast(operand))
        nest = self._trace_scatter(scatter, homes[scatter.destination])
        self.updates.append(nest if limits.survives_errors else _marked_if_distinct(nest))
        self.homes = homes

    def _trace_scatter(self, scatter: Scatter, layout: Layout) -> Nest:
        values, *indices, _ = scatter.operands
        place, table = self._start(values), self.space.table
        self._locations = {scatter: scatter.location}
        here = dict(zip(axes_of(values.shape), place, strict=True))
        offset = offset_of([index.substitute(here) for index in scatter.indices], layout.strides)
        guards = tuple(guard.substitute(here) for guard in scatter.guards)
        operands = tuple(self._value(tensor, place, ()) for tensor in (values, *indices))
        update = Update(scatter.dtype, operands, offset, guards, layout.buffer, scatter.combiner)
        return self._nest(place, [], [table.add(update)])

    def _start(self, tensor: Definition) -> Shape:
        self._values, self._locations = {}, {tensor: tensor.location}
        return tuple(ZERO if n == 1 else self.space.new_axis(n).expr for n in tensor.shape)

    def _trace_map(self, tensor: Definition, layout: Layout | None) -> Nest:
        place = self._start(tensor)
        value = self._value(tensor, place, ())
        return self._nest(place, [], [self._store(tensor, layout, place, value)])

    def _trace_reduction(self, reduction: TensorReduction, results: list[ReductionResult]) -> Nest:
        place, table = self._start(reduction), self.space.table
        inputs = [self._value(operand, place, ()) for operand in reduction.operands]
        reduced = _axes([place[d] for d in reduction.dimensions])
        if picked := sum_of_one_hot(table, reduction, inputs, reduced):
            values, place, reduced = (
                [picked],
                tuple(ZERO if d in reduction.dimensions else i for d, i in enumerate(place)),
                [],
            )
        elif reduced:
            values = table.reduction(reduction.kind, reduction.combiner, inputs)
        else:
            values = table.inline(
                reduction.combiner.results, [*reduction.combiner.identity, *inputs]
            )
        kept = place
        if reduction.kind is ReductionKind.REDUCE:
            kept = tuple(index for d, index in enumerate(place) if d not in reduction.dimensions)
        stores = [self._store(r, self._wanted.get(r), kept, values[r.position]) for r in results]
        return self._nest(place, reduced, stores)

    def _store(self, tensor: Definition, layout: Layout | None, place: Shape, value: Node) -> Store:
        if layout is None:
            # An intermediate lies as the tensors that it is computed from.
            nodes = in_order([value])
            loads = [node for node in nodes if isinstance(node, Load)]
            axes = _axes(place)  # a product is computed along its rows
            axes = axes if has_matmul(nodes) else self.space.by_stride(axes, loads)
            order = [place.index(axis.expr) for axis in axes]
            units = [d for d in range(len(place)) if d not in order]
            layout = Layout.of(
                tensor.dtype, tensor.shape, dense_strides(tensor.shape, units + order)
            )
        self.homes.setdefault(tensor, layout)
        return self._store_to(layout, place, value)

    def _store_to(self, layout: Layout, place: Shape, value: Node) -> Store:
        offset = offset_of(place, layout.strides)
        return self.space.table.add(Store(value.dtype, (value,), offset, (), layout.buffer))

    def _nest(self, place: Shape, reduced: list[Atom], stores: list[Store]) -> Nest:
        # The first ones name the kernel, and a view says little.
        telling = sorted(self._locations, key=lambda tensor: isinstance(tensor, View))
        locations = tuple(self._locations[tensor] for tensor in telling)
        nest = Nest(self.space, tuple(_axes(place)), frozenset(reduced), tuple(stores), locations)
        return nest.refined().coalesced()

    def _value(self, tensor: Definition, place: Shape, guards: Shape) -> Node:
        key = tensor, place, guards
        if key not in self._values:
            if tensor not in self.homes and self._is_tangled(tensor, place):
                self._store_now(tensor)
            if tensor in self.homes:
                self._values[key] = self._load(self.homes[tensor], place, guards)
            else:
                self._values[key] = self._compute(tensor, place, guards)
                self._locations[tensor] = tensor.location
        return self._values[key]

    def _is_tangled(self, tensor: Definition, place: Shape) -> bool:
        """Whether the views after the tensor have made an index that more views would blow up."""
        if all(not index.of_kind(Kind.QUOTIENT) for index in place) or not tensor.operands:
            return False
        hints = self.space.hints
        elements = [product(t.shape).evaluate(hints) for t in (tensor, tensor.operands[0])]
        if isinstance(tensor, View) and elements[0] > elements[1]:
            return False  # what it broadcasts is smaller, and is asked next
        largest = LARGEST_INDEX_SWELL * max(1, elements[0])
        return any(i.length > LONGEST_INDEX or i.magnitude(hints) > largest for i in place)

    def _store_now(self, tensor: Definition) -> None:
        """Give the tensor a nest of its own, ahead of the one that is being traced."""
        interrupted = self._values, self._locations
        self.nests.append(self._trace_map(tensor, None))
        self._values, self._locations = interrupted

    def _load(self, home: Layout, place: Shape, guards: Shape) -> Node:
        offset = offset_of(place, home.strides)
        if guards and ZERO.at_most(offset) and offset.at_most(home.buffer.size - 1):
            guards = ()
        used = {atom for e in (offset, *guards) for atom in e.of_kind(Kind.INDIRECT)}
        data = [node for node, atom in self._data.items() if atom in used] if used else []
        own = {self._data[node]: indirect(number).expr for number, node in enumerate(data)}
        load = Load(home.buffer.dtype, tuple(data), offset, guards, home.buffer)
        return self.space.table.add(load.with_exprs(lambda e: e.substitute(own)))

    def _compute(self, tensor: Definition, place: Shape, guards: Shape) -> Node:
        table, here = self.space.table, dict(zip(axes_of(tensor.shape), place, strict=True))
        match tensor:
            case Elementwise():
                arguments = [
                    self._value(operand, tuple(i.substitute(here) for i in indices), guards)
                    for operand, indices in zip(tensor.operands, tensor.indices, strict=True)
                ]
                body = self._with_guarded_checks(tensor.body, guards)
                return table.inline([body], arguments)[0]
            case View():
                for number, indices in enumerate(tensor.operands[1:]):
                    node = self._value(indices, place, guards)
                    here[indirect(number)] = self._data.setdefault(
                        node, indirect(next(self._data_numbers))
                    ).expr
                inner = tuple(index.substitute(here) for index in tensor.indices)
                more = [guard.substitute(here) for guard in tensor.guards]
                return self._guarded(tensor.operands[0], inner, guards, more)
            case Positions(operands=()):
                return self._index(tensor.offset.substitute(here))
            case Positions(operands=(seed,)):
                key = self._value(seed, (ZERO,) * len(seed.shape), ())
                return table.add(Random("f32", (key,), tensor.offset.substitute(here), ()))
            case ReductionResult(operands=(TensorReduction() as reduction,)):
                return self._unrolled(reduction, place, guards)[tensor.position]
            case Chunks():
                return self._chunk(tensor, place, guards)
        raise AssertionError(f"{type(tensor).__name__} has no buffer")

    def _unrolled(self, reduction: TensorReduction, kept: Shape, guards: Shape) -> list[Node]:
        table, rest = self.space.table, iter(kept)
        choices = [
            [expr(i) for i in range(n.constant or 0)] if d in reduction.dimensions else [next(rest)]
            for d, n in enumerate(reduction.shape)
        ]
        state: list[Node] = [table.add(start) for start in reduction.combiner.identity]
        for place in itertools.product(*choices):
            terms = [self._value(operand, place, guards) for operand in reduction.operands]
            state = table.inline(reduction.combiner.results, [*state, *terms])
        return state

    def _with_guarded_checks(self, body: Node, guards: Shape) -> Node:
        """An index is unspecified where a guard fails, and must not be reported there."""
        table = self.space.table
        zero = table.constant(0, "i64")

        def guarded(node: Node) -> Node:
            if not isinstance(node, Scalar) or node.name != CHECKED_INDEX:
                return node
            index, size = node.operands
            for guard in guards:
                index = table.op(
                    "arith.select", table.compare("ge", self._index(guard), zero), index, zero
                )
            return replace(node, operands=(index, size))

        return table.rebuild([body], guarded)[0] if guards else body

    def _index(self, value: Expr) -> Node:
        if value.constant is not None:
            return self.space.table.constant(value.constant, "i64")
        return self.space.table.add(Index("i64", (), value, ()))

    def _guarded(self, source: Definition, place: Shape, guards: Shape, more: list[Expr]) -> Node:
        if any(guard.at_most(-1) for guard in more):
            return self.space.table.constant(0, source.dtype)
        needed = [guard for guard in more if not ZERO.at_most(guard)]
        return self._value(source, place, tuple(dict.fromkeys([*guards, *needed])))

    def _chunk(self, tensor: Chunks, place: Shape, guards: Shape) -> Node:
        (source,), table = tensor.operands, self.space.table
        *others, part, within = place
        extents = [source.shape[d] for d in tensor.dimensions]
        position = part * tensor.shape[-1] + within
        dealt, rest = iter(unflatten(position, extents)), iter(others)
        inner = tuple(
            next(dealt if d in tensor.dimensions else rest) for d in range(len(source.shape))
        )
        room = product(extents) - 1 - position
        inside = table.compare("ge", self._index(room), table.constant(0, "i64"))
        value = self._guarded(source, inner, guards, [room])
        return table.op("arith.select", inside, value, table.add(tensor.identity))


def _marked_if_distinct(nest: Nest) -> Nest:
    """As when one position of a cache is overwritten."""
    update = nest.scatter
    if (
        update is None
        or not update.combiner.overwrites
        or any(map(update.collides_along, nest.axes))
    ):
        return nest
    return replace(nest, stores=(nest.space.table.add(replace(update, distinct=True)),))


def _before_broadcast(tensor: Definition) -> Definition:
    while isinstance(tensor, View) and len(tensor.operands) == 1:
        if product(tensor.shape).divided_exactly(product(tensor.operands[0].shape)) is None:
            break
        (tensor,) = tensor.operands
    return tensor


def _axes(place: Sequence[Expr]) -> list[Atom]:
    return [atom for index in place for atom in index.of_kind(Kind.AXIS)]
