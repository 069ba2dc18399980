"""Decides which block runs next, releases barriers, and names what went wrong.

Each warp, and then each block, runs as far ahead of the others as it legally can, in an order that
keeps changing. That is the schedule most likely to expose a missing barrier.
"""

import ctypes
import functools
import mmap

import numpy as np

from emulator import fibres
from emulator.errors import DeadlockError, DeviceAssertionError, EmulatorError, MemoryFaultError
from emulator.state import GARBAGE_BYTE, SHARED_STRIDE, STACK_BYTES, Launch, Status, Thread
from mlirfuse.units import WARP

# After this many turns of every block with no write to global memory, a poll will never succeed.
_MAX_IDLE_TURNS = 200
_MAP_NORESERVE = 0x4000  # Linux's; the mmap module names it only from Python 3.13
_FAULTS = {
    Status.MISALIGNED: (MemoryFaultError, "misaligned address {:#x}"),
    Status.OUTSIDE_SHARED_MEMORY: (MemoryFaultError, "access at byte {} overruns shared memory"),
    Status.OUTSIDE_BUFFERS: (MemoryFaultError, "access at {:#x} is outside every buffer"),
    Status.NO_SUCH_PEER: (MemoryFaultError, "the cluster has no block of rank {}"),
    Status.PEER_NOT_RUNNING: (MemoryFaultError, "peer {} has not started, or has exited"),
    Status.UNPAIRED_CLUSTER_BARRIER: (DeadlockError, "cluster arrive and wait must alternate"),
    Status.TOO_MANY_COPIES: (EmulatorError, "too many asynchronous copies are pending"),
}


@functools.lru_cache(maxsize=4)
def _address_space(purpose, size):
    """Kept between launches, as the first touch of a page costs more than a thread's whole run."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return np.frombuffer(memory, np.uint8)


def _reserved(purpose, count, stride):
    capacity = max(1 << (count - 1).bit_length(), 1024)
    return _address_space(purpose, capacity * stride)[: count * stride].reshape(count, stride)


class Scheduler:
    """Runs a launch, `resident` blocks at a time."""

    def __init__(self, launch, resident, threads, buffers, sites, random):
        self._launch, self._sites, self._random = launch, sites, random
        self._cluster = int(launch[Launch.CLUSTER])
        self._stacks = _reserved("stacks", resident * threads, STACK_BYTES)
        self._shared = _reserved("shared", resident, SHARED_STRIDE)
        self._is_live = np.zeros(resident, np.int64)
        self._fresh = self._new_threads(resident, threads)
        self._threads = self._fresh.copy()
        self._records = [block.ctypes.data for block in self._threads]
        self._order = np.arange(threads // WARP, dtype=np.int64)
        self._order_address = self._order.ctypes.data
        self._run_warps = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(
            fibres.compiled(fibres.run_warps).address
        )
        spans = [(0, 1 << 62)] if buffers is None else buffers
        spans = [*spans, (self._stacks.ctypes.data, self._stacks.size)]
        self._buffers = np.array([(start, start + size) for start, size in spans], np.int64)
        launch[Launch.BUFFERS], launch[Launch.BUFFER_COUNT] = self._buffers.ctypes.data, len(spans)

    def _new_threads(self, resident, threads):
        block, thread = np.indices((resident, threads))
        rank = block % self._cluster
        records = np.zeros((resident, threads, len(Thread)), np.int64)
        records[..., Thread.ID] = thread
        records[..., Thread.BLOCK_ID] = block
        records[..., Thread.RANK] = rank
        stack_offset = (block * threads + thread) * STACK_BYTES
        records[..., Thread.STACK] = self._stacks.ctypes.data + stack_offset
        records[..., Thread.SHARED] = self._shared.ctypes.data + block * SHARED_STRIDE
        records[..., Thread.CLUSTER_IS_LIVE] = self._is_live.ctypes.data + 8 * (block - rank)
        records[..., Thread.LAUNCH] = self._launch.ctypes.data
        return records

    def run(self):
        for first_block in range(0, self._launch[Launch.GRID], len(self._threads)):
            self._threads[:] = self._fresh
            self._threads[..., Thread.BLOCK_ID] += first_block
            self._shared[:, : self._launch[Launch.SHARED_BYTES]] = GARBAGE_BYTE
            self._run_resident_blocks()

    def _run_resident_blocks(self):
        unfinished, idle_turns = list(range(len(self._threads))), 0
        while unfinished:
            writes = self._launch[Launch.GLOBAL_WRITES]
            self._random.shuffle(unfinished)
            unfinished = [block for block in unfinished if not self._run_block(block)]
            if not unfinished:
                return
            released = self._release_clusters()
            if not released and not (self._threads[..., Thread.STATUS] == Status.PAUSED).any():
                raise self._deadlock("threads diverge at a barrier or a shuffle", unfinished[0])
            progressed = released or writes != self._launch[Launch.GLOBAL_WRITES]
            idle_turns = 0 if progressed else idle_turns + 1
            if idle_turns > _MAX_IDLE_TURNS:
                raise self._deadlock("it polls for what no running block will write", unfinished[0])

    def _run_block(self, block):
        """Run it until it needs another block. Gives whether it has finished."""
        status, sites = self._threads[block, :, Thread.STATUS], self._threads[block, :, Thread.SITE]
        self._is_live[block] = True
        while True:
            self._random.shuffle(self._order)
            lane_mask = int(self._random.random() * WARP)
            self._run_warps(self._records[block], self._order_address, len(self._order), lane_mask)
            lowest, highest = int(status.min()), int(status.max())
            if highest > Status.EXITED:
                raise self._fault(self._threads[block, np.argmax(status > Status.EXITED)])
            if lowest == Status.EXITED:
                self._is_live[block] = False
                return True
            if not lowest == highest == Status.AT_BARRIER or sites.min() != sites.max():
                return False
            status[:] = Status.READY

    def _release_clusters(self):
        clusters = self._threads.reshape(len(self._threads) // self._cluster, -1, len(Thread))
        status, arrivals = clusters[..., Thread.STATUS], clusters[..., Thread.ARRIVALS]
        everyone_has_arrived = arrivals <= arrivals.min(axis=1, keepdims=True)
        released = (status == Status.AT_CLUSTER_WAIT) & everyone_has_arrived
        status[released] = Status.READY
        return released.any()

    def _fault(self, thread):
        status, value = Status(thread[Thread.STATUS]), int(thread[Thread.VALUE])
        who = f"block {thread[Thread.BLOCK_ID]}, thread {thread[Thread.ID]}"
        if status == Status.ASSERTION_FAILED:
            message = ctypes.string_at(value).decode()
            return DeviceAssertionError(f"device-side assert triggered in {who}: {message}")
        error, template = _FAULTS[status]
        line = self._sites[thread[Thread.SITE]].strip()
        return error(f"{who}: {template.format(value)}, at `{line}`")

    def _deadlock(self, reason, block):
        threads = self._threads[block]
        places = threads[:, [Thread.STATUS, Thread.SITE]]
        groups = np.unique(places, axis=0, return_index=True, return_counts=True)
        lines = [
            f"  {count} from thread {first}: {Status(status).name} {self._sites[site].strip()}"
            for (status, site), first, count in zip(*groups, strict=True)
        ]
        heading = f"deadlock in block {threads[0, Thread.BLOCK_ID]}: {reason}"
        return DeadlockError("\n".join([heading, *lines]))
