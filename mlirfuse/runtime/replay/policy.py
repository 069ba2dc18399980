"""Decides which calls of a compiled graph are replayed as a CUDA graph."""

import logging
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mlirfuse import torch_private
from mlirfuse.runtime.cuda_device import CudaDevice
from mlirfuse.runtime.replay.capture import GraphPool, other_threads_may_use_cuda
from mlirfuse.runtime.replay.recording import Recording, Run

log = logging.getLogger(__name__)

# Other work on the device can make a call look slow, so it is timed again after so many calls.
PAUSES = 0, 0, 4, 16, 64, 256
# A replay takes the host this long, and so much more for each tensor that it copies.
REPLAY_SECONDS, SECONDS_PER_COPY = 30e-6, 3e-6
# Copies may take a tenth of the host's time at 1 TB/s.
COPIED_BYTES_PER_SECOND = 1e11
# They may take this much memory, or a share of the arguments', as a backward pass's gradients do.
SMALL_COPIES, SHARE_OF_ARGUMENTS = 64 << 20, 0.1
# The host has other work as well, so it is the limit until the device takes this much longer.
# Large copies are only worth their memory if the device waits for much of the call.
DEVICE_OVER_HOST, WITH_LARGE_COPIES = 2, 1.5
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
        self.call: Run = self._paused
        self.pause = 1  # the first call compiles, so its time says nothing
        # A recording reads the `placed` tensors where they lie, and copies the others.
        self.count, self.copied, self.placed = 0, list[int](), list(owner.tensors)
        # By the addresses of the placed tensors. None if those have been met only once.
        self.recordings: dict[tuple[int, ...], Recording | None] = {}
        self.latest: tuple[list[int], Recording] | None = None

    def _give_up(self, reason: object) -> None:
        log.debug("calls at some sizes run without a CUDA graph: %s", reason)
        self.call, self.recordings, self.latest = self.run, {}, None

    def _paused(self, arguments: list[Any]) -> Sequence[Any]:
        if self.pause <= 0:
            return self._timed(arguments)
        self.pause -= 1
        return self.run(arguments)

    def _timed(self, arguments: list[Any]) -> Sequence[Any]:
        self.count += 1
        reserved = torch.cuda.memory_reserved(self.owner.device.index)
        self.addresses = {number: _address(arguments[number]) for number in self.owner.tensors}
        given, stream = _storages(arguments), torch.cuda.current_stream(self.owner.device.index)
        start, end = self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        start.record(stream)
        began, results = time.perf_counter(), self.run(arguments)
        self.seconds = time.perf_counter() - began
        end.record(stream)
        fresh = {key: size for key, size in _storages(results).items() if key not in given}
        room = max(SMALL_COPIES, SHARE_OF_ARGUMENTS * sum(given.values()))
        self.copied_bytes = sum(fresh.values())
        if not all(is_cuda for _, is_cuda in (*given, *fresh)):
            self._give_up("a tensor is on the host, as attention's seed can be")
        elif self.copied_bytes > min(room, self.seconds * COPIED_BYTES_PER_SECOND):
            self._give_up("its results are too large to copy")
        elif self.seconds < REPLAY_SECONDS + SECONDS_PER_COPY * len(fresh):
            self._give_up("a replay would take the host as long")
        elif self.count > 1 or reserved == torch.cuda.memory_reserved(self.owner.device.index):
            self.call = self._await_timing  # a second call often waits for new memory
        return results

    def _await_timing(self, arguments: list[Any]) -> Sequence[Any]:
        start, end = self.events
        if not end.query():
            return self.run(arguments)
        factor = DEVICE_OVER_HOST if self.copied_bytes <= SMALL_COPIES else WITH_LARGE_COPIES
        if start.elapsed_time(end) / 1e3 <= factor * self.seconds:
            self.call = self._replay
        elif self.count <= len(PAUSES):
            self.call, self.pause = self._paused, PAUSES[self.count - 1]
        else:
            self._give_up("the device is the limit")
        return self.call(arguments)

    def _replay(self, arguments: list[Any]) -> Sequence[Any]:
        if not self.owner.device.is_whole(self.stream):
            return self.run(arguments)
        latest, lie_at = self.latest, torch_private._tensors_data_ptrs_at_indices_equal
        if latest is None or not lie_at(arguments, latest[0], self.placed):
            if (
                recording := self.recordings.get(self._key(arguments)) or self._record(arguments)
            ) is None:
                return self.run(arguments)
            latest = self.latest = (
                [_address(a) if isinstance(a, torch.Tensor) else 0 for a in arguments],
                recording,
            )
        return latest[1].replay(arguments)

    def _key(self, arguments: list[Any]) -> tuple[int, ...]:
        return tuple(map(_address, map(arguments.__getitem__, self.placed)))

    def _record(self, arguments: list[Any]) -> Recording | None:
        """Only for addresses that come a second time."""
        if other_threads_may_use_cuda():
            return None
        self._copy_what_moves(arguments)
        key = self._key(arguments)
        if key not in self.recordings and key != tuple(self.addresses[n] for n in self.placed):
            self.recordings[key] = None
            if len(self.recordings) > MOST_PLACEMENTS:
                self._give_up("the arguments keep moving")
            return None
        pool = GraphPool.of(self.owner.device, self.stream)
        try:
            pool.check_budget()
            recording = self.recordings[key] = Recording(
                self.run, arguments, list(self.copied), pool
            )
            pool.check_budget()
        except RuntimeError as error:
            self._give_up(error)
            return None
        log.debug("recorded a CUDA graph, which copies %d of its arguments", len(self.copied))
        return recording

    def _copy_what_moves(self, arguments: list[Any]) -> None:
        """If it is small. Weights are never copied, so each layer gets a recording of its own."""
        moved = [
            number
            for number in self.placed
            if number in self.owner.copyable
            and not isinstance(arguments[number], torch.nn.Parameter)
            if _address(arguments[number]) != self.addresses[number]
        ]
        total = self.copied_bytes + sum(arguments[number].nbytes for number in moved)
        if moved and total <= min(SMALL_COPIES, self.seconds * COPIED_BYTES_PER_SECOND):
            self.copied, self.copied_bytes = self.copied + moved, total
            self.placed = [number for number in self.placed if number not in moved]
            self.recordings, self.latest = {}, None


def _storages(values: Sequence[Any]) -> dict[tuple[StorageWeakRef, bool], int]:
    """The bytes of each, by a reference that lets it be freed and by whether it is on a GPU."""
    storages = (value.untyped_storage() for value in values if isinstance(value, torch.Tensor))
    return {(StorageWeakRef(own), own.is_cuda): own.nbytes() for own in storages}
