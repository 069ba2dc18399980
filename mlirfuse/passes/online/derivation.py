"""Rewrites dependent sums as one merge of pieces, with the rescaling that their algebra demands.

When a reference moves by `delta`, each deviation `d` becomes `d + delta`. So a sum of terms is
multiplied by `exp(delta)` for each exponential, and picks up the sums of its lower terms.
"""

import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import (
    Combiner,
    Constant,
    Node,
    NodeTable,
    ReductionKind,
    Result,
    Scalar,
    Store,
    in_order,
)
from mlirfuse.passes.online.expansion import Expander, NoOnlineForm, Polynomial, Term
from mlirfuse.passes.online.finiteness import Shift

_LARGEST = {"f32": float.fromhex("0x1.fffffep127"), "f64": sys.float_info.max}
_COUNT = Term()

# What a piece of a row is summed up by: the maximum or sum behind each shift, and each term's sum.
State = Mapping[Shift | Term, Node]


def online_form(kernel: Kernel) -> Kernel | None:
    """The kernel with fewer sweeps, if the algebra allows one."""
    table = NodeTable()
    for node in kernel.nodes:
        table.add(node)
    late = [n for n in kernel.nodes if isinstance(n, Result) and kernel.ready_after[n] > 1]
    plain = [node for node in late if node.reduction.kind is ReductionKind.REDUCE]
    sums = [node for node in plain if node.reduction.combiner.single_op == "arith.addf"]
    if not sums or kernel.scans or kernel.sorts or kernel.piecewise:
        return None
    expander = Expander(kernel, table, sums[0].dtype)
    polynomials: dict[Node, Polynomial] = {}
    cleared: dict[Node, Node] = {}
    for result in (result for result in sums if result.dtype == expander.dtype):
        summand, clears = _without_cleared_rows(kernel, table, result.reduction.operands[0])
        with suppress(NoOnlineForm):
            polynomials[result] = expander.expand_summand(summand)
            cleared |= {} if clears is None else {result: clears}
    if not polynomials or not expander.references:
        return None
    stores = _Derivation(expander, polynomials).rewritten(kernel.stores, cleared)
    online = replace(kernel, stores=stores)
    return online if len(online.sweeps) < len(kernel.sweeps) else None


def _without_cleared_rows(
    kernel: Kernel, table: NodeTable, summand: Node
) -> tuple[Node, Node | None]:
    """A product's weights may be zero in rows that are wholly masked. Also gives which rows."""
    for weights in summand.operands if isinstance(summand, Scalar) and summand.contracts else ():
        while isinstance(weights, Scalar) and weights.name in ("arith.extf", "arith.truncf"):
            (weights,) = weights.operands
        match weights:
            case Scalar(name="arith.select", operands=(holds, Constant(value=0), other)) if (
                kernel.is_per_row(holds)
            ):
                return table.rebuild([summand], replaced={weights: other})[0], holds
    return summand, None


def _with_lower_terms(term: Term) -> Iterator[Term]:
    yield term
    for position in range(len(term.deviations)):
        lower = term.deviations[:position] + term.deviations[position + 1 :]
        yield from _with_lower_terms(replace(term, deviations=lower))


def _reduction_of(result: Node) -> object:
    assert isinstance(result, Result)
    return result.reduction.combiner.single_op, result.reduction.operands


class _Derivation:
    def __init__(self, expander: Expander, polynomials: Mapping[Node, Polynomial]) -> None:
        self.table, self.dtype, self.polynomials = expander.table, expander.dtype, polynomials
        self.placeholders = expander.references
        self.shifts = list(expander.references)
        terms = [low for p in polynomials.values() for term in p for low in _with_lower_terms(term)]
        counted = [] if all(shift.by_maximum for shift in self.shifts) else [_COUNT]
        self.terms = list(dict.fromkeys(counted + terms))
        self.keys: list[Shift | Term] = [*self.shifts, *self.terms]

    def _op(self, name: str, *operands: Node | float, approximate: bool = False) -> Node:
        nodes = (o if isinstance(o, Node) else self.table.constant(o, self.dtype) for o in operands)
        return self.table.op(name, *nodes, approximate=approximate)

    def _combiner(self, key: Shift | Term) -> Combiner:
        if isinstance(key, Shift) and key.by_maximum:
            return self.table.combiner_of("arith.maximumf", -math.inf, self.dtype)
        return self.table.combiner_of("arith.addf", 0, self.dtype)

    def _finite(self, value: Node) -> Node:
        largest = _LARGEST[self.dtype]
        return self._op("arith.minimumf", self._op("arith.maximumf", value, -largest), largest)

    def _reference(self, shift: Shift, state: State) -> Node:
        """Any value near the data will do, so long as a state always gives the same one."""
        if shift.by_maximum:
            return self._finite(state[shift])  # so that a piece of -inf has a weight of zero
        count = self._op("arith.maximumf", state[_COUNT], 1.0)
        inverse = self._op("arith.divf", 1.0, count, approximate=True)
        return self._op("arith.mulf", state[shift], inverse)

    def _of_piece(self) -> list[Node]:
        """The state of a piece, from its elements."""
        state: dict[Shift | Term, Node] = {}

        def reduce(key: Shift | Term, value: Node) -> None:
            (state[key],) = self.table.reduction(ReductionKind.REDUCE, self._combiner(key), [value])

        def deviation(shift: Shift) -> Node:
            return self._op("arith.subf", shift.element, self._reference(shift, state))

        for shift in self.shifts:
            reduce(shift, shift.element)
        for term in self.terms:
            factors = [self._op("math.exp", deviation(s), approximate=True) for s in term.exponents]
            factors += [*map(deviation, term.deviations), *term.factors]
            factors = factors or [self.table.constant(1, self.dtype)]
            value = functools.reduce(functools.partial(self._op, "arith.mulf"), factors)
            reduce(term, value if term.operand is None else self._contracted(value, term.operand))
        return [state[key] for key in self.keys]

    def _contracted(self, weights: Node, operand: Node) -> Node:
        rounded = self.table.op("arith.truncf", weights, dtype=operand.operands[0].dtype)
        both = self.table.op("arith.extf", rounded, dtype=self.dtype), operand
        return self.table.add(Scalar(self.dtype, both, "arith.mulf", contracts=True))

    def _moved(self, state: State, deltas: Mapping[Shift, Node], term: Term) -> Node:
        """The term's sum, had each deviation been larger by its delta."""

        def expanded(pending: tuple[Shift, ...], chosen: tuple[Shift, ...]) -> Node:
            if not pending:
                # Scaling comes first: a piece with no weight may have an enormous delta.
                total = state[replace(term, deviations=chosen)]
                for shift in term.exponents:
                    total = self._op("arith.mulf", total, self._op("math.exp", deltas[shift]))
                return total
            first, rest = pending[0], pending[1:]
            lower = self._op("arith.mulf", deltas[first], expanded(rest, chosen))
            return self._op("arith.addf", expanded(rest, (*chosen, first)), lower)

        return expanded(term.deviations, ())

    def _merge(self) -> Combiner:
        count = len(self.keys)
        arguments = [self.table.argument(number, self.dtype) for number in range(2 * count)]
        sides = [dict(zip(self.keys, arguments[n : n + count], strict=True)) for n in (0, count)]
        merged: dict[Shift | Term, Node] = {}
        plain: list[Shift | Term] = [*self.shifts, *(t for t in self.terms if t == _COUNT)]
        for key in plain:
            (merged[key],) = self.table.inline(self._combiner(key).results, [s[key] for s in sides])

        def delta(shift: Shift, side: State) -> Node:
            old, new = self._reference(shift, side), self._reference(shift, merged)
            moved, lowest = self._op("arith.subf", old, new), -_LARGEST[self.dtype]
            return self._op("arith.maximumf", moved, lowest) if shift.by_maximum else moved

        deltas = [{shift: delta(shift, side) for shift in self.shifts} for side in sides]
        for term in self.terms:
            moved = (self._moved(side, d, term) for side, d in zip(sides, deltas, strict=True))
            merged[term] = self._op("arith.addf", *moved)
        identity = tuple(self._combiner(key).identity[0] for key in self.keys)
        return Combiner(identity, tuple(merged[key] for key in self.keys))

    def rewritten(self, stores: Sequence[Store], cleared: Mapping[Node, Node]) -> tuple[Store, ...]:
        table, pieces = self.table, self._of_piece()
        add, multiply = (functools.partial(self._op, op) for op in ("arith.addf", "arith.mulf"))
        merged = table.reduction(ReductionKind.MERGE, self._merge(), pieces)
        state = dict(zip(self.keys, merged, strict=True))
        # Where the user has the same reduction as a piece, it now comes merged.
        same = {_reduction_of(piece): result for piece, result in zip(pieces, merged, strict=True)}
        results = (node for node in in_order(stores) if isinstance(node, Result))
        done: dict[Node, Node]
        done = {r: same[_reduction_of(r)] for r in results if _reduction_of(r) in same}
        done |= {self.placeholders[shift]: self._reference(shift, state) for shift in self.shifts}
        for result, polynomial in self.polynomials.items():
            addends = []
            for term, scale in polynomial.items():
                factors = table.rebuild([scale], replaced=done) if scale else ()
                addends.append(functools.reduce(multiply, factors, state[term]))
            done[result] = functools.reduce(add, addends)
            for holds in table.rebuild(
                [cleared[result]] if result in cleared else [], replaced=done
            ):
                done[result] = self._op("arith.select", holds, 0.0, done[result])
        return table.rebuild_stores(stores, replaced=done)
