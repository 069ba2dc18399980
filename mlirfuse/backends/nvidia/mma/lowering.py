"""Lowers a tiled kernel for tensor cores: a block takes a tile of rows through all sweeps."""

from collections.abc import Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.backends.nvidia.mma.combines import SharedRows
from mlirfuse.backends.nvidia.mma.layout import MmaLayout, Row
from mlirfuse.backends.nvidia.mma.prologue import Prologue
from mlirfuse.backends.nvidia.mma.staging import Staging
from mlirfuse.backends.nvidia.mma.sweeps import MmaSweep, Registers
from mlirfuse.codegen.accumulators import State
from mlirfuse.codegen.points import Point, both
from mlirfuse.fragments import COLUMN, FRAGMENT_COLUMNS
from mlirfuse.ir.builders.control import branch, loop, when
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.views.nodes import Store


class MmaProgram:
    def __init__(self, evaluator: GpuEvaluator) -> None:
        self.evaluator, self.kernel, self.layout = evaluator, evaluator.kernel, MmaLayout(evaluator)
        self.staging, column = Staging(self.layout), self.kernel.axes[COLUMN]
        self.of_columns = [
            store
            for store in self.kernel.final
            if column in self.kernel.axes_of[store] or column.bound == 1
        ]
        self.of_rows = [store for store in self.kernel.final if store not in self.of_columns]

    def lower(self) -> None:
        layout, kernel = self.layout, self.kernel
        if kernel.inner.once:
            self.staging.copy(
                list(self.staging.axes), self.evaluator.index(0), self.staging.stage(0)
            )
            hardware.wait_for_copies()
            self.staging.publish()
        if kernel.rows.groups == 0:
            self._run(layout.first_row(layout.group))
            return
        with loop(
            layout.group, layout.row_tiles, layout.groups, self.evaluator.index_type
        ) as row_tile:
            self._run(layout.first_row(row_tile))

    def _run(self, first_row: Value) -> None:
        layout, rows, registers = self.layout, self.layout.rows(first_row), Registers()
        wide: list[tuple[MmaSweep, list[State]]] = []
        body = self.kernel.body
        prologue = Prologue(layout, body[:-1]) if layout.matrices.prologue else None
        for own in body[-1:] if prologue else body:
            sweep = MmaSweep(own, rows, self.staging, registers)
            for row in rows:
                self.evaluator.hoist(row, own.roots)
            is_shared = layout.tile.sweep_warps > 1 or self.kernel.rows.splits != 1
            shared = SharedRows(sweep, first_row) if is_shared else None
            states = sweep.finish(self._swept(sweep, first_row, prologue, shared))
            if shared is not None:
                self._finish_together(sweep, states, shared)
                return
            for row, state in zip(rows, states, strict=True):
                sweep.results.bind(row, state)
            wide += [(sweep, states)] * any(sweep.wide)
        for number, row in enumerate(rows):
            fragments = range(layout.tile.column_fragments) if self.of_columns else ()
            for fragment in fragments if self.kernel.extents[COLUMN] != 1 else fragments[:1]:
                point = self._at_columns(row, layout.member * 2 + fragment * FRAGMENT_COLUMNS, 2)
                for sweep, states in wide:
                    picks = [2 * fragment, 2 * fragment + 1]
                    sweep.results.bind(
                        point, [v if v.lanes == 1 else v.shuffle(picks) for v in states[number]]
                    )
                self._store(point, self.of_columns, row.real)
            self._store_once(row, layout.member.eq(0))

    def _swept(
        self,
        sweep: MmaSweep,
        first_row: Value,
        prologue: Prologue | None,
        shared: SharedRows | None,
    ) -> list[State]:
        layout, count = self.layout, len(sweep.results.dtypes)

        def by_row(flat: State) -> list[State]:
            return [
                flat[number * count : (number + 1) * count] for number in range(len(sweep.rows))
            ]

        def step(number: Value, stage: Value, flat: State) -> State:
            def computed(*, is_whole: bool) -> State:
                tiles = sweep.fetch(number, is_whole=is_whole)
                states = sweep.compute(tiles, number, stage, by_row(flat), is_whole=is_whole)
                return [value for state in states for value in state]

            if isinstance(is_whole := layout.is_whole(number), bool) or layout.loop.once:
                return computed(is_whole=is_whole is True)
            return branch(
                is_whole, lambda: computed(is_whole=True), lambda: computed(is_whole=False)
            )

        states, (first, end), stage = sweep.start(), layout.tiles(first_row), self.staging.stage(0)
        is_whole = prologue is not None and layout.is_whole(first) is True
        tiles = sweep.fetch(first, is_whole=is_whole) if prologue else []
        if shared is not None:
            shared.fetch(self.kernel.final)
        if prologue is not None:  # it runs while the first tile is on its way
            prologue.run()
            states, first = sweep.compute(tiles, first, stage, states, is_whole=is_whole), first + 1
        start = [value for state in states for value in state]
        if layout.loop.once:
            return by_row(step(self.evaluator.index(0), stage, start))
        rights = [product.right for product in (*sweep.inner, *sweep.outer)]
        return by_row(self.staging.each_tile([*rights, *sweep.vectors], (first, end), start, step))

    def _finish_together(
        self, sweep: MmaSweep, states: Sequence[State], shared: SharedRows
    ) -> None:
        def finish(row: Row, column: Value, state: State) -> None:
            sweep.results.bind(row, state)
            self._store(self._at_columns(row, column, shared.lanes), self.of_columns, None)
            self._store_once(row, column.eq(0))

        shared.combine(states, finish)

    def _at_columns(self, row: Row, column: Value, lanes: int) -> Point:
        layout, first = self.layout, self.layout.first_column + column
        if lanes == 1:
            return row.inside({COLUMN: first})
        return layout.run(row, COLUMN, first, lanes, layout.tile.columns)

    def _store_once(self, row: Row, is_first: Value) -> None:
        """What has no columns is stored by one thread of the first tile of them."""
        self._store(
            row.inside(), self.of_rows, both(row.real, is_first & self.layout.first_column.eq(0))
        )

    def _store(self, point: Point, stores: Sequence[Store], condition: Value | None) -> None:
        if stores:
            with when(both(condition, None if point.mask is None else point.mask[0])):
                self.evaluator.store_all(point, stores)
