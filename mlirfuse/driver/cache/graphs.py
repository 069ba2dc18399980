"""Has AOTAutograd's cache keep whole graphs, under our keys and in our folder.

Torch still builds an entry, checks its guards on sizes, restores the wrappers of autograd, and
hands it to `torch.compiler.save_cache_artifacts`.
"""

import logging
import os
import pickle
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from torch import fx

from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.cache.graph_key import graph_key
from mlirfuse.driver.debugging.recording import is_recorded
from mlirfuse.driver.session import Session
from mlirfuse.torch_private import (
    AOTAutogradCache,
    BypassAOTAutogradCache,
    _functorch,
    autograd_cache,
    graph_compile,
    sha256_hash,
    should_bundle_autograd_cache,
    should_use_local_autograd_cache,
)

log = logging.getLogger(__name__)

# Graphs of one key differ in their guards, of which Dynamo itself keeps as many.
MOST_ENTRIES_PER_KEY = 8
_UNKEYED = "unkeyed"
_patching = threading.RLock()  # a backward graph is stored outside of Dynamo's lock


def is_precompiling() -> bool:
    """Under `aot_compile`, which needs an entry even of a graph that has no key."""
    return bool(_functorch.config.bypass_autograd_cache_key)


def is_cached(session: Session) -> bool:
    """Whoever looks at a compilation needs it to happen."""
    is_on = DiskCache.default().max_bytes > 0 and should_use_local_autograd_cache()
    return is_on and not (is_recorded(session) or session.options.check)


@contextmanager
def graph_cache(module: fx.GraphModule, session: Session) -> Iterator[None]:
    """AOTAutograd looks the graph up, or stores it once its backward graph is compiled too."""

    def key(graph: fx.GraphModule, fakes: Sequence[Any], *_: Any) -> tuple[str, list[str]]:
        try:
            if is_cached(session):
                return graph_key(graph, fakes, session), []
        except BypassAOTAutogradCache as reason:
            log.debug("a graph is not cached, as %s", reason)
            if not is_precompiling():
                raise
        return _UNKEYED, []

    def saving_later(*arguments: Any, prepare: Any = graph_compile._cache_autograd_info) -> Any:
        save, entry = prepare(*arguments)
        return save and _in_our_folder()(save), entry

    # With this name, a bundled entry is also kept in memory for `caching_precompile`.
    name = getattr(module, "_backend_id", None) if should_bundle_autograd_cache() else None
    with (
        _in_our_folder(),
        _functorch.config.patch(force_autograd_cache=True),
        mock.patch.object(module, "_backend_id", name, create=True),
        mock.patch.object(autograd_cache, "autograd_cache_key", key),
        mock.patch.object(graph_compile, "_cache_autograd_info", saving_later),
    ):
        yield


@contextmanager
def _in_our_folder() -> Iterator[None]:
    with (
        _patching,
        _functorch.config.patch(bundled_autograd_cache=True),
        mock.patch.object(AOTAutogradCache, "iterate_over_candidates", _candidates),
        mock.patch.object(AOTAutogradCache, "_write_to_local_cache", _write),
    ):
        yield


def _stored(key: str) -> list[bytes]:
    entries = DiskCache.default().get(key)
    return [] if entries is None else pickle.loads(entries)


def _write(key: str, content: bytes) -> None:
    if key != _UNKEYED:
        DiskCache.default().put(key, pickle.dumps([content, *_stored(key)][:MOST_ENTRIES_PER_KEY]))


def _candidates(_local: bool, _remote: object, key: str) -> Iterator[tuple[Any, bytes, bool]]:
    for source in (_stored, _loaded_by_torch) if key != _UNKEYED else ():
        for content in source(key):
            yield pickle.loads(content), content, True


def _loaded_by_torch(key: str) -> Iterator[bytes]:
    """`load_cache_artifacts` writes to torch's folder, and names each file by its hash."""
    with suppress(OSError):
        for path in Path(AOTAutogradCache._get_tmp_dir_for_key(key)).iterdir():
            with path.open("rb") as file:
                status, content = os.fstat(file.fileno()), file.read()
            is_own = status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH
            if is_own and path.name == sha256_hash(content):
                yield content
