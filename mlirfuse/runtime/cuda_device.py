"""Launches kernels through the CUDA driver, on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.errors import CompileError
from mlirfuse.launch import Launch
from mlirfuse.runtime.device import Binary, Launcher, Request, saturates_e4m3
from mlirfuse.runtime.gpu_device import GpuDevice, GpuLaunch
from mlirfuse.targets import OLDEST_GPU, GpuTarget
from mlirfuse.units import WARP, power_of_two_below

_FEWEST_COUNTERS = 1 << 14
# The driver takes about as long to compile PTX as we take to write it, and needs no GIL.
_LOADING_THREADS = 4
_HOST_LEAD_CYCLES = 1_000_000  # the device idles this long, so that a timing leaves the host out

_EMPTY_KERNEL = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }"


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
def _library() -> Any:
    """For what each launch calls, as ctypes takes a third of the bindings' time."""
    return ctypes.CDLL("libcuda.so.1")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA driver error: {getattr(status, 'name', status)}")
    return values[0] if values else None


@contextmanager
def _pushed(context: int) -> Iterator[None]:
    _checked(_driver().cuCtxPushCurrent(context))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent()


def _config(launch: Launch, sized: GpuLaunch) -> _Config:
    kinds, attributes = _driver().CUlaunchAttributeID, []
    if launch.cluster > 1:
        kind = int(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        attributes.append(_Attribute(kind, (launch.cluster, 1, 1)))
    if sized.cooperative:
        attributes.append(_Attribute(int(kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE), (1,)))
    array = (_Attribute * len(attributes))(*attributes)
    grid, block = (sized.blocks, 1, 1), (launch.threads, 1, 1)
    return _Config(grid, block, sized.shared_bytes, None, array, len(array))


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
        device = _checked(driver.cuDeviceGet(index))
        self._context = int(_checked(driver.cuDevicePrimaryCtxRetain(device)))
        self._cache_bytes = properties.L2_cache_size
        self._most_shared = properties.shared_memory_per_block_optin
        self._empty_kernel = self._load(_EMPTY_KERNEL, "empty") if arch >= 90 else None
        self.target = GpuTarget(
            arch=arch,
            sms=properties.multi_processor_count,
            shared=properties.shared_memory_per_multiprocessor,
            threads=properties.max_threads_per_multi_processor,
            saturate_e4m3=saturates_e4m3(self.name),
            cluster=self._largest_cluster(self._context),
        )
        self._functions: dict[Binary, Future[Any]] = {}
        self._loader = ThreadPoolExecutor(_LOADING_THREADS, "mlirfuse-load")
        self._counters: dict[tuple[int, int], torch.Tensor] = {}

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return torch_private._empty_strided_cuda

    @property
    def guard(self) -> Callable[[], AbstractContextManager[object]] | None:
        if torch.cuda.device_count() == 1:
            return None
        return functools.partial(torch_private._DeviceGuard, self.index)

    def available(self) -> GpuTarget:
        """A green context has some of the multiprocessors, where no block may wait for another."""
        context = self._context_of(torch_private._cuda_getCurrentRawStream(self.index))
        if context == self._context:
            return self.target
        kind = _driver().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        sms = _checked(_driver().cuCtxGetDevResource(context, kind)).sm.smCount
        return replace(self.target, sms=sms, cluster=self._largest_cluster(context), cooperative=0)

    def _context_of(self, stream: int) -> int:
        """A new thread has none until torch launches something, and is given the primary one."""
        context = ctypes.c_void_p()
        _library().cuCtxGetCurrent(ctypes.byref(context))
        if context.value is None:
            _checked(_driver().cuCtxSetCurrent(self._context))
        if stream:
            _library().cuStreamGetCtx(ctypes.c_void_p(stream), ctypes.byref(context))
        return context.value or self._context

    def _largest_cluster(self, context: int) -> int:
        """Of blocks that each fill a multiprocessor."""
        if self._empty_kernel is None:
            return GpuTarget.cluster
        driver, config = _driver(), _driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = GpuTarget.cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = WARP, 1, 1
        config.sharedMemBytes = self._most_shared
        with _pushed(context):
            size = _checked(driver.cuOccupancyMaxPotentialClusterSize(self._empty_kernel, config))
        return min(GpuTarget.cluster, power_of_two_below(size))

    def load(self, binary: Binary) -> None:
        if binary not in self._functions:
            self._functions[binary] = self._loader.submit(self._load, binary.code, binary.name)

    def _load(self, ptx: bytes, name: str) -> Any:
        driver = _driver()
        with _pushed(self._context):
            module = _checked(driver.cuModuleLoadData(ptx + b"\0"))
            function = _checked(driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, self._most_shared))
        return function

    def _function(self, binary: Binary) -> Any:
        loading = self._functions[binary]
        # A load can fail for want of memory, which may be free by now.
        return self._load(binary.code, binary.name) if loading.exception() else loading.result()

    def _zeroed_counters(self, stream: int, count: int) -> torch.Tensor:
        """Kernels leave their counters at zero, so those of one stream can share them."""
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=self.name)
        if torch_private._cuda_isCurrentStreamCapturing():
            return zeros(count)  # a graph replays on any stream
        key = self._context_of(stream), stream
        if key not in self._counters or self._counters[key].numel() < count:
            self._counters[key] = zeros(max(count, _FEWEST_COUNTERS))
        return self._counters[key]

    def forget_counters(self) -> None:
        """Free those of the current stream. The next launch that needs them makes new ones."""
        stream = torch_private._cuda_getCurrentRawStream(self.index)
        self._counters.pop((self._context_of(stream), stream), None)

    def launcher_for(self, request: Request, sized: GpuLaunch) -> Launcher:
        launch, config = request.binary.launch, _config(request.binary.launch, sized)
        function = ctypes.c_void_p(int(self._function(request.binary)))
        slots = ctypes.create_string_buffer(sized.fixed + bytes(request.changing.size))
        starts = range(ctypes.addressof(slots), ctypes.addressof(slots) + len(slots) - 1, 8)
        addresses = (ctypes.c_void_p * len(starts))(*starts)
        call = functools.partial(
            _library().cuLaunchKernelEx, ctypes.byref(config), function, addresses, None
        )
        pack, offset, lock = request.changing.pack_into, len(sized.fixed), threading.Lock()
        current_stream, index = torch_private._cuda_getCurrentRawStream, self.index
        allocate, workspace_bytes = self.allocate, sized.workspace_bytes

        def run(*arguments: float) -> None:
            stream, scratch = current_stream(index), [0, 0]
            if workspace_bytes:
                workspace = allocate((workspace_bytes,), (1,), torch.uint8)
                scratch[0] = workspace.data_ptr()
                if sized.counters:
                    counters = self._zeroed_counters(stream, sized.counters)
                    scratch[1] = counters.data_ptr()
                if launch.clears_workspace:
                    self._context_of(stream)
                    _checked(
                        _driver().cuMemsetD32Async(scratch[0], 0, workspace_bytes // 4, stream)
                    )
            with lock:
                pack(slots, offset, *arguments, *scratch)
                config.stream = stream
                if call():
                    self._context_of(stream)
                    _checked((_driver().CUresult(call()),))

        return run

    def time(self, run: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.empty(2 * self._cache_bytes, dtype=torch.int8, device=self.name).max()  # empties L2
        torch_private._sleep(_HOST_LEAD_CYCLES)
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
