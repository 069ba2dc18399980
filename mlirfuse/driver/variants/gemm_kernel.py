"""The matmul template with one epilogue: compiles a variant for each layout, and launches it."""

import functools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch_mlir import ir

from mlirfuse.codegen.footprint import Footprint
from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.variants.binaries import describe, lowered_binary, stage_observer
from mlirfuse.dtypes import size_of
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.functions import strings_attribute
from mlirfuse.ir.planned import target_of
from mlirfuse.ir.views.contraction import GEMM
from mlirfuse.ir.views.kernel import OPS, Kernel
from mlirfuse.ir.views.kernel_writer import write_kernel
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.passes.scheduling.gemm_kernel import Epilogue, Matmul, gemm_kernel
from mlirfuse.records import KernelRecord, Stage
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.runtime.device import Launch, scalar_codes
from mlirfuse.schedule.products.cpu import Blocking, Extents, GemmPlan, blocking_of, choose_plan
from mlirfuse.targets import CpuTarget

# Equal layers share their code. Beyond this many variants, the disk cache serves.
_VARIANTS_IN_MEMORY = 256
_callers = threading.local()


@dataclass(frozen=True)
class GemmVariant:
    kernel: Kernel
    plan: GemmPlan
    source: str


@dataclass(frozen=True)
class Origin:
    """What a record says of where a kernel came from."""

    name: str
    ops: tuple[str, ...]
    lines: tuple[tuple[str, int], ...]


class GemmKernel:
    def __init__(
        self, origin: Origin, matmul: Matmul, epilogue: Epilogue, target: CpuTarget
    ) -> None:
        self.origin, self.matmul, self.epilogue, self.target = origin, matmul, epilogue, target
        self._variants: dict[tuple[bool, ...], GemmVariant] = {}

    def variant(self, strides: Sequence[int]) -> GemmVariant:
        """For the strides that a call's operands really have, in `gemm_kernel`'s order."""
        is_unit = tuple(stride == 1 for stride in strides)
        if is_unit not in self._variants:
            kernel, left, right = gemm_kernel(self.matmul, self.epilogue, is_unit)
            plan = choose_plan(self.matmul.dtype, left, right, self.target)
            with mlir_context():
                module = ir.Module.create()
                attributes = {
                    GEMM: ir.StringAttr.get(str(plan)),
                    OPS: strings_attribute(self.origin.ops),
                }
                with ir.InsertionPoint(module.body):
                    write_kernel(kernel, self.origin.name, attributes)
                target_of(module, str(self.target))
                self._variants[is_unit] = GemmVariant(kernel, plan, str(module))
        return self._variants[is_unit]

    def launcher(self, variant: GemmVariant, symbols: Sequence[int], threads: int) -> Launch:
        kernel = variant.kernel
        entry = _entry(self.origin.name, variant.source, self.target)
        blocking = blocking_of(variant.plan, _extents(kernel, symbols), threads, self.target)
        scalars = scalar_codes(kernel.parameters)
        layout = f"<{len(Blocking._fields)}qQ{len(symbols)}q{scalars}{len(kernel.buffers)}Q"
        pack, needed = struct.Struct(layout).pack, blocking.threads * blocking.workspace

        def launch(*arguments: float) -> int:
            return entry(pack(*blocking, _workspace(needed), *symbols, *arguments))

        return launch

    def described(
        self, variant: GemmVariant, symbols: Sequence[int], reason: str, *, with_stages: bool
    ) -> KernelRecord:
        stages = []
        if with_stages:  # afresh, as the cache has only the binary
            stages.append(Stage("linalg", variant.source))
            _compile(self.origin.name, variant.source, self.target, stages)
        extents, buffers = _extents(variant.kernel, symbols), variant.kernel.buffers
        product_bytes = math.prod(extents[:3]) * size_of(self.matmul.dtype)
        return KernelRecord(
            name=self.origin.name,
            ops=self.origin.ops,
            plan=str(variant.plan),
            reason=reason,
            extents=tuple(extents),
            lines=self.origin.lines,
            bytes_moved=sum(b.size.evaluate(symbols) * size_of(b.dtype) for b in buffers),
            bytes_saved=2 * product_bytes if len(self.origin.ops) > 1 else 0,
            stages=tuple(stages),
        )


def _extents(kernel: Kernel, symbols: Sequence[int]) -> Extents:
    return Extents(*(axis.bound.evaluate(symbols) for axis in kernel.axes))


def _workspace(count: int) -> int:
    """The address of `count` f32s. They stay with the calling thread, as fresh pages are slow.

    Nothing in them outlives a call: operands are packed each time, so no copy can be stale.
    """
    if getattr(_callers, "count", 0) < count:
        _callers.workspace = torch.empty(count, dtype=torch.float32, device="cpu")
        _callers.count, _callers.address = count, _callers.workspace.data_ptr()
    address: int = _callers.address
    return address


def _compile(name: str, source: str, target: CpuTarget, stages: list[Stage] | None = None) -> bytes:
    with mlir_context():
        module = ir.Module.parse(source)
        Pipeline.named("gemm").run(module, None if stages is None else stage_observer(stages))
        return lowered_binary(module, name, Footprint(), target, stages).code


@functools.lru_cache(maxsize=_VARIANTS_IN_MEMORY)
def _entry(name: str, source: str, target: CpuTarget) -> Callable[[bytes], int]:
    cache = DiskCache.default()
    key = cache.key("gemm", source, describe(target))
    if (code := cache.get(key)) is None:
        cache.put(key, code := _compile(name, source, target))
    return load_object(code, name).as_kernel()
