"""Runs the examples of README.md and docs/*.md. docs/extending.md explains the marks on blocks."""

import os
import re
import runpy
import subprocess
import sys
import sysconfig
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?:^ *<!-- ([^\n]*) -->\n+)?^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL
)
MARKS = re.compile(r"|illustration|needs a GPU|output|file: \S+")
# These would install the project, run this test again, or take minutes.
NOT_RUN = re.compile(
    r"^(\S*/)?(pip|git|make|pytest|lit|python3? -m|python3? benchmarks/\S+)\b", re.M
)


@dataclass(frozen=True)
class Block:
    mark: str
    language: str
    text: str
    line: int

    @property
    def runs(self):
        if self.mark not in ("", "needs a GPU") or (self.mark and not torch.cuda.is_available()):
            return False
        is_shell = self.language in ("sh", "bash")
        return self.language == "python" or (is_shell and not NOT_RUN.search(self.text))


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            found[1] or "", found[2], textwrap.dedent(found[3]), text.count("\n", 0, found.start(3))
        )
        for found in BLOCK.finditer(text)
    ]


def run_shell(script):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, f"{script}\n{done.stderr}"
    return done.stdout


def assert_shown(excerpt, output):
    """The pieces between line ends and `...` must come in this order."""
    position = 0
    for piece in filter(None, map(str.strip, re.split(r"\.\.\.|\n", excerpt))):
        position = output.find(piece, position)
        assert position >= 0, f"the example does not print {piece!r} there:\n{output}"
        position += len(piece)


def name_of(page):
    return page.name


@pytest.mark.filterwarnings("error::mlirfuse.FallbackWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(b.runs for b in blocks_of(p))], ids=name_of
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    """A page's blocks run in order, in one folder and one namespace."""
    module, output = types.ModuleType("example"), ""
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    for block in blocks_of(page):
        if block.mark.startswith("file: "):
            Path(block.mark.removeprefix("file: ")).write_text(block.text)
        elif block.mark == "output":
            assert_shown(block.text, output)
        elif block.runs and block.language == "python":
            exec(compile("\n" * block.line + block.text, str(page), "exec"), vars(module))
            output = capsys.readouterr().out
        elif block.runs:
            output = run_shell(block.text)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_marks_and_links(page):
    assert [block.mark for block in blocks_of(page) if not MARKS.fullmatch(block.mark)] == []
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    written = generator["REFERENCE"].read_text(encoding="utf-8")
    assert written == generator["reference"](), "run `make docs`"


def test_every_environment_variable_is_documented():
    code = "".join(path.read_text() for path in (ROOT / "mlirfuse").rglob("*.py"))
    used, page = set(re.findall(r"MLIRFUSE_[A-Z_]+", code)), (ROOT / "docs" / "api.md").read_text()
    assert used == set(re.findall(r"MLIRFUSE_[A-Z_]+", page))
