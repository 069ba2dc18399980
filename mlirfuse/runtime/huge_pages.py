"""Asks Linux for huge pages under a large result, as NumPy does for its arrays.

The allocator maps such memory afresh for each call. Faulting it in 4 KB at a time takes several
times as long as the kernel that fills it.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable, Mapping
from typing import Any

from mlirfuse.runtime.device import Launcher

SMALLEST_ADVISED_BUFFER = 8 << 20


@functools.cache
def _madvise() -> Callable[..., Any]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def with_huge_pages(launch: Launcher, written: Mapping[int, int]) -> Launcher:
    """`written` has the bytes that the kernel writes behind each of its arguments."""
    large = [(number, size) for number, size in written.items() if size >= SMALLEST_ADVISED_BUFFER]
    if not large or not hasattr(mmap, "MADV_HUGEPAGE"):
        return launch
    advise, page = _madvise(), mmap.PAGESIZE

    def run(*arguments: Any) -> int | None:
        for number, size in large:
            start = -(-arguments[number] // page) * page
            advise(start, size - 2 * page, mmap.MADV_HUGEPAGE)  # a refusal only costs speed
        return launch(*arguments)

    return run
