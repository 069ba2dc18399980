"""Takes a loop that updates running values apart into pointwise work, combiners and a last step."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlirfuse.dtypes import BITS, is_float, is_narrow_float
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.ir.views.nodes import Argument, Combiner, Constant, Node, NodeTable, Scalar, in_order
from mlirfuse.ir.views.ranking import LAST_RANK, best_of
from mlirfuse.passes.normalize.laws import CHOICES, COMPARISONS, Laws, evaluate
from mlirfuse.passes.normalize.points import Points
from mlirfuse.sizes import dense_strides, indices_of, offset_of

# By the number of bits.
_IDENTITIES: dict[str, Callable[[int], float]] = {
    **{f"arith.{op}": lambda _: 0 for op in ("addf", "addi", "ori", "xori", "maxui")},
    **{f"arith.{op}": lambda _: 1 for op in ("mulf", "muli")},
    **{f"arith.{op}": lambda _: -1 for op in ("andi", "minui")},
    **{f"arith.{op}": lambda _: math.nan for op in ("maxnumf", "minnumf")},
    "arith.maximumf": lambda _: -math.inf,
    "arith.minimumf": lambda _: math.inf,
    "arith.maxsi": lambda bits: -(1 << (bits - 1)),
    "arith.minsi": lambda bits: (1 << (bits - 1)) - 1,
}
_SUBTRACTIONS = {"arith.subf": "arith.addf", "arith.subi": "arith.addi"}
_LONGEST_TUPLE = 5  # every pairing of elements with running values is tried


@dataclass(frozen=True)
class Loop:
    """At each point of `shape`, the running values become `updates`, whose arguments they are.

    `starts` and the final values are over the dimensions that are not `reduced`.
    """

    shape: Shape
    reduced: tuple[int, ...]
    updates: tuple[Node, ...]
    starts: tuple[Node, ...]


class Reduction:
    def __init__(self, points: Points, loop: Loop) -> None:
        self.points, self.table, self.loop = points, points.table, loop
        self.running = [self.table.argument(k, u.dtype) for k, u in enumerate(loop.updates)]
        self.carried: set[Node] = set()  # the nodes that depend on a running value
        for node in in_order(loop.updates):
            if isinstance(node, Argument) or not self.carried.isdisjoint(node.operands):
                self.carried.add(node)

    def final_values(self) -> Sequence[Node] | None:
        """None if the result would depend on the order of the loop."""
        terms = [self._term(*pair) for pair in zip(self.loop.updates, self.running, strict=True)]
        plain = {k: term for k, term in enumerate(terms) if term is not None}
        finals = {} if len(plain) == len(terms) else self._as_search(plain) or self._as_tuple()
        if finals is None:
            return None
        return [finals.get(k) or self._as_plain(k, *plain[k]) for k in range(len(terms))]

    def _reduce(self, elements: Sequence[Node], combiner: Combiner) -> list[Node]:
        inputs = [self.points.tensor(self.loop.shape, element) for element in elements]
        results = self.points.builder.reduce(inputs, self.loop.reduced, combiner)
        return [self.points.whole(result) for result in results]

    def _last_step(self, totals: dict[Node, Node], missing: Node | None) -> list[Node]:
        """The loop's own body folds the totals into the starts."""
        starts = self.loop.starts
        replaced = dict(zip(self.running, starts, strict=True)) | totals
        finals = self.table.rebuild(self.loop.updates, replaced=replaced)
        if missing is None:
            return finals
        pairs = zip(starts, finals, strict=True)
        return [self.table.op("arith.select", missing, start, final) for start, final in pairs]

    def _elements(self, roots: Sequence[Node]) -> list[Node]:
        """What the pointwise part of the body hands to the part that carries."""
        operands = (o for node in in_order(roots) if node in self.carried for o in node.operands)
        fresh = (o for o in operands if o not in self.carried and not isinstance(o, Constant))
        candidates = list(dict.fromkeys(fresh))

        def is_derived(node: Node) -> bool:
            """As a test of an element for NaN is, which belongs to the combiner."""
            behind = in_order([node], set(candidates) - {node})
            return all(isinstance(step, (Scalar, Constant)) for step in behind)

        return [node for node in candidates if not is_derived(node)]

    # A running value under one associative op.

    def _term(self, update: Node, running: Node) -> tuple[str, Node] | None:
        """The op and the term, such that `update` is `op(running, term)`."""
        if not isinstance(update, Scalar):
            return None
        name, operands = update.name, update.operands
        if name == "math.fma" and self.carried.isdisjoint(operands[:2]):
            name, operands = "arith.addf", (operands[2], self.table.op("arith.mulf", *operands[:2]))
        elif name in _SUBTRACTIONS and operands[1] not in self.carried:
            negated = self.table.op(name, self.table.constant(0, update.dtype), operands[1])
            name, operands = _SUBTRACTIONS[name], (operands[0], negated)
        if name not in _IDENTITIES or sum(o in self.carried for o in operands) != 1:
            return None
        term, rest = sorted(operands, key=self.carried.__contains__)
        if rest is running:
            return name, term
        inner = self._term(rest, running)
        return (name, self.table.op(name, inner[1], term)) if inner and inner[0] == name else None

    def _as_plain(self, position: int, name: str, term: Node) -> Node:
        dtype, start = term.dtype, self.loop.starts[position]
        wide = "f32" if is_narrow_float(dtype) else "i32" if dtype == "i1" else dtype
        up, down = ("extf", "truncf") if is_float(dtype) else ("extsi", "trunci")
        identity = _IDENTITIES[name](BITS[dtype])
        combiner = self.table.combiner_of(name, identity, wide)
        (total,) = self._reduce([self.points.converted(term, wide, f"arith.{up}")], combiner)
        if not (isinstance(start, Constant) and start.value == identity):
            total = self.table.op(name, self.points.converted(start, wide, f"arith.{up}"), total)
        return self.points.converted(total, dtype, f"arith.{down}")

    # A search: one comparison with the best so far decides what every running value becomes.

    def _as_search(self, plain: dict[int, tuple[str, Node]]) -> dict[int, Node] | None:
        chosen = {k: u for k, u in enumerate(self.loop.updates) if k not in plain}
        selects = [u for u in chosen.values() if isinstance(u, Scalar) and u.name == "arith.select"]
        conditions = list({select.operands[0] for select in selects})
        if len(selects) != len(chosen) or len(conditions) != 1:
            return None
        keys = self._elements(conditions)
        best = [node for node in in_order(conditions) if isinstance(node, Argument)]
        sides = {
            select.operands.index(self.running[k]) if self.running[k] in select.operands else 0
            for k, select in chosen.items()
        }
        if len(keys) != 1 or len(best) != 1 or sides not in ({1}, {2}):
            return None
        (key,), (side,), leader = keys, sides, best[0].position
        offered = {k: select.operands[3 - side] for k, select in chosen.items()}
        if not self.carried.isdisjoint(offered.values()) or not _only_compares(
            conditions[0], key, best[0]
        ):
            return None

        def takes(new: float, old: float) -> bool:
            return bool(evaluate(conditions, {key: new, best[0]: old})[0]) == (side == 2)

        largest = takes(1, 0)
        if leader in plain:
            name, term = plain[leader]
            follows = (
                term is key
                and name in CHOICES
                and name.startswith("arith.max" if largest else "arith.min")
            )
        else:
            follows = offered[leader] is key
        if not follows or takes(0, 1) == largest or takes(-1, 0) == largest:
            return None
        nan_wins = is_float(key.dtype) and takes(math.nan, 0)
        if nan_wins and takes(0, math.nan):
            return None  # every NaN would restart the search
        ties = takes(0, 0), takes(math.nan, math.nan) if nan_wins else None
        finals = self._search(key, list(offered.values()), largest=largest, last_wins=ties)
        return {k: finals[k] for k in chosen}

    def _search(
        self, key: Node, offered: list[Node], *, largest: bool, last_wins: tuple[bool, bool | None]
    ) -> list[Node]:
        """`last_wins` is for equal numbers, and for NaNs, or None if a NaN is never taken."""
        table, shape, reduced = self.table, self.loop.shape, self.loop.reduced
        place = indices_of(shape)
        steps = dense_strides([shape[d] for d in reduced])
        position = self.points.index(offset_of([place[d] for d in reduced], steps))
        none = table.constant(LAST_RANK, "i64")
        kind = ("maximumf", "minimumf") if is_float(key.dtype) else ("maxsi", "minsi")
        worst = table.constant(
            _IDENTITIES[f"arith.{kind[not largest]}"](BITS[key.dtype]), key.dtype
        )
        # Of equal keys, the one of lowest rank wins.
        backwards = table.op("arith.subi", table.constant(0, "i64"), position)
        ranked, rank = key, backwards if last_wins[0] else position
        if is_float(key.dtype):
            is_nan = table.compare("uno", key, key)
            if last_wins[1] is None:
                ranked = table.op("arith.select", is_nan, worst, key)
                rank = table.op("arith.select", is_nan, none, rank)
            elif last_wins[1] != last_wins[0]:
                rank = table.op(
                    "arith.select", is_nan, backwards if last_wins[1] else position, rank
                )
        known = {key: 0} | ({} if last_wins[0] or last_wins[1] else {position: 1})
        others = [node for node in dict.fromkeys(offered) if node not in known]
        identity = (worst, none, *(table.constant(0, node.dtype) for node in others))
        totals = self._reduce([ranked, rank, *others], best_of(table, identity, largest=largest))
        found = {node: totals[k] for node, k in known.items()}
        found |= dict(zip(others, totals[2:], strict=True))
        return self._last_step(found, table.compare("eq", totals[1], none))

    # A combiner as it stands, such as that of a mean with a variance.

    def _as_tuple(self) -> dict[int, Node] | None:
        updates, running, table = self.loop.updates, self.running, self.table
        elements = self._elements(updates)
        if len(elements) != len(running) or len(running) > _LONGEST_TUPLE:
            return None
        for order in itertools.permutations(elements):
            if [e.dtype for e in order] != [r.dtype for r in running]:
                continue
            if not (laws := Laws(updates, running, order)).allow_any_order():
                continue
            second = {e: table.argument(len(order) + k, e.dtype) for k, e in enumerate(order)}
            results = tuple(table.rebuild(updates, replaced=second))
            starts = tuple(start for start in self.loop.starts if isinstance(start, Constant))
            if len(starts) == len(order) and laws.is_identity(starts):
                return dict(enumerate(self._reduce(order, Combiner(starts, results))))
            combiner = _with_identity(table, results)
            *totals, present = self._reduce([*order, table.constant(1, "i32")], combiner)
            missing = table.compare("eq", present, table.constant(0, "i32"))
            return dict(enumerate(self._last_step(dict(zip(order, totals, strict=True)), missing)))
        return None


def _only_compares(condition: Node, a: Node, b: Node) -> bool:
    """Then a few pairs of values show all that the condition does."""
    for node in in_order([condition], {a, b}):
        if isinstance(node, Scalar) and node.name in COMPARISONS:
            if not set(node.operands) <= {a, b}:
                return False
        elif node.dtype != "i1" or (isinstance(node, Scalar) and node.name not in CHOICES):
            return False
    return a.dtype != "i1"


def _with_identity(table: NodeTable, results: Sequence[Node]) -> Combiner:
    """Adds a flag to the state, which is zero in the identity alone."""
    identity = tuple(table.constant(0, dtype) for dtype in [*(r.dtype for r in results), "i32"])
    arguments = [table.argument(k, c.dtype) for k, c in enumerate(identity * 2)]
    (*left, in_left), (*right, in_right) = arguments[: len(identity)], arguments[len(identity) :]
    no_left, no_right = (table.compare("eq", flag, identity[-1]) for flag in (in_left, in_right))
    combined = (
        table.op("arith.select", no_left, b, table.op("arith.select", no_right, a, both))
        for a, b, both in zip(left, right, table.inline(results, left + right), strict=True)
    )
    return Combiner(identity, (*combined, table.op("arith.ori", in_left, in_right)))
