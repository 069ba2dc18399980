"""Vector accesses on the CPU: unaligned, with masks at the edges."""

import functools
from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirfuse.backends.cpu.math import CpuMath
from mlirfuse.backends.cpu.shuffles import load_shuffled, load_window, patterns_of
from mlirfuse.backends.cpu.threads import Worker
from mlirfuse.codegen.arguments import Arguments, argument_types
from mlirfuse.codegen.evaluator import Evaluator
from mlirfuse.codegen.integers import Integers
from mlirfuse.codegen.points import Point, both
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.codegen.shifts import computed_index, first_of_run, is_piecewise_linear
from mlirfuse.codegen.vectors import any_lane, concatenated, iota, least_lane
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import branch, when
from mlirfuse.ir.builders.memory import address_of, advance, load, masked_load, masked_store, store
from mlirfuse.ir.builders.values import Value, build, constant, number_attribute, select, smaller
from mlirfuse.ir.tiles.kernel import TiledKernel
from mlirfuse.ir.views.nodes import (
    Load,
    Node,
    Scalar,
    Store,
    Update,
    in_order,
)
from mlirfuse.sizes import Expr, indirect
from mlirfuse.targets import CpuTarget
from mlirfuse.tiling import SMALL_STRIDES
from mlirfuse.units import CACHE_LINE, WORD

_SEQUENTIALLY_CONSISTENT = 7  # of LLVM's atomic orderings
# In 64 bits, AVX2 converts lane by lane and takes several instructions for the others.
_SLOW_WHEN_WIDE = "arith.sitofp", "math.absi", "arith.cmpi"


def _opaque_true() -> Value:
    """It passes through empty assembly, which LLVM cannot see into."""
    text = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=r,0")}
    return build("llvm.inline_asm", "i32", 1, [constant(1, "i32")], **text).ne(0)


def _piece(vector: Value, first: int, lanes: int) -> Value:
    return vector[first] if lanes == 1 else vector.shuffle(range(first, first + lanes))


def _by_guard(
    guard: Value, dtype: str, whole: Callable[[], Value], partly: Callable[[], Value]
) -> Value:
    """A load in which all lanes are on, or some, or none."""
    nothing = constant(0, dtype, guard.lanes)

    def at_edge() -> list[Value]:
        return branch(any_lane(guard), lambda: [partly()], lambda: [nothing])

    return branch(any_lane(~guard), at_edge, lambda: [whole()])[0]


class CpuEvaluator(Evaluator):
    def __init__(
        self, kernel: TiledKernel, worker: Worker, target: CpuTarget, module: ir.Module
    ) -> None:
        saturates, sleef = bool(target.saturate_e4m3), bool(target.sleef)
        math = CpuMath(module.body, target.features, saturate_e4m3=saturates, sleef=sleef)
        arguments = Arguments(kernel, worker.arguments(argument_types(kernel, "i64")))
        super().__init__(kernel, arguments, math, "i64")
        self.target, self.worker, self.math = target, worker, math
        self._opaque_true = _opaque_true() if "avx512f" in target.features else None
        self.integers = Integers(kernel, self.ops)

    def apply(self, node: Scalar, operands: Sequence[Value]) -> Value:
        return (self.integers if node.name in _SLOW_WHEN_WIDE else self.ops).apply(node, operands)

    def in_cache(self, offset: Expr) -> Value:
        """An address in this thread's own part of the workspace."""
        launch = self.kernel.launch
        own = self.worker.thread * self.size(launch.thread_bytes)
        return advance(self.in_workspace(launch.workspace_bytes + offset), own, "i8")

    def load_vector(self, point: Point, node: Load, offset: Value, guard: Value | None) -> Value:
        mask = both(point.mask, guard)
        if mask is None:
            return self.load_run(node, offset, point.lanes)
        dtype = stored_type(node.dtype)
        masked = functools.partial(masked_load, self.address(node, offset), dtype, mask)
        if guard is None or size_of(dtype) >= WORD or "avx512bw" in self.target.features:
            return masked()
        # Lanes this narrow are masked by a branch each.
        whole = functools.partial(self.load_run, node, offset, point.lanes)
        return _by_guard(mask, dtype, whole, masked)

    def load_run(self, node: Load, offset: Value, lanes: int) -> Value:
        return load(self.address(node, offset), stored_type(node.dtype), lanes)

    def _load_beside(self, node: Load, offset: Value, distance: Expr, lanes: int) -> Value:
        return self.load_run(node, offset + self.size(distance), lanes)

    def value(self, point: Point, root: Node) -> Value:
        """Shifted loads come first, so that only the edges work out an index for each lane."""
        for node in in_order([root], point) if point.mask is None else ():
            index = computed_index(self, point, node, steps=(1, *SMALL_STRIDES))
            if index and isinstance(node, Load) and is_piecewise_linear(self, point, index):
                point.values[node] = self._load_shifted(point, node, index)
        return super().value(point, root)

    def _load_shifted(self, point: Point, node: Load, index: Node) -> Value:
        first, is_run = first_of_run(self, point, index)
        indices = [first if n is index else self.value(point, n) for n in node.operands]
        offset, at_edge = self.position(node.offset, point, indices), super().value
        step = node.offset.stride(indirect(node.operands.index(index)))
        assert step is not None
        load_at = functools.partial(self._load_beside, node, offset)

        def run() -> list[Value]:
            window = {lane: step * lane for lane in range(point.lanes)}
            return [from_stored(load_window(window, point.lanes, load_at), node.dtype)]

        return branch(is_run, run, lambda: [at_edge(point.inside(), node)])[0]

    def load_lanes(self, point: Point, node: Load, offsets: Value, guard: Value | None) -> Value:
        if point.axis is None or point.mask is not None or node.operands:
            return self._load_permuted(point, node, offsets, guard)
        patterns = patterns_of(node.offset, self.kernel.axes[point.axis], point.lanes)
        by_lane = functools.partial(super().load_lanes, point, node, offsets, guard)
        if patterns is None:
            return by_lane()
        load_at = functools.partial(self._load_beside, node, self.position(node.offset, point))
        shuffled = functools.partial(load_shuffled, patterns, point.indices[point.axis], load_at)
        dtype = stored_type(node.dtype)
        return shuffled() if guard is None else _by_guard(guard, dtype, shuffled, by_lane)

    def _load_permuted(
        self, point: Point, node: Load, offsets: Value, guard: Value | None
    ) -> Value:
        """Indices that are clamped, reflected or repeated mostly lie within one register."""
        by_lane, index = super().load_lanes, computed_index(self, point, node)
        if index is None or not self.math.table_size:
            return by_lane(point, node, offsets, guard)
        indices = point[index].to(self.narrow_type).splat(point.lanes)
        at_zero = [self.index(0) if n is index else point[n] for n in node.operands]
        row, size = self.position(node.offset, point, at_zero), self.size(node.buffer.size)
        if point.mask is not None:
            indices = select(point.mask, indices, indices[0])
        width = min(point.lanes, self.math.permuted_lanes(stored_type(node.dtype)))
        pieces = [indices.shuffle(range(i, i + width)) for i in range(0, point.lanes, width)]
        lows = [least_lane(piece) for piece in pieces]
        picks = [piece - low for piece, low in zip(pieces, lows, strict=True)]
        misses = any_lane(concatenated(picks).compare("uge", width)) | (size < width)

        def permuted(low: Value, own: Value) -> Value:
            """At the buffer's end, the register starts earlier."""
            start = smaller(first := row + low.to("i64"), size - width)
            run = self.load_run(node, start, width)
            return self.math.permuted(run, own + (first - start).to(own.dtype))

        def by_vector() -> list[Value]:
            return [concatenated(list(map(permuted, lows, picks)))]

        return branch(misses, lambda: [by_lane(point, node, offsets, None)], by_vector)[0]

    def store_vector(
        self, point: Point, node: Store, offset: Value, value: Value, guard: Value | None
    ) -> None:
        mask, address = both(point.mask, guard), self.address(node, offset)
        if mask is not None:
            is_tail = guard is None and self.runs_along(node, point.axis or 0)
            (self.store_tail if is_tail else self.store_masked)(value, address, mask)
        elif self.streams(node):
            width = min(CACHE_LINE, value.lanes * size_of(value.dtype))
            aligned = (address_of(address) & (width - 1)).eq(0)
            with when(aligned):
                store(value, address, width, "nontemporal")
            with when(~aligned):  # volatile, or LLVM merges the two and drops the hint
                store(value, address, 0, "volatile_")
        else:
            store(value, address)

    def accumulate(self, node: Update, offset: Value, value: Value, mask: Value | None) -> None:
        """No other thread touches these elements."""
        address, dtype = self.address(node, offset), node.dtype
        old = (
            load(address, dtype, value.lanes) if mask is None else masked_load(address, dtype, mask)
        )
        (new,) = self.ops.combine(node.combiner, [old], [value])
        if mask is None:
            store(new, address)
        else:
            self.store_masked(new, address, mask)

    def store_tail(self, value: Value, address: Value, mask: Value) -> None:
        """Of the first lanes, in plain pieces: AMD's masked store of AVX2 takes tens of cycles."""
        if self._opaque_true is not None or value.lanes & value.lanes - 1:
            self.store_masked(value, address, mask)
            return
        while half := value.lanes // 2:
            is_full = mask[half - 1]
            with when(is_full):
                store(_piece(value, 0, half), address)
            address = select(is_full, advance(address, half, value.dtype), address)
            value, mask = (
                select(is_full, _piece(each, half, half), _piece(each, 0, half))
                for each in (value, mask)
            )
        with when(mask):
            store(value, address)

    def store_masked(self, value: Value, address: Value, mask: Value) -> None:
        """With AVX-512, LLVM 22.1 folds a truncation into the store. If it then sees that a single
        lane is on, it writes that lane in the wider type. So the mask is hidden from it.
        """
        hidden = mask if self._opaque_true is None else mask & self._opaque_true
        masked_store(value, address, hidden)

    def streams(self, node: Store) -> bool:
        """Whether the store goes past the caches. What was just read is in them anyway."""
        is_fresh = node in self.kernel.streams and node.buffer not in self.kernel.overwritten
        return is_fresh and self.kernel.form_of(node).streaming

    def finish_stores(self) -> None:
        """Streaming stores are not ordered with the others, so the caller might not see them."""
        if any(form.streaming for form in self.kernel.forms.values()):
            ordering = number_attribute(_SEQUENTIALLY_CONSISTENT, "i64")
            ir.Operation.create("llvm.fence", attributes={"ordering": ordering})

    def report_bad_index(self) -> None:
        store(constant(1, "i64"), self.worker.status)

    def vector_at(self, scope: Point, axis: int, first: Value, stop: Value | None = None) -> Point:
        """The vector that starts at `first`. With `stop`, the lanes from there on are masked."""
        point = scope.inside({axis: first})
        point.axis, point.lanes = axis, self.kernel.fastest.vector
        if stop is not None and point.lanes > 1:
            point.mask = iota(point.lanes, "i32") < (stop - first).to("i32")
        return point
