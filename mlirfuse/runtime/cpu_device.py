"""Launches kernels on this processor."""

import functools
import mmap
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from mlirfuse.errors import CompileError
from mlirfuse.host_abi import LAUNCH_ON_CPU, RUN_CHAIN, CpuLaunch
from mlirfuse.launch import THREADS
from mlirfuse.runtime.chain import ChainRequest
from mlirfuse.runtime.cpu_loader import has_openmp, has_sleef, load_builtin, load_object
from mlirfuse.runtime.device import Device, Launcher, Request, saturates_e4m3
from mlirfuse.targets import CpuTarget, host_cpu

_load = functools.lru_cache(maxsize=1024)(load_object)
# The allocator maps a result this large afresh for each call. Faulting it in 4 KB at a time takes
# several times as long as the kernel that fills it, so Linux is asked for huge pages, as by NumPy.
SMALLEST_IN_HUGE_PAGES = 8 << 20


def _advice(written: Mapping[int, int]) -> dict[str, Any]:
    huge = (pair for pair in written.items() if pair[1] >= SMALLEST_IN_HUGE_PAGES)
    return {
        "huge": b"".join(struct.pack("qq", *pair) for pair in huge),
        "page": mmap.PAGESIZE,
        "advice": getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL),
    }


class CpuDevice(Device):
    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None) -> None:
        if not has_openmp():
            raise CompileError("CPU kernels need a torch that is built with OpenMP")
        target = target or host_cpu()
        sleef = int(target.sleef and has_sleef())
        self.target = replace(target, saturate_e4m3=saturates_e4m3("cpu"), sleef=sleef)

    def launcher(self, request: Request | ChainRequest) -> Launcher:
        if isinstance(request, ChainRequest):
            return self._chain_launcher(request)
        binary, launch, sizes = request.binary, request.binary.launch, request.sizes
        kernel = _load(binary.code, binary.name, binary.libraries)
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
            **_advice(request.written),
        )
        return load_builtin(request.launchers, LAUNCH_ON_CPU, record)

    def _chain_launcher(self, request: ChainRequest) -> Launcher:
        binaries, routines = [stage.binary for stage in request.stages], request.stages[0].launchers
        stages = [_load(binary.code, binary.name, binary.libraries) for binary in binaries]
        runner = _load(routines, RUN_CHAIN)
        record = CpuLaunch(
            torch=self.builtins,
            fixed=request.fixed_arguments([stage.address for stage in stages]),
            kinds=request.kinds,
            owner=(runner, stages),
            entry=runner.address,
            threads=torch.get_num_threads,
            workspace_bytes=0,
            thread_bytes=request.thread_bytes,
            **_advice(request.written),
        )
        return load_builtin(routines, LAUNCH_ON_CPU, record)

    def time(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
