"""A stage's text for reading: without locations, highlighted, or as a difference."""

import difflib
import re
from typing import ClassVar

from markupsafe import Markup, escape
from pygments import highlight, token
from pygments.formatters import HtmlFormatter
from pygments.lexer import RegexLexer
from pygments.lexers import get_lexer_by_name

from mlirfuse.records import Stage

_LEXERS = {"py": "python", "ll": "llvm", "ptx": "ptx", "s": "gas", "diff": "diff"}
_LOCATIONS = re.compile(
    r"^#loc\d* = .*\n?| loc\((?:#loc\d*|unknown|\"[^\"]*\"(?:\(#loc\d*\))?)\)", re.MULTILINE
)


class _MlirLexer(RegexLexer):
    tokens: ClassVar = {
        "root": [
            (r"//.*", token.Comment),
            (r'"(?:[^"\\\n]|\\.)*"', token.String),
            (r"%[\w.#]+", token.Text),
            (r"[@^#][\w.]+", token.Name.Function),
            (r"!?\b(?:tensor|memref|vector|index|b?f\d+\w*|[su]?i\d+)\b", token.Keyword.Type),
            (r"![\w.]+", token.Keyword.Type),
            (r"[a-z_]\w*(?:\.\w+)+|module|return", token.Keyword),
            (r"\d[\w.]*", token.Number),
            (r"\w+|\s+|.", token.Text),
        ]
    }


def readable(stage: Stage) -> str:
    """Locations are renumbered by every pass, and would make every line differ."""
    return _LOCATIONS.sub("", stage.text) if stage.suffix == "mlir" else stage.text


def difference(before: Stage, after: Stage) -> str:
    """A unified diff, which is empty if nothing changed."""
    old, new = (readable(stage).splitlines() for stage in (before, after))
    lines = difflib.unified_diff(old, new, before.name, after.name, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def highlighted(text: str, suffix: str | None) -> Markup:
    """HTML with the text escaped. An unknown `suffix` gives no colours."""
    if suffix != "mlir" and suffix not in _LEXERS:
        return escape(text)
    lexer = _MlirLexer() if suffix == "mlir" else get_lexer_by_name(_LEXERS[suffix])
    return Markup(highlight(text, lexer, HtmlFormatter(nowrap=True)))


def highlighting_styles() -> Markup:
    return Markup("\n".join(HtmlFormatter(style="xcode").get_token_style_defs("pre")))
