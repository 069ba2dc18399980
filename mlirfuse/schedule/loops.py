"""The loops that a plan asks for. Each pass of the tile level takes its own fields from them."""

from typing import Any

from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import SizeClass
from mlirfuse.sizes import expr
from mlirfuse.tiling import Edges, Loop, Spacing


def loops_of(plan: Plan, size_class: SizeClass, *, on_gpu: bool) -> tuple[Loop, Loop]:
    """The parallel loop and a sweep, without the numbers that follow the run-time size."""
    edges = size_class.edges if plan.vector > 1 else Edges.WHOLE
    fastest: dict[str, Any] = {"fastest": True, "vector": plan.vector, "edges": edges}
    fastest |= {"anchor": size_class.anchor, "peeled": plan.peeled and edges is Edges.SHIFTED}
    rows, sweep = (fastest, {}) if plan.across else ({}, fastest)
    if on_gpu:
        rows.update(threads=plan.rows_per_tile, splits=expr(plan.cluster), cluster=plan.cluster > 1)
    else:
        rows.update(unroll=plan.rows_per_tile, spacing=Spacing.ADJACENT)
    if plan.mma is not None:
        rows.update(register_tile=(plan.mma.rows, plan.mma.columns, plan.mma.depth))
        rows.update(warpgroups=plan.mma.warps > 1)
    sweep.update(unroll=plan.unroll, levels=plan.levels, threads=plan.threads_per_row)
    if plan.transposed or plan.apart:
        sweep.update(spacing=Spacing.ADJACENT if plan.transposed else Spacing.STREAMS)
    return Loop(plan.outer, **rows), Loop(plan.inner, **sweep)
