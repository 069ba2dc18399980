"""Lowers a tiled kernel for the CPU: distributes its tiles of rows, or their splits, to threads."""

import functools
from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends.cpu.across import AcrossRows
from mlirfuse.backends.cpu.along import AlongRows
from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.products.lowering import lower_product
from mlirfuse.backends.cpu.routing import routed_rows
from mlirfuse.backends.cpu.rows import RowStates, RowTiles, Work
from mlirfuse.backends.cpu.threads import parallel_function, share
from mlirfuse.codegen.accumulators import Accumulators, State, put
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import carrying_loop, loop
from mlirfuse.ir.builders.memory import advance, stack_array
from mlirfuse.ir.builders.values import Operand, Value
from mlirfuse.ir.tiles.kernel import Audience, Combine, Scope, TiledKernel
from mlirfuse.sizes import product
from mlirfuse.targets import CpuTarget
from mlirfuse.units import padded

# The states of one split of one tile.
SplitStates = Callable[[Value, Operand], RowStates]


def lower_cpu_kernel(module: ir.Module, name: str, kernel: TiledKernel, target: CpuTarget) -> None:
    with parallel_function(module, name, pooled=kernel.rows.pooled) as worker:
        if kernel.rows.block:
            lower_product(kernel, worker, target, module)
            return
        evaluator = CpuEvaluator(kernel, worker, target, module)
        tiles = (AcrossRows if kernel.rows.fastest else AlongRows)(evaluator)
        (_whole_rows if kernel.rows.splits == 1 else _split_rows)(tiles)
        evaluator.finish_stores()


def _whole_rows(tiles: RowTiles) -> None:
    evaluator, kernel, worker, states = tiles.evaluator, tiles.kernel, tiles.evaluator.worker, []
    for sweep in kernel.body:
        own = Accumulators(evaluator, sweep.reductions)
        states.append(RowStates(own, [stack_array(dtype, tiles.width) for dtype in own.dtypes]))

    def run(tile: Value, group: Value) -> None:
        for number, sweep in enumerate(kernel.body):
            if sweep.roots:
                tiles.sweep(Work(tile, group, states[:number]), sweep, states[number])
        if kernel.final:
            tiles.finish(Work(tile, group, states))

    if kernel.rows.groups == 0:
        mine = functools.partial(routed_rows, evaluator) if kernel.rows.routed else worker.share_of
        with mine(tiles.count) as tile:
            run(tile, tile)
        return
    with worker.share_of(groups := evaluator.size(kernel.rows.groups)) as group:
        for partial in kernel.partials:
            columns = kernel.reduced if partial.keeps_columns else ()
            width = evaluator.size(product(axis.bound for axis in columns))
            with loop(group * width, (group + 1) * width) as offset:
                (identity,) = Accumulators(evaluator, [partial]).identity()
                put(identity, evaluator.address(partial, offset))
        with loop(*share(tiles.count, group, groups)) as tile:
            run(tile, group)


def _split_rows(tiles: RowTiles) -> None:
    """All splits end a sweep before any begins the next."""
    kernel, worker = tiles.kernel, tiles.evaluator.worker
    stored: list[SplitStates] = []
    for sweep in kernel.body:
        combine = sweep.combine_over(Scope.GRID)
        accumulators = Accumulators(tiles.evaluator, sweep.reductions)
        out = _in_workspace(tiles, accumulators, combine or Combine(Scope.GRID))
        with worker.share_of(tiles.count * tiles.splits) as number:
            if kernel.rows.fastest:  # neighbouring tiles of columns share cache lines and pages
                tile, split = number % tiles.count, number // tiles.count
            else:
                tile, split = number // tiles.splits, number % tiles.splits
            carries = [stored[earlier](tile, split) for earlier in sweep.carries]
            work = Work(tile, tile, [states(tile, 0) for states in stored], split, carries)
            tiles.sweep(work, sweep, out(tile, split))
        stored.append(out)
        if combine is not None:
            _combine(tiles, out, prefixes=combine.audience is Audience.PREFIX)
    if kernel.final:
        with worker.share_of(tiles.count) as tile:
            tiles.finish(Work(tile, tile, [states(tile, 0) for states in stored]))


def _in_workspace(tiles: RowTiles, accumulators: Accumulators, combine: Combine) -> SplitStates:
    starts, entries = [tiles.evaluator.in_workspace(combine.offset)], tiles.count * tiles.splits
    for dtype in accumulators.dtypes:
        starts.append(advance(starts[-1], entries * padded(tiles.width * size_of(dtype)), "i8"))

    def at(tile: Value, split: Operand) -> RowStates:
        row = (tile * tiles.splits + split) * tiles.width
        pairs = zip(starts, accumulators.dtypes, strict=False)
        return RowStates(accumulators, [advance(start, row, dtype) for start, dtype in pairs])

    return at


def _combine(tiles: RowTiles, stored: SplitStates, *, prefixes: bool) -> None:
    """Leave the row's total in split 0, or in each split the total of those before it."""
    worker, lanes = tiles.evaluator.worker, tiles.lanes
    worker.barrier()
    vectors = tiles.width // lanes  # one wide tile may be all there is, so threads share it too
    with worker.share_of(tiles.count * vectors) as number:
        tile, row = number // vectors, number % vectors * lanes
        accumulators = stored(tile, 0).accumulators

        def step(split: Value, state: State) -> State:
            own = stored(tile, split).read(row, lanes)
            if prefixes:
                stored(tile, split).write(state, row)
            return accumulators.combine(state, own)

        total = carrying_loop(0, tiles.splits, 1, accumulators.identity(lanes), step)
        if not prefixes:
            stored(tile, 0).write(total, row)
    worker.barrier()
