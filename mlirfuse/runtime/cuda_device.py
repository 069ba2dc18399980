"""Launches kernels through the CUDA driver, on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch

from mlirfuse.driver.variants.binaries import Binary
from mlirfuse.errors import CompileError
from mlirfuse.runtime.device import Launch, saturates_e4m3
from mlirfuse.runtime.gpu_device import GpuDevice, GpuLaunch
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import OLDEST_GPU, GpuTarget

_FEWEST_COUNTERS = 1 << 14
# The driver takes about as long to compile PTX as we take to write it, and needs no GIL.
_LOADING_THREADS = 4
_HOST_LEAD_CYCLES = 1_000_000  # the device idles this long, so that a timing leaves the host out


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CompileError(
            "CUDA tensors need mlirfuse's `cuda` extra: install `mlirfuse[cuda]`"
        ) from error
    return driver


@functools.cache
def _launch_kernel() -> Any:
    """Through ctypes, which takes a third of the bindings' time for a call."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA driver error: {getattr(status, 'name', status)}")
    return values[0] if values else None


class CudaDevice(GpuDevice):
    loads_in_background = True

    def __init__(self, index: int) -> None:
        driver, properties = _driver(), torch.cuda.get_device_properties(index)
        arch = 10 * properties.major + properties.minor
        if arch < OLDEST_GPU:
            raise CompileError(
                f"{properties.name} is sm_{arch}, and kernels need sm_{OLDEST_GPU} or newer"
            )
        self.index, self.name = index, f"cuda:{index}"
        self.target = GpuTarget(
            arch=arch,
            sms=properties.multi_processor_count,
            shared=properties.shared_memory_per_multiprocessor,
            threads=properties.max_threads_per_multi_processor,
            saturate_e4m3=saturates_e4m3(self.name),
        )
        self._context = _checked(
            driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index)))
        )
        self._cache_bytes, self._most_shared = (
            properties.L2_cache_size,
            properties.shared_memory_per_block_optin,
        )
        self._functions: dict[Binary, Future[Any]] = {}
        self._loader = ThreadPoolExecutor(_LOADING_THREADS, "mlirfuse-load")
        self._counters: dict[int, torch.Tensor] = {}

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return torch._C._dynamo.guards._empty_strided_cuda

    @property
    def guard(self) -> Callable[[], AbstractContextManager[object]] | None:
        return (
            functools.partial(torch.cuda._DeviceGuard, self.index)
            if torch.cuda.device_count() > 1
            else None
        )

    def binary(self, name: str, source: str, variant: Variant) -> Binary:
        binary = super().binary(name, source, variant)
        if binary not in self._functions:
            self._functions[binary] = self._loader.submit(self._load, binary)
        return binary

    def _load(self, binary: Binary) -> Any:
        driver = _driver()
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            module = _checked(driver.cuModuleLoadData(binary.code + b"\0"))
            function = _checked(driver.cuModuleGetFunction(module, binary.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, self._most_shared))
        finally:
            driver.cuCtxPopCurrent()
        return function

    def _function(self, binary: Binary) -> Any:
        loading = self._functions[binary]
        # A load can fail for want of memory, which may be free by now.
        return self._load(binary) if loading.exception() else loading.result()

    def _zeroed_counters(self, stream: int, count: int) -> torch.Tensor:
        """Kernels leave their counters at zero, so those of one stream can share them."""
        if torch._C._cuda_isCurrentStreamCapturing():
            return torch.zeros(
                count, dtype=torch.int32, device=self.name
            )  # a graph replays anywhere
        counters = self._counters.get(stream)
        if counters is None or counters.numel() < count:
            counters = torch.zeros(
                max(count, _FEWEST_COUNTERS), dtype=torch.int32, device=self.name
            )
            self._counters[stream] = counters
        return counters

    def _clear(self, address: int, size: int, stream: int) -> None:
        driver = _driver()
        _checked(driver.cuCtxSetCurrent(self._context))
        _checked(driver.cuMemsetD32Async(address, 0, size // 4, stream))

    def forget_counters(self) -> None:
        """Free those of the current stream. The next launch that needs them makes new ones."""
        self._counters.pop(torch._C._cuda_getCurrentRawStream(self.index), None)

    def _config(self, launch: GpuLaunch) -> _Config:
        kinds, attributes = _driver().CUlaunchAttributeID, []
        if launch.cluster > 1:
            attributes.append(
                _Attribute(int(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), (launch.cluster, 1, 1))
            )
        if launch.cooperative:
            attributes.append(_Attribute(int(kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE), (1,)))
        array = (_Attribute * len(attributes))(*attributes)
        return _Config(
            (launch.blocks, 1, 1),
            (launch.threads, 1, 1),
            launch.shared_bytes,
            None,
            array,
            len(array),
        )

    def launcher_for(self, binary: Binary, launch: GpuLaunch) -> Launch:
        function, config = ctypes.c_void_p(int(self._function(binary))), self._config(launch)
        slots = ctypes.create_string_buffer(launch.slots)
        addresses = range(ctypes.addressof(slots), ctypes.addressof(slots) + len(launch.slots), 8)
        call = functools.partial(
            _launch_kernel(),
            ctypes.byref(config),
            function,
            (ctypes.c_void_p * len(addresses))(*addresses),
            None,
        )
        pack, offset, lock = launch.changing.pack_into, launch.offset, threading.Lock()
        current_stream, index, allocate = (
            torch._C._cuda_getCurrentRawStream,
            self.index,
            self.allocate,
        )

        def run(*arguments: float) -> None:
            stream, scratch = current_stream(index), (0, 0)
            if launch.workspace_bytes:
                workspace = allocate((launch.workspace_bytes,), (1,), torch.uint8)
                counters = self._zeroed_counters(stream, launch.counters)
                scratch = workspace.data_ptr(), counters.data_ptr()
                if launch.clears_workspace:
                    self._clear(scratch[0], launch.workspace_bytes, stream)
            with lock:
                pack(slots, offset, *arguments, *scratch)
                config.stream = stream
                if call():  # a new thread has no context until torch itself launches something
                    _checked(_driver().cuCtxSetCurrent(self._context))
                    _checked((_driver().CUresult(call()),))

        return run

    def time(self, run: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.empty(2 * self._cache_bytes, dtype=torch.int8, device=self.name).max()  # empties L2
        torch.cuda._sleep(_HOST_LEAD_CYCLES)
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
