"""Writes mlirfuse-opt's result."""

import io
import os
from argparse import Namespace
from pathlib import Path

from torch_mlir import ir

from mlirfuse.errors import OptionError
from mlirfuse.tools.streams import write_stdout


def module_text(module: ir.Module, settings: Namespace) -> str:
    text: str = module.operation.get_asm(
        enable_debug_info=settings.mlir_print_debuginfo,
        print_generic_op_form=settings.mlir_print_op_generic,
        use_local_scope=settings.mlir_print_local_scope,
    )
    return text.rstrip("\n") + "\n"


def render(module: ir.Module, settings: Namespace) -> bytes:
    """The module in the form that `--emit` names."""
    if settings.emit == "mlir":
        return module_text(module, settings).encode()
    if settings.emit == "bytecode":
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        return bytecode.getvalue()
    from mlirfuse.tools.opt.translate import translate  # LLVM is slow to load

    return translate(module, settings.emit).encode()


def write_output(name: str, data: bytes) -> None:
    """Write to a file, which is replaced whole or not at all, or to standard output for "-"."""
    if name == "-":
        write_stdout(data)
        return
    try:
        if Path(name).exists() and not Path(name).is_file():
            Path(name).write_bytes(data)  # a device or a pipe
        else:
            _replace(Path(name).resolve(), data)
    except OSError as error:
        raise OptionError(f"cannot write '{name}': {error.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".mlirfuse-opt.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
