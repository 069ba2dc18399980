"""Finds passes and pipelines by name.

There is no table to keep. The pass `fuse-foo-bar` is the class of that name in `foo_bar.py`, beside
this file, and is imported when first named. The pipeline `foo` is `pipelines/foo.pipeline`.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from mlirfuse import passes, resources
from mlirfuse.passes.base import Pass

PASS_PREFIX = "fuse-"


def find_pass(name: str) -> type[Pass] | None:
    module_name = name.removeprefix(PASS_PREFIX).replace("-", "_")
    if not name.startswith(PASS_PREFIX) or module_name not in _module_names():
        return None
    for member in vars(importlib.import_module(f"{passes.__name__}.{module_name}")).values():
        is_pass = isinstance(member, type) and issubclass(member, Pass)
        if is_pass and getattr(member, "name", None) == name:
            return member
    return None


def all_passes() -> list[type[Pass]]:
    """Import every pass, and give them in order of name."""
    names = (PASS_PREFIX + module_name.replace("_", "-") for module_name in _module_names())
    return [found for name in names if (found := find_pass(name))]


@cache
def pipeline_files() -> dict[str, Path]:
    """The file of each named pipeline, in order of name."""
    return dict(sorted((p.stem, p) for p in resources.folder("pipelines").glob("*.pipeline")))


@cache
def _module_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(passes.__path__))
