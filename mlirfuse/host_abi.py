"""What compiled host code expects to find in its `self`, which is a tuple of these fields.

Each host function is a CPython builtin. It reaches torch through the builtins of torch's own
bindings, so errors, the profiler and dispatch modes see what they would in eager.

Exported code finds a field by its position, so a new field goes last.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

ENTRY, LAUNCH_ON_CPU, LAUNCH_ON_GPU = "host_function", "launch_on_cpu", "launch_on_gpu"
RUN_CHAIN = "run_chain"
BAND_ALIGNMENT = 16  # a block's first column is a multiple of this, and so starts a cache line
Builtin = Callable[..., Any]


class BadIndexError(Exception):
    """A CPU kernel met an index out of range, or a division by zero."""


@dataclass(frozen=True)
class Named:
    """Among a graph's constants, a Python object that is supplied when it is linked."""

    name: str
    is_called: bool = False


class Torch(NamedTuple):
    """The first constant of a region and of a launcher."""

    allocate: Builtin  # takes a shape, strides and a dtype
    reinterpreted: Builtin
    data_ptr: Builtin
    size: Builtin
    stride: Builtin
    dtype: Builtin
    item: Builtin
    unit_strides: tuple[int]
    byte: object  # the dtype
    is_profiled: Builtin
    enter_device: Builtin
    leave_device: Builtin  # takes what `enter_device` gave


class Region(NamedTuple):
    """A key has the sizes, whether the profiler is on, whether each integer fits an i64, each
    tensor's shape, strides and dtype, and on a GPU whether each is misaligned.

    A binding has a launcher for each call, and for each allocation a shape, strides, and a dtype or
    the offset in the argument that it reuses. It is empty if the kernels cannot run.
    """

    torch: Torch
    binding_of: Builtin  # takes a key
    fits_i64: Builtin
    unbound: Builtin  # takes the region's arguments, if the binding is empty
    recover: Builtin  # takes them after a bad index
    bad_index: type[Exception] = BadIndexError
    flags: tuple[bool, bool] = (False, True)


class CpuLaunch(NamedTuple):
    torch: Torch
    fixed: bytes  # the kernel's leading arguments
    kinds: bytes  # "d" for each further argument that is a float
    owner: object  # keeps the addresses here valid
    entry: int
    threads: Builtin
    workspace_bytes: int
    thread_bytes: int
    huge: bytes  # pairs of i64: the position of an argument, and the bytes behind it to advise on
    page: int
    advice: int
    bad_index: type[Exception] = BadIndexError


class ChainHeader(NamedTuple):
    """The leading arguments of `RUN_CHAIN`. A table follows, and then the call's own arguments.

    For each stage the table has its entry, the number of its words, and for each word the number
    of a base and what to add to that. The bases are those of `ChainBase`, and then the arguments.
    The table's last word is the chain's `parts`.
    """

    batches: Any
    rows: Any
    columns: Any
    before: Any
    after: Any
    block: Any  # the most rows that a thread takes at once
    thread_bytes: Any
    stages: Any
    arguments: Any
    table_words: Any


class ChainBase(enum.IntEnum):
    ZERO = 0
    SCRATCH = 1  # the thread's part of the workspace
    BATCH = 2
    FIRST = 3
    COUNT = 4
    COLUMN = 5
    LENGTH = 6


class GpuLaunch(NamedTuple):
    torch: Torch
    fixed: bytes
    kinds: bytes
    owner: object
    function: int
    config: bytes  # a CUlaunchConfig, which lacks its stream
    stream_offset: int
    stream: Builtin
    context: int  # for a thread that has none
    workspace_bytes: int
    clears_workspace: bool
    has_counters: bool
    # By the stream, or by the context for its default stream.
    counters: dict[int, Any]
    is_capturing: Builtin
    new_counters: Builtin  # takes that key, where the dictionary cannot serve
    refuse: Builtin  # raises for a status of the driver
    # The addresses of cuLaunchKernelEx, cuMemsetD32Async, cuCtxGetCurrent and cuCtxSetCurrent
    launch: int
    clear: int
    get_context: int
    set_context: int
