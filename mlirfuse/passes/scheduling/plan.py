"""Writes a plan on each kernel."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import LocatedError, OptionError
from mlirfuse.ir.functions import Function
from mlirfuse.ir.target import target_of
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.passes.scheduling.planned import PLAN, read_variant, write_variant
from mlirfuse.schedule.choices import choose_variant
from mlirfuse.schedule.size_class import Variant
from mlirfuse.schedule.transforms import parse_plan
from mlirfuse.targets import Target

GEMM = "fuse.gemm"  # another name for `fuse.plan`, which products have in dumps of format 1


@dataclass(frozen=True)
class Plan(Pass):
    """Choose each kernel's plan and size class for its hinted sizes.

    `target` is "cpu" or a GPU such as "sm_90"; it defaults to the module's `fuse.target`. A plan
    that is given, as `plan` or as the kernel's `fuse.plan`, is checked and kept. A kernel that
    already has a size class is left alone.
    """

    name = "fuse-plan"
    target: str = ""
    plan: str = ""

    def run(self, module: ir.Module) -> None:
        target = target_of(module, self.target)
        for function in kernels_in(module):
            if read_variant(function) is None:
                write_variant(function, variant_for(function, target, self.plan))


def variant_for(function: Function, target: Target, pinned: str = "") -> Variant:
    kernel, attributes = read_kernel(function), function.op.attributes
    sizes = facts_of(kernel).at([symbol.expected for symbol in kernel.symbols])
    given = (getattr(attributes[name], "value", "") for name in (PLAN, GEMM) if name in attributes)
    pinned = pinned or str(next(given, ""))
    try:
        return choose_variant(sizes, target, parse_plan(pinned) if pinned else None)
    except OptionError as error:
        raise LocatedError(str(error), function.op.location) from None
