"""Finds passes and pipelines by name.

There is no table to keep. The pass `fuse-foo-bar` is the class of that name in `foo_bar.py`, in any
folder of `passes`, and is imported when first named. The pipeline `x` is `pipelines/x.pipeline`.
"""

import importlib
from functools import cache
from pathlib import Path

from mlirfuse import passes, resources
from mlirfuse.passes.manager.base import Pass

PASS_PREFIX = "fuse-"


def find_pass(name: str) -> type[Pass] | None:
    for module in _modules().get(name, ()):
        for member in vars(importlib.import_module(module)).values():
            is_pass = isinstance(member, type) and issubclass(member, Pass)
            if is_pass and getattr(member, "name", None) == name:
                return member
    return None


def all_passes() -> list[type[Pass]]:
    """Import every pass, and give them in order of name."""
    return [found for name in sorted(_modules()) if (found := find_pass(name))]


@cache
def pipeline_files() -> dict[str, Path]:
    """The file of each named pipeline, in order of name."""
    return dict(sorted((p.stem, p) for p in resources.folder("pipelines").glob("*.pipeline")))


@cache
def _modules() -> dict[str, list[str]]:
    """The modules that could hold the pass of each name."""
    found: dict[str, list[str]] = {}
    for root in map(Path, passes.__path__):
        for path in root.rglob("[a-z]*.py"):
            module = ".".join([passes.__name__, *path.relative_to(root).with_suffix("").parts])
            found.setdefault(PASS_PREFIX + path.stem.replace("_", "-"), []).append(module)
    return found
