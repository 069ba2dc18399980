"""Writes docs/reference.md from the code. Run it with `make docs`."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlirfuse import resources
from mlirfuse.options import MODES, Options
from mlirfuse.passes.manager.options import options_of
from mlirfuse.passes.manager.registry import all_passes, pipeline_files
from mlirfuse.schedule.transforms import TRANSFORMS

REFERENCE = Path(__file__).with_name("reference.md")
_OPERATION = re.compile(
    r"((?:^  //.*\n)+)  irdl\.operation @(\w+) \{\n((?:    .*\n)+)", re.MULTILINE
)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _leading_comment(text: str) -> str:
    lines = itertools.takewhile(
        lambda line: line.startswith("//"), map(str.strip, text.split("\n"))
    )
    return "\n".join(line.removeprefix("//").strip() for line in lines)


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def options() -> Iterator[str]:
    yield "## Options"
    yield "Give them as keywords to `mlirfuse.compile`, or in `options=` to `torch.compile`."
    rows = (
        [f"`{option.name}`", f"`{option.default}`", option.metadata["help"]]
        for option in dataclasses.fields(Options)
    )
    yield _table(["Option", "Default", "Effect"], rows)
    modes = ([f"`{mode}`", _code(turned_on) or "Nothing"] for mode, turned_on in MODES.items())
    yield _table(["`mode=`", "Turns on"], modes)


def transforms() -> Iterator[str]:
    def row(name: str) -> list[str]:
        _, *parameters = inspect.signature(TRANSFORMS[name]).parameters.values()
        shown = ", ".join(str(p.replace(annotation=p.empty)).replace("'", "") for p in parameters)
        return [f"`{name}({shown})`", _one_line(TRANSFORMS[name].__doc__)]

    yield "## Plan transforms"
    yield _table(["Transform", "Effect"], map(row, TRANSFORMS))


def passes() -> Iterator[str]:
    yield "## Passes"
    for kind in all_passes():
        yield f"### `{kind.name}`"
        yield inspect.cleandoc(kind.__doc__ or "")
        if known := options_of(kind).values():
            rows = ([f"`{o.key}`", o.kind.__name__, f"`{o.default!r}`"] for o in known)
            yield _table(["Option", "Type", "Default"], rows)


def pipelines() -> Iterator[str]:
    def row(name: str, path: Path) -> list[str]:
        text = path.read_text(encoding="utf-8")
        steps = _one_line(re.sub(r"//.*", "", text)).replace("( ", "(").replace(" )", ")")
        return [f"`{name}`", _one_line(_leading_comment(text)), f"`{steps}`"]

    yield "## Pipelines"
    yield _table(["Pipeline", "Job", "Steps"], itertools.starmap(row, pipeline_files().items()))


def dialect() -> Iterator[str]:
    text = (resources.folder("dialects") / "fuse.irdl.mlir").read_text(encoding="utf-8")
    yield "## The fuse dialect"
    yield _leading_comment(text)
    operations = _OPERATION.findall(text)
    if len(operations) != text.count("irdl.operation"):
        raise ValueError("each operation of the dialect needs a comment above it")
    for comment, name, body in operations:
        yield f"### `fuse.{name}`"
        yield _leading_comment(comment)
        parts = []
        for part, members in re.findall(r"irdl\.(operands|results|attributes|regions) ?(.*)", body):
            found = re.findall(r"(\w+)\"? ?[:=] (variadic|optional)?", members)
            names = (f"`{member}`" + f" ({count})" * bool(count) for member, count in found)
            parts.append(f"- {part.capitalize()}: {', '.join(names)}")
        yield "\n".join(parts)


def reference() -> str:
    heading = ["# Reference", "`make docs` writes this page from the code."]
    sections = options(), transforms(), passes(), pipelines(), dialect()
    return "\n\n".join(itertools.chain(heading, *sections)) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference(), encoding="utf-8")
