"""Decides which calls of a compiled graph are replayed as a CUDA graph."""

import logging
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.runtime.cuda_device import CudaDevice
from mlirfuse.runtime.replay.capture import GraphPool, other_threads_may_use_cuda
from mlirfuse.runtime.replay.recording import Recording, Run, storage_of

log = logging.getLogger(__name__)

# The first call at some sizes compiles, and the second may still grow the allocator's cache.
TIMED_CALL = 3
# The host has other work as well, so it is the limit until the device takes this much longer.
DEVICE_OVER_HOST = 2
# A replay takes the host this long, and so much more for each tensor that it copies.
REPLAY_SECONDS, SECONDS_PER_COPY = 30e-6, 3e-6
# Copies may take a tenth of the host's time at 1 TB/s, and no more memory than this.
COPIED_BYTES_PER_SECOND, MOST_COPIED_BYTES = 1e11, 64 << 20
MOST_SIZES, MOST_PLACEMENTS = 1024, 128

_address = torch.Tensor.data_ptr


class Replayer:
    """Stands in for `run`. All of these are positions among its arguments.

    The `numbers`, and the layouts of the `unguarded` tensors, tell the sizes of a call. Of the
    `tensors`, a recording may read copies of the `copyable` ones.
    """

    def __init__(
        self,
        run: Run,
        device: CudaDevice,
        *,
        numbers: Sequence[int],
        unguarded: Sequence[int],
        tensors: Sequence[int],
        copyable: Collection[int],
    ) -> None:
        self.run, self.device, self.numbers, self.unguarded = run, device, numbers, unguarded
        self.tensors, self.copyable, self.by_sizes = tensors, copyable, dict[object, _AtSizes]()

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        if (
            torch_private._cuda_isCurrentStreamCapturing()
            or torch_private._len_torch_dispatch_stack()
        ):
            return self.run(arguments)
        stream = torch_private._cuda_getCurrentRawStream(self.device.index)
        layouts = [(arguments[n].shape, arguments[n].stride()) for n in self.unguarded]
        key = stream, *[arguments[n] for n in self.numbers], *layouts, *_library_settings()
        if (calls := self.by_sizes.get(key)) is None:
            if len(self.by_sizes) >= MOST_SIZES:
                return self.run(arguments)
            calls = self.by_sizes[key] = _AtSizes(self, stream)
        return calls.call(arguments)


def _library_settings() -> tuple[object, ...]:
    """They choose the kernels, which a recording would keep."""
    precision = torch_private._get_fp32_precision_getter
    repeatable = torch_private._get_deterministic_algorithms, torch_private._get_cudnn_deterministic
    return precision("cuda", "matmul"), precision("cuda", "conv"), repeatable[0](), repeatable[1]()


class _AtSizes:
    """The calls at one set of sizes on one stream. `call` is the step that they have reached."""

    def __init__(self, owner: Replayer, stream: int) -> None:
        self.owner, self.run, self.stream = owner, owner.run, stream
        self.call: Run = self._warm_up
        self.count, self.copied, self.placed = 0, list[int](), list(owner.tensors)
        self.addresses: dict[int, int] = {}
        # By the addresses of the `placed` tensors. None if they have been met only once.
        self.recordings: dict[tuple[int, ...], Recording | None] = {}

    def _give_up(self, reason: object) -> None:
        log.debug("calls at some sizes run without a CUDA graph: %s", reason)
        self.call = self.run

    def _warm_up(self, arguments: list[Any]) -> Sequence[Any]:
        self.count += 1
        if self.count < TIMED_CALL:
            return self.run(arguments)
        tensors = [arguments[number] for number in self.owner.tensors]
        given, on_device = set(map(storage_of, tensors)), all(t.is_cuda for t in tensors)
        self.addresses = dict(zip(self.owner.tensors, map(_address, tensors), strict=True))
        del tensors  # the graph frees each at its last use
        stream = torch.cuda.current_stream(self.owner.device.index)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        began, results = time.perf_counter(), self.run(arguments)
        self.seconds, self.events = time.perf_counter() - began, (start, end)
        end.record(stream)
        tensors = [result for result in results if isinstance(result, torch.Tensor)]
        fresh = {
            storage_of(t): t.untyped_storage().nbytes()
            for t in tensors
            if storage_of(t) not in given
        }
        self.room = min(MOST_COPIED_BYTES, self.seconds * COPIED_BYTES_PER_SECOND) - sum(
            fresh.values()
        )
        if not on_device or not all(tensor.is_cuda for tensor in tensors):
            self._give_up("a tensor is on the host, as attention's seed can be")
        elif self.room < 0 or self.seconds < REPLAY_SECONDS + SECONDS_PER_COPY * len(tensors):
            self._give_up("copying the results would cost more than a replay saves")
        else:
            self.call = self._await_timing
        return results

    def _await_timing(self, arguments: list[Any]) -> Sequence[Any]:
        start, end = self.events
        if not end.query():
            return self.run(arguments)
        if start.elapsed_time(end) / 1e3 > DEVICE_OVER_HOST * self.seconds:
            self._give_up("the device is the limit")
        else:
            self.call = self._replay
        return self.call(arguments)

    def _replay(self, arguments: list[Any]) -> Sequence[Any]:
        if not self.owner.device.is_whole(self.stream):
            return self.run(arguments)
        key = tuple(map(_address, map(arguments.__getitem__, self.placed)))
        if (recording := self.recordings.get(key)) is None:
            recording = self._record(arguments, key)
        return self.run(arguments) if recording is None else recording.replay(arguments)

    def _record(self, arguments: list[Any], key: tuple[int, ...]) -> Recording | None:
        """Only for addresses that come a second time."""
        if other_threads_may_use_cuda():
            return None
        moved = [n for n, now in zip(self.placed, key, strict=True) if now != self.addresses[n]]
        if self._copy_from_now_on(moved, arguments):
            self.recordings.clear()
            key = tuple(_address(arguments[number]) for number in self.placed)
        if key not in self.recordings and key != tuple(self.addresses[n] for n in self.placed):
            self.recordings[key] = None
            if len(self.recordings) > MOST_PLACEMENTS:
                self._give_up("the arguments keep moving")
            return None
        pool = GraphPool.of(self.owner.device, self.stream)
        try:
            recording = (
                None
                if pool.is_over_budget()
                else Recording(self.run, arguments, list(self.copied), pool)
            )
        except RuntimeError as error:
            self._give_up(error)
            return None
        if pool.is_over_budget():
            self._give_up("the device has enough of them")
            return None
        log.debug("recorded a CUDA graph, which copies %d of its arguments", len(self.copied))
        self.recordings[key] = recording
        return recording

    def _copy_from_now_on(self, moved: list[int], arguments: list[Any]) -> bool:
        """Whether some were small enough. Weights are not copied: each layer gets a recording."""
        before = len(self.copied)
        for number in sorted(moved, key=lambda number: arguments[number].nbytes):
            tensor = arguments[number]
            is_weight = isinstance(tensor, torch.nn.Parameter)
            if number in self.owner.copyable and not is_weight and tensor.nbytes <= self.room:
                self.room -= tensor.nbytes
                self.copied.append(number)
        self.placed = [number for number in self.placed if number not in self.copied]
        return len(self.copied) > before
