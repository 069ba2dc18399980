"""The one entry to planning: a kernel's sizes in, the variant that serves them out."""

from mlirfuse.errors import OptionError
from mlirfuse.schedule.cpu import planner as cpu
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu import planner as gpu
from mlirfuse.schedule.gpu.grid import grid_of
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.plan import Choice, Plan
from mlirfuse.schedule.size_class import Variant, any_size, cpu_size_class, gpu_size_class
from mlirfuse.schedule.transforms import format_plan
from mlirfuse.targets import GpuTarget, Target


def choose_variant(sizes: Sizes, target: Target, pinned: Plan | None = None) -> Variant:
    """Raises `OptionError` if the pinned plan is illegal at these sizes."""
    if pinned is not None:
        if reason := objection(pinned, sizes, target):
            raise OptionError(f"the plan '{format_plan(pinned)}' is illegal: {reason}")
        return _variant(Choice(pinned, "pinned"), sizes, target)
    choices = (
        gpu.choices(sizes, target) if isinstance(target, GpuTarget) else [cpu.choose(sizes, target)]
    )
    for choice in choices:
        if (reason := objection(choice.plan, sizes, target)) is None:
            return _variant(choice, sizes, target)
    return general_variant(sizes, target, f"the preferred plan is illegal: {reason}")


def general_variant(sizes: Sizes, target: Target, reason: str) -> Variant:
    """The variant that serves every size."""
    plan = (
        gpu.general_plan(sizes)
        if isinstance(target, GpuTarget)
        else cpu.general_plan(sizes, target)
    )
    return Variant(plan, any_size(len(sizes.patterns)), reason)


def _variant(choice: Choice, sizes: Sizes, target: Target) -> Variant:
    classify = gpu_size_class if isinstance(target, GpuTarget) else cpu_size_class
    return Variant(choice.plan, classify(choice.plan, sizes), choice.reason)


def splits_of(variant: Variant, sizes: Sizes, target: Target) -> int:
    """Into how many parts each row is dealt."""
    if isinstance(target, GpuTarget):
        return grid_of(variant.plan, variant.size_class, sizes, target).splits
    return cpu.division_of(variant.plan, sizes, target).splits
