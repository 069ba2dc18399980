"""Launches kernels on this processor."""

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from mlirfuse.runtime.binaries import Binary
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.runtime.device import Device, Launch, Request, saturates_e4m3
from mlirfuse.schedule.choices import Variant
from mlirfuse.schedule.cpu import division_of
from mlirfuse.schedule.facts import Sizes
from mlirfuse.targets import CpuTarget, host_cpu

# A call through CFUNCTYPE releases the GIL.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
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
        loaded = _load(binary.code, binary.name)
        entry, division = (
            _Entry(loaded.address),
            division_of(request.variant.plan, request.sizes, self.target),
        )
        entry.keep_alive = loaded  # type: ignore[attr-defined]
        workspace_bytes = binary.footprint.workspace_bytes * division.row_tiles * division.parts
        layout = f"<4q{len(request.symbols)}q{request.scalars}{request.buffers}Q"
        pack, symbols, allocate = struct.Struct(layout).pack, tuple(request.symbols), self.allocate
        groups, parts, most, available = (
            division.row_groups,
            division.parts,
            division.most_threads,
            torch.get_num_threads,
        )

        def launch(*arguments: float) -> int:
            # GOMP ends the threads that a smaller team leaves out, so take all of them or none.
            threads = available() if most > 1 else 1
            workspace = allocate((workspace_bytes,), (1,), torch.uint8) if workspace_bytes else None
            address = 0 if workspace is None else workspace.data_ptr()
            status: int = entry(pack(threads, groups, parts, address, *symbols, *arguments))
            return status

        return launch

    def time(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
