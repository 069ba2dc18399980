"""Reads the text of a pipeline: upstream's syntax, with `//` comments.

pipeline := [element ("," element)* [","]]
element  := name ["{" option* "}"] | name "(" pipeline ")"
option   := key ["=" value]
"""

import re
from dataclasses import dataclass, field

from mlirfuse.errors import OptionError

# Real pipelines nest two or three deep. The cap keeps the parser within Python's stack.
MAX_NESTING = 32

_BLANK = re.compile(r"(?:\s+|//[^\n]*)*")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.$-]*")
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")


@dataclass(frozen=True)
class Position:
    """A place in a pipeline's text."""

    source: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.source}:{self.line}:{self.column}"


class PipelineError(OptionError):
    """A pipeline is not valid at `position`."""

    def __init__(self, reason: str, position: Position) -> None:
        super().__init__(f"{position}: {reason}")
        self.reason = reason
        self.position = position


@dataclass(frozen=True)
class Use:
    """A pass or a named pipeline. Option values keep their quotes; a bare key has None."""

    name: str
    options: tuple[tuple[str, str | None], ...]
    position: Position = field(compare=False)

    def __str__(self) -> str:
        options = " ".join(key if text is None else f"{key}={text}" for key, text in self.options)
        return f"{self.name}{{{options}}}" if options else self.name


@dataclass(frozen=True)
class Nest:
    """Elements that run on each child operation called `anchor`."""

    anchor: str
    elements: tuple["Use | Nest", ...]
    position: Position

    def __str__(self) -> str:
        return f"{self.anchor}({','.join(map(str, self.elements))})"


Element = Use | Nest


def parse_elements(text: str, source: str) -> tuple[Element, ...]:
    """Parse `text`, which messages call `source`. Raises `PipelineError`."""
    return _Parser(text, source).whole()


def unquoted(value: str) -> str:
    """An option's value without the quotes or braces that hold it together."""
    return value[1:-1] if len(value) > 1 and value[0] + value[-1] in ('""', "''", "{}") else value


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self.text = text
        self.source = source
        self.offset = 0

    def whole(self) -> tuple[Element, ...]:
        elements = self._elements(depth=0)
        if self._peek():
            raise self._expected("',' or the end of the pipeline")
        return elements

    def _elements(self, depth: int) -> tuple[Element, ...]:
        elements = []
        while self._peek() not in ("", ")"):
            elements.append(self._element(depth))
            if not self._take(","):
                break
        return tuple(elements)

    def _element(self, depth: int) -> Element:
        position = self._position()
        name = self._name("the name of a pass")
        if not self._take("("):
            return Use(name, self._options() if self._take("{") else (), position)
        if depth == MAX_NESTING:
            raise PipelineError(f"the pipeline nests more than {MAX_NESTING} deep", position)
        elements = self._elements(depth + 1)
        if not self._take(")"):
            raise self._expected(f"',' or the ')' that closes '{name}('")
        return Nest(name, elements, position)

    def _options(self) -> tuple[tuple[str, str | None], ...]:
        options = []
        while not self._take("}"):
            key = self._name("the name of an option or '}'")
            options.append((key, self._value() if self._take("=") else None))
        return tuple(options)

    def _value(self) -> str:
        """Read up to a space or a '}' that stands outside all quotes and braces."""
        start, open_braces = self.offset, 0
        while self.offset < len(self.text):
            character = self.text[self.offset]
            if not open_braces and (character == "}" or character.isspace()):
                return self.text[start : self.offset]
            if character in "\"'":
                quoted = _QUOTED.match(self.text, self.offset)
                if not quoted:
                    raise PipelineError("this quote is not closed", self._position())
                self.offset = quoted.end()
            else:
                open_braces += (character == "{") - (character == "}")
                self.offset += 1
        raise self._expected("'}'")

    def _name(self, what: str) -> str:
        name = _NAME.match(self.text, self.offset)
        if not name:
            raise self._expected(what)
        self.offset = name.end()
        return name.group()

    def _peek(self) -> str:
        """Skip spaces and comments, and give the next character, or "" at the end."""
        if blank := _BLANK.match(self.text, self.offset):
            self.offset = blank.end()
        return self.text[self.offset : self.offset + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self.offset += found
        return found

    def _expected(self, what: str) -> PipelineError:
        found = repr(self._peek()) if self._peek() else "the end"
        return PipelineError(f"expected {what}, found {found}", self._position())

    def _position(self) -> Position:
        line = self.text.count("\n", 0, self.offset) + 1
        return Position(self.source, line, self.offset - self.text.rfind("\n", 0, self.offset))
