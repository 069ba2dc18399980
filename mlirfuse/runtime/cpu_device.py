"""Launches kernels on this processor."""

import functools
import mmap
import struct
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from mlirfuse.host_abi import LAUNCH_ON_CPU, CpuLaunch
from mlirfuse.launch import THREADS
from mlirfuse.runtime.cpu_loader import has_sleef, load_builtin, load_object
from mlirfuse.runtime.device import Device, Launcher, Request, saturates_e4m3
from mlirfuse.targets import CpuTarget, host_cpu

_load = functools.lru_cache(maxsize=1024)(load_object)
# The allocator maps a result this large afresh for each call. Faulting it in 4 KB at a time takes
# several times as long as the kernel that fills it, so Linux is asked for huge pages, as by NumPy.
SMALLEST_IN_HUGE_PAGES = 8 << 20


class CpuDevice(Device):
    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None) -> None:
        target = target or host_cpu()
        sleef = int(target.sleef and has_sleef())
        self.target = replace(target, saturate_e4m3=saturates_e4m3("cpu"), sleef=sleef)

    def launcher(self, request: Request) -> Launcher:
        binary, launch, sizes = request.binary, request.binary.launch, request.sizes
        kernel = _load(binary.code, binary.name, binary.libraries)
        huge = [pair for pair in request.written.items() if pair[1] >= SMALLEST_IN_HUGE_PAGES]
        record = CpuLaunch(
            torch=self.builtins,
            fixed=launch.fixed_arguments(sizes),
            kinds=request.kinds,
            owner=kernel,
            entry=kernel.address,
            # GOMP ends the threads that a smaller team leaves out, so take all of them or none.
            threads=torch.get_num_threads if request.planned[THREADS] > 1 else (1).__index__,
            workspace_bytes=launch.workspace_bytes.evaluate(sizes),
            thread_bytes=launch.thread_bytes.evaluate(sizes),
            huge=b"".join(struct.pack("qq", *pair) for pair in huge),
            page=mmap.PAGESIZE,
            advice=getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL),
        )
        return load_builtin(request.launchers, LAUNCH_ON_CPU, record)

    def time(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
