"""A fused kernel and its variants: picks, and on first use compiles, the one for a call's sizes."""

import contextlib
import fnmatch
import linecache
import logging
from collections.abc import Callable, Container, Sequence

from mlirfuse.driver.garbage import without_collections
from mlirfuse.driver.host_code import routines
from mlirfuse.driver.variants.binaries import cached_binary, compile_kernel
from mlirfuse.driver.variants.trials import against_floor, made_up, trial
from mlirfuse.ir.functions import Function
from mlirfuse.ir.locations import lines_at
from mlirfuse.ir.views.host import SAVED_BYTES
from mlirfuse.ir.views.kernel import OPS
from mlirfuse.ir.views.kernel_reader import read_kernel
from mlirfuse.ir.views.nodes import has_matmul
from mlirfuse.launch import changing_arguments
from mlirfuse.options import Options
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.progress import compiling
from mlirfuse.records import KernelRecord, Stage, Timing
from mlirfuse.runtime.device import Binary, Device, Request
from mlirfuse.schedule.choices import choose_variant, general_variant, planned_numbers
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.size_class import Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan
from mlirfuse.targets import Target

log = logging.getLogger(__name__)

# Past this many variants of one kernel, a general one serves the sizes that none of them fits.
MOST_VARIANTS = 32


class FusedKernel:
    """`record` is told of each variant that is compiled."""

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
        self.name, self.device, self.record = function.name, device, record
        self.keeps_stages = keeps_stages
        self.ops = tuple(function.strings(OPS))
        self.lines = tuple(sorted(lines_at([function.op.location])))
        self.saved_bytes: int = function.op.attributes[SAVED_BYTES].value
        self.source: str = function.op.get_asm(use_local_scope=True)
        self.facts, self.buffers = facts_of(kernel), kernel.buffers
        self.checks_indices = kernel.checks_indices
        self.scalars = kernel.parameters
        pins = (options.plans or {}).items()
        plans = (parse_plan(plan) for name, plan in pins if fnmatch.fnmatchcase(self.name, name))
        # A pattern such as "*" with a plan of loops is not meant for matrix products.
        self.pinned = next((p for p in plans if p.product or not has_matmul(kernel.nodes)), None)
        self.variants: set[Variant] = set()

    def choose(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target
    ) -> tuple[Variant, Sizes]:
        sizes = self.facts.at(symbols, misaligned)
        return self.bounded(choose_variant(sizes, target, self.pinned), sizes, target), sizes

    def bounded(self, variant: Variant, sizes: Sizes, target: Target) -> Variant:
        if variant in self.variants or len(self.variants) < MOST_VARIANTS:
            return variant
        return general_variant(sizes, target, f"past {MOST_VARIANTS} variants")

    def adopt(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> None:
        """Make it one of the kernel's variants."""
        if variant not in self.variants:
            plan = format_plan(variant.plan)
            log.debug("%s at %s: %s, as %s", self.name, sizes.extents, plan, variant.reason)
            with compiling(self.name), without_collections():
                if self.record is not None:
                    self.record(self._described(variant, sizes, symbols))
                self._binary(variant)
            self.variants.add(variant)

    def _binary(self, variant: Variant) -> Binary:
        self.device.load(
            binary := cached_binary(self.name, self.source, variant, self.device.target)
        )
        return binary

    def request(
        self, variant: Variant, sizes: Sizes, symbols: Sequence[int], target: Target
    ) -> Request:
        """Its `sizes` start with the symbols, which now count the variant's partial results."""
        binary, planned = self._binary(variant), planned_numbers(variant, sizes, target)
        written = {
            len(self.scalars) + (pattern.facts.buffer or 0): sizes.traffic(pattern)
            for pattern in sizes.patterns
            if pattern.facts.writes and not pattern.facts.conditional
        }
        changing = changing_arguments(self.scalars, len(self.buffers))
        values = binary.launch.sizes(symbols, planned)
        return Request(binary, values, planned, changing, written, routines())

    def _described(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> KernelRecord:
        stages: list[Stage] = []
        if self.keeps_stages:  # afresh, as the cache has only the binary
            compile_kernel(self.source, variant, self.device.target, stages)
        moved = sum(
            sizes.traffic(pattern) for pattern in sizes.patterns if pattern.facts.buffer is not None
        )

        def measure() -> Timing:
            with contextlib.ExitStack() as stack:
                builtins = self.device.builtins
                stack.callback(builtins.leave_device, builtins.enter_device())
                request = self.request(variant, sizes, symbols, self.device.target)
                tensors = made_up(self.device, self.buffers, [request.sizes])
                run = trial(self.device.launcher(request), len(self.scalars), tensors)
                return against_floor(self.device, run, moved)

        return KernelRecord(
            name=self.name,
            ops=self.ops,
            plan=format_plan(variant.plan),
            reason=variant.reason,
            extents=sizes.extents,
            lines=self.lines,
            bytes_moved=moved,
            bytes_saved=self.saved_bytes,
            stages=tuple(stages),
            code=tuple(linecache.getline(*place).strip() for place in self.lines),
            measure=measure if self.device.runs_kernels and not self.checks_indices else None,
        )
