"""Vector accesses on the GPU: as wide as their alignment allows, up to 16 bytes."""

from collections.abc import Sequence

from mlirfuse.backends.nvidia import atomics, hardware
from mlirfuse.codegen.arguments import Arguments
from mlirfuse.codegen.evaluator import Evaluator
from mlirfuse.codegen.integers import Integers, is_exact_in_f32
from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.points import Point
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.codegen.vectors import concatenated, iota
from mlirfuse.dtypes import size_of
from mlirfuse.fragments import ROW
from mlirfuse.ir.builders.control import branch, when
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import Value, constant, select
from mlirfuse.ir.tiles.kernel import TiledKernel
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Index,
    Load,
    Node,
    Scalar,
    Store,
    Update,
    loads_chosen_by,
)
from mlirfuse.targets import GpuTarget
from mlirfuse.tiling import SMALL_STRIDES
from mlirfuse.units import WIDEST_ACCESS, WORD


def load_in_pieces(address: Value, dtype: str, lanes: int, alignment: int, *flags: str) -> Value:
    """`alignment` is in elements. Narrow elements come as words, so that they stay packed."""
    size = size_of(dtype)
    piece = min(WIDEST_ACCESS, min(alignment, lanes) * size)
    unit = "i32" if size < WORD <= piece else dtype
    starts = (advance(address, start, "i8") for start in range(0, lanes * size, piece))
    pieces = [load(start, unit, piece // size_of(unit), piece, *flags) for start in starts]
    return concatenated(pieces)


def store_in_pieces(value: Value, address: Value, alignment: int) -> None:
    piece = min(WIDEST_ACCESS, min(alignment, value.lanes) * size_of(value.dtype))
    value = value.bitcast("i32") if size_of(value.dtype) < WORD <= piece else value
    step = piece // size_of(value.dtype)
    for first in range(0, value.lanes, step):
        part = value if step == value.lanes else value.shuffle(range(first, first + step))
        store(part, advance(address, first, value.dtype), piece)


class GpuEvaluator(Evaluator):
    """`block` is the number of this one among those that share the `arguments`."""

    def __init__(
        self,
        kernel: TiledKernel,
        arguments: Arguments,
        math: MathLibrary,
        target: GpuTarget,
        block: Value,
    ) -> None:
        super().__init__(kernel, arguments, math, f"i{kernel.launch.index_bits}")
        self.target, self.block, self.integers = target, block, Integers(kernel, self.ops)

    def _compute(self, point: Point, node: Node) -> Value:
        if not isinstance(node, Scalar):
            return super()._compute(point, node)
        if (value := self._chosen_load(point, node)) is not None:
            return value
        if (value := self._counted_in_floats(point, node)) is not None:
            return value
        if node.name != CHECKED_INDEX:
            return super()._compute(point, node)
        operands = [point[operand] for operand in node.operands]
        if self.integers.is_in_bounds(node):
            return operands[0]
        return self._checked(point, *self.integers.narrowed(node.operands, operands)).to("i64")

    def apply(self, node: Scalar, operands: Sequence[Value]) -> Value:
        if (node.name, node.dtype) == ("math.tanh", "f32") and node.approximate:
            return hardware.approximate("tanh", *operands)
        return self.integers.apply(node, operands)

    def _counted_in_floats(self, point: Point, node: Scalar) -> Value | None:
        """A position as an f32. One conversion serves all lanes."""
        index = node.operands[0]
        is_position = (node.name, node.dtype) == ("arith.sitofp", "f32") and type(index) is Index
        if not is_position or point.axis is None or not is_exact_in_f32(index.exprs[0]):
            return None
        step = index.exprs[0].stride(self.kernel.axes[point.axis])
        if step not in (1, -1) or point.mask is not None:
            return None
        first, lanes = self.position(index.exprs[0], point).to("f32"), iota(point.lanes, "i32")
        return first + (lanes if step == 1 else -lanes).to("f32")

    def _chosen_load(self, point: Point, node: Scalar) -> Value | None:
        """A choice among loads is one load from the chosen address, which needs fewer registers."""
        loads = loads_chosen_by(node)
        if not loads or (found := self._chosen_address(point, node)) is None:
            return None
        (address, condition), dtype = found, stored_type(node.dtype)
        lanes = point.lanes if self.varies(point, node) else 1

        def read() -> list[Value]:
            return [self._read(loads, address, lanes).bitcast(dtype)]

        (value,) = branch(condition, read, lambda: [constant(0, dtype, lanes)])
        return from_stored(value, node.dtype)

    def _chosen_address(self, point: Point, node: Node) -> tuple[Value, Value] | None:
        """Of a load or a choice among loads, and whether to read it. None if lanes may differ."""
        if isinstance(node, Load):
            is_run = point.axis is None or self.runs_along(node, point.axis)
            if node.operands or point.mask is not None or (self.varies(point, node) and not is_run):
                return None
            condition, guard = self._guards(point, node, ())
            condition = constant(1, "i1") if condition is None else condition
            return (self.address_at(node, point), condition) if guard is None else None
        test, *choices = node.operands
        are_alike = len({self.varies(point, choice) for choice in choices}) == 1
        if self.varies(point, test) or not are_alike:
            return None
        first, second = (self._chosen_address(point, choice) for choice in choices)
        if first is None or second is None:
            return None
        holds = self.value(point, test)
        return select(holds, first[0], second[0]), select(holds, first[1], second[1])

    def _packed(self, node: Load, offset: Value, lanes: int) -> Value:
        return self._read([node], self.address(node, offset), lanes)

    def _read(self, loads: Sequence[Load], address: Value, lanes: int) -> Value:
        """What any one of the loads has at that address."""
        dtype, alignment = loads[0].dtype, min(self.kernel.form_of(n).alignment for n in loads)
        is_widest = min(alignment, lanes) == lanes == WIDEST_ACCESS // size_of(dtype)
        # A guarded load may be dead, as part of a choice, and LLVM drops only plain loads.
        is_live = len(loads) > 1 or not loads[0].guards
        if is_widest and is_live and all(map(self._is_streamed_weight, loads)):
            return hardware.load_with_neighbours(address)
        flags = set.intersection(*(set(self.load_flags(node)) for node in loads))
        return load_in_pieces(address, stored_type(dtype), lanes, alignment, *flags)

    def _is_streamed_weight(self, node: Load) -> bool:
        """A warp on tensor cores reads only 64 bytes of a row at a time."""
        kernel = self.kernel
        is_thin = bool(kernel.rows.register_tile) and not kernel.nested
        is_of_rows = is_thin and kernel.axes[ROW] in kernel.axes_of[node]
        return is_of_rows and node.buffer not in kernel.overwritten

    def load_run(self, node: Load, offset: Value, lanes: int) -> Value:
        return self._packed(node, offset, lanes).bitcast(stored_type(node.dtype))

    def lies_in_buffer(self, node: Load, offset: Value, lanes: int) -> Value:
        """A vector at a row's edge may take its neighbours along, if it stays in the buffer."""
        return (offset >= 0) & (offset + lanes <= self.size(node.buffer.size))

    def load_vector(self, point: Point, node: Load, offset: Value, guard: Value | None) -> Value:
        def by_lane() -> Value:
            return self.load_lanes(point, node, offset + iota(point.lanes, offset.dtype), guard)

        is_unaligned = self.kernel.form_of(node).alignment == 1
        if guard is not None or (point.mask is not None and is_unaligned):
            return by_lane()
        if point.mask is None:
            return self.load_run(node, offset, point.lanes)
        packed: list[Value] = []

        def whole() -> list[Value]:
            packed.append(self._packed(node, offset, point.lanes))
            return packed

        inside = self.lies_in_buffer(node, offset, point.lanes)
        (value,) = branch(inside, whole, lambda: [by_lane().bitcast(packed[0].dtype)])
        return value.bitcast(stored_type(node.dtype))

    def load_lanes(self, point: Point, node: Load, offsets: Value, guard: Value | None) -> Value:
        """At a small stride, whole vectors are loaded, and most of their lanes dropped."""
        step = None if point.axis is None else node.offset.stride(self.kernel.axes[point.axis])
        stride, alignment = (step.constant or 0) if step else 0, self.kernel.form_of(node).alignment
        is_whole = guard is None and point.mask is None
        if not is_whole or stride not in SMALL_STRIDES or alignment < stride:
            return super().load_lanes(point, node, offsets, guard)
        start = sum(factor for monomial, factor in node.offset.terms if not monomial) % stride
        run = self.load_run(node, offsets[0] - start, point.lanes * stride)
        return run.shuffle(range(start, run.lanes, stride))

    def load_flags(self, node: Load) -> tuple[str, ...]:
        """An invariant load could move above the wait for the kernel that writes its buffer."""
        return () if self.kernel.launch.early else super().load_flags(node)

    def store_vector(
        self, point: Point, node: Store, offset: Value, value: Value, guard: Value | None
    ) -> None:
        def by_lane() -> None:
            self.store_lanes(point, node, offset + iota(point.lanes, offset.dtype), value, guard)

        if guard is not None:
            by_lane()
            return
        with when(point.whole):
            store_in_pieces(value, self.address(node, offset), self.kernel.form_of(node).alignment)
        if point.whole is not None:
            with when(~point.whole):
                by_lane()

    def in_private_copy(self, node: Update, offset: Value) -> Value:
        start = hardware.shared_memory(self.kernel.staged[node].offset.evaluate(()))
        return advance(start, offset, node.dtype)

    def fold(self, node: Update, address: Value, value: Value) -> None:
        def combined(old: Value, new: Value) -> Value:
            return self.ops.combine(node.combiner, [old], [new])[0]

        atomics.fold(address, value, node.combiner.single_op, combined)

    def accumulate(self, node: Update, offset: Value, value: Value, mask: Value | None) -> None:
        address = self.in_private_copy if node in self.kernel.staged else self.address
        lanes = min(value.lanes, self.kernel.form_of(node).alignment, self.target.atomic_lanes)
        adds_floats = (node.dtype, node.combiner.single_op) == ("f32", "arith.addf")
        if lanes > 1 and adds_floats and mask is None and node not in self.kernel.staged:
            for first in range(0, value.lanes, lanes):
                piece = value.shuffle(range(first, first + lanes))
                hardware.atomic_add_vector(address(node, offset + first), piece)
            return
        for lane in range(value.lanes):
            with when(None if mask is None else mask[lane]):
                self.fold(node, address(node, offset + lane), value[lane])

    def report_bad_index(self) -> None:
        hardware.assertion_failed("index out of bounds")
