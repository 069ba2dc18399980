"""A fused kernel, which compiles each of its variants on first use."""

import contextlib
import fnmatch
import linecache
import logging
from collections.abc import Callable, Container, Sequence

import torch

from mlirfuse.driver.host_code import routines
from mlirfuse.driver.variants.autotune import tuned
from mlirfuse.driver.variants.background import compile_later
from mlirfuse.driver.variants.binaries import cached_binary, kernel_stages
from mlirfuse.driver.variants.trials import against_floor, made_up, trial
from mlirfuse.garbage import without_collections
from mlirfuse.ir.functions import Function
from mlirfuse.ir.locations import lines_at
from mlirfuse.ir.views.host import SAVED_BYTES
from mlirfuse.ir.views.kernel import OPS
from mlirfuse.ir.views.kernel_reader import read_kernel
from mlirfuse.ir.views.nodes import has_matmul, only_copies
from mlirfuse.options import Options
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.progress import compiling
from mlirfuse.records import KernelRecord, Stage, Timing
from mlirfuse.runtime.artifact import KernelArtifact
from mlirfuse.runtime.device import Binary, Device, Request
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.schedule.choices import stand_in
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.size_class import Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan
from mlirfuse.targets import CpuTarget, Target

log = logging.getLogger(__name__)


class FusedKernel(Kernel):
    """`record` is told of each variant that is compiled, and `on_request` of each request."""

    on_request: Callable[[KernelRecord], None] | None = None

    def __init__(
        self,
        function: Function,
        device: Device,
        options: Options,
        record: Callable[[KernelRecord], None] | None,
        *,
        keeps_stages: bool = False,
    ) -> None:
        kernel = read_kernel(function)
        self.name, self.record, self.keeps_stages = function.name, record, keeps_stages
        self.ops = tuple(function.strings(OPS))
        self.lines = tuple(sorted(lines_at([function.op.location])))
        self.saved_bytes: int = function.op.attributes[SAVED_BYTES].value
        self.source: str = function.op.get_asm(use_local_scope=True)
        self.buffers, self.scalars = kernel.buffers, kernel.parameters
        self.indexes_by_data, self.is_tuned = kernel.indexes_by_data, options.autotune
        self.in_background = options.background_compile
        self._ordered: set[Variant] = set()  # from the background
        self._failed: set[Variant] = set()
        self.only_copies = record is not None and only_copies(kernel.nodes)
        pins = (options.plans or {}).items()
        plans = (parse_plan(plan) for name, plan in pins if fnmatch.fnmatchcase(self.name, name))
        # A pattern such as "*" with a plan of loops is not meant for matrix products.
        pinned = next(
            (
                plan
                for plan in plans
                if plan.product or plan.jam or plan.mma or not has_matmul(kernel.nodes)
            ),
            None,
        )
        artifact = KernelArtifact(
            self.name, facts_of(kernel), self.scalars, len(self.buffers), pinned, source=self.source
        )
        super().__init__(artifact, device, routines())

    def binary(self, variant: Variant) -> Binary:
        known = self.artifact.binaries.get(variant)
        return known or cached_binary(self.name, self.source, variant, self.device.target)

    def request_for(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target, *, adopts: bool
    ) -> Request:
        variant, sizes = self.choose(symbols, misaligned, target)
        if self.is_tuned and self.device.runs_kernels:
            variant = tuned(self, variant, sizes, symbols, target)
        if adopts and variant not in self.artifact.binaries:
            if meanwhile := self._stand_in(variant, sizes, target):
                self._compile_later(variant, sizes, symbols)
                return self.request(meanwhile, sizes, symbols, target)
            self.adopt(variant, sizes, symbols)
        if self.on_request is not None:
            self.on_request(self._described(variant, sizes, symbols, ()))
        return self.request(variant, sizes, symbols, target)

    def adopt(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> None:
        if variant not in self.artifact.binaries:
            with compiling(self.name), without_collections():
                self._announce(variant, sizes, symbols)
                self.artifact.binaries[variant] = self.binary(variant)

    def _announce(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> None:
        plan = format_plan(variant.plan)
        log.debug("%s at %s: %s, as %s", self.name, sizes.extents, plan, variant.reason)
        if self.record is not None:
            self.record(self._described(variant, sizes, symbols, self._stages(variant)))

    def _stand_in(self, variant: Variant, sizes: Sizes, target: Target) -> Variant | None:
        must_wait = torch.are_deterministic_algorithms_enabled() or variant in self._failed
        is_chosen = self.artifact.pinned or self.is_tuned or variant.plan.product
        if not self.in_background or must_wait or is_chosen or not isinstance(target, CpuTarget):
            return None
        return stand_in(variant, list(self.artifact.binaries), sizes, target)

    def _compile_later(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> None:
        def adopt(binary: Binary | None) -> None:
            if binary is None:
                self._failed.add(variant)
            else:
                self.artifact.binaries.setdefault(variant, binary)
            self.on_change()

        if variant not in self._ordered:
            self._ordered.add(variant)
            self._announce(variant, sizes, symbols)
            compile_later((self.name, self.source, variant, self.device.target), adopt)

    def _stages(self, variant: Variant) -> tuple[Stage, ...]:
        return kernel_stages(self.source, variant, self.device.target) if self.keeps_stages else ()

    def _described(
        self, variant: Variant, sizes: Sizes, symbols: Sequence[int], stages: tuple[Stage, ...]
    ) -> KernelRecord:
        moved = sum(
            sizes.traffic(pattern) for pattern in sizes.patterns if pattern.facts.buffer is not None
        )
        operations = 2 * sizes.points if variant.plan.product else 0

        def measure() -> Timing:
            with contextlib.ExitStack() as stack:
                builtins = self.device.builtins
                stack.callback(builtins.leave_device, builtins.enter_device())
                request = self.request(variant, sizes, symbols, self.device.target)
                tensors = made_up(self.device, self.buffers, [request.sizes])
                run = trial(self.device.launcher(request), len(self.scalars), tensors)
                return against_floor(self.device, run, moved, operations)

        return KernelRecord(
            name=self.name,
            ops=self.ops,
            plan=format_plan(variant.plan),
            reason=variant.reason,
            extents=sizes.extents,
            lines=self.lines,
            bytes_moved=moved,
            bytes_saved=self.saved_bytes,
            stages=stages,
            code=tuple(linecache.getline(*place).strip() for place in self.lines),
            operations=operations,
            only_copies=self.only_copies,
            measure=measure if self.device.runs_kernels and not self.indexes_by_data else None,
        )
