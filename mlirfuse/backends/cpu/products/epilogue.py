"""Evaluates all that follows the sum on a finished tile, while that is in the nearest cache."""

from dataclasses import replace

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.products.microkernel import Microkernel
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, load, prefetch
from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.tiles.kernel import Sweep, TiledKernel
from mlirfuse.ir.views.nodes import Buffer, Load, Node, NodeTable, Result
from mlirfuse.sizes import ONE, Expr, axis, expr
from mlirfuse.tiling import Edges, Loop
from mlirfuse.units import ceil_div

_BATCH, _ROW, _VECTOR, _LANE = range(4)
_SUMS = Buffer("f32", ONE)


def epilogue_of(product: TiledKernel) -> TiledKernel:
    """A pointwise kernel of the product's sums, with the column split into a vector and a lane.

    An access that divides the column, as one into attention heads does, then stays contiguous
    along the lanes wherever the divisor is a multiple of their number.
    """
    (batch, row, column, _), lanes = product.axes, product.rows.vector
    vector, lane = axis(_VECTOR, ceil_div(column.bound, lanes)), axis(_LANE, expr(lanes))
    split = {column: vector.expr * lanes + lane.expr}
    results = [node for node in product.nodes if isinstance(node, Result)]
    sums: dict[Node, Node] = dict.fromkeys(results, Load("f32", (), lane.expr, (), _SUMS))
    stores = NodeTable().rebuild_stores(
        product.stores, lambda node: node.with_exprs(lambda value: value.substitute(split)), sums
    )
    sweep = Sweep(Loop((_LANE,), fastest=True, vector=lanes, edges=Edges.TAIL), stores=stores)
    kernel = replace(product, axes=(batch, row, vector, lane), parallel_rank=4, stores=stores)
    return replace(kernel, rows=Loop((_BATCH, _ROW, _VECTOR)), body=(sweep,), final=(), forms={})


class Epilogue:
    """`evaluator` is that of `epilogue_of` a product with so many `columns`."""

    def __init__(self, evaluator: CpuEvaluator, tile: Microkernel, columns: Expr) -> None:
        self.evaluator, self.tile, self.stores = evaluator, tile, evaluator.kernel.stores
        self.sums = [n for n in evaluator.kernel.nodes if isinstance(n, Load) and n.buffer is _SUMS]
        self.has_tail = columns.divided_exactly(tile.lanes) is None

    def prefetch_results(self, batch: Value, corner: tuple[Value, Value]) -> None:
        """Their lines arrive while the tile is summed. Past the edge, a prefetch does no harm."""
        evaluator, first = self.evaluator, corner[1] // self.tile.lanes
        with loop(corner[0], corner[0] + self.tile.rows) as row:
            scope = Point({_BATCH: batch, _ROW: row, _LANE: evaluator.index(0)})
            for vector in range(self.tile.vectors):
                point = scope.inside({_VECTOR: first + vector})
                for node in self.stores:
                    prefetch(evaluator.address_at(node, point))

    def run(
        self, sums: Value, batch: Value, corner: tuple[Value, Value], rows: Value, columns: Value
    ) -> None:
        """`corner` is the row and column of the tile's first element."""
        evaluator, lanes = self.evaluator, self.tile.lanes
        whole = columns // lanes
        with loop(0, rows) as row:
            scope = Point({_BATCH: batch, _ROW: corner[0] + row})
            evaluator.hoist(scope, self.stores)

            def finish(vector: Value, stop: Value | None) -> None:
                outer = scope.inside({_VECTOR: corner[1] // lanes + vector})
                point = evaluator.vector_at(outer, _LANE, evaluator.index(0), stop)
                place = advance(sums, row * self.tile.columns + vector * lanes, "f32")
                point.values |= dict.fromkeys(self.sums, load(place, "f32", lanes))
                evaluator.store_all(point, self.stores)

            with loop(0, whole) as vector:
                finish(vector, None)
            if self.has_tail:
                with when(whole * lanes < columns):
                    finish(whole, columns - whole * lanes)
