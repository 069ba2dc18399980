"""Chooses which tensors get a loop nest of their own. The others are computed where they are read.

A tensor with its own nest still costs no memory traffic if its readers fuse with it.
"""

import math
from collections import Counter
from dataclasses import dataclass

from mlirfuse.dtypes import BITS, size_of
from mlirfuse.ir.views.nodes import COSTLY_OPS, Argument, ReductionKind, Scalar, in_order
from mlirfuse.ir.views.program import (
    Chunks,
    Definition,
    Elementwise,
    Input,
    Positions,
    Program,
    ReductionResult,
    TensorReduction,
    View,
)
from mlirfuse.sizes import product

# Storing a tensor costs a write and a read, so computing it again may read twice its size.
# The rest leaves room for small operands such as a bias.
RECOMPUTE_TRAFFIC = 2.25
# Beyond about this many ops an element, a loop is bound by arithmetic and no longer by memory.
RECOMPUTE_OPS = 40
# Bounds the tracer's recursion, and with it the size of a nest.
LONGEST_CHAIN = 64
# A shallow tree of ops could still read more tensors than a kernel has parameters for.
MOST_READS = 32
# Repeating a sine or a square root over this many elements takes longer than one more launch.
LONG_BROADCAST = 1 << 22
# A reduction is written out term by term if that takes no more ops than this.
MOST_UNROLLED_OPS = 64


@dataclass(frozen=True)
class _Cone:
    """What computing a tensor in place involves."""

    reads: frozenset[Definition]
    ops: frozenset[Definition] = frozenset()
    depth: int = 0
    positional: bool = False  # uses its position for more than addressing
    costly: bool = False

    @property
    def holds_reduction(self) -> bool:
        return any(isinstance(op, ReductionResult) for op in self.ops)


def definitions_in_order(program: Program) -> list[Definition]:
    """The live definitions, operands first."""
    everything: dict[Definition, None] = {}
    for tensor in program.tensors.values():
        everything.update(dict.fromkeys([*tensor.operands, tensor]))
    live = {output.value for output in program.outputs}
    for tensor in reversed(everything):
        if tensor in live:
            live.update(tensor.operands)
    return [tensor for tensor in everything if tensor in live]


def _is_free(tensor: Definition) -> bool:
    """A view or a widening cast: storing it is never better than storing its operand."""
    if isinstance(tensor, Elementwise) and isinstance(tensor.body, Scalar):
        (operand, *others) = tensor.body.operands
        widens = BITS[operand.dtype] < BITS[tensor.dtype]
        return widens and not others and isinstance(operand, Argument)
    return isinstance(tensor, View)


def _op_names(tensor: Definition) -> set[str]:
    nodes = in_order([tensor.body]) if isinstance(tensor, Elementwise) else []
    return {node.name for node in nodes if isinstance(node, Scalar)}


def choose_stored(program: Program, tensors: list[Definition]) -> set[Definition]:
    """A reduction that is left out is to be unrolled."""
    elements = {t: math.prod(n.evaluate(program.hints) for n in t.shape) for t in tensors}
    readers: Counter[Definition] = Counter()
    broadcast: dict[Definition, int] = {}  # to the most elements that it is spread over
    gathered = set()
    reach: Counter[Definition] = Counter()  # the most elements of anything that depends on it
    for tensor in reversed(tensors):
        free = _is_free(tensor)
        for operand in set(tensor.operands):
            reach[operand] = max(reach[operand], reach[tensor], elements[tensor])
            readers[operand] += max(1, readers[tensor]) if free else 1
            if elements[operand] < elements[tensor] or (free and tensor in broadcast):
                spread = max(elements[tensor], broadcast.get(tensor, 0))
                broadcast[operand] = max(spread, broadcast.get(operand, 0))
        if isinstance(tensor, View) and len(tensor.operands) > 1:
            gathered.add(tensor.operands[0])

    def must_store(tensor: Definition, cone: _Cone) -> bool:
        if cone.depth > LONGEST_CHAIN or (len(cone.reads) > MOST_READS and not _is_free(tensor)):
            return True
        if tensor in gathered and cone.positional:
            return True
        if _is_free(tensor):
            return False
        reduced_reads = (read for read in cone.reads if isinstance(read, ReductionResult))
        if tensor in broadcast and any(
            elements[read] == elements[tensor] for read in reduced_reads
        ):
            return True  # work after a combine, which joins the reduction's kernel
        if cone.costly and broadcast.get(tensor, 0) >= LONG_BROADCAST:
            return True
        if readers[tensor] <= 1 and tensor not in broadcast:
            return False
        traffic = sum(min(elements[r], elements[tensor]) * size_of(r.dtype) for r in cone.reads)
        allowed = RECOMPUTE_TRAFFIC * elements[tensor] * size_of(tensor.dtype)
        return len(cone.ops) > RECOMPUTE_OPS or (readers[tensor] > 1 and traffic > allowed)

    def unrolls(reduction: TensorReduction, cone: _Cone) -> bool:
        """As distances between points do: its result would outweigh all that it reads."""
        terms = product(reduction.shape[d] for d in reduction.dimensions).constant
        if reduction.kind is not ReductionKind.REDUCE or not terms or cone.holds_reduction:
            return False
        is_outer = sum(elements[read] for read in cone.reads) < elements[reduction] // terms
        is_short = terms * (1 + len(cone.ops)) <= MOST_UNROLLED_OPS
        return is_outer and is_short and reach[reduction] * terms <= elements[reduction]

    stored = {output.value for output in program.outputs}
    cones: dict[Definition, _Cone] = {}
    for tensor in tensors:
        cone = cones[tensor] = _extended(tensor, [cones[o] for o in tensor.operands])
        if isinstance(tensor, TensorReduction):
            is_stored = not unrolls(tensor, cone)
        elif isinstance(tensor, ReductionResult) and tensor.operands[0] in stored:
            is_stored = True
        else:
            is_stored = isinstance(tensor, Input) or must_store(tensor, cone)
        if is_stored:
            stored.add(tensor)
        if tensor in stored:
            cones[tensor] = _Cone(frozenset([tensor]))
    return stored


def _extended(tensor: Definition, operands: list[_Cone]) -> _Cone:
    positional = isinstance(tensor, (Positions, Chunks))
    positional |= isinstance(tensor, View) and bool(tensor.guards)
    own = frozenset([] if _is_free(tensor) or not tensor.operands else [tensor])
    # One value for the whole tensor leaves every loop anyway.
    costly = bool(_op_names(tensor) & COSTLY_OPS) and any(extent != 1 for extent in tensor.shape)
    return _Cone(
        reads=frozenset().union(*(cone.reads for cone in operands)),
        ops=own.union(*(cone.ops for cone in operands)),
        depth=1 + max((cone.depth for cone in operands), default=0),
        positional=positional or any(cone.positional for cone in operands),
        costly=costly or any(cone.costly for cone in operands),
    )
