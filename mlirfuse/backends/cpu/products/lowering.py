"""Lowers the loops of a product. Each thread takes whole blocks of it, and needs no other thread.

for each of the thread's blocks, and each block of the depth:
    pack the right operand into panels, which stay in the core's own cache
    for each few strips of rows: pack them, unless they are read in place
        for each strip and each panel: the microkernel, and after the last block, the epilogue
"""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.products.epilogue import Epilogue, epilogue_of
from mlirfuse.backends.cpu.products.microkernel import Microkernel, Strip
from mlirfuse.backends.cpu.products.packing import Block, copy_lines, gather_lines, transpose_lines
from mlirfuse.backends.cpu.threads import Worker
from mlirfuse.codegen.points import Point
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, prefetch
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.tiles.kernel import TiledKernel
from mlirfuse.ir.views.contraction import operands_of
from mlirfuse.ir.views.nodes import Load
from mlirfuse.sizes import ZERO
from mlirfuse.targets import CpuTarget
from mlirfuse.tiling import STRIPS_PER_PACK, Packing
from mlirfuse.units import CACHE_LINE

_BATCH, _ROW, _COLUMN, _DEPTH = range(4)
# A packed line of the left operand runs along the depth, and one of the right along the columns.
_PACK_LEFT = {Packing.ALONG_DEPTH: copy_lines, Packing.ALONG_WIDTH: transpose_lines}
_PACK_RIGHT = {Packing.ALONG_WIDTH: copy_lines, Packing.ALONG_DEPTH: transpose_lines}


@dataclass(frozen=True)
class _Span:
    start: Value
    length: Value

    def piece(self, offset: Value, longest: Value | int) -> "_Span":
        return _Span(self.start + offset, smaller(self.length - offset, longest))


def lower_product(
    kernel: TiledKernel, worker: Worker, target: CpuTarget, module: ir.Module
) -> None:
    _Product(kernel, CpuEvaluator(epilogue_of(kernel), worker, target, module)).lower()


class _Product:
    def __init__(self, kernel: TiledKernel, evaluator: CpuEvaluator) -> None:
        self.kernel, self.evaluator, size = kernel, evaluator, evaluator.size
        self.left, self.right = operands_of(kernel)
        rows, vectors = kernel.rows.register_tile
        self.tile = Microkernel(rows, vectors, kernel.rows.vector, evaluator.ops.math.fma)
        self.epilogue = Epilogue(evaluator, self.tile, kernel.extents[_COLUMN])
        self.whole = [_Span(evaluator.index(0), size(extent)) for extent in kernel.extents]
        self.blocks = [size(extent) for extent in (*kernel.rows.block, *kernel.inner.block)]
        self.sums = evaluator.in_cache(ZERO)
        self.packed = {node: evaluator.in_cache(m.offset) for node, m in kernel.staged.items()}
        self.is_prepacked = kernel.staged[self.right].packing is Packing.IN_PLACE

    def lower(self) -> None:
        kernel, whole, blocks = self.kernel, self.whole, self.blocks
        counts = (kernel.rows.steps_along(axis, kernel.extents[axis]) for axis in kernel.rows.axes)
        batches, down, across = map(self.evaluator.size, counts)
        with self.evaluator.worker.share_of(batches * down * across) as block:
            batch = block // (down * across)
            rows = whole[_ROW].piece(block // across % down * blocks[_ROW], blocks[_ROW])
            columns = whole[_COLUMN].piece(block % across * blocks[_COLUMN], blocks[_COLUMN])
            with loop(0, whole[_DEPTH].length, blocks[_DEPTH]) as start:
                depth = whole[_DEPTH].piece(start, blocks[_DEPTH])
                right = self._pack_right(batch, columns, depth)
                self._multiply_block(batch, right, rows, columns, depth)

    def _block(self, load: Load, batch: Value, spans: dict[int, _Span]) -> Block:
        """`spans` has the axis of its lines first."""
        corner = Point({_BATCH: batch} | {axis: span.start for axis, span in spans.items()})
        first = self.evaluator.address_at(load, corner)
        strides = (load.offset.stride(self.kernel.axes[axis]) or ZERO for axis in spans)
        lines, length = (span.length for span in spans.values())
        return Block(first, load.dtype, lines, length, *map(self.evaluator.size, strides))

    def _pack_right(self, batch: Value, columns: _Span, depth: _Span) -> Value:
        """Gives the first panel. It is as wide as a tile, with a line for each step of depth."""
        width = self.tile.columns
        block = self._block(self.right, batch, {_DEPTH: depth, _COLUMN: columns})
        if self.is_prepacked:
            return block.first

        def place(line: Value, column: Value) -> Value:
            offset = (column // width * self.blocks[_DEPTH] + line) * width + column % width
            return advance(self.packed[self.right], offset, "f32")

        pack = _PACK_RIGHT.get(self.kernel.staged[self.right].packing, gather_lines)
        pack(block, place, self.tile.lanes)
        return self.packed[self.right]

    def _pack_left(self, batch: Value, rows: _Span, depth: _Span) -> tuple[Value, Value]:
        """The first row, and the step to the next. A row is contiguous along the depth."""
        block = self._block(self.left, batch, {_ROW: rows, _DEPTH: depth})
        if self.left not in self.packed:
            return block.first, block.line_stride
        # The spare vector keeps rows whose length is a power of two out of each other's cache sets.
        pitch = self.blocks[_DEPTH] + self.tile.lanes

        def place(row: Value, step: Value) -> Value:
            return advance(self.packed[self.left], row * pitch + step, "f32")

        pack = _PACK_LEFT.get(self.kernel.staged[self.left].packing, gather_lines)
        pack(block, place, self.tile.lanes)
        return self.packed[self.left], pitch

    def _multiply_block(
        self, batch: Value, right: Value, rows: _Span, columns: _Span, depth: _Span
    ) -> None:
        height, width = self.tile.rows, self.tile.columns
        panels = (columns.length + (width - 1)) // width
        with loop(0, rows.length, height * STRIPS_PER_PACK) as pack_offset:
            packed = rows.piece(pack_offset, height * STRIPS_PER_PACK)
            first, row_step = self._pack_left(batch, packed, depth)
            with loop(0, packed.length, height) as offset:
                # Rows past the edge repeat the last one, and are never stored.
                numbers = [smaller(offset + n, packed.length - 1) for n in range(height)]
                strip = [advance(first, n * row_step, "f32") for n in numbers]
                if self.is_prepacked:
                    self._prefetch_next(right, depth, pack_offset + offset, rows.length)
                with loop(0, panels) as panel:
                    number = (pack_offset + offset) // height * panels + panel
                    spans = packed.piece(offset, height), columns.piece(panel * width, width), depth
                    lines = advance(right, panel * self.blocks[_DEPTH] * width, "f32")
                    self._multiply_tile(batch, number, strip, lines, spans)

    def _prefetch_next(self, right: Value, depth: _Span, row: Value, rows: Value) -> None:
        """Each strip asks memory for its share of the lines that follow this block's."""
        size, line = depth.length * self.tile.columns, CACHE_LINE // size_of("f32")
        start, stop = (size + size * smaller(n, rows) // rows for n in (row, row + self.tile.rows))
        with loop(start, stop, line) as offset:
            prefetch(advance(right, offset, "f32"))

    def _multiply_tile(
        self, batch: Value, number: Value, strip: Strip, right: Value, spans: tuple[_Span, ...]
    ) -> None:
        tile, (rows, columns, depth) = self.tile, spans
        whole_depth, block_depth = self.whole[_DEPTH].length, self.blocks[_DEPTH]
        # With one block of depth, no sums are kept between blocks, so all tiles share a place.
        place = select(whole_depth > block_depth, number, 0)
        sums = advance(self.sums, place * (tile.rows * tile.columns), "f32")
        is_last, corner = (depth.start + depth.length).eq(whole_depth), (rows.start, columns.start)
        with when(is_last):
            self.epilogue.prefetch_results(batch, corner)
        tile.run(strip, right, depth.length, columns.length, sums, depth.start.eq(0))
        with when(is_last):
            self.epilogue.run(sums, batch, corner, rows.length, columns.length)
