"""Finds the part of a sweep that an index mask lets through, for a kernel on tensor cores."""

from mlirfuse.fragments import ROW
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import Reduction, ReductionKind
from mlirfuse.passes.fusion.products.masks import Diagonal, Side
from mlirfuse.sizes import Expr


def band_of(kernel: Kernel) -> tuple[Expr, ...]:
    """Outside so many elements before and after a row's own, each term is an identity."""
    if len(kernel.reduced) != 1 or len(kernel.row_stores) != len(kernel.stores):
        return ()
    (swept,), row = kernel.reduced, kernel.axes[ROW]
    diagonal = Diagonal(kernel.nodes, swept.expr - row.expr, swept, set())
    reductions = [node for node in kernel.nodes if isinstance(node, Reduction)]
    plain = [n for n in reductions if n.kind is ReductionKind.REDUCE and not n.nested_axes]
    terms = [pair for n in plain for pair in zip(n.operands, n.combiner.identity, strict=True)]
    hints = [symbol.expected for symbol in kernel.symbols]

    def is_idle(side: Side) -> bool:
        values = diagonal.values(side, {})
        return all(values.get(term) == identity.value for term, identity in terms)

    def reach(sign: int, whole: Expr) -> Expr:
        distances = [side.distance - 1 for side in diagonal.sides(sign) if is_idle(side)]
        return min(distances, key=lambda distance: distance.evaluate(hints), default=whole)

    band = reach(-1, row.bound), reach(1, swept.bound)
    return () if band == (row.bound, swept.bound) else band
