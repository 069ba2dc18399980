"""The target on a module, and the plan on a kernel."""

from torch_mlir import ir

from mlirfuse.errors import LocatedError, OptionError
from mlirfuse.ir.functions import TARGET, Function
from mlirfuse.schedule.size_class import SizeClass, Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan
from mlirfuse.targets import Target, parse_target

PLAN = "fuse.plan"
SIZE_CLASS = "fuse.size_class"
REASON = "fuse.reason"


def target_of(module: ir.Module, override: str = "") -> Target:
    """The module's target, which `override` replaces. With neither, it is this processor."""
    attributes = module.operation.attributes
    if TARGET in attributes and not isinstance(attributes[TARGET], ir.StringAttr):
        raise LocatedError(f"{TARGET} must be a string", module.operation.location)
    target = parse_target(override or (attributes[TARGET].value if TARGET in attributes else "cpu"))
    attributes[TARGET] = ir.StringAttr.get(str(target))
    return target


def write_variant(kernel: Function, variant: Variant) -> None:
    texts = {
        PLAN: format_plan(variant.plan),
        SIZE_CLASS: variant.size_class,
        REASON: variant.reason,
    }
    for name, text in texts.items():
        kernel.op.attributes[name] = ir.StringAttr.get(str(text))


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
