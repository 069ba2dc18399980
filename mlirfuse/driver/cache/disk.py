"""Compiled kernels on disk, shared between processes.

The cache is only ever a shortcut: whatever goes wrong with the disk is a miss, not an error. It
takes no locks. An entry appears by a rename, and carries a checksum in place of an fsync.
"""

import hashlib
import logging
import math
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from mlirfuse.driver.cache.fingerprint import compiler_fingerprint, digest
from mlirfuse.errors import OptionError

_log = logging.getLogger(__name__)

# An entry is a few tens of kilobytes, so this holds the kernels of hundreds of models.
DEFAULT_SIZE_MB = 512

# Files take whole blocks of the disk, so that is the unit that we count in.
_BLOCK_BYTES = 4096

# Eviction goes this far below the cap, so that many puts pass before the next scan.
_SHARE_KEPT = 0.8

# Each put appends one byte for each block that it takes. The length of this file is then an upper
# bound on the cache's size, which any process can raise atomically and read with no scan.
_TALLY = "mlirfuse.tally"

# Only files with such names are ever removed: the folder may hold others of the user's.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]+\.partial)")

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class DiskCache:
    """A map from keys to bytes that forgets the least recently used beyond `max_bytes`."""

    folder: Path
    max_bytes: int = DEFAULT_SIZE_MB << 20

    @staticmethod
    def default() -> "DiskCache":
        """The cache that the environment names now."""
        return DiskCache(_default_folder(), _default_max_bytes())

    @staticmethod
    def key(*parts: str) -> str:
        """A key that changes with any of `parts`, and with the compiler itself."""
        texts = (compiler_fingerprint(), *parts)
        return digest(text.encode(errors="surrogatepass") for text in texts)

    def get(self, key: str) -> bytes | None:
        if not self.max_bytes:
            return None
        name = f"{_stem(key)}.entry"
        try:
            with self._trusted_folder() as folder, _open(name, "rb", folder) as entry:
                checksum, data = entry.read(_CHECKSUM_BYTES), entry.read()
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(entry.fileno())
        except OSError:
            return None
        if checksum != _checksum(key, data):
            _log.info("ignoring the damaged cache entry %s", self.folder / name)
            return None
        return data

    def put(self, key: str, data: bytes) -> None:
        content = _checksum(key, data) + data
        if _blocks(len(content)) > self._blocks_kept:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._trusted_folder() as folder:
                self._make_room(_blocks(len(content)), folder)
                _write_atomically(_stem(key), content, folder)
        except OSError as error:
            _warn_once(f"not caching kernels in {self.folder}: {error.strerror}")

    @property
    def _blocks_kept(self) -> int:
        return int(self.max_bytes * _SHARE_KEPT) // _BLOCK_BYTES

    @contextmanager
    def _trusted_folder(self) -> Iterator[int]:
        """Open the folder. Files are reached through the descriptor, so it can't be swapped."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                # Entries hold machine code: whoever can write one can run code as this user.
                raise PermissionError(
                    0,
                    "other users can write to it. Run `chmod go-w` on it, "
                    "or set MLIRFUSE_CACHE_DIR to a folder of your own",
                )
            yield folder
        finally:
            os.close(folder)

    def _make_room(self, blocks: int, folder: int) -> None:
        """Count `blocks` before they are written, so that a killed writer's count too."""
        with _open(_TALLY, "ab", folder) as tally:
            before = os.fstat(tally.fileno()).st_size
            if before == 0 or (before + blocks) * _BLOCK_BYTES > self.max_bytes:
                remaining = _evict(folder, self._blocks_kept - blocks)
                added_by_others = max(0, os.fstat(tally.fileno()).st_size - before)
                tally.truncate(remaining + added_by_others)
            tally.write(bytes(blocks))


def _write_atomically(stem: str, content: bytes, folder: int) -> None:
    partial_name = f"{stem}.{os.urandom(8).hex()}.partial"
    try:
        with _open(partial_name, "xb", folder) as file:
            file.write(content)
        with suppress(FileNotFoundError):  # another process has evicted it already
            os.replace(partial_name, f"{stem}.entry", src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(partial_name, dir_fd=folder)


def _evict(folder: int, blocks_kept: int) -> int:
    """Remove the least recently used files beyond `blocks_kept`. Gives the blocks that remain."""
    files = []
    for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=folder)
            files.append((status.st_mtime_ns, name, _blocks(status.st_size)))
    remaining = sum(blocks for _, _, blocks in files)
    for _, name, blocks in sorted(files):
        if remaining <= blocks_kept:
            break
        with suppress(OSError):
            os.unlink(name, dir_fd=folder)
        remaining -= blocks
    return remaining


def _open(name: str, mode: str, folder: int) -> BinaryIO:
    opener = partial(os.open, mode=0o600, dir_fd=folder)
    return open(name, mode, opener=opener)  # type: ignore[return-value]


def _stem(key: str) -> str:
    return digest([key.encode()])


def _checksum(key: str, data: bytes) -> bytes:
    """Covers the key too, so that an entry under another's name is refused."""
    return bytes.fromhex(digest([key.encode(), data]))


def _blocks(size: int) -> int:
    return max(1, math.ceil(size / _BLOCK_BYTES))


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


def _default_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("MLIRFUSE_CACHE_DIR") or f"{caches}/mlirfuse"
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (pathlib's raises with no home)


def _default_max_bytes() -> int:
    text = os.environ.get("MLIRFUSE_CACHE_SIZE_MB") or str(DEFAULT_SIZE_MB)
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * (1 << 20))
    raise OptionError(
        f"MLIRFUSE_CACHE_SIZE_MB must be a number of megabytes, or 0 for no cache, not {text!r}"
    )
