"""Emits a GPU kernel: a block takes one part of a tile of rows through all of its sweeps.

The parameters are: the symbols, the scalars, the buffers, the workspace, the counters, the number
of parts and its reciprocal, and the reciprocal of each axis's number of steps.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch_mlir import ir

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.backends.nvidia.exchange import Parts
from mlirfuse.backends.nvidia.layout import BlockTile, Layout, Row, divided
from mlirfuse.backends.nvidia.mail import Mailboxes
from mlirfuse.backends.nvidia.math import GpuMath
from mlirfuse.backends.nvidia.reductions import RowReducer
from mlirfuse.backends.nvidia.scans import scan_tile
from mlirfuse.backends.nvidia.staging import Staging
from mlirfuse.backends.nvidia.stash import Stash
from mlirfuse.backends.nvidia.teams import Block, Team
from mlirfuse.backends.nvidia.totals import RowTotals
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.evaluator import Arguments
from mlirfuse.codegen.footprint import Footprint
from mlirfuse.codegen.points import both
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import branch, carrying_loop, when
from mlirfuse.ir.builders.values import Value, constant, smaller
from mlirfuse.ir.views.kernel import Kernel, Sweep
from mlirfuse.ir.views.nodes import (
    Access,
    Load,
    Node,
    Partial,
    Reduction,
    ReductionKind,
    Result,
    Store,
    in_order,
)
from mlirfuse.schedule.facts import KernelFacts
from mlirfuse.schedule.gpu import grid as gpu_grid
from mlirfuse.schedule.plan import SECTOR, Promotion, ceil_div
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget

# Takes a tile, its turn among the block's tiles, and the state so far.
TileBody = Callable[[BlockTile, Value, State], State]


def emit_gpu_kernel(
    module: ir.Module,
    name: str,
    kernel: Kernel,
    facts: KernelFacts,
    variant: Variant,
    target: GpuTarget,
) -> Footprint:
    index_type, plan = f"i{variant.size_class.index_bits}", variant.plan
    dtypes = (
        [index_type] * len(kernel.symbols)
        + [*kernel.parameters]
        + ["ptr"] * (len(kernel.buffers) + 2)
    )
    dtypes += ["i32"] + ["i64"] * (1 + len(kernel.axes))
    with hardware.kernel_function(module, name, dtypes, plan.threads, plan.blocks) as values:
        rest = iter(values)
        arguments = Arguments(
            symbols=[next(rest) for _ in kernel.symbols],
            parameters=[next(rest) for _ in kernel.parameters],
            pointers={buffer: next(rest) for buffer in kernel.buffers},
        )
        gpu_module = ir.InsertionPoint.current.block.owner.parent.regions[0].blocks[0]
        math = GpuMath(gpu_module, target.arch, saturate_e4m3=bool(target.saturate_e4m3))
        evaluator = GpuEvaluator(kernel, variant, arguments, math, index_type)
        return _Emitter(evaluator, facts, *rest).emit()


class _Emitter:
    def __init__(
        self,
        evaluator: GpuEvaluator,
        facts: KernelFacts,
        workspace: Value,
        counters: Value,
        parts: Value,
        per_part: Value,
        *reciprocals: Value,
    ) -> None:
        self.evaluator, self.kernel, self.plan = evaluator, evaluator.kernel, evaluator.plan
        plan, self.in_registers = self.plan, self.plan.promotion is Promotion.REGISTERS
        self.loops_over_rows = gpu_grid.loops_over_rows(plan, facts)
        scratch = gpu_grid.scratch_of(plan, facts)
        self.block = Block(
            scratch, repeats=self.loops_over_rows or (bool(facts.scans) and not self.in_registers)
        )

        number, parts = hardware.block_id(), parts if plan.split else constant(plan.cluster, "i32")
        group = divided(number, per_part) if plan.split else number // parts
        group = group if plan.outer else constant(0, "i32")
        part, groups = number - group * parts, hardware.grid_size() // parts
        self.group, self.groups, self.part, self.part_count = (
            value.to(evaluator.index_type) for value in (group, groups, part, parts)
        )
        self.layout = Layout(evaluator, reciprocals, self.group)
        stride = plan.rows_per_tile if plan.across else 1
        self.team = Team(
            stride, plan.threads_per_row, self.layout.lane, self.layout.slot, plan.rows_per_tile
        )
        self.parts = Parts(self.block, workspace, counters, self.layout.row_tiles, parts, part)
        self.reducer = RowReducer(plan, facts, self.team, self.parts)
        self.totals = RowTotals(evaluator, self.layout, self.group)
        stashed = (
            self.kernel.accesses[n] for n in gpu_grid.stashed(plan, facts, evaluator.size_class)
        )
        self.stash = Stash(
            evaluator, [node for node in stashed if isinstance(node, Load)], scratch.total
        )
        staged = (self.kernel.accesses[number] for number in gpu_grid.staged(plan, facts))
        self.staging = Staging(
            evaluator,
            self.layout,
            [node for node in staged if isinstance(node, Access)],
            scratch.total,
            repeats=self.loops_over_rows or not self.in_registers,
        )

    def emit(self) -> Footprint:
        if self.reducer.waits_for_grid and self.in_registers and not self.plan.across:
            self._visit_a_row_ahead()
        elif self.loops_over_rows:
            self._visit(self.layout.row_tiles, self._rows)
        else:
            self._rows(self.group)
        self.totals.write(self.block, self.part)
        self.reducer.leave()
        return self.parts.footprint

    def _visit(self, end: Value, body: Callable[[Value], None]) -> None:
        """Each of the block's tiles of rows."""

        def step(row_tile: Value, state: State) -> State:
            return self.totals.after(state, lambda: body(row_tile))

        bounds, index_type = (self.group, end, self.groups), self.evaluator.index_type
        self.totals.state = carrying_loop(*bounds, self.totals.state, step, index_type)

    def _visit_a_row_ahead(self) -> None:
        """The first sweep runs a turn early, so the other blocks' states have come when needed."""
        sweep, row_tiles = self.kernel.sweeps[0], self.layout.row_tiles
        reductions = Accumulators(self.evaluator, sweep.reductions)
        mail, columns = (
            Mailboxes(self.parts, self.team, reductions.identity()),
            self._load_columns(),
        )

        def lead(row_tile: Value) -> None:
            row = self.layout.row(row_tile)
            held = self._hold(row, columns)
            self._prefetch_after(row_tile)
            state = self._sweep(row, sweep, reductions, held, backwards=False)
            self.reducer.send(mail, reductions, state, row_tile)

        def follow(row_tile: Value) -> None:
            row = self.layout.row(row_tile)
            held = self._hold(row, columns)  # again, but from a cache
            reductions.bind(row, self.reducer.receive(mail, reductions, row_tile))
            self._sweeps(row, held, first=1)

        def turn(row_tile: Value) -> None:
            self.totals.only_if(row_tile < row_tiles, lambda: lead(row_tile))
            self.totals.only_if(row_tile > self.group, lambda: follow(row_tile - self.groups))

        self._visit(row_tiles + self.groups, turn)

    def _load_columns(self) -> list[dict[Node, Value]]:
        """For each vector of a held tile, the operands that are the same in every row."""
        kernel, layout = self.kernel, self.layout
        loads = [
            node
            for node in kernel.nodes
            if layout.keeps_columns and isinstance(node, Load) and not node.operands
            if kernel.axes_of[node].issubset(kernel.reduced)
        ]
        points = layout.tile(layout.row(self.group), self.part).points
        return [{node: self.evaluator.value(point, node) for node in loads} for point in points]

    def _streams(self, nodes: list[Node]) -> list[Load]:
        """The loads that carry the traffic. They are all issued before anything waits for one."""
        loads = (
            node for node in nodes if isinstance(node, Load) and not self.kernel.ready_after[node]
        )
        plain = (n for n in loads if not any(isinstance(o, Result) for o in in_order(n.operands)))
        return [node for node in plain if len(self.kernel.axes_of[node]) == len(self.kernel.axes)]

    def _issue_loads(self, tile: BlockTile, nodes: list[Node]) -> None:
        self.evaluator.load_transposed(tile, nodes)
        for node in self._streams(nodes):
            for point in tile.points if node not in self.staging else ():
                self.evaluator.value(point, node)
        self.staging.load(tile, nodes)

    def _store(self, tile: BlockTile, stores: list[Store]) -> None:
        staged: dict[Store, list[Value]] = {node: [] for node in stores if node in self.staging}
        for point in tile.points:
            for node, values in staged.items():
                values.append(self.evaluator.value(point, node.operands[0]))
            self.evaluator.store_all(point, [node for node in stores if node not in staged])
        self.staging.store(tile, staged)

    def _rows(self, row_tile: Value) -> None:
        row, held = self.layout.row(row_tile), None
        if self.in_registers:
            held = self._hold(row)
            if self.loops_over_rows:
                self._prefetch_after(row_tile)
        elif self.stash.loads:
            self._fill_stash(row)
        self._sweeps(row, held, first=0)

    def _hold(self, row: Row, known: Sequence[dict[Node, Value]] = ()) -> BlockTile:
        held = self.layout.tile(row, self.part)
        for point, values in zip(held.points, known, strict=False):
            point.values |= values
        self.evaluator.hoist(row, self._streams(self.kernel.nodes))
        self._issue_loads(held, self.kernel.nodes)
        return held

    def _sweeps(self, row: Row, held: BlockTile | None, first: int) -> None:
        with ExitStack() as only_last_block:
            is_owner = self.part.eq(0) if self.plan.split or self.plan.cluster > 1 else None
            for number, sweep in enumerate(self.kernel.sweeps[first:], first):
                reductions = Accumulators(self.evaluator, sweep.reductions)
                state = self._sweep(row, sweep, reductions, held, backwards=number % 2 == 1)
                if sweep.reductions:
                    state = self.reducer.reduce(reductions, state, row.row_tile, only_last_block)
                    reductions.bind(row, state)
                    is_owner = is_owner if self.reducer.informs_all_blocks else None
            self._finish(row, is_owner)

    def _fill_stash(self, row: Row) -> None:
        def fill(tile: BlockTile, turn: Value, state: State) -> State:
            self.stash.fill(tile, turn)
            return state

        self._over_tiles(row, [], fill)
        hardware.wait_for_copies()

    def _prefetch_after(self, row_tile: Value) -> None:
        """A block that keeps totals is too large for others to hide its wait for the next row."""
        row = self.layout.row(smaller(row_tile + self.groups, self.layout.row_tiles - 1))
        for node in self._streams(self.kernel.nodes):
            if node.operands or node.guards:
                continue
            every = ceil_div(SECTOR, self.plan.vector * size_of(node.dtype))
            for point in self.layout.samples(row, self.part, every):
                offset = self.evaluator.position(node.offset, point)
                hardware.prefetch_l2(self.evaluator.address(node, offset))

    def _over_tiles(
        self, row: Row, state: State, body: TileBody, *, backwards: bool = False
    ) -> State:
        layout = self.layout
        turns = (layout.tiles + self.part_count - 1 - self.part) // self.part_count

        def step(count: Value, state: State) -> State:
            turn = turns - 1 - count if backwards else count
            number = turn * self.part_count + self.part
            if not layout.has_ragged_line or self.kernel.scans:
                return body(layout.tile(row, number), turn, state)
            return branch(
                layout.is_interior(number),
                lambda: body(layout.tile(row, number, interior=True), turn, state),
                lambda: body(layout.tile(row, number), turn, state),
            )

        return carrying_loop(0, turns, 1, state, step, self.evaluator.index_type)

    def _sweep(
        self,
        row: Row,
        sweep: Sweep,
        reductions: Accumulators,
        held: BlockTile | None,
        *,
        backwards: bool,
    ) -> State:
        """`backwards` starts where the last sweep ended, while that is still in L2."""
        self.evaluator.hoist(row, sweep.roots)
        nodes = in_order(sweep.roots, held.points[0] if held else row)
        scans = [
            Accumulators(self.evaluator, [n])
            for n in nodes
            if isinstance(n, Reduction) and n.kind is ReductionKind.SCAN
        ]
        lanes, count = row.lanes, len(reductions.dtypes)
        carries = [value for scan in scans for value in scan.identity(lanes)]

        def work(tile: BlockTile, carries: State) -> tuple[State, State]:
            rest = iter(carries)
            carries = [
                value
                for s in scans
                for value in scan_tile(
                    self.parts, self.team, s, tile, [next(rest) for _ in s.dtypes]
                )
            ]
            state = reductions.of_tile(tile, to_scalar=not self.plan.across)
            for partial in (store for store in sweep.stores if isinstance(store, Partial)):
                self.totals.add_tile(partial, tile)
            self._store(tile, [s for s in sweep.stores if not isinstance(s, Partial)])
            return state, carries

        if held is not None:
            return work(held, carries)[0]

        def step(tile: BlockTile, turn: Value, state: State) -> State:
            self.stash.recall(tile, turn)
            self._issue_loads(tile, nodes)
            self.totals.state = state[count + len(carries) :]
            own, carried = work(tile, state[count : count + len(carries)])
            return reductions.combine(state[:count], own) + carried + self.totals.state

        start = reductions.identity(lanes) + carries + self.totals.state
        state = self._over_tiles(row, start, step, backwards=backwards and not scans)
        self.totals.state = state[count + len(carries) :]
        return state[:count]

    def _finish(self, row: Row, is_owner: Value | None) -> None:
        owner = row.inside()
        owner.active = both(both(row.active, is_owner), self.layout.lane.eq(0))
        stores = self.kernel.row_stores
        for partial in (store for store in stores if isinstance(store, Partial)):
            self.totals.add_row(partial, owner)
        with when(owner.active):
            self.evaluator.store_all(
                owner, [store for store in stores if not isinstance(store, Partial)]
            )
