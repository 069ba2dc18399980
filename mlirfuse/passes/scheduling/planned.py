"""The plan on a kernel, and what the passes that carry it out have in common."""

from collections.abc import Iterator

from torch_mlir import ir

from mlirfuse.errors import LocatedError, OptionError
from mlirfuse.ir.functions import Function
from mlirfuse.ir.target import SIZE_CLASS
from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.schedule.size_class import SizeClass, Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan

PLAN = "fuse.plan"
REASON = "fuse.reason"


def write_variant(kernel: Function, variant: Variant) -> None:
    texts = format_plan(variant.plan), str(variant.size_class), variant.reason
    for name, text in zip((PLAN, SIZE_CLASS, REASON), texts, strict=True):
        kernel.op.attributes[name] = ir.StringAttr.get(text)


def read_variant(kernel: Function) -> Variant | None:
    """None until the kernel has been planned."""
    attributes = kernel.op.attributes
    if SIZE_CLASS not in attributes:
        return None
    try:
        plan, size_class, reason = (attributes[name].value for name in (PLAN, SIZE_CLASS, REASON))
        return Variant(parse_plan(plan), SizeClass.parse(size_class), reason)
    except (KeyError, ValueError, OptionError) as error:
        raise LocatedError(f"the kernel's plan is damaged: {error}", kernel.op.location) from None


def required_variant(kernel: Function) -> Variant:
    if (variant := read_variant(kernel)) is None:
        raise LocatedError("the kernel has no plan; run fuse-plan first", kernel.op.location)
    return variant


def nests_to_schedule(module: ir.Module) -> Iterator[tuple[LoopNest, Variant]]:
    """The loops of each kernel that has no launch yet."""
    for function in kernels_in(module):
        if (nest := LoopNest.of(function)) is None:
            raise LocatedError("the kernel has no loops; run fuse-tile first", function.op.location)
        if not nest.is_launched:
            yield nest, required_variant(function)
