"""Times calls against each other, so that noise and drift fall on all of them alike."""

import os
import statistics
import time
from functools import partial

import torch

ROUNDS = 15

# A sample on the host repeats its call for this long, well above the clock's and the OS's jitter.
SAMPLE_SECONDS = 0.02

# Several times the last-level cache of a large GPU, or of a large CPU.
BUFFER_BYTES = {"cuda": 512 << 20, "cpu": 128 << 20}

# About 2 ms: the host queues the whole call meanwhile, so the events see only the device's work.
HEAD_START_CYCLES = 4_000_000


class Stopwatch:
    def __init__(self, device, clock=time.perf_counter):
        self.device, self._clock = device, clock
        self._buffer = torch.rand(BUFFER_BYTES[device] // 4, device=device)

    def median_microseconds(self, calls, on_host=False, rounds=ROUNDS):
        """Time a dict of calls in interleaved rounds. CUDA is timed on the device, with L2 cold."""
        samplers = {name: self._sampler(call, on_host) for name, call in calls.items()}
        samples = {name: [] for name in calls}
        for _ in range(rounds):
            for name, sample in samplers.items():
                samples[name].append(sample())
        return {name: 1e6 * statistics.median(seconds) for name, seconds in samples.items()}

    def copy_bytes_per_microsecond(self):
        """The bytes that a plain copy reads and writes: the most that any kernel can hope for."""
        copy = partial(torch.zeros_like(self._buffer).copy_, self._buffer)
        return 2 * self._buffer.nbytes / self.median_microseconds({"copy": copy})["copy"]

    def _sampler(self, call, on_host):
        if self.device == "cuda" and not on_host:
            return partial(self._device_seconds, call)
        repeats = max(2, int(SAMPLE_SECONDS / self.host_seconds(call, 2)))
        return partial(self.host_seconds, call, repeats)

    def host_seconds(self, call, repeats):
        began = self._clock()
        for _ in range(repeats):
            call()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return (self._clock() - began) / repeats

    def _device_seconds(self, call):
        before = torch.cuda.Event(enable_timing=True)
        after = torch.cuda.Event(enable_timing=True)
        self._buffer.max()  # reading pushes the inputs out of L2, and leaves nothing to write back
        torch.cuda._sleep(HEAD_START_CYCLES)
        before.record()
        call()
        after.record()
        after.synchronize()
        return before.elapsed_time(after) / 1e3


def processor_seconds():
    """Of all this process's threads, and of the compilers that it has run."""
    return time.process_time() + sum(os.times()[2:4])


def clocks():
    return torch.tensor([time.perf_counter(), processor_seconds()], dtype=torch.float64)


def elapsed(start):
    """Since those `clocks`. A compile worker that still runs has no processor time yet."""
    return "{:.1f} s on the clock; {:.1f} s of processor time".format(*clocks() - start)
