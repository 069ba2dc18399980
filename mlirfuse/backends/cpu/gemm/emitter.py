"""Emits the matmul's loop nest. Each thread takes whole blocks of the product, and needs no other.

    for each of the thread's blocks, and each block of the depth:
        pack the right operand into panels, which stay in the core's own cache
        for each few strips of rows: pack them, unless they are read in place
            for each strip and each panel: the microkernel, and after the last block, the epilogue

The slots are: the `Blocking`, the workspace, the symbols, the parameters, the buffers.
"""

import itertools
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.backends.cpu.gemm.epilogue import TileEpilogue
from mlirfuse.backends.cpu.gemm.microkernel import Microkernel, Strip
from mlirfuse.backends.cpu.gemm.packing import Block, copy_lines, gather_lines, transpose_lines
from mlirfuse.backends.cpu.segments import share
from mlirfuse.backends.cpu.threads import Worker, parallel_function
from mlirfuse.codegen.evaluator import Arguments
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.views.contraction import Contraction, Matrix
from mlirfuse.schedule.products.cpu import Blocking, Packing
from mlirfuse.targets import CpuTarget

_PACK_LEFT = {
    Packing.ALONG_DEPTH: copy_lines,
    Packing.ALONG_WIDTH: transpose_lines,
    Packing.GATHER: gather_lines,
}
_PACK_RIGHT = {
    Packing.ALONG_WIDTH: copy_lines,
    Packing.ALONG_DEPTH: transpose_lines,
    Packing.GATHER: gather_lines,
}


@dataclass(frozen=True)
class _Span:
    start: Value
    length: Value

    def piece(self, offset: Value, longest: Value | int) -> "_Span":
        return _Span(self.start + offset, smaller(self.length - offset, longest))


def emit_gemm(module: ir.Module, name: str, contraction: Contraction, target: CpuTarget) -> None:
    with parallel_function(module, name) as worker:
        _Emitter(module, worker, contraction, target).emit()


class _Emitter:
    def __init__(
        self, module: ir.Module, worker: Worker, contraction: Contraction, target: CpuTarget
    ) -> None:
        self.worker, self.contraction, self.plan = worker, contraction, contraction.plan
        kernel, numbers = contraction.kernel, itertools.count()
        self.blocking = {name: worker.slot(next(numbers), "i64") for name in Blocking._fields}
        own_part = worker.thread * self.blocking["workspace"]
        self.packed_right = advance(worker.slot(next(numbers), "ptr"), own_part, "f32")
        self.packed_left = advance(self.packed_right, self.blocking["left_start"], "f32")
        self.sums = advance(self.packed_right, self.blocking["sums_start"], "f32")
        self.depth_block = self.blocking["depth_block"]
        self.arguments = Arguments(
            symbols=[worker.slot(next(numbers), "i64") for _ in kernel.symbols],
            parameters=[worker.slot(next(numbers), dtype) for dtype in kernel.parameters],
            pointers={buffer: worker.slot(next(numbers), "ptr") for buffer in kernel.buffers},
        )
        self.epilogue = TileEpilogue(contraction, self.arguments, target, module, worker.status)
        self.microkernel = Microkernel(self.plan, "fma" in target.features)
        self.size = self.epilogue.evaluator.size
        self.batches, self.rows, self.columns, self.depth = (
            self.size(axis.bound) for axis in kernel.axes
        )

    def emit(self) -> None:
        down, across = self.blocking["row_blocks"], self.blocking["column_blocks"]
        mine = share(self.batches * down * across, self.worker.thread, self.worker.threads)
        with loop(*mine) as block:
            batch = block // (down * across)
            rows = _whole_tiles(self.rows, self.plan.rows, block // across % down, down)
            columns = _whole_tiles(self.columns, self.plan.columns, block % across, across)
            with loop(0, self.depth, self.depth_block) as start:
                depth = _Span(start, smaller(self.depth - start, self.depth_block))
                self._pack_right(batch, columns, depth)
                self._multiply_block(batch, rows, columns, depth)

    def _block(
        self, matrix: Matrix, batch: Value, width: _Span, depth: _Span, *, lines_are_depth: bool
    ) -> Block:
        by_batch, by_width, by_depth = map(self.size, matrix.strides)
        offset = batch * by_batch + width.start * by_width + depth.start * by_depth
        dtype, pointer = matrix.buffer.dtype, self.arguments.pointers[matrix.buffer]
        first = advance(pointer, self.size(matrix.start) + offset, dtype)
        if lines_are_depth:
            return Block(first, dtype, depth.length, by_depth, width.length, by_width)
        return Block(first, dtype, width.length, by_width, depth.length, by_depth)

    def _pack_right(self, batch: Value, columns: _Span, depth: _Span) -> None:
        """A panel is as wide as a tile, and holds one line for each step along the depth."""
        width = self.plan.columns

        def place(line: Value, column: Value) -> Value:
            offset = (column // width * self.depth_block + line) * width + column % width
            return advance(self.packed_right, offset, "f32")

        block = self._block(self.contraction.right, batch, columns, depth, lines_are_depth=True)
        _PACK_RIGHT[self.plan.right](block, place, self.plan.lanes)

    def _pack_left(self, batch: Value, rows: _Span, depth: _Span) -> tuple[Value, Value]:
        """The first row, and the step to the next. A row is contiguous along the depth."""
        block = self._block(self.contraction.left, batch, rows, depth, lines_are_depth=False)
        if self.plan.left is Packing.IN_PLACE:
            return block.first, block.line_stride
        # The spare vector keeps rows whose length is a power of two out of each other's cache sets.
        pitch = self.depth_block + self.plan.lanes

        def place(row: Value, step: Value) -> Value:
            return advance(self.packed_left, row * pitch + step, "f32")

        _PACK_LEFT[self.plan.left](block, place, self.plan.lanes)
        return self.packed_left, pitch

    def _multiply_block(self, batch: Value, rows: _Span, columns: _Span, depth: _Span) -> None:
        plan = self.plan
        panels = (columns.length + (plan.columns - 1)) // plan.columns
        with loop(0, rows.length, plan.packed_rows) as pack_offset:
            packed = rows.piece(pack_offset, plan.packed_rows)
            first, row_step = self._pack_left(batch, packed, depth)
            with loop(0, packed.length, plan.rows) as offset:
                # Rows past the edge repeat the last one, and are never stored.
                numbers = [smaller(offset + n, packed.length - 1) for n in range(plan.rows)]
                strip = [advance(first, n * row_step, "f32") for n in numbers]
                with loop(0, panels) as panel:
                    tile = (pack_offset + offset) // plan.rows * panels + panel
                    own_columns = columns.piece(panel * plan.columns, plan.columns)
                    spans = packed.piece(offset, plan.rows), own_columns, depth
                    self._multiply_tile(batch, tile, strip, panel, spans)

    def _multiply_tile(
        self, batch: Value, tile: Value, strip: Strip, panel: Value, spans: tuple[_Span, ...]
    ) -> None:
        plan, (rows, columns, depth) = self.plan, spans
        # With one block of depth no sums wait, so all tiles take turns in one place.
        slot = select(self.depth > self.depth_block, tile, 0)
        sums = advance(self.sums, slot * (plan.rows * plan.columns), "f32")
        right = advance(self.packed_right, panel * self.depth_block * plan.columns, "f32")
        is_last, corner = (depth.start + depth.length).eq(self.depth), (rows.start, columns.start)
        with when(is_last):
            self.epilogue.prefetch_results(batch, corner)
        self.microkernel.run(strip, right, depth.length, columns.length, sums, depth.start.eq(0))
        with when(is_last):
            self.epilogue.run(sums, batch, corner, rows.length, columns.length)


def _whole_tiles(extent: Value, tile: int, number: Value, among: Value) -> _Span:
    """Share `number` of an axis, cut between tiles."""
    first, stop = share((extent + (tile - 1)) // tile, number, among)
    return _Span(first * tile, smaller(stop * tile, extent) - first * tile)
