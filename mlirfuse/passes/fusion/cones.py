"""What it takes to compute a tensor where it is read, from the tensors that are stored."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlirfuse.dtypes import BITS
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.ir.views.nodes import (
    COSTLY_OPS,
    ROOTS_AND_QUOTIENTS,
    SLOW_FUNCTIONS,
    Argument,
    Node,
    Scalar,
    in_order,
)
from mlirfuse.ir.views.program import (
    Chunks,
    Definition,
    Elementwise,
    Positions,
    ReductionResult,
    View,
)
from mlirfuse.sizes import Expr, Kind, indices_of

# A tensor at one place. The number is a hash of the index maps on the way there.
Evaluation = tuple[Definition, int]


class Cost(enum.IntEnum):
    PLAIN = 0
    ROOT = 1  # or a quotient: one slow instruction, which mostly hides behind memory traffic
    FUNCTION = 2  # tens of instructions
    SLOW = 3  # a hundred or so, as for any function in f64


def is_free(tensor: Definition) -> bool:
    """A view or a widening cast: storing it is never better than storing its operand."""
    if isinstance(tensor, Elementwise) and isinstance(tensor.body, Scalar):
        (operand, *others) = tensor.body.operands
        widens = BITS[operand.dtype] < BITS[tensor.dtype]
        return widens and not others and isinstance(operand, Argument)
    return isinstance(tensor, View)


@dataclass(frozen=True)
class Cone:
    """An op is paid for once at each place where it is read, so `evaluations` has it that often."""

    reads: frozenset[Definition]
    evaluations: frozenset[Evaluation]  # of the ops and of the reads
    depth: int = 0
    positional: frozenset[int] = frozenset()  # the dimensions whose index does more than address
    cost: Cost = Cost.PLAIN  # of its dearest op

    @staticmethod
    def of_stored(tensor: Definition) -> Cone:
        return Cone(frozenset([tensor]), frozenset([(tensor, 0)]))

    @staticmethod
    def of(tensor: Definition, operands: Sequence[Cone]) -> Cone:
        evaluations = set() if is_free(tensor) or not tensor.operands else {(tensor, 0)}
        positional = _positional_dimensions(tensor, operands)
        for number, (operand, cone) in enumerate(zip(tensor.operands, operands, strict=True)):
            place, guards = _place_of_operand(tensor, number)
            for dimension in cone.positional:
                positional |= {dimension} if place is None else _dimensions_in(place[dimension])
            if place is None or (list(place) == indices_of(operand.shape) and not guards):
                evaluations |= cone.evaluations
            else:
                step = hash((place, guards))
                evaluations |= {(op, hash((path, step))) for op, path in cone.evaluations}
        return Cone(
            reads=frozenset().union(*(cone.reads for cone in operands)),
            evaluations=frozenset(evaluations),
            depth=1 + max((cone.depth for cone in operands), default=0),
            positional=frozenset(d for d in positional if d < len(tensor.shape)),
            cost=max([_cost_of(tensor), *(cone.cost for cone in operands)]),
        )

    @cached_property
    def op_count(self) -> int:
        return sum(tensor not in self.reads for tensor, _ in self.evaluations)

    @property
    def places(self) -> int:
        """At how many it reads, over all its `reads`."""
        return len(self.evaluations) - self.op_count

    @property
    def holds_reduction(self) -> bool:
        ops = (tensor for tensor, _ in self.evaluations if tensor not in self.reads)
        return any(isinstance(op, ReductionResult) for op in ops)


def _place_of_operand(tensor: Definition, number: int) -> tuple[Shape | None, Shape]:
    """Where the tensor reads that operand, or None for its own place, and under which guards."""
    if isinstance(tensor, View) and number == 0:
        return tensor.indices, tensor.guards
    return tensor.indices[number] if isinstance(tensor, Elementwise) else None, ()


def _dimensions_in(index: Expr) -> set[int]:
    return {atom.number for atom in index.of_kind(Kind.AXIS)}


def _positional_dimensions(tensor: Definition, operands: Sequence[Cone]) -> set[int]:
    """Those that the tensor's own op adds."""
    if isinstance(tensor, Positions) and not operands:
        return _dimensions_in(tensor.offset)
    uses_all = isinstance(tensor, (Positions, Chunks))
    uses_all |= isinstance(tensor, View) and bool(tensor.guards)
    uses_all |= isinstance(tensor, ReductionResult) and bool(operands[0].positional)
    return set(range(len(tensor.shape))) if uses_all else set()


def _cost_of(tensor: Definition) -> Cost:
    """One value for the whole tensor costs nothing: it leaves every loop anyway."""

    def of(node: Node) -> Cost:
        if not isinstance(node, Scalar) or node.name not in COSTLY_OPS:
            return Cost.PLAIN
        if node.name in ROOTS_AND_QUOTIENTS:
            return Cost.ROOT
        return Cost.SLOW if node.name in SLOW_FUNCTIONS or node.dtype == "f64" else Cost.FUNCTION

    if not isinstance(tensor, Elementwise) or all(extent == 1 for extent in tensor.shape):
        return Cost.PLAIN
    return max(map(of, in_order([tensor.body])))
