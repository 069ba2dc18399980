"""The target on a module, and its other attributes."""

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.functions import TARGET
from mlirfuse.targets import Target, parse_target

SIZE_CLASS = "fuse.size_class"  # of a kernel that has been planned
LAUNCHES = "fuse.launches"  # of a module whose kernels have been emitted
TRAINS = "fuse.trains"  # of a module of a forward or a backward pass
_FOOTPRINTS = "fuse.footprints"  # the same, in dumps of format 1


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
    has_code = any(name in module.operation.attributes for name in (LAUNCHES, _FOOTPRINTS))
    return has_code or any(SIZE_CLASS in op.attributes for op in module.body)
