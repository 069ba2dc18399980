"""Unrolls a kernel's parallel axes into its sweeps."""

from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.ir.views.kernel_writer import rewrite_kernel
from mlirfuse.ir.views.nodes import NodeTable, Store
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.planned import read_variant, write_variant
from mlirfuse.schedule.size_class import any_size
from mlirfuse.sizes import axis
from mlirfuse.units import ceil_div


@dataclass(frozen=True)
class Jam(Pass):
    """Unroll and jam: one row of the kernel does the work of several, as its plan's `jam` says.

    Their reductions become siblings, and so a tile of accumulators in registers. What the rows
    have in common, such as a weight and its unpacking, is read and computed once. The rows of a
    tile lie far apart, so that each is one long stream through memory.
    """

    name = "fuse-jam"

    def run(self, module: ir.Module) -> None:
        for function in kernels_in(module):
            variant = read_variant(function)
            if variant is None or not variant.plan.jam or LoopNest.of(function) is not None:
                continue
            kernel = read_kernel(function)
            for number, factor in enumerate(variant.plan.jam):
                kernel = _jammed(kernel, number, factor) if factor > 1 else kernel
            # What is left of the plan is for the new kernel, which has more accesses.
            plan, size_class = replace(variant.plan, jam=()), any_size(len(kernel.accesses))
            write_variant(function, replace(variant, plan=plan, size_class=size_class))
            rewrite_kernel(function, kernel)


def _jammed(kernel: Kernel, number: int, factor: int) -> Kernel:
    """Rows past the end wrap around to real ones, and store nothing."""
    old, table = kernel.axes[number], NodeTable()
    new = axis(number, ceil_div(old.bound, factor))
    stores: list[Store] = []
    for copy in range(factor):
        row = new.bound * copy + (0 if new.bound == 1 else new.expr)
        room = [] if row.at_most(old.bound - 1) else [old.bound - 1 - row]
        for store in table.substitute(kernel.stores, {old: row % old.bound if room else row}):
            assert isinstance(store, Store)
            stores.append(replace(store, guards=(*store.guards, *room)))
    axes = (*kernel.axes[:number], new, *kernel.axes[number + 1 :])
    return replace(kernel, axes=axes, stores=tuple(stores))
