"""Chooses which tensors get a loop nest of their own. The others are computed where they are read.

A tensor with its own nest still costs no memory traffic if its readers fuse with it.
"""

import math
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
from mlirfuse.passes.fusion.uses import SHORTEST_SLICE, Uses
from mlirfuse.sizes import product

# Storing a tensor costs a write and a read, so computing it again may read twice its size.
# The rest leaves room for small operands such as a bias.
RECOMPUTE_TRAFFIC = 2.25
# Beyond about this many ops an element, a loop is bound by arithmetic and no longer by memory.
RECOMPUTE_OPS = 40
# Each step of an iteration would apply the reductions of all earlier steps again.
MOST_STATISTICS = 4
# Bounds the tracer's recursion, and with it the size of a nest.
LONGEST_CHAIN = 64
# Half of what a kernel may hold, which leaves room for the op that takes a nest past this.
MOST_EVALUATIONS = 256
# A shallow tree of ops could still read more tensors than a kernel has parameters for.
MOST_READS = 32
# A reduction is written out term by term if that takes no more ops than this.
MOST_UNROLLED_OPS = 64
# A gather of short slices is stored if it is repeated so often, over so many elements.
MOST_REPEATS, LONG_GATHER = 16, 1 << 20
# Beyond the caches, an element of a short slice takes as long as this many of a stream.
PICKED_COST = 4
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


def _is_too_large(cone: Cone) -> bool:
    return len(cone.reads) > MOST_READS or len(cone.evaluations) > MOST_EVALUATIONS


def _is_repeated_gather(tensor: Definition, uses: Uses) -> bool:
    """Of single elements, each of which would wait for two loads wherever it is read."""
    indices, own = tensor.operands[1:] if isinstance(tensor, View) else (), uses.elements[tensor]
    is_spread = uses.broadcast.get(tensor, 0) >= max(MOST_REPEATS * own, LONG_GATHER)
    return is_spread and any(own < SHORTEST_SLICE * uses.elements[index] for index in indices)


def _multiplies_gathers(tensor: Definition, cone: Cone, uses: Uses) -> bool:
    """Computed where it is gathered, it would gather each of its operands."""
    own, picked = uses.elements[tensor], PICKED_COST * uses.picked[tensor]
    operands = sum(uses.elements[read] >= own for read in cone.reads)
    return operands * picked > (operands + 1) * own + picked


def _multiplies_places(tensor: Definition, cone: Cone, uses: Uses) -> bool:
    """As one stencil after another would. A table of rows against columns is too large to store."""
    read = sum(uses.elements[each] for each in cone.reads)
    is_table = cone.places <= 2 * len(cone.reads) and MOST_REPEATS * read < uses.elements[tensor]
    return uses.viewed[tensor] > 1 and cone.places > len(cone.reads) and not is_table


def _follows_combine(tensor: Definition, cone: Cone, uses: Uses) -> bool:
    """Such work joins the reduction's kernel."""
    results = (read for read in cone.reads if isinstance(read, ReductionResult))
    combined = [read for read in results if uses.elements[read] == uses.elements[tensor]]
    narrows = is_float(tensor.dtype) and any(
        size_of(tensor.dtype) < size_of(read.dtype) for read in combined
    )
    return bool(combined and tensor in uses.broadcast) or (narrows and tensor in uses.reduced_again)


def _is_shared_by_terms(tensor: Definition, cone: Cone, uses: Uses) -> bool:
    """As a mean is by those of a variance that is unrolled."""
    spread = uses.broadcast.get(tensor, math.inf)
    is_within_terms = spread <= FEWEST_LOOPED_TERMS * uses.elements[tensor]
    return cone.holds_reduction and is_within_terms and tensor in uses.reduced_again


def _is_dear_to_repeat(tensor: Definition, cone: Cone, uses: Uses, limits: Limits) -> bool:
    own, is_shared = uses.elements[tensor], uses.readers[tensor] > 1
    repeated_over = uses.broadcast.get(tensor, own if tensor in uses.tapped else 0)
    if repeated_over >= limits.long_broadcasts.get(cone.cost, math.inf):
        return True
    if not is_shared and tensor not in uses.broadcast:
        return False
    traffic = sum(min(uses.elements[read], own) * size_of(read.dtype) for read in cone.reads)
    allowed = RECOMPUTE_TRAFFIC * own * size_of(tensor.dtype)
    statistics = sum(not isinstance(r, Input) and uses.elements[r] < own for r in cone.reads)
    reads_much = traffic > allowed or statistics > MOST_STATISTICS
    return cone.op_count > RECOMPUTE_OPS or (is_shared and reads_much)


def _must_store(tensor: Definition, cone: Cone, uses: Uses, limits: Limits) -> bool:
    if cone.depth > LONGEST_CHAIN or uses.gathered[tensor] & cone.positional:
        return True
    if is_free(tensor):
        return _is_repeated_gather(tensor, uses)
    if _is_too_large(cone) or _multiplies_places(tensor, cone, uses):
        return True
    if _follows_combine(tensor, cone, uses) or _multiplies_gathers(tensor, cone, uses):
        return True
    if _is_shared_by_terms(tensor, cone, uses):
        return False
    return _is_dear_to_repeat(tensor, cone, uses, limits)


def _unrolls(reduction: TensorReduction, cone: Cone, uses: Uses) -> bool:
    """If it is a step towards another, or if its result would outweigh all that it reads."""
    terms = product(reduction.shape[d] for d in reduction.dimensions).constant
    if reduction.kind is not ReductionKind.REDUCE or not terms:
        return False
    if any(isinstance(t, Elementwise) and has_matmul([t.body]) for t in reduction.operands):
        return False
    is_step = reduction in uses.reduced_again and cone.op_count <= RECOMPUTE_OPS
    is_short = is_step and terms <= FEWEST_LOOPED_TERMS
    if is_short and all(_lies_along_others(read, terms) for read in cone.reads):
        return True
    if cone.holds_reduction:
        return False
    own = uses.elements[reduction]
    is_outer = sum(uses.elements[read] for read in cone.reads) < own // terms
    is_short = terms * (1 + cone.op_count) <= MOST_UNROLLED_OPS
    return is_outer and is_short and uses.reach[reduction] * terms <= own


def choose_stored(program: Program, tensors: list[Definition], limits: Limits) -> set[Definition]:
    """A reduction that is left out is to be unrolled."""
    uses, stored = Uses(program, tensors), {output.value for output in program.outputs}
    stored.update(_operands_of_matmuls(uses.elements, stored, limits))
    cones: dict[Definition, Cone] = {}
    for tensor in tensors:
        cone = cones[tensor] = Cone.of(tensor, [cones[o] for o in tensor.operands])
        if isinstance(tensor, TensorReduction):
            is_stored = not _unrolls(tensor, cone, uses)
        elif isinstance(tensor, ReductionResult) and tensor.operands[0] in stored:
            is_stored = True
        else:
            has_memory = isinstance(tensor, (Input, Scatter))
            is_stored = has_memory or _must_store(tensor, cone, uses, limits)
        if is_stored:
            stored.add(tensor)
        if tensor in stored:
            cones[tensor] = Cone.of_stored(tensor)
    return stored
