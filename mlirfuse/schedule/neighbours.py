"""The plans that autotuning tries: each one decision away from the default."""

from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.plan import Keep, Plan, ceil_div
from mlirfuse.schedule.transforms import LARGEST_UNROLL
from mlirfuse.targets import GpuTarget, Target


def neighbours(plan: Plan, sizes: Sizes, target: Target) -> list[Plan]:
    others = _on_gpu(plan) if isinstance(target, GpuTarget) else _on_cpu(plan)
    plans = dict.fromkeys([*_anywhere(plan), *others])
    sane = (
        p
        for p in plans
        if p != plan and p.unroll <= LARGEST_UNROLL and min(p.lanes, p.slots, p.blocks, p.cluster)
    )
    return [candidate for candidate in sane if objection(candidate, sizes, target) is None]


def _anywhere(plan: Plan) -> Iterator[Plan]:
    if plan.keep is not Keep.REGISTERS or plan.split:
        yield replace(plan, unroll=plan.unroll * 2)
        yield replace(plan, unroll=ceil_div(plan.unroll, 2))
    yield replace(plan, online=not plan.online)
    yield replace(plan, split=not plan.split, cluster=1)


def _on_cpu(plan: Plan) -> Iterator[Plan]:
    yield replace(plan, slots=plan.slots * 2)
    yield replace(plan, slots=plan.slots // 2)
    yield replace(plan, keep=Keep.NOWHERE)
    yield replace(plan, streaming=not plan.streaming)
    yield replace(plan, apart=not plan.apart)


def _on_gpu(plan: Plan) -> Iterator[Plan]:
    held = plan.keep is Keep.REGISTERS and not plan.split
    fewer, more = (
        (ceil_div(plan.unroll, 2), plan.unroll * 2) if held else (plan.unroll, plan.unroll)
    )
    half, double = ceil_div(plan.blocks, 2), min(32, plan.blocks * 2)
    yield replace(plan, lanes=plan.lanes * 2, unroll=fewer, blocks=half)
    yield replace(plan, lanes=plan.lanes // 2, unroll=more, blocks=plan.blocks if held else double)
    yield replace(plan, lanes=plan.lanes * 2, unroll=fewer, slots=plan.slots // 2)
    yield replace(plan, lanes=plan.lanes // 2, unroll=more, slots=plan.slots * 2)
    yield replace(plan, slots=plan.slots * 2, blocks=half)
    yield replace(plan, blocks=double)
    yield replace(plan, blocks=half)
    if plan.staged or plan.phased:
        yield replace(plan, staged=False, phased=False)
    if plan.keep is Keep.SHARED:
        yield replace(plan, keep=Keep.NOWHERE)
    elif plan.keep is Keep.NOWHERE:
        yield replace(plan, keep=Keep.SHARED)
