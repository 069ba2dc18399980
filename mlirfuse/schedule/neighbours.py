"""The plans that autotuning tries: each one decision away from the default."""

from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.plan import Plan, Promotion
from mlirfuse.schedule.transforms import LARGEST_UNROLL
from mlirfuse.targets import GpuTarget, Target
from mlirfuse.units import ceil_div


def neighbours(plan: Plan, sizes: Sizes, target: Target) -> list[Plan]:
    if plan.product is not None:
        return []
    others = _on_gpu(plan) if isinstance(target, GpuTarget) else _on_cpu(plan)
    plans = [p for p in dict.fromkeys([*_anywhere(plan), *others]) if p != plan]
    sane = (p for p in plans if p.unroll <= LARGEST_UNROLL and p.threads and p.blocks)
    return [candidate for candidate in sane if objection(candidate, sizes, target) is None]


def _anywhere(plan: Plan) -> Iterator[Plan]:
    if plan.promotion is not Promotion.REGISTERS or plan.split:
        yield replace(plan, unroll=plan.unroll * 2)
        yield replace(plan, unroll=ceil_div(plan.unroll, 2))
    yield replace(plan, online=not plan.online)
    yield replace(plan, split=not plan.split, cluster=1)


def _on_cpu(plan: Plan) -> Iterator[Plan]:
    yield replace(plan, rows_per_tile=plan.rows_per_tile * 2)
    yield replace(plan, rows_per_tile=plan.rows_per_tile // 2)
    yield replace(plan, promotion=Promotion.NOWHERE)
    yield replace(plan, streaming=not plan.streaming)
    yield replace(plan, apart=not plan.apart)


def _on_gpu(plan: Plan) -> Iterator[Plan]:
    if (mma := plan.mma) is not None:
        yield replace(plan, mma=replace(mma, rows=3 - min(2, mma.rows)))
        yield replace(plan, mma=replace(mma, stages=5 - max(2, min(3, mma.stages))))
    held = plan.promotion is Promotion.REGISTERS and not plan.split
    wider = replace(plan, threads_per_row=plan.threads_per_row * 2)
    narrower = replace(plan, threads_per_row=plan.threads_per_row // 2)
    if held:  # the tile must still cover the row
        wider = replace(wider, unroll=ceil_div(plan.unroll, 2))
        narrower = replace(narrower, unroll=plan.unroll * 2)
    half, double = ceil_div(plan.blocks, 2), min(32, plan.blocks * 2)
    yield replace(wider, blocks=half)
    yield narrower if held else replace(narrower, blocks=double)
    yield replace(wider, rows_per_tile=plan.rows_per_tile // 2)
    yield replace(narrower, rows_per_tile=plan.rows_per_tile * 2)
    yield replace(plan, rows_per_tile=plan.rows_per_tile * 2, blocks=half)
    yield replace(plan, blocks=double)
    yield replace(plan, blocks=half)
    if plan.staged or plan.peeled:
        yield replace(plan, staged=False, peeled=False)
    if plan.promotion is Promotion.SHARED:
        yield replace(plan, promotion=Promotion.NOWHERE)
    elif plan.promotion is Promotion.NOWHERE:
        yield replace(plan, promotion=Promotion.SHARED)
