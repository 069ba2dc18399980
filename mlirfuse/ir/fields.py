"""Frozen dataclasses as the attributes of an op. A field that has its default is left out."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import map_attribute, read_map
from mlirfuse.ir.builders.values import number_attribute
from mlirfuse.ir.functions import strings_attribute
from mlirfuse.sizes import Expr

T = TypeVar("T")
_Codec = tuple[Callable[[Any], ir.Attribute], Callable[[Any], Any]]

_CODECS: dict[object, _Codec] = {
    bool: (lambda _: ir.UnitAttr.get(), lambda _: True),
    int: (lambda number: number_attribute(number, "i64"), lambda attribute: attribute.value),
    Expr: (lambda size: map_attribute([size]), lambda attribute: read_map(attribute)[0]),
    tuple[int, ...]: (lambda numbers: ir.DenseI64ArrayAttr.get(list(numbers)), tuple),
    tuple[str, ...]: (strings_attribute, lambda attribute: tuple(s.value for s in attribute)),
    tuple[Expr, ...]: (map_attribute, lambda attribute: tuple(read_map(attribute))),
}


@functools.cache
def _fields(kind: Any) -> list[tuple[str, object, _Codec]]:
    def codec(hint: Any) -> _Codec:
        if isinstance(hint, type) and issubclass(hint, enum.Enum):
            return lambda member: ir.StringAttr.get(member.value), lambda text: hint(text.value)
        return _CODECS[hint]

    hints = typing.get_type_hints(kind)
    return [(f.name, f.default, codec(hints[f.name])) for f in dataclasses.fields(kind)]


def attributes_of(record: Any) -> dict[str, ir.Attribute]:
    fields = _fields(record.__class__)
    given = vars(record)
    return {name: write(given[name]) for name, usual, (write, _) in fields if given[name] != usual}


def read_fields(kind: type[T], attributes: Any, location: ir.Location) -> T:
    try:
        given = {
            name: read(attributes[name])
            for name, _, (_, read) in _fields(kind)  # type: ignore[arg-type]
            if name in attributes
        }
        return kind(**given)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise LocatedError(f"the op's attributes are damaged: {error}", location) from None


def update_fields(op: ir.Operation, record: Any) -> None:
    attributes, written = op.attributes, attributes_of(record)
    for name, _, _ in _fields(record.__class__):
        if name in written:
            attributes[name] = written[name]
        elif name in attributes:
            del attributes[name]
