"""Writes a graph's record to a folder, and reads it back. See docs/debugging.md for the layout."""

import itertools
import json
import os
import threading
import warnings
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from mlirfuse.errors import DumpError
from mlirfuse.records import (
    Fallback,
    GraphRecord,
    Interruption,
    KernelRecord,
    RegionRecord,
    Stage,
    stages_of,
)

# Raised by any change that an older reader would misread.
FORMAT = 1
MANIFEST = "manifest.json"


class DumpWriter:
    """Keeps a new folder under `root` up to date with one graph. A failure is only a warning."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).absolute()
        self._folder: Path | None = None
        self._written: set[str] = set()
        self._given_up = False
        self._lock = threading.Lock()

    def __call__(self, graph: GraphRecord) -> None:
        with self._lock:
            try:
                if not self._given_up:
                    self._write(graph)
            except OSError as error:
                self._given_up = True
                message = f"mlirfuse cannot write dumps to '{self._root}': {error.strerror}"
                warnings.warn(message, stacklevel=1)

    def _write(self, graph: GraphRecord) -> None:
        folder = self._folder = self._folder or _new_folder(self._root, graph.name)
        counts: Counter[tuple[str, ...]] = Counter()
        files: dict[int, str] = {}
        for owners, stage in stages_of(graph):
            number = 10 * len(owners) + counts[owners]  # rises from FX to assembly
            file = "/".join((*owners, f"{number:02}-{stage.name}.{stage.suffix}"))
            counts[owners] += 1
            files[id(stage)] = file
            if file not in self._written:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text(stage.text, encoding="utf-8", errors="replace")
                self._written.add(file)
        partial = folder / f"{MANIFEST}.partial"
        partial.write_text(json.dumps({"format": FORMAT, **_plain(graph, files)}, indent=1))
        partial.replace(folder / MANIFEST)


def _new_folder(root: Path, kind: str) -> Path:
    """Creating it claims it, so processes can share a root."""
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1 + max(map(_number, root.iterdir()), default=-1)):
        try:
            (folder := root / f"{number:03}-{kind}").mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _number(folder: Path) -> int:
    digits = folder.name.partition("-")[0]
    return int(digits) if digits.isdecimal() else -1


def _plain(value: Any, files: dict[int, str]) -> Any:
    if isinstance(value, Stage):
        return {"name": value.name, "file": files[id(value)], "seconds": value.seconds}
    if isinstance(value, (GraphRecord, RegionRecord, KernelRecord, Fallback, Interruption)):
        stored = (field.name for field in fields(value) if field.compare)
        return {name: _plain(getattr(value, name), files) for name in stored}
    return [_plain(item, files) for item in value] if isinstance(value, (list, tuple)) else value


def read_dumps(root: Path) -> list[GraphRecord]:
    """The graphs under a dump folder, or the one in a graph's own folder. Raises `DumpError`."""
    if not root.is_dir():
        raise DumpError(f"'{root}' is not a folder")
    manifests = [*root.glob(MANIFEST), *root.glob(f"*/{MANIFEST}")]
    if not manifests:
        raise DumpError(f"'{root}' has no dumps: write some with MLIRFUSE_DUMP_DIR or dump_dir=")
    folders = sorted((path.parent for path in manifests), key=lambda f: (_number(f), f))
    return [_read_graph(folder) for folder in folders]


def _read_graph(folder: Path) -> GraphRecord:
    try:
        data = json.loads((folder / MANIFEST).read_bytes())
        if data["format"] != FORMAT:
            raise DumpError(
                f"'{folder}' has dump format {data['format']!r}, and this mlirfuse reads {FORMAT}"
            )
        return GraphRecord(
            name=str(data["name"]),
            inputs_of={node: tuple(inputs) for node, inputs in data["inputs_of"].items()},
            stages=_read_stages(folder, data),
            regions=[_read_region(folder, region) for region in data["regions"]],
            fallbacks=list(map(_read_fallback, data["fallbacks"])),
            graph_breaks=list(map(_read_interruption, data.get("graph_breaks", ()))),
            recompiles=list(map(_read_interruption, data.get("recompiles", ()))),
        )
    except OSError as error:
        raise DumpError(f"cannot read '{error.filename}': {error.strerror}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DumpError(f"the dump in '{folder}' is damaged: {error!r}") from None


def _read_fallback(data: dict[str, Any]) -> Fallback:
    """The earliest dumps of this format have only the first three fields."""
    return Fallback(
        op=str(data["op"]),
        reason=str(data["reason"]),
        node=str(data["node"]),
        shapes=str(data.get("shapes", "")),
        lines=tuple((str(file), int(line)) for file, line in data.get("lines", ())),
        code=tuple(map(str, data.get("code", ()))),
        bytes_moved=int(data.get("bytes_moved", 0)),
        operations=int(data.get("operations", 0)),
        only_copies=bool(data.get("only_copies")),
    )


def _read_interruption(data: dict[str, Any]) -> Interruption:
    return Interruption(str(data["reason"]), str(data["file"]), int(data["line"]))


def _read_region(folder: Path, data: dict[str, Any]) -> RegionRecord:
    kernels = [
        KernelRecord(
            name=str(kernel["name"]),
            ops=tuple(map(str, kernel["ops"])),
            plan=str(kernel["plan"]),
            reason=str(kernel["reason"]),
            extents=tuple(map(int, kernel["extents"])),
            lines=tuple((str(file), int(line)) for file, line in kernel["lines"]),
            bytes_moved=int(kernel["bytes_moved"]),
            bytes_saved=int(kernel["bytes_saved"]),
            stages=tuple(_read_stages(folder, kernel)),
            code=tuple(map(str, kernel["code"])),
            operations=int(kernel.get("operations", 0)),
            only_copies=bool(kernel.get("only_copies")),
        )
        for kernel in data["kernels"]
    ]
    uses, refusals = list(map(tuple, data["uses"])), list(map(str, data["refusals"]))
    return RegionRecord(str(data["name"]), uses, _read_stages(folder, data), kernels, refusals)


def _read_stages(folder: Path, owner: dict[str, Any]) -> list[Stage]:
    stages = []
    for stage in owner["stages"]:
        path = (folder / stage["file"]).resolve()
        if not path.is_relative_to(folder.resolve()):  # dumps get passed around
            raise ValueError(f"{stage['file']} lies outside it")
        text = path.read_text(encoding="utf-8")
        stages.append(Stage(str(stage["name"]), text, path.suffix[1:], float(stage["seconds"])))
    return stages
