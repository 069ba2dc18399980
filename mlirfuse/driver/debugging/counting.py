"""Counts what a profiled run executes: each graph's calls, and each kernel's at each size."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.records import GraphRecord, RegionRecord
from mlirfuse.runtime.program import Program
from mlirfuse.runtime.region import CompiledRegion


def counting_calls(program: Program, record: GraphRecord) -> Program:
    def run(arguments: list[Any]) -> Any:
        record.calls = (record.calls or 0) + 1
        return program(arguments)

    record.calls, counting = 0, Program(run)
    vars(counting).update(vars(program))
    return counting


def counting_launches(
    region: CompiledRegion, kernels: Sequence[FusedKernel], record: RegionRecord
) -> Callable[..., Any]:
    """A kernel hears only of shapes that its region does not know, so the region forgets them."""
    record.launches = Counter()
    for kernel in kernels:
        kernel.launches = record.launches

    def run(*arguments: Any) -> Any:
        region.forget_shapes()
        return region.run(*arguments)

    return run
