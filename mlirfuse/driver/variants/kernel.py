"""A fused kernel and its variants: picks, and on first use compiles, the one for a call's sizes."""

import contextlib
import fnmatch
import linecache
import logging
from collections.abc import Callable, Container, Sequence

from mlirfuse.driver.variants.binaries import Binary, compile_binary
from mlirfuse.driver.variants.trials import against_floor, made_up, trial
from mlirfuse.ir.functions import Function
from mlirfuse.ir.locations import lines_at
from mlirfuse.ir.views.host import SAVED_BYTES
from mlirfuse.ir.views.kernel import OPS
from mlirfuse.ir.views.kernel_reader import read_kernel
from mlirfuse.options import Options
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.progress import compiling
from mlirfuse.records import KernelRecord, Stage, Timing
from mlirfuse.runtime.device import Device, Launch, Request, scalar_codes
from mlirfuse.schedule.choices import choose_variant, general_variant
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.size_class import Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan
from mlirfuse.sizes import Kind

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
        self.scalars = scalar_codes(kernel.parameters)
        # The symbols that count partial results, and whether those keep the columns.
        self.part_symbols = {
            p.splits.of_kind(Kind.SYMBOL)[0].number: p.keeps_columns for p in kernel.partials
        }
        plans = (
            plan
            for name, plan in (options.plans or {}).items()
            if fnmatch.fnmatchcase(self.name, name)
        )
        self.pinned = next(map(parse_plan, plans), None)
        self.variants: dict[Variant, Binary] = {}

    def choose(self, symbols: Sequence[int], misaligned: Container[int]) -> tuple[Variant, Sizes]:
        sizes = self.facts.at(symbols, misaligned)
        return self.bounded(choose_variant(sizes, self.device.target, self.pinned), sizes), sizes

    def bounded(self, variant: Variant, sizes: Sizes) -> Variant:
        if variant in self.variants or len(self.variants) < MOST_VARIANTS:
            return variant
        return general_variant(sizes, self.device.target, f"past {MOST_VARIANTS} variants")

    def with_parts(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> list[int]:
        """The symbols, with the numbers of partial results that the variant leaves."""
        filled = list(symbols)
        for number, keeps_columns in self.part_symbols.items():
            filled[number] = self.device.parts_across_rows(
                variant, sizes, keeps_columns=keeps_columns
            )
        return filled

    def binary(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> Binary:
        if variant not in self.variants:
            with compiling(self.name):
                self.variants[variant] = self._compile(variant, sizes, symbols)
        return self.variants[variant]

    def launcher(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> Launch:
        return self.launcher_of(self.binary(variant, sizes, symbols), variant, sizes, symbols)

    def launcher_of(
        self, binary: Binary, variant: Variant, sizes: Sizes, symbols: Sequence[int]
    ) -> Launch:
        return self.device.launcher(
            binary, Request(variant, sizes, symbols, self.scalars, len(self.buffers))
        )

    def _compile(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> Binary:
        plan = format_plan(variant.plan)
        log.debug("%s at %s: %s, as %s", self.name, sizes.extents, plan, variant.reason)
        if self.record is not None:
            self.record(self._described(variant, sizes, symbols))
        return self.device.binary(self.name, self.source, variant)

    def _described(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> KernelRecord:
        stages: list[Stage] = []
        if self.keeps_stages:  # afresh, as the cache has only the binary
            compile_binary(self.source, variant, self.device.target, stages)
        moved = sum(
            sizes.traffic(pattern) for pattern in sizes.patterns if pattern.facts.buffer is not None
        )

        def measure() -> Timing:
            with self.device.guard() if self.device.guard else contextlib.nullcontext():
                tensors = made_up(self.device, self.buffers, [symbols])
                run = trial(self.launcher(variant, sizes, symbols), len(self.scalars), tensors)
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
