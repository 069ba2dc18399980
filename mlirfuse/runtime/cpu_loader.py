"""Loads object code into this process. No file is mapped, so a noexec mount is no obstacle."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import binding as llvm

from mlirfuse.errors import CompileError
from mlirfuse.launch import OPENMP_FUNCTIONS
from mlirfuse.torch_private import _C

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


def load_object(code: bytes, symbol: str, libraries: Sequence[bytes] = ()) -> LoadedFunction:
    """Link against those further objects, libm, and the OpenMP runtime that torch runs on."""
    linker, builder = _linker(), llvm.JITLibraryBuilder().add_current_process()
    for image in (code, *libraries):
        builder.add_object_img(image)
    for name, address in _openmp_addresses().items():
        builder.import_symbol(name, address)
    try:
        library = builder.export_symbol(symbol).link(linker, f"kernel{next(_serial_numbers)}")
    except RuntimeError as error:
        raise CompileError(f"cannot load {symbol!r}: {error}") from error
    return LoadedFunction(library[symbol], (library, linker))


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object in one piece. The older linker maps each section on its own, and
    # aborts if code and constants end up more than 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _openmp_addresses() -> dict[str, int]:
    # Searching torch's own dependencies finds its pool even if another libgomp came first.
    library = ctypes.CDLL(_C.__file__)
    return {
        name: ctypes.cast(library[name], ctypes.c_void_p).value or 0
        for name in OPENMP_FUNCTIONS
        if hasattr(library, name)
    }
