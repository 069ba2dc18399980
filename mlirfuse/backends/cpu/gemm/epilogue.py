"""Evaluates all that follows the sum on a finished tile, while that is in the nearest cache."""

from dataclasses import replace

from torch_mlir import ir

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.evaluator import Arguments
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, load, prefetch
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.views.contraction import Contraction
from mlirfuse.ir.views.nodes import Buffer, Load, NodeTable
from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import Variant, any_size
from mlirfuse.sizes import axis, expr
from mlirfuse.targets import CpuTarget

_BATCH, _ROW, _VECTOR, _LANE = range(4)


class TileEpilogue:
    """It splits the column into a vector and a lane.

    An access that divides the column, as one into attention heads does, then stays contiguous
    along the lanes wherever the divisor is a multiple of their number.
    """

    def __init__(
        self,
        contraction: Contraction,
        arguments: Arguments,
        target: CpuTarget,
        module: ir.Module,
        status: Value,
    ) -> None:
        self.plan, kernel, lanes = contraction.plan, contraction.kernel, contraction.plan.lanes
        batch, row, column, _ = kernel.axes
        vector, lane = axis(_VECTOR, (column.bound + lanes - 1) // lanes), axis(_LANE, expr(lanes))
        split = {column: vector.expr * lanes + lane.expr}
        tile = Buffer("f32", expr(lanes))
        self.total = Load("f32", (), lane.expr, (), tile)
        self.stores = NodeTable().rebuild_stores(
            kernel.stores,
            lambda node: node.with_exprs(lambda value: value.substitute(split)),
            {contraction.total: self.total},
        )
        axes, buffers = (batch, row, vector, lane), (*kernel.buffers, tile)
        pointwise = replace(
            kernel, buffers=buffers, axes=axes, parallel_rank=len(axes), stores=self.stores
        )
        size_class = any_size(len(pointwise.accesses))
        variant = Variant(Plan(inner=(_LANE,), vector=lanes), size_class, "the template's epilogue")
        self.evaluator = CpuEvaluator(pointwise, variant, arguments, target, module, status)
        self.has_tail = column.bound.divided_exactly(lanes) is None

    def prefetch_results(self, batch: Value, corner: tuple[Value, Value]) -> None:
        """Their lines arrive while the tile is summed. Past the edge, a prefetch does no harm."""
        evaluator, first = self.evaluator, corner[1] // self.plan.lanes
        with loop(corner[0], corner[0] + self.plan.rows) as row:
            scope = Point({_BATCH: batch, _ROW: row, _LANE: evaluator.index(0)})
            for vector in range(self.plan.vectors):
                point = scope.inside({_VECTOR: first + vector})
                for node in self.stores:
                    prefetch(evaluator.address(node, evaluator.position(node.offset, point)))

    def run(
        self, sums: Value, batch: Value, corner: tuple[Value, Value], rows: Value, columns: Value
    ) -> None:
        """`corner` is the row and column of the tile's first element."""
        evaluator, lanes = self.evaluator, self.plan.lanes
        whole = columns // lanes
        with loop(0, rows) as row:
            scope = Point({_BATCH: batch, _ROW: corner[0] + row})
            evaluator.hoist(scope, self.stores)

            def finish(vector: Value, stop: Value | None) -> None:
                outer = scope.inside({_VECTOR: corner[1] // lanes + vector})
                point = evaluator.vector_at(outer, _LANE, evaluator.index(0), stop)
                place = advance(sums, row * self.plan.columns + vector * lanes, "f32")
                point.values[self.total] = load(place, "f32", lanes)
                evaluator.store_all(point, self.stores)

            with loop(0, whole) as vector:
                finish(vector, None)
            if self.has_tail:
                with when(whole * lanes < columns):
                    finish(whole, columns - whole * lanes)
