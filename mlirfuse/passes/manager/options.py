"""The options of a pass: its dataclass fields, spelled with dashes."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass

from mlirfuse.errors import OptionError
from mlirfuse.passes.manager.base import Pass

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class PassOption:
    key: str
    kind: type
    default: object

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    def convert(self, value: object) -> object:
        """Read `value` if it is text. True stands for a key written with no value."""
        if self.kind is bool and isinstance(value, str):
            if value.lower() not in _BOOLEANS:
                raise OptionError(f"option '{self.key}' must be true or false, not '{value}'")
            return _BOOLEANS[value.lower()]
        if self.kind is not bool and value is True:
            raise OptionError(f"option '{self.key}' needs a value, as in {self.key}=...")
        if self.kind is int and isinstance(value, str):
            try:
                return int(value)
            except ValueError:
                message = f"option '{self.key}' must be an integer, not '{value}'"
                raise OptionError(message) from None
        return value


def options_of(kind: type[Pass]) -> dict[str, PassOption]:
    """The options of a pass by key. A field of type `int | None` counts as an `int`."""
    hints = typing.get_type_hints(kind)
    options = {}
    for field in dataclasses.fields(typing.cast(typing.Any, kind)):
        hint = hints[field.name]
        key = field.name.replace("_", "-")
        options[key] = PassOption(key, (typing.get_args(hint) or (hint,))[0], field.default)
    return options


def make_pass(kind: type[Pass], values: Mapping[str, object]) -> Pass:
    """Make a pass from those of `values` that it has an option for."""
    fields = {}
    for key, option in options_of(kind).items():
        if key in values:
            fields[key.replace("-", "_")] = option.convert(values[key])
        elif option.is_required:
            raise OptionError(f"'{kind.name}' needs the option '{key}'")
    return kind(**fields)
