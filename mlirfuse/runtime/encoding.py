"""Writes an artifact as a table of JSON values and a list of byte strings, and reads it back.

An entry of the table is a tag and its items. An item is a JSON scalar, or `[n]` for an earlier
entry. A record is written by the names of its fields, so one that lacks a later field still reads.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from mlirfuse.errors import ExportError, LoadError
from mlirfuse.runtime.names import name_of, named
from mlirfuse.sizes import Expr
from mlirfuse.torch_private import unset_fake_temporarily

# Reading makes no objects but the dataclasses, named tuples and enumerations of these modules.
_MODULES = """
    host_abi host_program launch size_function sizes targets tiling
    schedule.facts schedule.plan schedule.size_class
    runtime.artifact runtime.device runtime.eager_graph runtime.overlap
    runtime.exported.inputs runtime.exported.machine runtime.exported.nests runtime.exported.program
"""
_LONGEST_INLINE_TEXT = 64

Table = list[list[Any]]
Section = bytes | memoryview


@functools.cache
def _classes() -> dict[str, Any]:
    classes: dict[str, Any] = {}
    for module in (import_module(f"mlirfuse.{name}") for name in _MODULES.split()):
        for name, kind in vars(module).items():
            is_own = isinstance(kind, type) and kind.__module__ == module.__name__
            if is_own and (issubclass(kind, enum.Enum) or _fields(kind) is not None):
                assert classes.setdefault(name, kind) is kind, f"two classes are called {name}"
    return classes


@functools.cache
def _fields(kind: type) -> Sequence[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None)


def encode(value: Any) -> tuple[Table, list[Section]]:
    """The table's last entry holds the value. Raises `ExportError` for what has no encoding."""
    encoder = _Encoder()
    with unset_fake_temporarily():
        encoder.table.append(["tuple", encoder.item(value)])
    return encoder.table, encoder.sections


@dataclasses.dataclass(frozen=True)
class Encoded:
    """A value in a form that can be pickled."""

    table: Table
    sections: list[bytes]

    @staticmethod
    def of(value: Any) -> "Encoded":
        table, sections = encode(value)
        return Encoded(table, list(map(bytes, sections)))

    def decoded(self) -> Any:
        with unset_fake_temporarily():
            return decode(self.table, self.sections)


class _Encoder:
    def __init__(self) -> None:
        self.table: Table = []
        self.sections: list[Section] = []
        self._by_identity: dict[int, tuple[Any, list[int]]] = {}  # keeps each id in use
        self._by_content: dict[object, int] = {}

    def item(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
            return value
        if kind is str and len(value) <= _LONGEST_INLINE_TEXT:
            return value
        if id(value) not in self._by_identity:
            entry, number = self._entry(value), len(self.table)
            if not isinstance(value, (list, dict)):  # equal ones of those may yet change apart
                number = self._by_content.setdefault(repr(entry), number)
            if number == len(self.table):
                self.table.append(entry)
            self._by_identity[id(value)] = value, [number]
        return self._by_identity[id(value)][1]

    def _entry(self, value: Any) -> list[Any]:
        kind, items = type(value), lambda values: map(self.item, values)
        if _classes().get(kind.__name__) is kind:
            if isinstance(value, enum.Enum):
                return [kind.__name__, value.name]
            pairs = ((name, getattr(value, name)) for name in _fields(kind) or ())
            return [kind.__name__, *items(_flat(pairs))]
        if kind is Expr:
            return ["polynomial", *items(_flat(value.terms))]
        if isinstance(value, dict):
            return ["dict", *items(_flat(value.items()))]
        if kind in (tuple, torch.Size):
            return ["tuple", *items(value)]
        if isinstance(value, list):
            return ["list", *items(value)]
        if kind is frozenset:
            return ["set", *items(sorted(value))]
        if kind is slice:
            return ["slice", *items((value.start, value.stop, value.step))]
        if kind in (str, float, complex, torch.device):
            return [kind.__name__, str(value)]
        if kind is bytes:
            if value not in self._by_content:
                self._by_content[value] = self._section(value)
            return ["bytes", self._by_content[value]]
        if kind in (torch.Tensor, torch.nn.Parameter) and _is_plain(value):
            layout = value.dtype, value.shape, value.stride(), value.device
            return ["tensor", self._section(_memory_of(value)), *items(layout)]
        if (name := name_of(value)) is not None:
            return ["name", name]
        what = getattr(value, "__qualname__", None) or f"a value of the type {kind.__qualname__}"
        raise ExportError(f"{what} cannot be stored")

    def _section(self, data: Section) -> int:
        self.sections.append(data)
        return len(self.sections) - 1


def _flat(pairs: Iterable[tuple[Any, Any]]) -> Iterable[Any]:
    return (item for pair in pairs for item in pair)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor.is_meta
    return tensor.layout == torch.strided and not (is_lazy or tensor.is_quantized)


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """From its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return memoryview(tensor.detach().as_strided((length,), (1,)).view(torch.uint8).cpu().numpy())


def decode(table: Table, sections: Sequence[Section]) -> Any:
    """A tensor on the CPU shares the memory of its section, if that can be written."""

    def tensor(section: int, dtype: Any, shape: Any, strides: Any, place: Any) -> torch.Tensor:
        if not (memory := memoryview(sections[section])):
            return torch.empty_strided(shape, strides, dtype=dtype, device=place)
        flat = torch.frombuffer(bytearray(memory) if memory.readonly else memory, dtype=dtype)
        return flat.to(place).as_strided(shape, strides)

    readers: Mapping[str, Callable[..., Any]] = _READERS | {
        "bytes": lambda section: bytes(sections[section]),
        "tensor": tensor,
    }
    values: list[Any] = []
    for tag, *items in table:
        items = [values[item[0]] if type(item) is list else item for item in items]
        values.append(readers[tag](*items) if tag in readers else _instance(tag, items))
    return values[-1][0]


def _paired(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


_READERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: frozenset(items),
    "dict": _paired,
    "polynomial": lambda *items: Expr(_paired(*items)),
    "slice": slice,
    "str": str,
    "float": float,
    "complex": complex,
    "device": torch.device,
    "name": named,
}


def _instance(name: str, items: list[Any]) -> Any:
    if (kind := _classes().get(name)) is None:
        raise _from_a_later_release(name)
    if issubclass(kind, enum.Enum):
        if items[0] not in kind.__members__:
            raise _from_a_later_release(f"{name}.{items[0]}")
        return kind[items[0]]
    fields = _paired(*items)
    if unknown := fields.keys() - (_fields(kind) or ()):
        raise _from_a_later_release(f"{name}.{min(unknown)}")
    return kind(**fields)


def _from_a_later_release(what: str) -> LoadError:
    return LoadError(f"it uses {what}, which this mlirfuse does not know: upgrade mlirfuse")
