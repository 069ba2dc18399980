"""MLIR contexts with the fuse dialect loaded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import irdl

from mlirfuse import resources

# A context takes 40 ms to make and is not thread-safe, so each thread keeps one.
_threads = threading.local()


def _new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # a pool would not survive a fork
    with context, ir.Location.unknown():
        source = resources.folder("dialects") / "fuse.irdl.mlir"
        irdl.load_dialects(ir.Module.parse(source.read_text()))
        ir.IsTerminatorTrait.attach("fuse.yield", context)
        for name in ("fuse.parallel", "fuse.sweep", "fuse.launch"):
            ir.NoTerminatorTrait.attach(name, context)
    return context


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enter this thread's context, with an unknown location as the default."""
    if not hasattr(_threads, "context"):
        _threads.context = _new_context()
    with _threads.context, ir.Location.unknown():
        yield _threads.context
