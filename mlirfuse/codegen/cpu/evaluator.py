"""Vector accesses on the CPU: unaligned, with masks at the edges."""

from torch_mlir import ir

from mlirfuse.codegen.cpu.math import CpuMath
from mlirfuse.codegen.evaluator import Arguments, Evaluator
from mlirfuse.codegen.points import Point, both
from mlirfuse.codegen.scalars import stored_type
from mlirfuse.codegen.vectors import iota
from mlirfuse.ir.kernel import Kernel
from mlirfuse.ir.memory import load, masked_load, masked_store, store
from mlirfuse.ir.nodes import Load, Store
from mlirfuse.ir.values import Value, constant
from mlirfuse.schedule.choices import Variant
from mlirfuse.targets import CpuTarget


class CpuEvaluator(Evaluator):
    """`status` is the word that a bad index sets."""

    def __init__(
        self,
        kernel: Kernel,
        variant: Variant,
        arguments: Arguments,
        target: CpuTarget,
        module: ir.Module,
        status: Value,
    ) -> None:
        math = CpuMath(module.body, target.features, saturate_e4m3=bool(target.saturate_e4m3))
        super().__init__(kernel, variant, arguments, math, "i64")
        self.target, self.status = target, status

    def load_vector(self, point: Point, node: Load, offset: Value, guard: Value | None) -> Value:
        mask = both(point.mask, guard)
        if mask is None:
            return self.load_run(node, offset, point.lanes)
        return masked_load(self.address(node, offset), stored_type(node.dtype), mask)

    def load_run(self, node: Load, offset: Value, lanes: int) -> Value:
        return load(self.address(node, offset), stored_type(node.dtype), lanes)

    def store_vector(
        self, point: Point, node: Store, offset: Value, value: Value, guard: Value | None
    ) -> None:
        mask = both(point.mask, guard)
        if mask is None:
            store(value, self.address(node, offset))
        else:
            masked_store(value, self.address(node, offset), mask)

    def report_bad_index(self) -> None:
        store(constant(1, "i64"), self.status)

    def vector_at(self, scope: Point, axis: int, first: Value, stop: Value | None = None) -> Point:
        """The vector that starts at `first`. With `stop`, the lanes from there on are masked."""
        point = scope.inside({axis: first})
        point.axis, point.lanes = axis, self.plan.vector
        if stop is not None and point.lanes > 1:
            point.mask = iota(point.lanes, "i32") < (stop - first).to("i32")
        return point
