"""Runs LLVM in a process of its own.

Hand-written IR can ask for anything, and LLVM answers what a target lacks by ending the process.
MLIR's translation to LLVM IR does the same once it has reported an error.
"""

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from typing import IO

from torch_mlir import ir

from mlirfuse.errors import CompileError

_STDERR = 2


def isolated(compile_text: Callable[[], str]) -> str:
    """What `compile_text` gives. If it fails in any way, a `CompileError` has the reason."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=_work, args=(compile_text, result, log))
        child.start()
        child.join()
        result.seek(0)
        log.seek(0)
        messages = log.read().decode(errors="replace")
        if child.exitcode:
            reason = messages.removeprefix("LLVM ERROR: ").strip()
            raise CompileError(reason or f"it gave no reason (exit status {child.exitcode})")
        sys.stderr.write(messages)
        return result.read().decode()


def _work(compile_text: Callable[[], str], result: IO[bytes], log: IO[bytes]) -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # LLVM calls `exit`, whose destructors may wait for threads that the fork has lost.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    os.dup2(log.fileno(), _STDERR)
    ir.Context.current.attach_diagnostic_handler(_log)
    try:
        result.write(compile_text().encode())
        result.flush()
    except CompileError as error:
        os.write(_STDERR, str(error).encode())
        sys.exit(1)


def _log(diagnostic: ir.Diagnostic) -> bool:
    os.write(_STDERR, f"{diagnostic.message}\n".encode())
    return True
