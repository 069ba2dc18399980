"""Decides which nests to try to merge, and keeps the result free of cycles."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.nodes import (
    Buffer,
    Partial,
    ReductionKind,
    has_thin_product,
)
from mlirfuse.passes.fusion.merging import (
    Limits,
    Refusal,
    checked,
    merge,
    merge_across_rows,
    why_too_large,
)
from mlirfuse.passes.fusion.nest import Nest, axes_walked_by
from mlirfuse.passes.fusion.outlining import forwarded
from mlirfuse.passes.fusion.packing import pack
from mlirfuse.passes.fusion.products.nesting import why_no_tensor_cores
from mlirfuse.passes.fusion.products.pairing import paired
from mlirfuse.passes.fusion.products.prologues import is_prologue, with_prologue
from mlirfuse.passes.fusion.products.stacking import (
    as_pairs,
    likeness,
    stack,
    with_one_stacked_axis,
)
from mlirfuse.sizes import Expr, symbol

# A shared input is worth a merge if it is at least this share of the smaller nest's points.
WORTH_SHARING = 0.25
# Only the latest readers of an input are tried, which keeps the pass linear.
LATEST_READERS = 8
# A nest with fewer points takes less time than its launch.
SMALL_NEST = 1 << 17
# A typical number of parts for a reduction across rows. The plan gives the real one.
TYPICAL_SPLITS = 128
# A column of up to this many rows stays on the chip until its reduction's result is used.
SHORT_COLUMN = 1024


@dataclass(frozen=True)
class RefusedFusion:
    first: Nest
    second: Nest
    reason: str


class Grouping:
    """Greedy fusion. `symbols` grows by one for each number of parts that a plan will choose."""

    def __init__(self, symbols: Iterable[Symbol], inputs: set[Buffer], limits: Limits) -> None:
        self.symbols = list(symbols)
        self.inputs, self.limits = inputs, limits
        self._nests: dict[Nest, None] = {}
        self._writer: dict[Buffer, Nest] = {}
        self._readers: dict[Buffer, dict[Nest, None]] = defaultdict(dict)
        self._refused: dict[frozenset[Nest], RefusedFusion] = {}
        self._not_across: dict[frozenset[Nest], str] = {}
        self._last_levels: set[Expr] = set()
        self._later_reads: Counter[Buffer] = Counter()  # by nests not yet added, and by the caller

    def run(self, nests: list[Nest], updates: list[Nest], results: Iterable[Buffer]) -> list[Nest]:
        """The merged nests, in an order in which they can run."""
        reach = _reach(nests)
        self._later_reads.update([*results, *(b for n in (*nests, *updates) for b in n.reads)])
        for nest in [*_rows_first(nests), *updates]:
            self._later_reads.subtract(nest.reads)
            # Such a reduction gains more by a kernel with its readers than across others' rows.
            is_used_in_place = reach.get(nest, 0) >= nest.points and bool(nest.parallel)
            is_short = nest.space.count(nest.reduced) <= SHORT_COLUMN
            self._add(nest, across_rows=not (is_used_in_place and is_short))
        self._share_launches()
        if self.limits.stacks:
            self._stack_products()
            self._take_in_prologues()
        return self._in_order()

    @property
    def refusals(self) -> list[RefusedFusion]:
        """Those between nests that are final."""
        return [r for pair, r in self._refused.items() if all(n in self._nests for n in pair)]

    def _add(self, nest: Nest, *, across_rows: bool) -> None:
        self._replace([], nest)
        nest = self._paired(nest) if self.limits.stacks else nest
        if (
            across_rows
            and nest.reduction_kinds == {ReductionKind.REDUCE}
            and self._try_across_rows(nest)
        ):
            return
        while merged := next(
            filter(None, (self._try(o, nest) for o in self._partners(nest))), None
        ):
            nest = merged

    def _paired(self, reader: Nest) -> Nest:
        for product in self._predecessors(reader):
            if self._only_readers(product) != [reader]:
                continue
            both = paired(product, reader, self.inputs)
            if both and not self._separated(product, reader) and self._is_legal(both):
                self._replace([product, reader], both)
                return both
        return reader

    def _only_readers(self, nest: Nest) -> list[Nest]:
        """The others that read what it writes. Empty if anything else may."""
        written = [store.buffer for store in nest.stores]
        if any(self._later_reads[buffer] or buffer in self.inputs for buffer in written):
            return []
        readers = (reader for buffer in written for reader in self._readers[buffer])
        return [reader for reader in dict.fromkeys(readers) if reader is not nest]

    def _is_legal(self, nest: Nest) -> bool:
        try:
            checked(nest, self.inputs)
        except Refusal:
            return False
        return True

    def _try_across_rows(self, nest: Nest) -> bool:
        for host in self._partners(nest):
            if not (host.reduced and host.parallel) or self._separated(host, nest):
                continue
            try:
                grown, last_level = merge_across_rows(
                    host, nest, self.inputs, self.limits, self._splits
                )
            except Refusal as refusal:
                self._not_across[frozenset([host, nest])] = str(refusal)
                continue
            self._replace([host, nest], grown)
            self._replace([], last_level)
            return True
        return False

    def _splits(self, host: Nest, keeps_columns: bool) -> Expr:
        for store in host.stores:
            if isinstance(store, Partial) and store.keeps_columns == keeps_columns:
                return store.splits
        self.symbols.append(Symbol(TYPICAL_SPLITS, min=1))
        host.space.hints.append(TYPICAL_SPLITS)
        self._last_levels.add(splits := symbol(len(self.symbols) - 1).expr)
        return splits

    def _try(self, first: Nest, second: Nest) -> Nest | None:
        pair = frozenset([first, second])
        if pair in self._refused:
            return None
        try:
            if self._separated(first, second):
                raise Refusal("another kernel has to run between them")
            merged = self._merged(first, second)
        except Refusal as refusal:
            reasons = dict.fromkeys([str(refusal), self._not_across.get(pair, str(refusal))])
            self._refused[pair] = RefusedFusion(first, second, ", and ".join(reasons))
            return None
        self._replace([first, second], merged)
        return merged

    def _merged(self, first: Nest, second: Nest) -> Nest:
        merged = merge(first, second, self.inputs, self.limits)
        if merged.nested:
            whole = forwarded(merged, self.inputs, merged.accesses)
            if reason := why_no_tensor_cores(whole, self.symbols):
                raise Refusal(reason)
        return merged

    def _replace(self, old: list[Nest], *new: Nest) -> None:
        for nest in old:
            del self._nests[nest]
            for buffer in nest.reads:
                self._readers[buffer].pop(nest, None)
        for nest in new:
            self._nests[nest] = None
            self._writer.update((store.buffer, nest) for store in nest.stores)
            for buffer in nest.reads:
                self._readers[buffer][nest] = None

    def _predecessors(self, nest: Nest) -> list[Nest]:
        found = [self._writer[buffer] for buffer in nest.reads if buffer not in self.inputs]
        for store in nest.stores:
            if store.buffer in self.inputs:
                found += self._readers[store.buffer]
        return [other for other in dict.fromkeys(found) if other is not nest]

    def _partners(self, nest: Nest) -> list[Nest]:
        """Neighbours and siblings, those that save the most bytes first."""
        saved: dict[Nest, int] = defaultdict(int)
        for buffer, accesses in nest.accesses.items():
            traffic = max(map(nest.space.traffic, accesses))
            points = max(nest.space.count(axes_walked_by(access)) for access in accesses)
            writer = self._writer.get(buffer)
            if writer is not None:
                saved[writer] += traffic
            for reader in list(self._readers[buffer])[-LATEST_READERS:]:
                is_large = points >= WORTH_SHARING * min(nest.points, reader.points)
                if writer is nest or is_large or (nest.nested and reader.nested):
                    saved[reader] += traffic
        saved.pop(nest, None)
        return sorted(saved, key=lambda other: (bool(other.reduced), saved[other]), reverse=True)

    def _separated(self, a: Nest, b: Nest) -> bool:
        """Whether a path leads from one to the other through a third nest."""
        for start, goal in ((a, b), (b, a)):
            stack = [nest for nest in self._predecessors(start) if nest is not goal]
            seen = set(stack)
            while stack:
                for nest in self._predecessors(stack.pop()):
                    if nest is goal:
                        return True
                    if nest not in seen:
                        seen.add(nest)
                        stack.append(nest)
        return False

    def _share_launches(self) -> None:
        """Merge small nests that share no data, for the launch that it saves."""
        latest: dict[object, Nest] = {}
        for nest in [nest for nest in self._nests if nest.scatter is None]:
            reduced = tuple(atom.bound for atom in nest.axes if atom in nest.reduced)
            if nest.points > SMALL_NEST and self._last_levels.isdisjoint(reduced):
                continue
            shape = (reduced, nest.space.count(nest.parallel)) if reduced else None
            other, latest[shape] = latest.get(shape), nest
            if other is None or self._separated(other, nest):
                continue
            try:
                merged = self._merged(other, nest)
            except Refusal:
                packed = pack(other, nest) if self._are_independent(other, nest) else None
                if packed is None:
                    continue
                merged = packed
            self._replace([other, nest], merged)
            latest[shape] = merged

    def _stack_products(self) -> None:
        alike: dict[Hashable, dict[Nest, Nest]] = defaultdict(dict)
        for nest in self._nests:
            if has_thin_product(nest.nodes):
                plain = forwarded(nest, self.inputs, nest.accesses).coalesced()
                plain = with_one_stacked_axis(plain)
                alike[likeness(plain) or nest][nest] = plain
        for key, candidates in list(alike.items()):
            for nest, plain in list(candidates.items()):
                wider = likeness(pairs := as_pairs(plain))
                if wider != key and wider in alike:
                    alike[wider][nest] = pairs
                    del candidates[nest]
        for candidates in alike.values():
            group: list[Nest] = []
            for nest in candidates:
                if all(self._are_independent(nest, other) for other in group):
                    group += [] if why_too_large(*group, nest) else [nest]
            if len(group) > 1:
                self._replace(group, stack([candidates[nest] for nest in group]))

    def _take_in_prologues(self) -> None:
        for source in [nest for nest in self._nests if is_prologue(nest)]:
            readers = self._only_readers(source)
            grown = [self._with_prologue(reader, source) for reader in readers]
            if readers and all(grown):
                self._replace([source, *readers], *filter(None, grown))

    def _with_prologue(self, product: Nest, source: Nest) -> Nest | None:
        grown = with_prologue(product, source, self.inputs)
        if grown is None or self._separated(source, product) or not self._is_legal(grown):
            return None
        whole = forwarded(grown, self.inputs, grown.accesses)
        return None if why_no_tensor_cores(whole, self.symbols) else grown

    def _are_independent(self, a: Nest, b: Nest) -> bool:
        are_neighbours = a in self._predecessors(b) or b in self._predecessors(a)
        return not are_neighbours and not self._separated(a, b)

    def _in_order(self) -> list[Nest]:
        nests = list(self._nests)
        return list(_topological(nests, {n: self._predecessors(n) for n in nests}, lambda _: False))


def _reach(nests: list[Nest]) -> dict[Nest, int]:
    """For each nest, the most points of any that depends on it."""
    of_buffer: dict[Buffer, int] = defaultdict(int)
    reach = {}
    for nest in reversed(nests):
        reach[nest] = max((of_buffer[store.buffer] for store in nest.stores), default=0)
        for buffer in nest.reads:
            of_buffer[buffer] = max(of_buffer[buffer], reach[nest], nest.points)
    return reach


def _rows_first(nests: list[Nest]) -> Iterator[Nest]:
    """Reductions that could run across another's rows wait until that other has had its turn."""
    writer = {store.buffer: nest for nest in nests for store in nest.stores}
    before = {nest: [writer[buffer] for buffer in nest.reads if buffer in writer] for nest in nests}

    def waits(nest: Nest) -> bool:
        return bool(nest.reduced) and (not nest.parallel or nest.fastest_axis not in nest.reduced)

    return _topological(nests, before, waits)


def _topological(
    nests: list[Nest], before: dict[Nest, list[Nest]], waits: Callable[[Nest], bool]
) -> Iterator[Nest]:
    position = {nest: number for number, nest in enumerate(nests)}
    missing = {nest: len(set(before[nest])) for nest in nests}
    after = defaultdict(list)
    for nest in nests:
        for other in set(before[nest]):
            after[other].append(nest)
    ready = sorted((waits(nest), position[nest]) for nest in nests if not missing[nest])
    while ready:
        nest = nests[heapq.heappop(ready)[1]]
        yield nest
        for other in after[nest]:
            missing[other] -= 1
            if not missing[other]:
                heapq.heappush(ready, (waits(other), position[other]))
    assert not any(missing.values()), "the nests wait for each other"
