"""Captures CUDA graphs, within a budget and without disturbing the rest of the process."""

import contextlib
import gc
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

import torch

from mlirfuse import torch_private
from mlirfuse.runtime.cuda_device import CudaDevice

# What all graphs of a device may keep: intermediates, and copies of their inputs and results.
SHARE_OF_MEMORY = 0.05
MOST_GRAPHS = 256

T = TypeVar("T")
_pools: "weakref.WeakValueDictionary[object, GraphPool]" = weakref.WeakValueDictionary()


class GraphPool:
    """The memory of the graphs that replay on one stream. They share it, one at a time."""

    def __init__(self, device: CudaDevice, stream: int) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self.lock, self.bytes, self.graphs = threading.Lock(), 0, 0
        # Libraries keep a workspace for each stream, which no other stream's graphs may get.
        self.stream = torch.cuda.ExternalStream(device.shadow_of(stream), device.index)

    @classmethod
    def of(cls, device: CudaDevice, stream: int) -> "GraphPool":
        """It lives as long as one of its graphs holds it."""
        return _pools.setdefault((device.index, stream), cls(device, stream))

    def check_budget(self) -> None:
        pools = [pool for pool in _pools.values() if pool.device is self.device]
        total = torch.cuda.get_device_properties(self.device.index).total_memory
        too_many = sum(pool.graphs for pool in pools) > MOST_GRAPHS
        if too_many or sum(pool.bytes for pool in pools) > SHARE_OF_MEMORY * total:
            raise RuntimeError("the device has enough CUDA graphs")

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self.device.index)
        try:
            yield
        finally:
            self.bytes += max(0, torch.cuda.memory_reserved(self.device.index) - before)
            self.graphs += 1

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Nothing of `work` runs on the device, so after an exception it can just be run."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        with contextlib.ExitStack() as stack, torch.cuda.stream(self.stream):
            gc.disable()  # freeing another graph would spoil the capture
            stack.callback(gc.enable if collects else gc.disable)
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                return graph, work()
            finally:
                self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves its allocator and its generator capturing. An empty capture resets that.
            with contextlib.suppress(RuntimeError):
                torch_private._cuda_endAllocateToPool(self.device.index, self.handle)
                torch_private._cuda_releasePool(self.device.index, self.handle)
            self.handle = torch.cuda.graph_pool_handle()
            with warnings.catch_warnings(action="ignore"):
                (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
            raise


def other_threads_may_use_cuda() -> bool:
    """During a capture, their `torch.cuda.synchronize()` and their random numbers would raise."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_may_use_cuda, frames.values()))


def _may_use_cuda(innermost: FrameType) -> bool:
    """A thread that waits for another to end, or for a backward pass, doesn't."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    waiting = {"Thread.join", "Future.result", "_engine_run_backward"}
    if any(frame.f_code.co_qualname in waiting for frame in frames[:2]):
        return False
    modules = ((frame.f_globals.get("__name__", ""), frame.f_globals) for frame in frames)
    return any("torch" in names for name, names in modules if not name.startswith("torch._"))
