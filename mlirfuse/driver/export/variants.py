"""Compiles a region's kernels for the whole range of its sizes."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from mlirfuse.driver.export.samples import LARGEST_SIZE, samples
from mlirfuse.driver.variants.binaries import cached_binary
from mlirfuse.progress import compiling
from mlirfuse.runtime.artifact import KernelArtifact, RegionArtifact
from mlirfuse.runtime.device import Binary, Device
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.runtime.region import requests_of
from mlirfuse.schedule.choices import choose_variant, general_variant
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import Target

# Each takes about a tenth of a second to compile. Other sizes get the nearest or the general one.
MOST_VARIANTS = 16


class _ImpossibleSizesError(Exception):
    """A sample that no call can have."""


def with_all_variants(region: RegionArtifact, device: Device) -> RegionArtifact:
    kernels = {kernel.name: _Survey(kernel, device, region) for kernel in region.kernels}
    for at in samples(region.sizes):
        with contextlib.suppress(_ImpossibleSizesError, ZeroDivisionError):
            symbols = region.signature.symbols(*at)
            if min(symbols, default=0) >= 0 and not region.signature.has_an_empty_tensor(at):
                requests_of(region.program, kernels, symbols, (), device.target, adopts=True)
    line = (
        Path(region.line[0]).name,
        region.line[1],
    )  # its folder is private
    return replace(region, kernels=[kernel.surveyed() for kernel in kernels.values()], line=line)


class _Survey(Kernel):
    """Compiles the planner's choice for each size that it meets, and notes the sizes."""

    def __init__(self, artifact: KernelArtifact, device: Device, region: RegionArtifact) -> None:
        super().__init__(replace(artifact, binaries={}), device, region.code.routines)
        self.extents: dict[Variant, list[tuple[int, ...]]] = {}
        self.general: Variant | None = None
        # The number of partial results, and a chain's block of rows, follow the machine.
        self.is_static = not region.sizes and all(
            axis.bound.constant for axis in artifact.facts.axes
        )

    def binary(self, variant: Variant) -> Binary:
        artifact = self.artifact
        if variant not in artifact.binaries:
            with compiling(artifact.name):
                binary = cached_binary(artifact.name, artifact.source, variant, self.device.target)
            artifact.binaries[variant] = binary
        return artifact.binaries[variant]

    def choose(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target
    ) -> tuple[Variant, Sizes]:
        sizes = self.artifact.facts.at(symbols, misaligned)
        if self.extents and sizes.points > LARGEST_SIZE:
            raise _ImpossibleSizesError
        if self.general is None and (self.device.needs_alignment or not self.is_static):
            self.general = general_variant(sizes, target, "it serves every size")
            self.binary(self.general)
        variant = choose_variant(sizes, target)
        if self.general and variant not in self.extents and len(self.extents) >= MOST_VARIANTS:
            return self.general, sizes
        if sizes.extents not in self.extents.setdefault(variant, []):
            self.extents[variant].append(sizes.extents)
        return variant, sizes

    def surveyed(self) -> KernelArtifact:
        return replace(self.artifact, extents=self.extents, general=self.general)
