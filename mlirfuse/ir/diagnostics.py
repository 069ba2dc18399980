"""Turns MLIR's diagnostics into our errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir

from mlirfuse.errors import CompileError, LocatedError


@contextmanager
def located_errors() -> Iterator[None]:
    """Raise a failure of MLIR as a `LocatedError` with its first diagnostic.

    The `MLIRError` stays as the cause, with the other diagnostics and their notes.
    """
    try:
        yield
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise CompileError(error.message) from error
        first = error.error_diagnostics[0]
        raise LocatedError(first.message, first.location) from error
