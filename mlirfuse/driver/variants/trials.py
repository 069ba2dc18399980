"""Times kernels on made-up buffers, since the real ones may be updated in place."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from mlirfuse.dtypes import size_of
from mlirfuse.ir.views.nodes import Buffer
from mlirfuse.records import Timing
from mlirfuse.runtime.device import Device, Launcher
from mlirfuse.units import padded

ROUNDS = 9
_PRODUCT_TILE = 64  # a library is at its best on whole tiles
_FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def made_up(
    device: Device, buffers: Sequence[Buffer], symbol_sets: Sequence[Sequence[int]]
) -> list[torch.Tensor]:
    """Storage that is large enough for each set of symbols, with ordinary numbers in it."""
    tensors = []
    for buffer in buffers:
        count = max(map(buffer.size.evaluate, symbol_sets)) * size_of(buffer.dtype)
        tensors.append(raw := device.allocate((count,), (1,), torch.uint8).fill_(1))
        if buffer.dtype in _FLOATS:
            raw.view(_FLOATS[buffer.dtype]).uniform_(0.5, 1, generator=torch.Generator(raw.device))
    return tensors


def random_state_restored() -> contextlib.AbstractContextManager[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    forked: contextlib.AbstractContextManager[None] = torch.random.fork_rng(gpus)
    return forked


def trial(launch: Launcher, scalars: int, tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
    """The caller keeps `tensors` alive."""
    return functools.partial(launch, *[1] * scalars, *(tensor.data_ptr() for tensor in tensors))


def median_seconds(device: Device, runs: Sequence[Callable[[], object]]) -> list[float]:
    """The runs take turns, so that a drift in the device's speed meets them all alike."""
    rounds = [[device.time(run) for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def against_floor(
    device: Device,
    run: Callable[[], object],
    bytes_moved: int,
    operations: int,
    dtype: torch.dtype = torch.float32,
) -> Timing:
    """The floor is torch's plain copy of as many bytes in all, or its product with `operations`."""
    words = max(1, bytes_moved // (2 * torch.float32.itemsize))
    source, copy = (device.allocate((words,), (1,), torch.float32).fill_(1) for _ in range(2))
    seconds, floor = median_seconds(device, [run, lambda: copy.copy_(source)])
    if operations:  # a CPU without instructions for a half type multiplies faster in f32
        dtypes = {dtype, torch.promote_types(dtype, torch.float32)}
        floor = max(floor, min(_product_seconds(device, operations, each) for each in dtypes))
    return Timing(seconds, floor)


def _product_seconds(device: Device, operations: int, dtype: torch.dtype) -> float:
    """For that much arithmetic, at the rate of torch's product of square matrices as large."""
    side = padded(round((operations / 2) ** (1 / 3)), _PRODUCT_TILE)
    a, b = (device.allocate((side, side), (side, 1), dtype).fill_(1) for _ in range(2))
    (seconds,) = median_seconds(device, [lambda: a @ b])
    return seconds * operations / (2 * side**3)
