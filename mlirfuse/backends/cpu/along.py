"""The loop nest whose vectors lie along a row."""

from collections.abc import Mapping, Sequence

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.prefetch import RowPrefetcher
from mlirfuse.backends.cpu.segments import Segments, share, unflattened
from mlirfuse.backends.cpu.walker import Totals, Walker, Work
from mlirfuse.codegen.accumulators import Accumulators, State, get, put
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.codegen.scalars import from_stored, stored_type, to_stored
from mlirfuse.dtypes import is_narrow_float, size_of
from mlirfuse.ir.builders.control import carrying_loop, loop
from mlirfuse.ir.builders.memory import advance, masked_load
from mlirfuse.ir.builders.values import Operand, Value, select, smaller
from mlirfuse.ir.views.kernel import Sweep
from mlirfuse.ir.views.nodes import Node, Partial, in_order
from mlirfuse.schedule.cpu.planner import BLOCKS_PER_LEVEL, CACHE_LINE, segment_length
from mlirfuse.schedule.plan import Promotion
from mlirfuse.sizes import product

MOST_CACHED_VALUES = 4


class AlongRows(Walker):
    """Costly values wait between sweeps in the thread's own piece of the workspace."""

    def __init__(self, evaluator: CpuEvaluator, workspace: Value, thread: Value) -> None:
        super().__init__(evaluator)
        repeats = self.kernel.costly_repeats if self.plan.promotion is Promotion.CACHE else []
        # A half type's value is kept once it has been widened again, or else computed again.
        usable = [n for n in repeats if n.dtype != "i1" and not is_narrow_float(n.dtype)]
        del usable[MOST_CACHED_VALUES:]
        self.cached_bytes = sum(size_of(node.dtype) for node in usable)
        length = evaluator.size(product(atom.bound for atom in self.kernel.reduced))
        room = (length + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE
        self.cached: dict[Node, Value] = {}
        start = advance(workspace, thread * room * self.cached_bytes, "i8")
        for node in usable:
            self.cached[node], start = start, advance(start, room, node.dtype)
        self._in_cache: set[Node] = set()

    def tile_count(self) -> Value:
        return self.evaluator.size(product(self.kernel.axes[n].bound for n in self.plan.outer))

    def _row(self, work: Work, known: Sequence[Totals]) -> Point:
        row = Point(unflattened(self.evaluator, work.tile, self.plan.outer))
        self.bind(row, known)
        return row

    def sweep(
        self,
        work: Work,
        sweep: Sweep,
        known: Sequence[Totals],
        out: Totals,
        carried: Mapping[Node, Totals],
    ) -> None:
        row, scans = self._row(work, known), self.scans_in(sweep, known)
        needed = in_order(sweep.roots, {*row.values, *self._in_cache})
        self.evaluator.hoist(row, sweep.roots)
        overall = [s for s in sweep.stores if isinstance(s, Partial) and not s.keeps_columns]
        totals = Accumulators(self.evaluator, [*sweep.reductions, *overall])
        fresh = [node for node in self.cached if node in needed]
        body = _SweepBody(self, work, row, sweep, totals, scans, fresh, set(self._in_cache))
        self._in_cache.update(fresh)

        carries = [
            value.splat(self.plan.vector)
            for scan in scans
            for value in (carried[scan.reductions[0]].read() if carried else scan.identity())
        ]
        start, stop = share(body.segments.count, work.part, work.parts)
        state = body.fold_segments(start, stop, max(2, self.plan.levels), carries)
        state = totals.across_lanes(state[: len(totals.dtypes)])
        out.write(state[: len(out.arrays)])
        for partial, value in zip(overall, state[len(out.arrays) :], strict=True):
            self.accumulate(row, partial, value, work)

    def finish(self, work: Work, known: Sequence[Totals]) -> None:
        row = self._row(work, known)
        values = [self.evaluator.value(row, store.operands[0]) for store in self.kernel.row_stores]
        for store, value in zip(self.kernel.row_stores, values, strict=True):
            if isinstance(store, Partial):
                self.accumulate(row, store, value, work)
            else:
                self.evaluator.store(row, store, value)

    def start_group(self, group: Value) -> None:
        """Set the group's totals across rows to the identity."""
        for partial in self.kernel.partials:
            columns = self.kernel.reduced if partial.keeps_columns else ()
            width = self.evaluator.size(product(atom.bound for atom in columns))
            (identity,) = Accumulators(self.evaluator, [partial]).identity()
            with loop(group * width, (group + 1) * width) as offset:
                put(identity, self.evaluator.address(partial, offset))

    def accumulate(self, point: Point, partial: Partial, value: Value, work: Work) -> None:
        evaluator, reductions = self.evaluator, Accumulators(self.evaluator, [partial])
        if point.axis is not None and not evaluator.runs_along(partial, point.axis):
            before = evaluator.read_back(point, partial, [work.group])
            evaluator.store(point, partial, reductions.combine([before], [value])[0], [work.group])
            return
        address = evaluator.address(
            partial, evaluator.position(partial.offset, point, [work.group])
        )
        (total,) = reductions.combine([_read(address, value.dtype, point)], [value])
        self.write(total, address, point)

    def write(self, value: Value, address: Value, point: Point) -> None:
        if point.mask is None:
            put(value.splat(point.lanes), address)
        else:
            self.evaluator.store_masked(to_stored(value).splat(point.lanes), address, point.mask)


def _read(address: Value, dtype: str, point: Point) -> Value:
    if point.mask is None:
        return get(address, dtype, point.lanes)
    return from_stored(masked_load(address, stored_type(dtype), point.mask), dtype)


class _SweepBody:
    """The loops of one sweep. Their state is the totals' values, then the scans' carries."""

    def __init__(
        self,
        walker: AlongRows,
        work: Work,
        row: Point,
        sweep: Sweep,
        totals: Accumulators,
        scans: list[Accumulators],
        to_cache: list[Node],
        from_cache: set[Node],
    ) -> None:
        self.walker, self.work, self.row, self.sweep = walker, work, row, sweep
        self.totals, self.scans, self.to_cache, self.from_cache = (
            totals,
            scans,
            to_cache,
            from_cache,
        )
        self.evaluator, self.plan = walker.evaluator, walker.plan
        self.step = self.plan.unroll * self.plan.vector
        self.segments = Segments(self.evaluator, self.plan.inner, segment_length(self.plan))
        self.prefetcher = RowPrefetcher(self.evaluator, sweep, work.tile)

    def _joined(self, state: State, later: State) -> State:
        count = len(self.totals.dtypes)
        return self.totals.combine(state[:count], later[:count]) + later[count:]

    def fold_segments(self, start: Value, stop: Value, level: int, carries: State) -> State:
        block, count = BLOCKS_PER_LEVEL ** (level - 2), len(self.totals.dtypes)

        def step(first: Value, state: State) -> State:
            if level == 2:
                return self._joined(state, self._segment(first, state[count:]))
            inner = self.fold_segments(
                first, smaller(first + block, stop), level - 1, state[count:]
            )
            return self._joined(state, inner)

        return carrying_loop(
            start, stop, block, self.totals.identity(self.plan.vector) + carries, step
        )

    def _segment(self, number: Value, carries: State) -> State:
        indices, line, start, stop = self.segments.locate(number)
        scope, vector = self.row.inside(indices), self.plan.vector
        self.evaluator.hoist(scope, self.sweep.roots)
        cache_line = line * self.segments.inner

        def step(starts: list[Value], state: State, edge: Value | None = None) -> State:
            inner = scope.inside()
            axis = self.plan.vector_axis
            points = [
                inner if axis is None else self.evaluator.vector_at(inner, axis, s, edge)
                for s in starts
            ]
            slots = [cache_line + start for start in starts]
            return self._joined(
                state, self._tile(Tile(inner, points), slots, state[len(self.totals.dtypes) :])
            )

        state = self.totals.identity(vector) + carries
        rest = stop - (stop - start) % self.step
        if self.segments.may_hold(self.step):
            first, end, stride, gap = self._whole_tiles(start, rest)
            gaps = [gap * number for number in range(self.plan.unroll)]
            state = carrying_loop(
                first, end, stride, state, lambda i, s: step([i + g for g in gaps], s)
            )
        if self.segments.may_leave(self.step):
            edge = stop if self.segments.may_leave(vector) else None
            state = carrying_loop(rest, stop, vector, state, lambda i, s: step([i], s, edge))
        return state

    def _whole_tiles(self, start: Value, stop: Value) -> tuple[Value, Value, Operand, Operand]:
        """The loop over a segment's tiles, and the gap between a tile's vectors.

        To lie apart, a line's whole segments are cut into `unroll` runs, and each takes a piece of
        every run.
        """
        vector, unroll, length = self.plan.vector, self.plan.unroll, self.segments.length
        if not self.plan.apart:
            return start, stop, self.step, vector
        is_whole, run = (
            (stop - start).eq(length),
            self.segments.inner // length * (length // unroll),
        )
        first, end = (select(is_whole, place // unroll, place) for place in (start, stop))
        stride = select(is_whole, self.evaluator.index(vector), self.step)
        return first, end, stride, select(is_whole, run, vector)

    def _tile(self, tile: Tile, slots: list[Value], carries: State) -> State:
        walker, evaluator = self.walker, self.evaluator
        for run in ([point] for point in tile.points) if self.plan.apart else [tile.points]:
            self.prefetcher.run(run)
        for point, slot in zip(tile.points, slots, strict=True):
            for node in (node for node in walker.cached if node in self.from_cache):
                point.values[node] = _read(
                    advance(walker.cached[node], slot, node.dtype), node.dtype, point
                )
        remaining, carries = iter(carries), []
        for scan in self.scans:
            carry = [next(remaining) for _ in scan.dtypes]
            for point in tile.points:
                carry = _scan_vector(scan, point, carry)
            carries += carry
        state = self.totals.of_tile(tile, to_scalar=False)
        stores = [store for store in self.sweep.stores if store not in self.totals.reductions]
        for point, slot in zip(tile.points, slots, strict=True):
            values = [evaluator.value(point, store.operands[0]) for store in stores]
            for node in self.to_cache:
                value = evaluator.value(point, node)
                walker.write(value, advance(walker.cached[node], slot, node.dtype), point)
            for store, value in zip(stores, values, strict=True):
                if isinstance(store, Partial):
                    walker.accumulate(point, store, value, self.work)
                else:
                    evaluator.store(point, store, value)
        return state + carries


def _scan_vector(scan: Accumulators, point: Point, carry: State) -> State:
    """Bind the scan's values at the point, and give the next carry."""
    state, lanes, distance = scan.operands_at(point), point.lanes, 1
    while distance < lanes:
        picks = [lane - distance if lane >= distance else lanes for lane in range(lanes)]
        pairs = zip(state, scan.identity(lanes), strict=True)
        state = scan.combine([value.shuffle(picks, start) for value, start in pairs], state)
        distance *= 2
    scan.bind(point, scan.combine(carry, state))
    return scan.combine(carry, [value[lanes - 1] for value in state])
