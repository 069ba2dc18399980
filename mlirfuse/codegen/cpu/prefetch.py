"""Keeps memory busy while a sweep only computes on what is already in cache."""

from torch_mlir import ir

from mlirfuse.codegen.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.cpu.segments import unflattened
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.dtypes import size_of
from mlirfuse.ir.kernel import Sweep
from mlirfuse.ir.nodes import Access, Load, Partial, Store
from mlirfuse.ir.values import Value, number_attribute

CACHE_LINE = 64
_SECOND_LEVEL = 2  # LLVM's locality hint


class Prefetcher:
    """In a row's second sweep: fetches the next row's inputs, and this row's outputs."""

    def __init__(self, evaluator: CpuEvaluator, sweep: Sweep, row: Value) -> None:
        kernel, plan = evaluator.kernel, evaluator.plan
        self.evaluator = evaluator
        self.loads: list[Access] = []
        self.stores: list[Access] = []
        if plan.split or plan.online or not plan.rows or sweep not in kernel.sweeps[1:2]:
            return
        inner = kernel.axes[plan.swept[-1]]
        streams = [
            node
            for node in kernel.accesses
            if isinstance(node, Access) and not isinstance(node, Partial)
            and set(kernel.axes) <= node.offset.atoms and node.offset.stride(inner) == 1
        ]  # fmt: skip
        self.loads = [node for node in streams if isinstance(node, Load) and not node.operands]
        later = [store for after in kernel.sweeps[2:] for store in after.stores]
        self.stores = [node for node in streams if isinstance(node, Store) and node in later]
        # A prefetch never faults, so the row after the last needs no test.
        self.next_row = unflattened(evaluator, row + 1, plan.rows)

    def run(self, tile: Tile) -> None:
        for node in (*self.loads, *self.stores):
            per_line = max(1, CACHE_LINE // (size_of(node.dtype) * tile.points[0].lanes))
            for point in tile.points[::per_line]:
                place = Point(point.indices | (self.next_row if node in self.loads else {}))
                address = self.evaluator.address(node, self.evaluator.position(node.offset, place))
                prefetch(address)


def prefetch(address: Value) -> None:
    settings = {"rw": 0, "hint": _SECOND_LEVEL, "cache": 1}
    attributes = {name: number_attribute(value, "i32") for name, value in settings.items()}
    ir.Operation.create("llvm.intr.prefetch", [], [address.raw], attributes)
