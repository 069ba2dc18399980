"""The loops that a plan asks for. Each pass of the tile level takes its own fields from them."""

from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import SizeClass
from mlirfuse.sizes import expr
from mlirfuse.tiling import Edges, Loop, Spacing


def loops_of(plan: Plan, size_class: SizeClass, *, on_gpu: bool) -> tuple[Loop, Loop]:
    """The parallel loop and a sweep, without the numbers that follow the run-time size."""
    edges = size_class.edges if plan.vector > 1 else Edges.WHOLE

    def loop(axes: tuple[int, ...], fastest: bool, **fields: object) -> Loop:
        if fastest:
            peeled = plan.peeled and edges is Edges.SHIFTED
            fields |= {"vector": plan.vector, "edges": edges, "peeled": peeled}
            fields["anchor"] = size_class.anchor
        return Loop(axes, fastest, **fields)  # type: ignore[arg-type]

    if on_gpu:
        splits, cluster = expr(plan.cluster), plan.cluster > 1
        rows = loop(
            plan.outer, plan.across, threads=plan.rows_per_tile, splits=splits, cluster=cluster
        )
    else:
        rows = loop(plan.outer, plan.across, unroll=plan.rows_per_tile, spacing=Spacing.ADJACENT)
    spacing = Spacing.STREAMS if plan.apart else Spacing.INTERLEAVED
    return rows, loop(
        plan.inner,
        not plan.across,
        unroll=plan.unroll,
        spacing=Spacing.ADJACENT if plan.transposed else spacing,
        levels=plan.levels,
        threads=plan.threads_per_row,
    )
