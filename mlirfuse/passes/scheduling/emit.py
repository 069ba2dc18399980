"""Lowers the ops of the tile level for the module's target."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.fields import attributes_of
from mlirfuse.ir.functions import Function, functions_in
from mlirfuse.ir.target import LAUNCHES, target_of
from mlirfuse.ir.tiles.kernel import Scope, TiledKernel
from mlirfuse.ir.tiles.loops import LoopNest, children
from mlirfuse.ir.tiles.reader import read_tiled_kernel
from mlirfuse.ir.views.host import HOST
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.ir.views.matrices import tiled_matrices
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.targets import GpuTarget


@dataclass(frozen=True)
class Emit(Pass):
    """Lower each kernel's tile ops to loops, vectors and threads for the module's target.

    This decides nothing, and never reads a plan. A kernel that has no loops yet goes through the
    pipeline `schedule` first. Host functions are dropped, since the runtime carries them out. The
    module's `fuse.launches` keeps the launch of each kernel.
    """

    name = "fuse-emit"

    def run(self, module: ir.Module) -> None:
        target, launches = target_of(module), {}
        if any(LoopNest.of(function) is None for function in kernels_in(module)):
            Pipeline.named("schedule").run(module)
        for function in functions_in(module):
            if HOST in function.op.attributes:
                function.op.erase()
        for function in kernels_in(module):
            name, kernel = function.name, read_tiled_kernel(function)
            if reason := _missing(function, kernel, on_gpu=isinstance(target, GpuTarget)):
                raise LocatedError(reason, function.op.location)
            function.op.erase()
            if isinstance(target, GpuTarget):  # most processes need only one back end
                from mlirfuse.backends.nvidia.lowering import lower_gpu_kernel

                lower_gpu_kernel(module, name, kernel, target)
            else:
                from mlirfuse.backends.cpu.lowering import lower_cpu_kernel

                lower_cpu_kernel(module, name, kernel, target)
            launches[name] = ir.DictAttr.get(attributes_of(kernel.launch))
        if launches:
            module.operation.attributes[LAUNCHES] = ir.DictAttr.get(launches)


def _missing(function: Function, kernel: TiledKernel, *, on_gpu: bool) -> str | None:
    if not children(function.op, "fuse.launch"):
        return "the kernel has no launch; run fuse-launch first"
    if kernel.rows.block:
        is_packed = bool(kernel.staged) or (on_gpu and not tiled_matrices(kernel).staged)
        return None if is_packed else "a product must be packed; run fuse-promote first"
    if on_gpu and kernel.sorts and not kernel.inner.once:
        return "a GPU sorts a row in registers; run fuse-promote first"
    spread = {
        Scope.LANES: not on_gpu and kernel.inner.vector > 1,
        Scope.BLOCK: kernel.inner.threads > 1,
        Scope.CLUSTER if kernel.rows.cluster else Scope.GRID: kernel.rows.splits != 1,
    }
    needed = [scope for scope, is_spread in spread.items() if is_spread]
    for sweep in kernel.body:
        if sweep.reductions and [combine.scope for combine in sweep.combines] != needed:
            scopes = ", then ".join(scope.value for scope in needed) or "nothing"
            return f"the state of each sweep must be combined over {scopes}"
    return None
