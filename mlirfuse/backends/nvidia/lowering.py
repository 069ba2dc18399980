"""Lowers a tiled kernel for a GPU: a block takes one split of a tile of rows through all sweeps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch_mlir import ir

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.combines import Combines
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.backends.nvidia.layout import BlockTile, Layout, Row
from mlirfuse.backends.nvidia.lists import entry_of
from mlirfuse.backends.nvidia.math import GpuMath
from mlirfuse.backends.nvidia.mma.lowering import MmaProgram
from mlirfuse.backends.nvidia.partials import Partials
from mlirfuse.backends.nvidia.private_copies import private_copies
from mlirfuse.backends.nvidia.sweeps import GpuSweep, Registers
from mlirfuse.backends.nvidia.teams import Block
from mlirfuse.codegen.accumulators import State
from mlirfuse.codegen.arguments import Arguments, argument_types
from mlirfuse.codegen.points import both
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import carrying_loop, when
from mlirfuse.ir.builders.values import Value, smaller
from mlirfuse.ir.tiles.kernel import Audience, Sweep, TiledKernel
from mlirfuse.ir.views.nodes import Load, Partial, has_thin_product
from mlirfuse.targets import GpuTarget
from mlirfuse.units import SECTOR, ceil_div


def lower_gpu_kernel(module: ir.Module, name: str, kernel: TiledKernel, target: GpuTarget) -> None:
    launch, index_type = kernel.launch, f"i{kernel.launch.index_bits}"
    types, shape = argument_types(kernel, index_type), (launch.threads, launch.resident_blocks)
    with hardware.kernel_function(
        module, name, [hardware.TABLE] if launch.listed else types, *shape
    ) as values:
        block = hardware.block_id()
        if launch.listed:
            block, values = entry_of(block, values[0], types)
        gpu_module = ir.InsertionPoint.current.block.owner.parent.regions[0].blocks[0]
        math = GpuMath(gpu_module, target.arch, saturate_e4m3=bool(target.saturate_e4m3))
        evaluator = GpuEvaluator(kernel, Arguments(kernel, values), math, target, block)
        if launch.early:
            # Blocks that wait would hold the registers that a thin product's next ones need.
            if kernel.nested or not has_thin_product(kernel.nodes):
                hardware.let_next_kernel_start()
            hardware.wait_for_previous_kernel()
        if kernel.rows.register_tile:
            MmaProgram(evaluator).lower()
            return
        with private_copies(evaluator):
            _BlockProgram(evaluator).lower()


class _BlockProgram:
    def __init__(self, evaluator: GpuEvaluator) -> None:
        self.evaluator, self.kernel = evaluator, (kernel := evaluator.kernel)
        self.layout = Layout(evaluator)
        repeats = self.layout.loops_over_rows or (bool(kernel.scans) and not kernel.inner.once)
        block = Block(kernel.launch.scratch, repeats=repeats)
        self.combines, self.partials = Combines(self.layout, block), Partials(self.layout, block)
        self.registers: Registers = {}

    def lower(self) -> None:
        if self.kernel.rows.lookahead:
            self._run_with_lookahead()
        elif self.layout.loops_over_rows:
            self._each_row_tile(self.layout.row_tiles, self._run)
        else:
            self._run(self.layout.group)
        self.partials.write()
        self.combines.leave()

    def _body(self, sweep: Sweep) -> GpuSweep:
        return GpuSweep(sweep, self.combines, self.partials, self.registers)

    def _each_row_tile(self, end: Value, run: Callable[[Value], None]) -> None:
        def step(row_tile: Value, state: State) -> State:
            return self.partials.after(state, lambda: run(row_tile))

        bounds, index_type = (self.layout.group, end, self.layout.groups), self.evaluator.index_type
        self.partials.state = carrying_loop(*bounds, self.partials.state, step, index_type)

    def _run(self, row_tile: Value) -> None:
        row, only = self.layout.row(row_tile), None
        if self.kernel.inner.once:
            only = self.layout.tile(row, self.layout.split)
        self._sweeps(self.kernel.body, row, only)

    def _run_with_lookahead(self) -> None:
        """The first sweep runs an iteration early, so the other blocks' states come in time."""
        kernel, layout, (first, *later) = self.kernel, self.layout, self.kernel.body
        loads = (node for node in kernel.nodes if isinstance(node, Load) and not node.operands)
        columns = [node for node in loads if kernel.axes_of[node] <= {*kernel.reduced}]
        columns = columns if layout.keeps_columns else []  # weights, loaded once for all rows
        points = layout.tile(layout.row(layout.group), layout.split).points
        invariants = [{n: self.evaluator.value(point, n) for n in columns} for point in points]

        def tile_of(row: Row) -> BlockTile:
            tile = layout.tile(row, layout.split)
            for point, values in zip(tile.points, invariants, strict=True):
                point.values.update(values.items())
            return tile

        def lead(row_tile: Value) -> None:
            body, row = self._body(first), layout.row(row_tile)
            self.combines.send(body, self._sweep(body, row, tile_of(row)), row_tile)

        def follow(row_tile: Value) -> None:
            row, body = layout.row(row_tile), self._body(first)
            tile, loading = tile_of(row), [sweep for sweep in later if sweep.only_puts]
            for sweep in loading:
                self._sweep(self._body(sweep), row, tile)
            body.results.bind(row, self.combines.receive(body, row_tile))
            self._sweeps(later[len(loading) :], row, tile)

        def step(row_tile: Value) -> None:
            self.partials.only_if(row_tile < layout.row_tiles, lambda: lead(row_tile))
            self.partials.only_if(row_tile > layout.group, lambda: follow(row_tile - layout.groups))

        self._each_row_tile(layout.row_tiles + layout.groups, step)

    def _sweeps(self, sweeps: Sequence[Sweep], row: Row, only: BlockTile | None) -> None:
        """Run the sweeps and the final stores. `only` is the one tile of sweeps that run once."""
        is_owner = None if self.kernel.rows.splits == 1 else self.layout.split.eq(0)
        states: list[State] = []
        with ExitStack() as only_last_block:
            for sweep in sweeps:
                body = self._body(sweep)
                state = self._sweep(body, row, only, [states[number] for number in sweep.carries])
                states.append(self.combines.lower(body, state, row.row_tile, only_last_block))
                body.results.bind(row, states[-1])
                if any(combine.audience is Audience.ONE for combine in sweep.combines):
                    is_owner = None
            owner = row.inside()
            owner.active = both(both(row.active, is_owner), self.layout.team.member.eq(0))
            for partial in (store for store in self.kernel.final if isinstance(store, Partial)):
                self.partials.add_row(partial, owner)
            with when(owner.active):
                stores = [store for store in self.kernel.final if not isinstance(store, Partial)]
                self.evaluator.store_all(owner, stores)

    def _sweep(
        self, body: GpuSweep, row: Row, only: BlockTile | None, given: Sequence[State] = ()
    ) -> State:
        """This thread's state of the sweep's reductions. Its scans may start from `given` ones."""
        sweep, count, carries = body.sweep, len(body.accumulators.dtypes), []
        for node, scan in body.scans.items():
            number = self.kernel.scan_starts[node].carry
            carries += scan.identity(row.lanes) if number < 0 else given[number]

        def step(tile: BlockTile, state: State) -> State:
            body.fetch(tile)
            own, carries = body.compute(tile, state[count:])
            return body.accumulators.combine(state[:count], own) + carries

        if only is None:
            self.evaluator.hoist(row, sweep.roots)
            start = body.accumulators.identity(row.lanes) + carries
            state = self.layout.each_tile(row, start, step, backwards=sweep.loop.backwards)
        else:
            self.evaluator.hoist(row, self.kernel.early_loads(sweep.nodes))
            body.fetch(tile := only.afresh())
            if self.layout.loops_over_rows and sweep is self.kernel.body[0]:
                self._prefetch_after(row.row_tile)
            self.evaluator.hoist(row, sweep.roots)
            state, _ = body.compute(tile, carries)
        body.finish()
        own = len(body.results.dtypes)
        for partial, value in zip(sweep.overall_partials, state[own:count], strict=True):
            self.partials.add(partial, [value])
        return state[:own]

    def _prefetch_after(self, row_tile: Value) -> None:
        """Fetch the next row into L2: with so few blocks on an SM, nothing else hides its load."""
        layout, evaluator = self.layout, self.evaluator
        row = layout.row(smaller(row_tile + layout.groups, layout.row_tiles - 1))
        for node in self.kernel.early_loads(self.kernel.nodes):
            every = ceil_div(SECTOR, self.kernel.fastest.vector * size_of(node.dtype))
            for point in () if node.operands or node.guards else layout.samples(row, every):
                hardware.prefetch_l2(evaluator.address_at(node, point))
