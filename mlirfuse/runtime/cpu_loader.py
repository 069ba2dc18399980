"""Loads object code into this process. No file is mapped, so a noexec mount is no obstacle."""

import ctypes
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import binding as llvm

from mlirfuse.errors import CompileError
from mlirfuse.torch_private import _C

_OPENMP_FUNCTIONS = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"
_FASTCALL = 0x80  # CPython's flag for a function that takes an array of arguments
_serial_numbers = itertools.count()  # the linker takes each library name only once


@dataclass(frozen=True)
class LoadedFunction:
    """`address` can be called for as long as this object is referenced."""

    address: int
    _owners: tuple[object, ...]


def load_object(code: bytes, symbol: str, libraries: Sequence[bytes] = ()) -> LoadedFunction:
    """Link against those further objects, libm, and torch's own OpenMP runtime and SLEEF."""
    linker, builder = _linker(), llvm.JITLibraryBuilder().add_current_process()
    for image in (code, *libraries):
        builder.add_object_img(image)
    for name in {*_OPENMP_FUNCTIONS, *map(bytes.decode, re.findall(rb"Sleef_\w+", code))}:
        if address := _address_in_torch(name):
            builder.import_symbol(name, address)
    try:
        library = builder.export_symbol(symbol).link(linker, f"kernel{next(_serial_numbers)}")
    except RuntimeError as error:
        raise CompileError(f"cannot load {symbol!r}: {error}") from error
    return LoadedFunction(library[symbol], (library, linker))


class _MethodDefinition(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def load_builtin(
    code: bytes, symbol: str, constants: tuple[Any, ...], libraries: tuple[bytes, ...] = ()
) -> Callable[..., Any]:
    """A host function as a Python builtin, whose `self` is `constants`."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    definition, _ = _definition(code, symbol, libraries)
    create = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = create(ctypes.addressof(definition), constants, None)
    return function


@functools.cache  # for good: a builtin reads its definition even while it is being freed
def _definition(code: bytes, symbol: str, libraries: tuple[bytes, ...]) -> tuple[Any, object]:
    function = load_object(code, symbol, libraries)
    return _MethodDefinition(symbol.encode(), function.address, _FASTCALL, None), function


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object in one piece. The older linker maps each section on its own, and
    # aborts if code and constants end up more than 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


def has_openmp() -> bool:
    """Whether this build of torch has a pool of threads that kernels can run on."""
    return all(map(_address_in_torch, _OPENMP_FUNCTIONS))


def has_sleef() -> bool:
    """Whether this build of torch exports SLEEF's functions for AVX2 and AVX-512."""
    return all(map(_address_in_torch, ("Sleef_sind4_u10avx2", "Sleef_sind8_u10avx512f")))


@functools.cache
def _address_in_torch(name: str) -> int | None:
    # Searching torch's own dependencies finds its pool even if another libgomp came first.
    return ctypes.cast(getattr(ctypes.CDLL(_C.__file__), name, 0), ctypes.c_void_p).value
