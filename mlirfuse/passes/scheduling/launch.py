"""Gives a tiled kernel its launch and its workspaces."""

from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.dtypes import size_of
from mlirfuse.errors import LocatedError
from mlirfuse.fragments import COLUMN, FIRST_STAGE, STAGED_LANES, MmaTile
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.fields import attributes_of, read_fields
from mlirfuse.ir.functions import SIZE
from mlirfuse.ir.target import target_of
from mlirfuse.ir.tiles.kernel import Audience, Combine, Memory, ScanStart, Scope, Space
from mlirfuse.ir.tiles.loops import LoopNest, edit
from mlirfuse.ir.tiles.reader import read_tiled_kernel
from mlirfuse.ir.views.bodies import element_type
from mlirfuse.ir.views.matrices import tiled_matrices
from mlirfuse.launch import Launch
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.planned import nests_to_schedule
from mlirfuse.schedule.gpu.shared_memory import scratch_of, transpose_bytes
from mlirfuse.sizes import ONE, ZERO, Expr, Kind, axes_of, expr, indirect, product
from mlirfuse.targets import GpuTarget
from mlirfuse.tiling import STRIPS_PER_PACK
from mlirfuse.units import CACHE_LINE, WARP, WORD, ceil_div, padded


@dataclass(frozen=True)
class AddLaunch(Pass):
    """Wrap each kernel's loops in a `fuse.launch`, and give an offset to all that needs memory.

    The launch says, as maps of the symbols and the planner's numbers, how many blocks run and how
    large the workspace and the shared memory are. The runtime knows nothing else of a kernel.
    """

    name = "fuse-launch"

    def run(self, module: ir.Module) -> None:
        on_gpu = isinstance(target_of(module), GpuTarget)
        for nest, variant in nests_to_schedule(module):
            sizer = _Sizer(nest)
            plan = variant.plan
            if on_gpu and nest.rows.shape.register_tile:
                launch = _on_tensor_cores(nest, plan.blocks)
            else:
                launch = sizer.on_gpu(plan.blocks) if on_gpu else sizer.on_cpu()
            launch = replace(launch, early=plan.early, listed=plan.listed)
            parameters, bits = tuple(nest.function.parameters), variant.size_class.index_bits
            launch = replace(launch, parameters=parameters, index_bits=bits)
            attributes = attributes_of(replace(launch, partial_symbols=tuple(sizer.partials)))
            with ir.InsertionPoint(nest.rows.op), nest.rows.op.location:
                op = ir.Operation.create("fuse.launch", attributes=attributes, regions=1)
            op.regions[0].blocks.append().append(nest.rows.op)


def _on_tensor_cores(nest: LoopNest, resident_blocks: int) -> Launch:
    kernel, rows = read_tiled_kernel(nest.function), nest.rows.shape
    if rows.threads * kernel.inner.threads < WARP or kernel.inner.vector < STAGED_LANES:
        message = (
            "tensor cores need warps and vectors; run fuse-distribute and fuse-vectorize first"
        )
        raise LocatedError(message, nest.rows.op.location)
    tile, state, matrices = MmaTile.of(rows, kernel.inner), 0, tiled_matrices(kernel)
    if matrices.prologue and not kernel.body[-1].gets:
        message = "a prologue's result must be in shared memory; run fuse-promote first"
        raise LocatedError(message, nest.rows.op.location)
    if tile.sweep_warps > 1 or rows.splits != 1:
        products = len({product.total for product in matrices.outer})
        state = tile.state_bytes(products, len(nest.sweeps[-1].accumulated) - products)
    ends = (
        memory.offset.evaluate(()) + tile.length * memory.pitch for memory in kernel.staged.values()
    )
    shared = max(
        kernel.inner.stages * tile.stage_bytes(max(ends, default=0)), tile.sweep_warps * state
    )
    shared += tile.first_stage
    for op in (op for op in nest.ops("fuse.alloc") if _memory(op).space is Space.SHARED):
        edit(op, Memory, offset=expr(shared))
        shared += kernel.extents[COLUMN].evaluate(()) * _memory(op).pitch
    scratch = tile.prologue_scratch(sum(len(each.operands) for each in matrices.prologue))
    batches, row_tiles, column_tiles = (rows.steps_along(n, kernel.extents[n]) for n in rows.axes)
    owners = batches * column_tiles * (row_tiles if rows.groups == 0 else rows.groups)
    return Launch(
        workspace_bytes=ZERO if rows.splits == 1 else owners * rows.splits * state,
        blocks=owners * rows.splits,
        threads=rows.threads * kernel.inner.threads,
        resident_blocks=resident_blocks,
        shared_bytes=expr(shared + scratch),
        scratch=(shared, scratch, 0) if scratch else (0, FIRST_STAGE, 0),
        counters=ZERO if rows.splits == 1 else owners,
    )


def _memory(op: ir.Operation) -> Memory:
    return read_fields(Memory, op.attributes, op.location)


def _words(values: list[ir.Value]) -> list[int]:
    return [ceil_div(size_of(element_type(value)), WORD) for value in values]


def _itemsize(slot: ir.Operation) -> int:
    put = next(use.owner for use in slot.result.uses if use.owner.operation.name == "fuse.put")
    return size_of(element_type(put.operands[0]))


class _Sizer:
    def __init__(self, nest: LoopNest) -> None:
        self.nest, self.rows, self.inner = nest, nest.rows.shape, nest.inner
        self.extents = nest.extents
        self.row_tiles = self.rows.tile_count(self.extents, ONE)
        self.audiences: set[Audience] = set()
        self.scans = nest.ops("fuse.scan")
        # The symbol that counts each reduction across rows, and whether it is by column.
        self.partials: dict[int, bool] = {}
        for op in nest.ops("fuse.partial"):
            (count,) = read_map(op.attributes["parts"])[0].of_kind(Kind.SYMBOL)
            axes = axes_of(self.extents)[: op.operands[0].type.rank]
            (offset,) = read_map(op.attributes["map"], [a.expr for a in (*axes, indirect(0))])
            self.partials[count.number] = bool(offset.of_kind(Kind.AXIS))

    def _slots(self, space: Space) -> list[ir.Operation]:
        return [op for op in self.nest.ops("fuse.alloc") if _memory(op).space is space]

    def _exchanges(self, *, marked: bool) -> Expr:
        """Give each combine over the grid an entry for each split of each tile of rows.

        Where blocks wait for each other, each word is `marked`: a flag beside it says it was sent.
        """
        rows, exchanges = self.rows, list[tuple[ir.Operation, type, list[ir.Value]]]()
        for sweep in self.nest.sweeps:
            for op, combine in sweep.combines():
                if combine.scope is Scope.GRID:
                    exchanges.append((op, Combine, sweep.accumulated))
                    self.audiences.add(combine.audience)
        for op in (scan for scan in self.scans if "chained" in scan.attributes):
            exchanges.append((op, ScanStart, list(op.results)))
            self.audiences.add(Audience.PREFIX)
        width, used = rows.threads * (rows.step_size(rows.axes[-1]) if rows.axes else 1), ZERO
        word = WORD * (2 if marked and self.audiences != {Audience.ONE} else 1)
        for op, kind, values in exchanges:
            edit(op, kind, offset=used)
            entry = sum(padded(width * words * word) for words in _words(values))
            used += self.row_tiles * rows.splits * entry
        return used

    def on_cpu(self) -> Launch:
        rows, used = self.rows, ZERO
        row = padded(product(self.extents[axis] for axis in self.inner.axes), CACHE_LINE)
        for op in self._slots(Space.CACHE):
            edit(op, Memory, offset=used)
            used += row * _itemsize(op)
        if rows.block:  # a product's sums come first, then its packed operands
            (depth,), (_, height, width) = self.inner.block, rows.block
            used = padded(height * width * WORD, CACHE_LINE)
            left = (depth + CACHE_LINE // WORD) * rows.register_tile[0] * STRIPS_PER_PACK
            stages = self.nest.ops("fuse.stage")  # the left operand's is missing if it is in place
            for op, size in zip(reversed(stages), (depth * width, left), strict=False):
                edit(op, Memory, offset=used)
                used += padded(size * WORD, CACHE_LINE)
        shared = padded(self._exchanges(marked=False), CACHE_LINE)
        counts = (rows.groups,) * len(self.partials)
        return Launch(workspace_bytes=shared, partial_counts=counts, thread_bytes=used)

    def on_gpu(self, resident_blocks: int) -> Launch:
        rows, inner, columns = self.rows, self.inner, any(self.partials.values())
        if columns and not inner.once and (rows.threads > 1 or inner.peeled):
            message = "these column partials must stay in registers; run fuse-promote first"
            raise LocatedError(message, self.nest.rows.op.location)
        states = [[value for scan in self.scans for value in scan.results]]
        states += [sweep.accumulated for sweep in self.nest.sweeps]
        state_bytes = WORD * max(bool(self.partials), *(sum(_words(state)) for state in states))
        sorts = any(_memory(op).sorted for op in self.nest.ops("fuse.alloc"))
        scratch = scratch_of(
            rows, inner, state_bytes, scans=bool(self.scans), columns=columns, sorts=sorts
        )
        workspace = self._exchanges(marked=True)
        groups = self.row_tiles if rows.groups == 0 else rows.groups
        blocks = groups * rows.splits
        of_columns = groups * min(rows.threads, inner.alignment_classes)
        loops = {axis: loop for loop in (rows, inner) for axis in loop.axes}
        steps = [loops[axis].steps_along(axis, self.extents[axis]) for axis in sorted(loops)]
        return Launch(
            divisors=(rows.splits, *steps),
            workspace_bytes=workspace,
            partial_counts=tuple(of_columns if own else blocks for own in self.partials.values()),
            blocks=blocks,
            threads=rows.threads * inner.threads,
            cluster=rows.splits.evaluate(()) if rows.cluster else 1,
            resident_blocks=resident_blocks,
            shared_bytes=self._shared_tiles(sum(scratch)),
            scratch=scratch,
            counters=self.row_tiles if Audience.ONE in self.audiences else ZERO,
            cooperative=Audience.ALL in self.audiences,
            clears_workspace=bool(self.audiences - {Audience.ONE}),
        )

    def _shared_tiles(self, start: int) -> Expr:
        """Place what follows the scratch in shared memory, and give the end."""
        rows, inner = self.rows, self.inner
        for op in self.nest.ops("fuse.stage"):
            edit(op, Memory, offset=ZERO + start)
            if "pitch" not in op.attributes:  # a scatter's private copy
                update = next(iter(op.result.uses)).owner
                (span,) = read_map(dict(self.nest.function.arguments)[update.operands[-1]][SIZE])
                return padded(span * size_of(element_type(op.result))) + start
            start += transpose_bytes(rows, inner, size_of(element_type(op.result)))
        elements = rows.vector * inner.vector * inner.unroll * rows.threads * inner.threads
        sizes = {op: elements * _itemsize(op) for op in self._slots(Space.SHARED)}
        offset, pitch = ZERO + start, sum(sizes.values())
        for op, size in sizes.items():
            edit(op, Memory, offset=offset, pitch=pitch)
            offset += size
        return ceil_div(inner.tile_count(self.extents, ONE), rows.splits) * pitch + start
