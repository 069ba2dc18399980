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
FOOTPRINTS = "fuse.footprints"


def stated_target(module: ir.Module) -> Target | None:
    """The target that the module names, if it names one."""
    attributes, location = module.operation.attributes, module.operation.location
    if TARGET not in attributes:
        return None
    if not isinstance(attributes[TARGET], ir.StringAttr):
        raise LocatedError(f"{TARGET} must be a string", location)
    return parse_target(attributes[TARGET].value_bytes.decode(errors="backslashreplace"))


def target_of(module: ir.Module, override: str = "") -> Target:
    """The module's target, which `override` replaces. With neither, it is this processor.

    Plans and code hold only for the architecture that they were made for, so that cannot change.
    """
    if not override:
        target = stated_target(module) or parse_target("cpu")
    else:
        target = parse_target(override)
        stated = stated_target(module) if _is_planned(module) else None
        if stated is not None and stated.arch_name != target.arch_name:
            raise LocatedError(
                f"the module is already planned for the target '{stated}': "
                f"for '{override}', start from a stage before fuse-plan",
                module.operation.location,
            )
    module.operation.attributes[TARGET] = ir.StringAttr.get(str(target))
    return target


def _is_planned(module: ir.Module) -> bool:
    has_code = FOOTPRINTS in module.operation.attributes
    return has_code or any(SIZE_CLASS in op.attributes for op in module.body)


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
