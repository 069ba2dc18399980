"""The bytes of an exported file: a preamble, an index, and sections.

docs/export.md has the format.
"""

import itertools
import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mlirfuse.errors import ExportError, LoadError
from mlirfuse.runtime.encoding import Section, decode, encode
from mlirfuse.units import padded

MAGIC = b"MLIRFUSE"
# Goes up when a reader could no longer run a file by the rules of the last version: a change to the
# arguments of kernels or host code, or to the meaning of a stored field. A new field needs none.
VERSION = 1
# The largest models have tens of thousands of tensors, and a few kilobytes of header for each.
MOST_SECTIONS, LARGEST_HEADER = 1 << 18, 1 << 28

_IDENTITY = struct.Struct("<8sI")  # the magic and the version, which every version starts with
_COUNT = _CHECKSUM = struct.Struct("<I")
_ENTRY = struct.Struct("<QI")  # a section's length and checksum
_INDEX_START = 64
_ALIGNMENT = 64  # a cache line, as torch's allocator gives


def write_file(path: Path, parts: Mapping[str, Any]) -> None:
    """The file appears whole or not at all."""
    header, sections = {}, list[Section]([b""])
    for name, value in parts.items():
        table, own = encode(value)
        header[name] = {"first_section": len(sections), "table": table}
        sections += own
    sections[0] = json.dumps(header, separators=(",", ":")).encode()
    if reason := _past_a_limit(len(sections), len(sections[0])):
        raise ExportError(f"{path} would be too large: {reason}")
    entries = (_ENTRY.pack(len(s), zlib.crc32(_padding(len(s)), zlib.crc32(s))) for s in sections)
    index = b"".join(entries)
    index += _padding(len(index))
    rest = _COUNT.pack(len(sections)) + _CHECKSUM.pack(zlib.crc32(index))
    identity = _sealed(_IDENTITY.pack(MAGIC, VERSION))
    preamble = identity + _sealed(rest.ljust(_INDEX_START - len(identity) - _CHECKSUM.size, b"\0"))
    pieces = (piece for section in sections for piece in (section, _padding(len(section))))
    _write_atomically(path, [preamble, index, *pieces])


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


def _sealed(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(zlib.crc32(data))


def _write_atomically(path: Path, pieces: Iterable[Section]) -> None:
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _past_a_limit(sections: int, header_bytes: int) -> str | None:
    if sections > MOST_SECTIONS:
        return f"it has {sections} sections, and the limit is {MOST_SECTIONS}"
    if header_bytes > LARGEST_HEADER:
        return f"its header has {header_bytes} bytes, and the limit is {LARGEST_HEADER}"
    return None


class MappedFile:
    """Every byte has been checked. A write to a section stays in this process's memory."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if not MAGIC.startswith(start := file.read(len(MAGIC))) or not start:
                raise LoadError("it is not a file that mlirfuse.export wrote")
            self._memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        self._sections = self._checked_sections(self._index())
        self._header = json.loads(bytes(self._sections[0]))

    def part(self, name: str) -> Any:
        part = self._header[name]
        return decode(part["table"], self._sections[part["first_section"] :])

    def _bytes(self, start: int, end: int) -> memoryview:
        if end > len(self._memory):
            raise LoadError(f"it is cut short: it has {len(self._memory)} bytes, and needs {end}")
        return self._memory[start:end]

    def _unsealed(self, start: int, end: int) -> bytes:
        data = bytes(self._bytes(start, end))
        if _sealed(data[: -_CHECKSUM.size]) != data:
            raise _damaged("the preamble")
        return data

    def _index(self) -> list[tuple[int, int]]:
        identity = self._unsealed(0, _IDENTITY.size + _CHECKSUM.size)
        if (version := _IDENTITY.unpack_from(identity)[1]) > VERSION:
            raise LoadError(
                f"its format is version {version}, and this mlirfuse reads up to {VERSION}: "
                "upgrade mlirfuse"
            )
        rest = self._unsealed(len(identity), _INDEX_START)
        (count,), (checksum,) = _COUNT.unpack_from(rest), _CHECKSUM.unpack_from(rest, _COUNT.size)
        if reason := _past_a_limit(count, 0):
            raise LoadError(reason)
        index = self._bytes(_INDEX_START, _INDEX_START + padded(count * _ENTRY.size, _ALIGNMENT))
        if not count or zlib.crc32(index) != checksum:
            raise _damaged("the index")
        entries = list(_ENTRY.iter_unpack(index[: count * _ENTRY.size]))
        if reason := _past_a_limit(count, entries[0][0]):
            raise LoadError(reason)
        return entries

    def _checked_sections(self, entries: Sequence[tuple[int, int]]) -> list[memoryview]:
        lengths = [_INDEX_START, len(entries) * _ENTRY.size, *(length for length, _ in entries)]
        starts = list(itertools.accumulate(padded(n, _ALIGNMENT) for n in lengths))[1:]
        if extra := len(self._memory) - len(self._bytes(0, starts[-1])):
            raise LoadError(f"it is damaged: {extra} bytes follow its last section")
        spans = list(itertools.starmap(self._bytes, itertools.pairwise(starts)))
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # zlib lets go of the interpreter's lock
            found = list(pool.map(zlib.crc32, spans))
        for number, (_, checksum) in enumerate(entries):
            if found[number] != checksum:
                raise _damaged(f"section {number}" if number else "the header")
        return [span[:length] for span, (length, _) in zip(spans, entries, strict=True)]


def _damaged(what: str) -> LoadError:
    return LoadError(f"it is damaged: the checksum of {what} is wrong")
