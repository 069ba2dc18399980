"""Reads mlirfuse-opt's input: text or bytecode, whole or in parts, within stated limits."""

import codecs
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from torch_mlir import ir

from mlirfuse.errors import CompileError, LocatedError
from mlirfuse.ir.diagnostics import located_errors

# A graph of 5,000 operations prints as a few megabytes.
MAX_INPUT_BYTES = 32 << 20

# MLIR's parser and printer recurse with no check of their own. Emitted kernels nest about 20 deep.
MAX_NESTING = 200

_BYTECODE_MAGIC = b"ML\xefR"

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

_SPLIT_MARKER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)

# Strings, comments and arrows are matched only so that the brackets in them don't count.
_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//.*|->|([(\[{<>}\])])')


@dataclass(frozen=True)
class Source:
    """The input, or one part of it. `content` is bytecode, or text from `first_line` on."""

    name: str
    content: str | bytes
    first_line: int = 1
    # Set where MLIR can read the file as it stands, which puts its name in the locations.
    path: Path | None = None

    def lines(self) -> dict[int, str]:
        """The text by line number. Bytecode has none."""
        if isinstance(self.content, bytes):
            return {}
        return dict(enumerate(self.content.split("\n"), self.first_line))

    def parts(self) -> list["Source"]:
        """Cut the text at each `// -----` line."""
        if isinstance(self.content, bytes):
            return [self]
        parts, line = [], self.first_line
        for text in _SPLIT_MARKER.split(self.content):
            parts.append(Source(self.name, text, line))
            line += text.count("\n")
        return parts

    def parse(self) -> ir.Module:
        """Parse and verify in the current context. Raises `LocatedError`."""
        content = self.content
        if isinstance(content, str):
            content = "\n" * (self.first_line - 1) + content
            _check_nesting(content)
        with located_errors():
            return ir.Module.parseFile(str(self.path)) if self.path else ir.Module.parse(content)


def read_source(name: str) -> Source:
    """Read a file, or standard input for "-". Raises `CompileError`."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise CompileError(f"cannot read the input: {error.strerror}") from None
    if len(data) > MAX_INPUT_BYTES:
        raise CompileError(f"the input is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    if data.startswith(_BYTECODE_MAGIC):
        return Source(display_name(name), data)
    text = _decode(data)
    is_plain_file = name != "-" and name.isprintable() and Path(name).is_file()
    path = Path(name) if is_plain_file and text.encode() == data else None
    return Source(display_name(name), text, path=path)


def display_name(name: str) -> str:
    return "<stdin>" if name == "-" else name


def _decode(data: bytes) -> str:
    encoding = next((e for mark, e in _ENCODINGS.items() if data.startswith(mark)), "utf-8")
    # Joined files have byte-order marks in the middle too.
    text = data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("(?m)^\ufeff+", "", text)
    if "\0" in text:
        raise CompileError("the input is neither text nor MLIR bytecode: it has NUL bytes")
    if (colour := text.find("\x1b[")) >= 0:
        message = "this is a terminal's colour code: save the IR without colours"
        raise LocatedError(message, _location(text, colour))
    if "\ufffd" in text:
        _check_undecoded_bytes(data, encoding, text)
    return text


def _check_undecoded_bytes(data: bytes, encoding: str, text: str) -> None:
    """Bytes of another encoding are harmless in a comment. Elsewhere they would change the IR."""
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        code = _BRACKET.sub(lambda m: " " * len(m[0]) if m[0].startswith("//") else m[0], text)
        if "\ufffd" in code:
            message = f"this is not {encoding.upper()}: save the file as UTF-8"
            raise LocatedError(message, _location(text, code.index("\ufffd"))) from None


def _check_nesting(text: str) -> None:
    open_brackets: list[str] = []
    for match in _BRACKET.finditer(text):
        bracket = match[1]
        if bracket is None:
            continue
        if bracket in "([{<":
            open_brackets.append(bracket)
            if len(open_brackets) > MAX_NESTING:
                message = f"the input nests deeper than the limit of {MAX_NESTING} brackets"
                raise LocatedError(message, _location(text, match.start()))
        elif bracket != ">":
            # A '<' that is still open here was a comparison in an affine set.
            while open_brackets and open_brackets.pop() == "<":
                pass
        elif open_brackets[-1:] == ["<"]:
            open_brackets.pop()


def _location(text: str, offset: int) -> str:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return f'loc("-":{line}:{column})'
