"""The one entry to planning: a kernel's sizes in, the variant that serves them out."""

from collections.abc import Iterable
from dataclasses import replace

from mlirfuse.errors import OptionError
from mlirfuse.launch import GROUPS, SPLITS, THREADS
from mlirfuse.schedule.cpu import planner as cpu
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu import planner as gpu
from mlirfuse.schedule.gpu.grid import grid_of
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.plan import Choice, Plan
from mlirfuse.schedule.products import cpu as products
from mlirfuse.schedule.products import gpu as tensor_cores
from mlirfuse.schedule.products import thin
from mlirfuse.schedule.size_class import Variant, any_size, cpu_size_class, gpu_size_class
from mlirfuse.schedule.transforms import format_plan
from mlirfuse.targets import CpuTarget, GpuTarget, Target


def choose_variant(sizes: Sizes, target: Target, pinned: Plan | None = None) -> Variant:
    """Raises `OptionError` if the pinned plan is illegal at these sizes."""
    if pinned is not None:
        if reason := objection(pinned, sizes, target):
            raise OptionError(f"the plan '{format_plan(pinned)}' is illegal: {reason}")
        return _variant(Choice(pinned, "pinned"), sizes, target)
    choices: Iterable[Choice]
    if isinstance(target, GpuTarget):
        choices = gpu.choices(sizes, target)
    elif (
        (product := sizes.facts.product) is not None and product.is_matmul and not thin.suits(sizes)
    ):
        choices = [products.choose(product, target)]
    else:
        choices = [cpu.choose(sizes, target)]
    for choice in choices:
        if (reason := objection(choice.plan, sizes, target)) is None:
            return _variant(choice, sizes, target)
    return general_variant(sizes, target, f"the preferred plan is illegal: {reason}")


def general_variant(sizes: Sizes, target: Target, reason: str) -> Variant:
    """The variant that serves every size."""
    if isinstance(target, GpuTarget):
        plan = gpu.general_plan(sizes, target)
    else:
        plan = cpu.general_plan(sizes, target)
    return Variant(plan, any_size(len(sizes.patterns)), reason)


def serves(variant: Variant, sizes: Sizes, target: Target) -> bool:
    """Whether its plan is legal at these sizes, and they are of its class."""
    if objection(variant.plan, sizes, target):
        return False
    held, needed = variant.size_class, _variant(Choice(variant.plan, ""), sizes, target).size_class
    widened = replace(needed, index_bits=max(needed.index_bits, held.index_bits))
    return held in (widened, any_size(len(sizes.patterns)))


def stand_in(
    wanted: Variant, known: Iterable[Variant], sizes: Sizes, target: CpuTarget
) -> Variant | None:
    """Of those `known` that can run these sizes as accurately, the most like the `wanted`."""

    def can_run(variant: Variant) -> bool:
        plan = variant.plan
        return serves(variant, sizes, target) and plan.levels >= cpu.levels_needed(plan, sizes)

    def likeness(variant: Variant) -> list[bool]:
        traits = ("outer", "across", "split", "promotion", "online", "rows_per_tile", "unroll")
        return [getattr(variant.plan, name) == getattr(wanted.plan, name) for name in traits]

    return max(filter(can_run, known), key=likeness, default=None)


def _variant(choice: Choice, sizes: Sizes, target: Target) -> Variant:
    classify = gpu_size_class if isinstance(target, GpuTarget) else cpu_size_class
    return Variant(choice.plan, classify(choice.plan, sizes), choice.reason)


def planned_numbers(variant: Variant, sizes: Sizes, target: Target) -> dict[str, int]:
    """What the planner decides for each launch, by the names that `fuse.parameter` has."""
    if isinstance(target, GpuTarget) and variant.plan.mma is not None:
        own = tensor_cores.grid_of(variant.plan, sizes, target)
        return {SPLITS: own.splits, GROUPS: own.groups}
    if isinstance(target, GpuTarget):
        grid = grid_of(variant.plan, variant.size_class, sizes, target)
        return {SPLITS: grid.splits, GROUPS: grid.row_groups}
    if variant.plan.product is not None:
        blocks, threads = products.blocks_of(variant.plan.product, sizes, target)
        return {**blocks, THREADS: threads}
    return cpu.planned_numbers(variant.plan, sizes, target)
