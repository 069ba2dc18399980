"""Measures the memory that a call holds on the CPU. Unlike a time, it is the same on every run."""

import itertools

import torch
from harness import Compiled
from torch.profiler import ProfilerActivity, profile

from mlirfuse.runtime.devices import device_for


def peak_bytes(call):
    """Beyond what it starts with. The first call compiles, so the second is measured."""
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def measurable(fn, **options):
    """The tests' usual device allocates behind torch's back."""
    return Compiled(fn, device_for(torch.device("cpu")), **options)
