"""Launches kernels through the CUDA driver, on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.errors import CompileError
from mlirfuse.host_abi import LAUNCH_ON_GPU, GpuLaunch, Torch
from mlirfuse.launch import Launch
from mlirfuse.runtime.cpu_loader import load_builtin
from mlirfuse.runtime.device import Binary, Launcher, Request, saturates_e4m3
from mlirfuse.runtime.gpu_device import GpuDevice, SizedLaunch
from mlirfuse.targets import OLDEST_GPU, GpuTarget
from mlirfuse.units import WARP, power_of_two_below

_SHARED_COUNTERS = 1 << 14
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


def _address(name: str) -> int:
    return ctypes.cast(_library()[name], ctypes.c_void_p).value or 0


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


def _config(launch: Launch, sized: SizedLaunch) -> _Config:
    kinds, attributes = _driver().CUlaunchAttributeID, []
    if launch.cluster > 1:
        kind = int(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        attributes.append(_Attribute(kind, (launch.cluster, 1, 1)))
    if sized.cooperative:
        attributes.append(_Attribute(int(kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE), (1,)))
    if launch.early:
        kind = int(kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        attributes.append(_Attribute(kind, (1,)))
    array = (_Attribute * len(attributes))(*attributes)
    grid, block = (sized.blocks, 1, 1), (launch.threads, 1, 1)
    return _Config(grid, block, sized.shared_bytes, None, array, len(array))


class CudaDevice(GpuDevice):
    loads_in_background = True

    def __init__(self, index: int) -> None:
        if torch.version.hip:
            raise CompileError("kernels need an NVIDIA GPU, and this torch is built for ROCm")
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
        self._counters: dict[int, torch.Tensor] = {}
        self._shadows: dict[int, int] = {}

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return torch_private._empty_strided_cuda

    @functools.cached_property
    def builtins(self) -> Torch:
        enter = functools.partial(torch_private._cuda_exchangeDevice, self.index)
        leave = torch_private._cuda_maybeExchangeDevice
        return super().builtins._replace(enter_device=enter, leave_device=leave)

    def available(self) -> GpuTarget:
        """A green context has some of the multiprocessors, where no block may wait for another."""
        context = self._context_of(torch_private._cuda_getCurrentRawStream(self.index))
        if context == self._context:
            return self.target
        kind = _driver().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        sms = _checked(_driver().cuCtxGetDevResource(context, kind)).sm.smCount
        return replace(self.target, sms=sms, cluster=self._largest_cluster(context), cooperative=0)

    def is_whole(self, stream: int) -> bool:
        return self._context_of(stream) == self._context

    def shadow_of(self, stream: int) -> int:
        """A stream of our own, on which to capture the graphs that will replay on this one."""
        if stream not in self._shadows:
            flags = _driver().CUstream_flags.CU_STREAM_NON_BLOCKING
            with _pushed(self._context):
                shadow = int(_checked(_driver().cuStreamCreate(flags)))
            self._new_counters(0, shadow)
            self._shadows[stream] = shadow
        return self._shadows[stream]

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

    def _new_counters(self, count: int, key: int) -> torch.Tensor:
        """Kernels leave their counters at zero, so those of one stream can share them."""
        if count <= _SHARED_COUNTERS and key in self._shadows.values():
            return self._counters[key]
        is_shared = count <= _SHARED_COUNTERS and not torch_private._cuda_isCurrentStreamCapturing()
        count = _SHARED_COUNTERS if is_shared else count  # a captured graph replays on any stream
        counters = torch.zeros(count, dtype=torch.int32, device=self.name)
        return self._counters.setdefault(key, counters) if is_shared else counters

    def forget_counters(self) -> None:
        """Free those of the current stream. The next launch that needs them makes new ones."""
        stream = torch_private._cuda_getCurrentRawStream(self.index)
        self._counters.pop(stream or self._context_of(stream), None)

    def launcher_for(self, request: Request, sized: SizedLaunch) -> Launcher:
        launch, config = request.binary.launch, _config(request.binary.launch, sized)
        record = GpuLaunch(
            torch=self.builtins,
            fixed=sized.fixed,
            kinds=request.kinds,
            owner=config,
            function=int(self._function(request.binary)),
            config=bytes(config),
            stream_offset=_Config.stream.offset,
            stream=functools.partial(torch_private._cuda_getCurrentRawStream, self.index),
            context=self._context,
            workspace_bytes=sized.workspace_bytes,
            clears_workspace=launch.clears_workspace,
            has_counters=sized.counters > 0,
            counters=self._counters if sized.counters <= _SHARED_COUNTERS else {},
            is_capturing=torch_private._cuda_isCurrentStreamCapturing,
            new_counters=functools.partial(self._new_counters, sized.counters),
            refuse=lambda status: _checked((_driver().CUresult(status),)),
            launch=_address("cuLaunchKernelEx"),
            clear=_address("cuMemsetD32Async"),
            get_context=_address("cuCtxGetCurrent"),
            set_context=_address("cuCtxSetCurrent"),
        )
        return load_builtin(request.launchers, LAUNCH_ON_GPU, record)

    def launch_listed(self, binary: Binary, sized: SizedLaunch) -> None:
        config, function = _config(binary.launch, sized), int(self._function(binary))
        config.stream = stream = torch_private._cuda_getCurrentRawStream(self.index)
        self._context_of(stream)
        parameters = (ctypes.c_char_p * 1)(sized.fixed)
        status = _library().cuLaunchKernelEx(
            ctypes.byref(config), ctypes.c_void_p(function), parameters, None
        )
        _checked((_driver().CUresult(status),))

    def time(self, run: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.empty(2 * self._cache_bytes, dtype=torch.int8, device=self.name).max()  # empties L2
        torch_private._sleep(_HOST_LEAD_CYCLES)
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
