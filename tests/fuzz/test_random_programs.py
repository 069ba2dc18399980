"""A seeded slice of the random programs. `python -m fuzz --kind ...` runs any number."""

from random import Random

import pytest

from fuzz.programs import KINDS, Program

# Each of these has found a fault.
SEEDS = {"updates": [2, 4, 12], "gradients": [9, 14, 18, 21], "views": [0, 1]}


@pytest.mark.parametrize("kind", KINDS)
def test_random_programs_match_eager(kind):
    runs = [KINDS[kind](Random(seed)).run("cpu") for seed in SEEDS[kind]]
    assert any(compiled.kernels for compiled in runs)


def test_a_failure_prints_a_script_that_runs(monkeypatch):
    program, calls = KINDS["gradients"](Random(1)), []
    monkeypatch.setattr(Program, "run", lambda *arguments: calls.append(arguments))
    exec(program.script("cpu"), {})
    assert calls == [(program, "cpu")]
