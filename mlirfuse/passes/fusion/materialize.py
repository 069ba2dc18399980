"""Chooses which tensors get a loop nest of their own. The others are computed where they are read.

A tensor with its own nest still costs no memory traffic if its readers fuse with it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from mlirfuse.dtypes import is_float, size_of
from mlirfuse.ir.views.nodes import ReductionKind, has_matmul
from mlirfuse.ir.views.program import (
    Definition,
    Elementwise,
    Input,
    Program,
    ReductionResult,
    Scatter,
    TensorReduction,
    View,
)
from mlirfuse.passes.fusion.cones import Cone, is_free
from mlirfuse.passes.fusion.merging import Limits
from mlirfuse.sizes import Kind, product

# Storing a tensor costs a write and a read, so computing it again may read twice its size.
# The rest leaves room for small operands such as a bias.
RECOMPUTE_TRAFFIC = 2.25
# Beyond about this many ops an element, a loop is bound by arithmetic and no longer by memory.
RECOMPUTE_OPS = 40
# Bounds the tracer's recursion, and with it the size of a nest.
LONGEST_CHAIN = 64
# Half of what a kernel may hold, which leaves room for the op that takes a nest past this.
MOST_EVALUATIONS = 256
# A shallow tree of ops could still read more tensors than a kernel has parameters for.
MOST_READS = 32
# A reduction is written out term by term if that takes no more ops than this.
MOST_UNROLLED_OPS = 64
# A gather of shorter slices is stored if it is repeated so often, over so many elements.
MOST_REPEATS, LONG_GATHER, SHORTEST_SLICE = 16, 1 << 20, 32
FEWEST_LOOPED_TERMS = 4  # the result of a shorter reduction costs about as much as its operand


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


def _operands_of_matmuls(
    elements: Mapping[Definition, int], results: set[Definition], limits: Limits
) -> Iterator[Definition]:
    """A product reads matrices from memory, but a thin one computes its weights as it goes.

    Views of what is there anyway will do.
    """

    def views_of(operand: Definition) -> list[Definition]:
        is_view = is_free(operand) and operand not in results
        return [operand, *views_of(operand.operands[0])] if is_view else [operand]

    for tensor in (tensor for tensor in elements if isinstance(tensor, TensorReduction)):
        terms = tensor.operands[0]
        if not isinstance(terms, Elementwise) or not has_matmul([terms.body]):
            continue
        chains = sorted(map(views_of, terms.operands), key=lambda c: min(elements[t] for t in c))
        for chain in chains[: 1 if tensor.combiner.contracts else None]:
            if not isinstance(chain[-1], Input) and chain[-1] not in results:
                matrices = (t for t in chain if len(t.shape) < len(terms.shape))
                yield chain[-1] if limits.tensor_cores else next(matrices, chain[-1])


def _lies_along_others(tensor: Definition, terms: int) -> bool:
    """Whether it is an argument whose innermost dimension is longer than so many terms."""
    pairs = zip(tensor.shape, tensor.strides, strict=True) if isinstance(tensor, Input) else ()
    return any(stride == 1 and (extent.constant or 0) > terms for extent, stride in pairs)


def choose_stored(program: Program, tensors: list[Definition], limits: Limits) -> set[Definition]:
    """A reduction that is left out is to be unrolled."""
    elements = {t: math.prod(n.evaluate(program.hints) for n in t.shape) for t in tensors}
    readers: Counter[Definition] = Counter()
    broadcast: dict[Definition, int] = {}  # to the most elements that it is spread over
    gathered: dict[Definition, set[int]] = defaultdict(set)  # along which dimensions
    viewed: Counter[Definition] = Counter()  # at how many places views read it
    reach: Counter[Definition] = Counter()  # the most elements of anything that depends on it
    reduced_again: set[Definition] = set()
    for tensor in reversed(tensors):
        free = is_free(tensor)
        if isinstance(tensor, TensorReduction) or tensor in reduced_again:
            reduced_again.update(tensor.operands)
        for operand in set(tensor.operands):
            reach[operand] = max(reach[operand], reach[tensor], elements[tensor])
            readers[operand] += max(1, readers[tensor]) if free else 1
            if free:
                viewed[operand] += max(isinstance(tensor, View), viewed[tensor])
            grows = elements[operand] < elements[tensor] and not isinstance(tensor, Scatter)
            if grows or (free and tensor in broadcast):
                spread = max(elements[tensor], broadcast.get(tensor, 0))
                broadcast[operand] = max(spread, broadcast.get(operand, 0))
        if isinstance(tensor, View) and len(tensor.operands) > 1:
            by_data = (d for d, index in enumerate(tensor.indices) if index.of_kind(Kind.INDIRECT))
            gathered[tensor.operands[0]].update(by_data)

    def is_repeated_gather(tensor: Definition) -> bool:
        """Of single elements, each of which would wait for two loads wherever it is read."""
        indices = tensor.operands[1:] if isinstance(tensor, View) else ()
        is_spread = broadcast.get(tensor, 0) >= max(MOST_REPEATS * elements[tensor], LONG_GATHER)
        return is_spread and any(elements[tensor] < SHORTEST_SLICE * elements[i] for i in indices)

    def must_store(tensor: Definition, cone: Cone) -> bool:
        if cone.depth > LONGEST_CHAIN:
            return True
        if gathered[tensor] & cone.positional:
            return True
        if is_free(tensor):
            return is_repeated_gather(tensor)
        if len(cone.reads) > MOST_READS or len(cone.evaluations) > MOST_EVALUATIONS:
            return True
        if viewed[tensor] > 1 and cone.reads_at_several_places:
            return True  # or the places would multiply from one such tensor to the next
        reduced_reads = (read for read in cone.reads if isinstance(read, ReductionResult))
        combined = [read for read in reduced_reads if elements[read] == elements[tensor]]
        narrows = is_float(tensor.dtype) and any(
            size_of(tensor.dtype) < size_of(r.dtype) for r in combined
        )
        if (combined and tensor in broadcast) or (narrows and tensor in reduced_again):
            return True  # work after a combine, which joins the reduction's kernel
        is_within_terms = broadcast.get(tensor, 0) <= FEWEST_LOOPED_TERMS * elements[tensor]
        if (
            cone.holds_reduction
            and tensor in broadcast
            and is_within_terms
            and tensor in reduced_again
        ):
            return False  # as a mean is for a variance, whose unrolled terms all share it
        if broadcast.get(tensor, 0) >= limits.long_broadcasts.get(cone.cost, math.inf):
            return True
        if readers[tensor] <= 1 and tensor not in broadcast:
            return False
        traffic = sum(min(elements[r], elements[tensor]) * size_of(r.dtype) for r in cone.reads)
        allowed = RECOMPUTE_TRAFFIC * elements[tensor] * size_of(tensor.dtype)
        return cone.op_count > RECOMPUTE_OPS or (readers[tensor] > 1 and traffic > allowed)

    def unrolls(reduction: TensorReduction, cone: Cone) -> bool:
        """If it is a step towards another, or if its result would outweigh all that it reads."""
        terms = product(reduction.shape[d] for d in reduction.dimensions).constant
        if reduction.kind is not ReductionKind.REDUCE or not terms:
            return False
        if any(isinstance(t, Elementwise) and has_matmul([t.body]) for t in reduction.operands):
            return False
        is_step = reduction in reduced_again and cone.op_count <= RECOMPUTE_OPS
        is_short = is_step and terms <= FEWEST_LOOPED_TERMS
        if is_short and all(_lies_along_others(read, terms) for read in cone.reads):
            return True
        if cone.holds_reduction:
            return False
        is_outer = sum(elements[read] for read in cone.reads) < elements[reduction] // terms
        is_short = terms * (1 + cone.op_count) <= MOST_UNROLLED_OPS
        return is_outer and is_short and reach[reduction] * terms <= elements[reduction]

    stored = {output.value for output in program.outputs}
    stored.update(_operands_of_matmuls(elements, stored, limits))
    cones: dict[Definition, Cone] = {}
    for tensor in tensors:
        cone = cones[tensor] = Cone.of(tensor, [cones[o] for o in tensor.operands])
        if isinstance(tensor, TensorReduction):
            is_stored = not unrolls(tensor, cone)
        elif isinstance(tensor, ReductionResult) and tensor.operands[0] in stored:
            is_stored = True
        else:
            is_stored = isinstance(tensor, (Input, Scatter)) or must_store(tensor, cone)
        if is_stored:
            stored.add(tensor)
        if tensor in stored:
            cones[tensor] = Cone.of_stored(tensor)
    return stored
