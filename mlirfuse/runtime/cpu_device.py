"""Launches kernels on this processor."""

import functools
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from mlirfuse import torch_private
from mlirfuse.launch import THREADS
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.runtime.device import Device, Launcher, Request, saturates_e4m3
from mlirfuse.runtime.huge_pages import with_huge_pages
from mlirfuse.targets import CpuTarget, host_cpu

_load = functools.lru_cache(maxsize=1024)(load_object)
_callers = threading.local()


class CpuDevice(Device):
    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None) -> None:
        self.target = replace(target or host_cpu(), saturate_e4m3=saturates_e4m3("cpu"))

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return torch_private._empty_strided_cpu

    def workspace(self, size: int) -> int:
        """The address of so many bytes. The calling thread keeps them, as fresh pages are slow."""
        if getattr(_callers, "size", 0) < size:
            _callers.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            _callers.size, _callers.address = size, _callers.memory.data_ptr()
        address: int = _callers.address
        return address

    def launcher(self, request: Request) -> Launcher:
        binary, launch, sizes = request.binary, request.binary.launch, request.sizes
        entry = _load(binary.code, binary.name, binary.libraries).as_kernel()
        common, own = launch.workspace_bytes.evaluate(sizes), launch.thread_bytes.evaluate(sizes)
        fixed, changing = launch.fixed_arguments(sizes), request.changing.format[1:]
        pack, workspace = struct.Struct(f"<q{len(fixed)}s{changing}").pack, self.workspace
        is_pooled, available = request.planned[THREADS] > 1, torch.get_num_threads

        def run(*arguments: float) -> int:
            # GOMP ends the threads that a smaller team leaves out, so take all of them or none.
            threads = available() if is_pooled else 1
            size = common + threads * own
            status: int = entry(pack(threads, fixed, *arguments, size and workspace(size), 0))
            return status

        return with_huge_pages(run, request.written)

    def time(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
