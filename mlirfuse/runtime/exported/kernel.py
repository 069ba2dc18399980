"""Chooses among the variants that a file holds, whatever today's planner would prefer."""

import math
from collections.abc import Container, Sequence

from mlirfuse.errors import CompileError
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.schedule.choices import choose_variant, serves
from mlirfuse.schedule.cpu.planner import levels_needed
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget, Target


class ExportedKernel(Kernel):
    """The planner may be of a later release, and the device may not be the one of the export."""

    def choose(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target
    ) -> tuple[Variant, Sizes]:
        artifact, sizes = self.artifact, self.artifact.facts.at(symbols, misaligned)
        if (preferred := choose_variant(sizes, target)) in artifact.extents:
            return preferred, sizes

        def distance(variant: Variant) -> float:
            own = _logarithms(sizes.extents)
            return min(math.dist(own, _logarithms(other)) for other in artifact.extents[variant])

        for variant in sorted(artifact.extents, key=distance):
            is_accurate = (
                isinstance(target, GpuTarget)
                or variant.plan.product is not None  # whose blocks bound the length of a sum
                or sizes.extents in artifact.extents[variant]
                or variant.plan.levels >= levels_needed(variant.plan, sizes)
            )
            if is_accurate and serves(variant, sizes, target):
                return variant, sizes
        if artifact.general and not objection(artifact.general.plan, sizes, target):
            return artifact.general, sizes
        raise CompileError(f"no variant of {artifact.name} can run {sizes.extents} on {target}")


def _logarithms(extents: Sequence[int]) -> list[float]:
    return [math.log1p(extent) for extent in extents]
