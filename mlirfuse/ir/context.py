"""MLIR contexts with the fuse dialect loaded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir._mlir_libs import _mlir, _mlirDialectsIRDL

from mlirfuse import resources

# A context takes 40 ms to make and is not thread-safe, so each thread keeps one.
_threads = threading.local()


def _new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # a pool would not survive a fork
    with context, ir.Location.unknown():
        source = resources.folder("dialects") / "fuse.irdl.mlir"
        _mlirDialectsIRDL.load_dialects(ir.Module.parse(source.read_text()))
        ir.IsTerminatorTrait.attach("fuse.yield", context)
        for name in ("fuse.parallel", "fuse.sweep", "fuse.launch", "fuse.chain"):
            ir.NoTerminatorTrait.attach(name, context)
    return context


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enter this thread's context, with an unknown location as the default.

    Inside, the bindings don't look for each dialect's Python classes. We build ops by name, and
    importing those takes half a second.
    """
    searched, _mlir.globals.dialect_search_modules = _mlir.globals.dialect_search_modules, []
    try:
        if not hasattr(_threads, "context"):
            _threads.context = _new_context()
        with _threads.context, ir.Location.unknown():
            yield _threads.context
    finally:
        if searched:
            _mlir.globals.dialect_search_modules = searched
