"""A hash of everything that makes up the compiler, so that no other build's kernels are reused."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

import mlirfuse
from mlirfuse import resources
from mlirfuse.backends.nvidia import libdevice
from mlirfuse.errors import CompileError

_TOOLCHAIN = ("torch-mlir", "llvmlite")


def digest(parts: Iterable[bytes]) -> str:
    """SHA-256 of a sequence. Lengths are hashed too, so ("ab", "c") is not ("a", "bc")."""
    state = hashlib.sha256()
    for part in parts:
        state.update(len(part).to_bytes(8, "little"))
        state.update(part)
    return state.hexdigest()


@cache
def compiler_fingerprint() -> str:
    """Hashes our sources, not our version number, which an edited checkout leaves as it was."""
    return digest(
        [
            *(metadata.version(name).encode() for name in _TOOLCHAIN),
            _libdevice(),
            *_sources(Path(mlirfuse.__file__).parent, ".py"),
            *_sources(resources.folder("dialects"), ".mlir"),
            *_sources(resources.folder("pipelines"), ".pipeline"),
        ]
    )


def _libdevice() -> bytes:
    """The library itself, since one from a CUDA toolkit has no package to give its version."""
    try:
        return libdevice.bitcode()
    except CompileError:
        return b""


def _sources(root: Path, suffix: str) -> Iterator[bytes]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(suffix) and not name.startswith("."):  # not an editor's lock file
                yield os.fsencode(f"{folder.removeprefix(str(root))}/{name}")
                yield Path(folder, name).read_bytes()
