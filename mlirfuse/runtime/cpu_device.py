"""Launches kernels on this processor."""

import functools
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from mlirfuse.driver.variants.binaries import Binary
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.runtime.device import Device, Launch, Request, saturates_e4m3
from mlirfuse.runtime.huge_pages import with_huge_pages
from mlirfuse.schedule.cpu.planner import CACHE_LINE, division_of
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.plan import ceil_div
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import CpuTarget, host_cpu

_load = functools.lru_cache(maxsize=1024)(load_object)


class CpuDevice(Device):
    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None) -> None:
        self.target = replace(target or host_cpu(), saturate_e4m3=saturates_e4m3("cpu"))

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return torch._C._dynamo.guards._empty_strided_cpu

    def parts_across_rows(self, variant: Variant, sizes: Sizes, *, keeps_columns: bool) -> int:
        return division_of(variant.plan, sizes, self.target).row_groups

    def launcher(self, binary: Binary, request: Request) -> Launch:
        entry = _load(binary.code, binary.name).as_kernel()
        division = division_of(request.variant.plan, request.sizes, self.target)
        workspace_bytes = binary.footprint.workspace_bytes * division.row_tiles * division.splits
        lines = ceil_div(request.sizes.count(request.sizes.reduced), CACHE_LINE)
        row_bytes = binary.footprint.cached_bytes * lines * CACHE_LINE
        layout = f"<4q{len(request.symbols)}q{request.scalars}{request.buffers}Q"
        pack, symbols, allocate = struct.Struct(layout).pack, tuple(request.symbols), self.allocate
        groups, parts, most, available = (
            division.row_groups,
            division.splits,
            division.most_threads,
            torch.get_num_threads,
        )

        def launch(*arguments: float) -> int:
            # GOMP ends the threads that a smaller team leaves out, so take all of them or none.
            threads = available() if most > 1 else 1
            size = workspace_bytes + threads * row_bytes
            workspace = allocate((size,), (1,), torch.uint8) if size else None
            address = 0 if workspace is None else workspace.data_ptr()
            status: int = entry(pack(threads, groups, parts, address, *symbols, *arguments))
            return status

        sizes, first = request.sizes, len(request.scalars)
        stores = (
            pattern
            for pattern in sizes.patterns
            if pattern.facts.writes and not pattern.facts.conditional
        )
        written = {
            first + (pattern.facts.buffer or 0): sizes.traffic(pattern) for pattern in stores
        }
        return with_huge_pages(launch, written)

    def time(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
