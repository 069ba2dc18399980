"""Logs, traces, the profiler, progress, and what a second process finds in the cache."""

import io
import os
import subprocess
import sys

import pytest
import torch
from harness import Compiled

from mlirfuse import progress

PROGRAM = """
import sys, torch
from mlirfuse.driver.variants import binaries
if sys.argv[1] == "warm":
    binaries.compile_kernel = None
x = torch.randn(8, 8)
fn = lambda x: (x @ x).softmax(-1)
compiled = torch.compile(fn, backend="mlirfuse", options={"strict": True})
torch.testing.assert_close(compiled(x), fn(x))
"""


def run_program(start, folder, **variables):
    environment = {**os.environ, "MLIRFUSE_CACHE_DIR": str(folder / "cache"), **variables}
    command = [sys.executable, "-c", PROGRAM, start]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def cold_start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    return folder, run_program(
        "cold", folder, TORCH_LOGS="+mlirfuse", TORCH_TRACE=f"{folder}/trace"
    )


def test_torch_logs_gives_the_decisions(cold_start):
    for decision in ("aten.mm.default stays with ATen", "fused_softmax_0 at (8, 8): "):
        assert decision in cold_start[1]


def test_the_stages_reach_torch_trace(cold_start):
    trace = "".join(path.read_text() for path in (cold_start[0] / "trace").iterdir())
    for stage in ("fx", "region_0_linalg", "region_0_fused_softmax_0_asm"):
        (line,) = (line for line in trace.splitlines() if f'"mlirfuse_inference_{stage}"' in line)
        assert '"frame_id": 0' in line


@pytest.mark.long
def test_a_warm_start_generates_no_code(cold_start):
    run_program("warm", cold_start[0])


def test_the_profiler_names_cpu_kernels():
    compiled, x = Compiled(lambda x: x.softmax(-1)), torch.randn(8, 8)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(compiled(x), x.softmax(-1))
    assert [event.name for event in profile.events()].count(compiled.kernels[0].name) == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "patience", "shows"),
    [(Terminal, 0, True), (Terminal, 3600, False), (io.StringIO, 0, False)],
)
def test_only_a_long_wait_on_a_terminal_shows_progress(monkeypatch, stream, patience, shows):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(sys, "stderr", stream())
    Compiled(lambda x: x.softmax(-1))(torch.randn(8, 8))
    text = sys.stderr.getvalue()
    assert ("compiling region_0" in text, "compiling fused_softmax" in text) == (shows, shows)
    assert text.endswith("\r\x1b[K") == shows
