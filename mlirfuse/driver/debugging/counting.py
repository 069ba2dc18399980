"""Counts what a profiled run executes: each graph's calls, and each kernel's at each size."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.records import GraphRecord, KernelRecord, RegionRecord
from mlirfuse.runtime.chain import ChainRequest
from mlirfuse.runtime.device import Request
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
    launches, requested = Counter[KernelRecord](), list[KernelRecord]()

    def count(requests: Sequence[Request | ChainRequest]) -> None:
        repeats = (
            [request.blocks] * len(request.stages) if isinstance(request, ChainRequest) else [1]
            for request in requests
        )
        for kernel, times in zip(requested, itertools.chain(*repeats), strict=True):
            launches[kernel] += times

    record.launches, region.on_requests = launches, count
    for kernel in kernels:
        kernel.on_request = requested.append

    def run(*arguments: Any) -> Any:
        requested.clear()
        region.forget_shapes()
        return region.run(*arguments)

    return run
