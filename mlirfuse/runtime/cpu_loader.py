"""Loads object code into this process. No file is mapped, so a noexec mount is no obstacle."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.backends.cpu.threads import OPENMP_FUNCTIONS
from mlirfuse.backends.machine_code import llvm_binding
from mlirfuse.errors import CompileError
from mlirfuse.runtime import half_conversions

_serial_numbers = itertools.count()  # the linker takes each library name only once


@dataclass(frozen=True)
class LoadedFunction:
    """`address` can be called for as long as this object is referenced."""

    address: int
    _owners: tuple[object, ...]

    def as_kernel(self) -> Callable[[bytes], int]:
        """It takes packed arguments. A call releases the GIL."""
        entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(self.address)
        entry.keep_alive = self  # type: ignore[attr-defined]
        return entry


def load_object(object_code: bytes, symbol: str) -> LoadedFunction:
    """Link against libm, the half conversions and the OpenMP runtime that torch runs on."""
    llvm = llvm_binding()
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in _openmp_addresses().items():
        builder.import_symbol(name, address)
    names = [name for name in half_conversions.SIGNATURES if name != symbol]
    helpers = {name: _conversion(name) for name in names if name.encode() in object_code}
    for name, helper in helpers.items():
        builder.import_symbol(name, helper.address)
    linker = _linker()
    try:
        library = builder.export_symbol(symbol).link(linker, f"kernel{next(_serial_numbers)}")
    except RuntimeError as error:
        raise CompileError(f"cannot load {symbol!r}: {error}") from error
    return LoadedFunction(library[symbol], (library, linker, *helpers.values()))


@functools.cache
def _conversion(name: str) -> LoadedFunction:
    return load_object(half_conversions.object_code(name), name)


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object in one piece. The older linker maps each section on its own, and
    # aborts if code and constants end up more than 2 GB apart.
    return llvm_binding().create_lljit_compiler(use_jit_link=True)


@functools.cache
def _openmp_addresses() -> dict[str, int]:
    # Searching torch's own dependencies finds its pool even if another libgomp came first.
    library = ctypes.CDLL(torch._C.__file__)
    return {
        name: ctypes.cast(library[name], ctypes.c_void_p).value or 0
        for name in OPENMP_FUNCTIONS
        if hasattr(library, name)
    }
