"""The state of several reductions side by side, and how a tile, a vector or two states fold."""

import functools
from collections.abc import Sequence

from mlirfuse.codegen.evaluator import Evaluator
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.codegen.scalars import from_stored, stored_type, to_stored
from mlirfuse.codegen.vectors import halves
from mlirfuse.dtypes import BITS, is_narrow_float
from mlirfuse.ir.builders.memory import load, store
from mlirfuse.ir.builders.values import Value, constant, select
from mlirfuse.ir.views.nodes import (
    Constant,
    Index,
    Node,
    Partial,
    Reduction,
    ReductionKind,
    Result,
    in_order,
)

State = list[Value]


class Accumulators:
    """The joint state of `reductions`. A reduction across rows counts as one, within its row."""

    def __init__(self, evaluator: Evaluator, reductions: Sequence[Reduction | Partial]) -> None:
        self.evaluator, self.reductions = evaluator, reductions
        self.dtypes = [self._dtype(r, operand) for r in reductions for operand in r.operands]

    def _is_narrow_index(self, reduction: Reduction | Partial, operand: Node) -> bool:
        """The index beside a value, as in argmax, is only ever compared and picked."""
        return isinstance(operand, Index) and operand is not reduction.operands[0]

    def _dtype(self, reduction: Reduction | Partial, operand: Node) -> str:
        if self._is_narrow_index(reduction, operand):
            return self.evaluator.narrow_type
        return stored_type(operand.dtype) if is_narrow_float(operand.dtype) else operand.dtype

    def identity(self, lanes: int = 1) -> State:
        def of(start: Constant, dtype: str) -> Value:
            if start.dtype == "i64":
                return constant(min(start.value, (1 << (BITS[dtype] - 1)) - 1), dtype, lanes)
            return self.evaluator.ops.constant(start).splat(lanes)

        starts = (start for reduction in self.reductions for start in reduction.combiner.identity)
        return [of(start, dtype) for start, dtype in zip(starts, self.dtypes, strict=True)]

    def _by_reduction(self, state: Sequence[Value]) -> list[State]:
        values = iter(state)
        return [[next(values) for _ in reduction.operands] for reduction in self.reductions]

    def combine(self, a: Sequence[Value], b: Sequence[Value]) -> State:
        triples = zip(self.reductions, self._by_reduction(a), self._by_reduction(b), strict=True)
        return [v for r, x, y in triples for v in self.evaluator.ops.combine(r.combiner, x, y)]

    def tree(self, states: Sequence[State]) -> State:
        """Pairwise, which is both accurate and short in latency."""
        while len(states) > 1:
            paired = [self.combine(a, b) for a, b in zip(states[::2], states[1::2], strict=False)]
            states = [*paired, *states[2 * len(paired) :]]
        return states[0]

    def across_lanes(self, state: State) -> State:
        while state and state[0].lanes > 1:
            low, high = zip(*map(halves, state), strict=True)
            state = self.combine(low, high)
        return state

    def only_if(self, condition: Value | None, state: State) -> State:
        """The identity wherever `condition` fails."""
        if condition is None:
            return state
        return [select(condition, *pair) for pair in zip(state, self.identity(), strict=True)]

    def operands_at(self, point: Point) -> State:
        """Lanes past the edge hold the identity. Whether the point is active is left open."""
        return self.only_if(point.mask, self.values_at(point))

    def values_at(self, point: Point) -> State:
        """Lanes past the edge hold anything."""
        values = []
        for reduction in self.reductions:
            for operand in reduction.operands:
                if isinstance(operand, Index) and self._is_narrow_index(reduction, operand):
                    values.append(self.evaluator.narrow_index(point, operand))
                else:
                    values.append(self.evaluator.value(point, operand))
        return [value.splat(point.lanes) for value in values]

    def of_tile(self, tile: Tile, *, to_scalar: bool) -> State:
        """The tile's own state: one for each lane, or with `to_scalar` one for all."""
        state: State = []
        for reduction in self.reductions:
            if isinstance(reduction, Reduction) and reduction.kind is ReductionKind.MERGE:
                state += self._of_piece(reduction, tile, to_scalar)
                continue
            alone, states = Accumulators(self.evaluator, [reduction]), []
            for point in tile.points:
                own = alone.operands_at(point)
                own = alone.across_lanes(own) if to_scalar else own
                states.append(alone.only_if(point.active, own))
            is_chain = reduction.combiner.contracts  # each link is then one instruction
            state += functools.reduce(alone.combine, states) if is_chain else alone.tree(states)
        return state

    def _of_piece(self, merge: Reduction, tile: Tile, to_scalar: bool) -> State:
        for node in in_order(merge.operands, tile.scope):
            if isinstance(node, Reduction):
                inner = Accumulators(self.evaluator, [node])
                self.evaluator.hoist(tile.scope, node.operands)
                inner.bind(tile.scope, inner.of_tile(tile, to_scalar=to_scalar))
        return [self.evaluator.value(tile.scope, operand) for operand in merge.operands]

    def bind(self, point: Point, state: Sequence[Value]) -> None:
        """Make `state` the reductions' results, as seen from `point`."""
        values = dict(zip(self.reductions, self._by_reduction(state), strict=True))
        for node in self.evaluator.kernel.nodes:
            if isinstance(node, Result) and node.reduction in values:
                value = values[node.reduction][node.position]
                point.values[node] = value.to("i64") if node.dtype == "i64" else value


def put(value: Value, pointer: Value, alignment: int = 0) -> None:
    store(to_stored(value), pointer, alignment)


def get(pointer: Value, dtype: str, lanes: int = 1, alignment: int = 0) -> Value:
    return from_stored(load(pointer, stored_type(dtype), lanes, alignment), dtype)
