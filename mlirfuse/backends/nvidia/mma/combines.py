"""Lowers `fuse.combine` for tensor cores, where warps or blocks share a row's one sweep.

Each leaves its state in memory, by rows and columns. Then the block's threads share out those
elements afresh, so that the few real rows of a fragment keep them all busy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.exchange import arrives_last
from mlirfuse.backends.nvidia.mma.layout import Row
from mlirfuse.backends.nvidia.mma.sweeps import MmaSweep
from mlirfuse.backends.nvidia.teams import Block
from mlirfuse.codegen.accumulators import State, get, put
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.fragments import COLUMN, FIRST_STAGE, FRAGMENT_COLUMNS, ROW
from mlirfuse.ir.builders.control import carrying_loop, loop, when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Value, smaller
from mlirfuse.ir.views.nodes import Load, Node, Result, Store, in_order
from mlirfuse.units import WIDEST_ACCESS, WORD

SPLITS_AT_ONCE = 8  # whose loads from L2 a thread has in flight

Finish = Callable[[Row, Value, State], None]  # takes the first of the state's columns in the tile


class SharedRows:
    def __init__(self, sweep: MmaSweep, first_row: Value) -> None:
        self.sweep, self.layout, self.first_row = sweep, sweep.layout, first_row
        self.tile, self.evaluator = self.layout.tile, sweep.evaluator
        self.bytes = self.tile.state_bytes(sum(sweep.wide), sweep.wide.count(False))
        is_staged = any(product.right in self.layout.kernel.staged for product in sweep.outer)
        self.lanes = WIDEST_ACCESS // WORD if is_staged else 1
        self._fetched: dict[Node, Value] = {}

    def fetch(self, stores: Sequence[Store]) -> None:
        """Load now what the stores need beside the sums, if no thread will have two elements."""
        layout, columns = self.layout, self.layout.extents[COLUMN].constant or self.tile.columns
        if (
            self.lanes > 1
            or self.tile.rows * min(columns, self.tile.columns) > layout.kernel.launch.threads
        ):
            return
        row, column = self._element(smaller(layout.thread, self._count() - 1))
        point = row.inside({COLUMN: layout.first_column + column})
        for node in in_order(stores, {*self.sweep.sweep.reductions}):
            if isinstance(node, Load) and not any(isinstance(n, Result) for n in in_order([node])):
                self._fetched[node] = self.evaluator.value(point, node)

    def combine(self, states: Sequence[State], finish: Finish) -> None:
        layout, results = self.layout, self.sweep.results
        starts = [
            hardware.shared_memory(FIRST_STAGE + n * self.bytes)
            for n in range(self.tile.sweep_warps)
        ]
        self._leave(states, advance(starts[0], layout.sweep_warp * self.bytes, "i8"))
        hardware.barrier()
        is_split = layout.kernel.rows.splits != 1
        with self._each_element() as (row, column):
            state = results.tree([self._read(start, row, column) for start in starts])
            if is_split:
                for (address, lanes), value in zip(
                    self._addresses(self._entry(layout.split), row, column), state, strict=True
                ):
                    put(value, address, _alignment(lanes))
            else:
                finish(row, column, state)
        if is_split:
            self._combine_splits(finish)

    def _combine_splits(self, finish: Finish) -> None:
        """By the block that ends last, in the order of their numbers."""
        layout, results, evaluator = self.layout, self.sweep.results, self.evaluator
        counter = advance(evaluator.arguments.counters, layout.owner, "i32")
        is_last = arrives_last(
            Block(layout.kernel.launch.scratch, repeats=False), counter, layout.splits
        )
        with when(is_last), self._each_element() as (row, column):

            def step(first: Value, state: State) -> State:
                splits = [first + number for number in range(SPLITS_AT_ONCE)]
                entries = (self._entry(smaller(split, layout.splits - 1)) for split in splits)
                loaded = [self._read(entry, row, column, is_foreign=True) for entry in entries]
                pairs = zip(splits, loaded, strict=True)
                return results.combine(
                    state,
                    results.tree([results.only_if(n < layout.splits, own) for n, own in pairs]),
                )

            lanes = (self.lanes if is_wide else 1 for is_wide in self.sweep.wide)
            start = list(map(Value.splat, results.identity(), lanes))
            bounds = 0, layout.splits, SPLITS_AT_ONCE
            finish(row, column, carrying_loop(*bounds, start, step, evaluator.index_type))

    def _entry(self, split: Value) -> Value:
        number = (self.layout.owner * self.layout.splits + split).to("i64")
        return advance(self.evaluator.arguments.workspace, number * self.bytes, "i8")

    def _addresses(
        self, start: Value, row: Row, column: Value | int
    ) -> Iterator[tuple[Value, int]]:
        """Of each value of a state, with its lanes. The wide ones come first in memory."""
        rows, columns, wide = self.tile.rows, self.tile.columns, self.sweep.wide
        for number, is_wide in enumerate(wide):
            earlier = wide[:number].count(is_wide)
            if is_wide:
                yield (
                    advance(start, (row.place + earlier * rows) * columns + column, "f32"),
                    self.lanes,
                )
            else:
                narrow = advance(start, sum(wide) * rows * columns, "f32")
                yield advance(narrow, row.place + earlier * rows, "i64"), 1

    def _leave(self, states: Sequence[State], start: Value) -> None:
        for row, state in zip(self.sweep.rows, states, strict=True):
            addresses = self._addresses(start, row, self.layout.member * 2)
            with when(row.real):
                for (address, _), value, is_wide in zip(
                    addresses, state, self.sweep.wide, strict=True
                ):
                    if not is_wide:
                        put(value, address)  # a quad's threads all have the same
                    for number in range(value.lanes // 2):
                        pair = value.shuffle([2 * number, 2 * number + 1])
                        put(pair, advance(address, number * FRAGMENT_COLUMNS, "f32"), 2 * WORD)

    def _read(self, start: Value, row: Row, column: Value, *, is_foreign: bool = False) -> State:
        def read(address: Value, lanes: int, dtype: str) -> Value:
            if not is_foreign:
                return get(address, dtype, lanes, _alignment(lanes))
            return from_stored(
                hardware.load_coherent(address, stored_type(dtype), lanes, _alignment(lanes)), dtype
            )

        pairs = zip(self._addresses(start, row, column), self.sweep.results.dtypes, strict=True)
        return [read(*place, dtype) for place, dtype in pairs]

    @contextmanager
    def _each_element(self) -> Iterator[tuple[Row, Value]]:
        """The real ones. Neighbouring threads follow the side along which the result lies."""
        thread, threads = self.layout.thread, self.layout.kernel.launch.threads
        with loop(thread, self._count(), threads, self.evaluator.index_type) as number:
            row, column = self._element(number)
            row.values |= self._fetched
            yield row, column

    def _shape(self) -> tuple[Value, Value]:
        """The real rows of the tile, and the vectors in each."""
        layout, size = self.layout, self.evaluator.size
        rows = smaller(size(layout.extents[ROW]) - self.first_row, self.tile.rows)
        columns = smaller(size(layout.extents[COLUMN]) - layout.first_column, self.tile.columns)
        return rows, (columns + (self.lanes - 1)) // self.lanes

    def _count(self) -> Value:
        rows, vectors = self._shape()
        return rows * vectors

    def _element(self, number: Value) -> tuple[Row, Value]:
        rows, vectors = self._shape()
        if self.lanes > 1:
            place, vector = number // vectors, number % vectors
        else:
            place, vector = number % rows, number // rows
        return self.layout.row(self.first_row, place), vector * self.lanes


def _alignment(lanes: int) -> int:
    return 0 if lanes == 1 else lanes * WORD
