"""Prints diagnostics as compilers do, and checks them against `expected-error` comments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import LocatedError, MlirfuseError
from mlirfuse.tools.opt.input import Source

# The first file position in a location's text: it may be inside a name, a call site or a fusion.
_FILE_POSITION = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)')

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}"
)

# A longer line is machine-written, and quoting it would bury the message.
_LONGEST_QUOTED_LINE = 400


@dataclass(frozen=True)
class Diagnostic:
    """A message about `file`. Line 0 stands for no line in particular."""

    severity: str
    message: str
    file: str
    line: int = 0
    column: int = 0

    @staticmethod
    def at(location: object, severity: str, message: str, source: Source) -> "Diagnostic":
        position = _FILE_POSITION.search(str(location))
        if not position:
            return Diagnostic(severity, message, source.name)
        file = re.sub(rb"\\([0-9A-F]{2}|\\)", _unescape, position[1].encode())
        name = source.name if file == b"-" else file.decode(errors="replace")
        return Diagnostic(severity, message, name, int(position[2]), int(position[3]))

    def render(self, source: Source) -> str:
        place = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        heading = f"{place}: {self.severity}: {self.message.rstrip()}"
        quoted = source.lines().get(self.line, "") if self.file == source.name else ""
        if not quoted.strip() or len(quoted) > _LONGEST_QUOTED_LINE:
            return heading
        indent = re.sub(r"[^\t]", " ", quoted[: max(self.column - 1, 0)])
        return f"{heading}\n{quoted}\n{indent}^"


def _unescape(escape: re.Match[bytes]) -> bytes:
    return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())


def from_mlir(diagnostic: ir.Diagnostic, source: Source) -> Iterator[Diagnostic]:
    """A diagnostic and its notes, less the note that prints the whole operation."""
    severity = diagnostic.severity.name.lower()
    yield Diagnostic.at(diagnostic.location, severity, diagnostic.message, source)
    for note in diagnostic.notes:
        if not note.message.startswith("see current operation"):
            yield from from_mlir(note, source)


def from_error(error: MlirfuseError, source: Source) -> list[Diagnostic]:
    if not isinstance(error, LocatedError):
        return [Diagnostic("error", str(error), source.name)]
    if isinstance(error.__cause__, ir.MLIRError) and error.__cause__.error_diagnostics:
        return [d for each in error.__cause__.error_diagnostics for d in from_mlir(each, source)]
    return [Diagnostic.at(error.location, "error", str(error), source)]


@dataclass(frozen=True)
class _Expectation:
    severity: str
    text: str
    is_regex: bool
    line: int
    written_at: tuple[int, int]

    def matches(self, found: Diagnostic, source: Source) -> bool:
        # Like upstream, `-re` takes only what stands in {{ }} as a regular expression.
        pieces = re.split(r"\{\{(.*?)\}\}", self.text) if self.is_regex else [self.text]
        pattern = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(pieces))
        place = (found.severity, found.file, found.line)
        try:
            is_worded = re.search(pattern, found.message) is not None
        except re.error as error:
            location = 'loc("-":{}:{})'.format(*self.written_at)
            raise LocatedError(f"invalid regular expression: {error.msg}", location) from None
        return is_worded and place == (self.severity, source.name, self.line)


def mismatches(diagnostics: Sequence[Diagnostic], source: Source) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and for each comment left unmet."""
    expectations = list(_expectations(source))
    unmet, errors = list(expectations), []
    for found in diagnostics:
        met = [expected for expected in expectations if expected.matches(found, source)]
        unmet = [expected for expected in unmet if expected not in met]
        if not met:
            message = f"unexpected {found.severity}: {found.message}"
            errors.append(Diagnostic("error", message, found.file, found.line, found.column))
    for expected in unmet:
        message = f'expected {expected.severity} "{expected.text}" was not produced'
        errors.append(Diagnostic("error", message, source.name, *expected.written_at))
    return errors


def _expectations(source: Source) -> Iterator[_Expectation]:
    comments = {n: m for n, line in source.lines().items() if (m := _EXPECTATION.search(line))}
    for number, comment in comments.items():
        where, line = comment["where"], number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        elif where:
            line = 0 if where == "unknown" else number + int(where)
        severity, text, regex = comment.group("severity", "text", "regex")
        yield _Expectation(severity, text, bool(regex), line, (number, comment.start() + 1))
