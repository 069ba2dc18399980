"""A torch.compile backend that fuses reductions through MLIR.

The public surface is what `__all__` names, the options, and the two commands.
"""

from typing import TYPE_CHECKING, Any

from mlirfuse.errors import (
    CompileError,
    ExportError,
    FallbackWarning,
    InputError,
    LoadError,
    MismatchError,
    MlirfuseError,
    OptionError,
)

if TYPE_CHECKING:
    from mlirfuse.driver.api import compile
    from mlirfuse.driver.export.export import export
    from mlirfuse.runtime.exported.model import load
    from mlirfuse.tools.explain.explain import explain

__all__ = [
    "CompileError",
    "ExportError",
    "FallbackWarning",
    "InputError",
    "LoadError",
    "MismatchError",
    "MlirfuseError",
    "OptionError",
    "compile",
    "explain",
    "export",
    "load",
]

_LAZY = {
    "_backend": "mlirfuse.driver.backend",  # the entry point for `torch.compile`
    "compile": "mlirfuse.driver.api",
    "explain": "mlirfuse.tools.explain.explain",
    "export": "mlirfuse.driver.export.export",
    "load": "mlirfuse.runtime.exported.model",
}


def __getattr__(name: str) -> Any:
    """These need torch, which mlirfuse-opt must start without."""
    if name not in _LAZY:
        raise AttributeError(f"module 'mlirfuse' has no attribute '{name}'")
    import importlib

    from mlirfuse.garbage import making_lasting_objects

    with making_lasting_objects():
        module = importlib.import_module(_LAZY[name])
    globals()[name] = found = getattr(module, name.removeprefix("_"))
    return found
