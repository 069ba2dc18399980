"""Picks a kernel's variant for a call's sizes, and works out its launch."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from mlirfuse.errors import CompileError
from mlirfuse.launch import changing_arguments
from mlirfuse.runtime.artifact import KernelArtifact
from mlirfuse.runtime.device import Binary, Device, Request
from mlirfuse.schedule.choices import choose_variant, general_variant, planned_numbers
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import Target

# Past this many variants of one kernel, a general one serves the sizes that none of them fits.
MOST_VARIANTS = 32


class Kernel:
    """It has only the artifact's variants. The driver's kernels compile further ones."""

    def __init__(self, artifact: KernelArtifact, device: Device, routines: bytes) -> None:
        self.artifact, self.device, self.routines = artifact, device, routines
        # Called when earlier requests may have a better answer now.
        self.on_change: Callable[[], None] = lambda: None

    def binary(self, variant: Variant) -> Binary:
        if variant not in self.artifact.binaries:
            raise CompileError(f"{self.artifact.name} was not compiled for sizes like these")
        return self.artifact.binaries[variant]

    def choose(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target
    ) -> tuple[Variant, Sizes]:
        sizes = self.artifact.facts.at(symbols, misaligned)
        variant = choose_variant(sizes, target, self.artifact.pinned)
        return self.bounded(variant, sizes, target), sizes

    def bounded(self, variant: Variant, sizes: Sizes, target: Target) -> Variant:
        if variant in self.artifact.binaries or len(self.artifact.binaries) < MOST_VARIANTS:
            return variant
        return general_variant(sizes, target, f"past {MOST_VARIANTS} variants")

    def request_for(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target, *, adopts: bool
    ) -> Request:
        """Unless it `adopts` the variant, the sizes are a guess that may never be called."""
        return self.request(*self.choose(symbols, misaligned, target), symbols, target)

    def listed_request(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target
    ) -> Request:
        """Of a variant whose one launch serves many calls."""
        variant, sizes = self.choose(symbols, misaligned, target)
        variant = replace(variant, plan=replace(variant.plan, listed=True))
        if reason := objection(variant.plan, sizes, target):
            raise CompileError(reason)
        self.adopt(variant, sizes, symbols)
        return self.request(variant, sizes, symbols, target)

    def adopt(self, variant: Variant, sizes: Sizes, symbols: Sequence[int]) -> None:
        """Keep a variant that is about to run. This kind of kernel cannot get new ones."""

    def request(
        self, variant: Variant, sizes: Sizes, symbols: Sequence[int], target: Target
    ) -> Request:
        """Its `sizes` start with the symbols, which now count the variant's partial results."""
        self.device.load(binary := self.binary(variant))
        planned, scalars = planned_numbers(variant, sizes, target), self.artifact.scalars
        written = {
            len(scalars) + (pattern.facts.buffer or 0): sizes.traffic(pattern)
            for pattern in sizes.patterns
            if pattern.facts.writes and not pattern.facts.conditional
        }
        changing = changing_arguments(scalars, self.artifact.buffer_count)
        values = binary.launch.sizes(symbols, planned)
        return Request(binary, values, planned, changing, written, self.routines, variant)
