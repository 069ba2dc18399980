"""A seeded slice of PyTorch's operator database, and that its runner can tell a fault."""

import os
import random
import signal

import pytest
import torch
from operators.database import samples, table, workers
from operators.database.expected import difference_for
from operators.database.samples import DTYPES, ENTRIES, MODES, Task
from operators.database.verdicts import FAULTS, verdicts
from operators.run import is_due

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.rules.table import RULES

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# About half of them compile, at a tenth of a second each, or a few times that through Dynamo.
ENTRIES_FOR_EACH_MODE = [6, pytest.param(32, marks=pytest.mark.long)]


@pytest.mark.parametrize("count", ENTRIES_FOR_EACH_MODE)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_a_slice_has_no_fault(mode, device, count):
    chooser, dtypes = random.Random(mode), ["f32"] if mode == "errors" else list(DTYPES)
    tasks = [Task(name, chooser.choice(dtypes), mode, device, samples=1) for name in ENTRIES]
    chosen = chooser.sample([task for task in tasks if task.applies], count)
    results = [(task, *result) for task in chosen for result in verdicts(task)]
    assert not [result for result in results if result[2] in FAULTS]
    assert any(result[2] == ("raised" if mode == "errors" else "compiled") for result in results)


def outcomes(entry, mode):
    return {verdict for _, verdict, *_ in verdicts(Task(entry, "f32", mode, samples=1))}


@pytest.mark.parametrize("mode", ["forward", "dynamic"])
def test_a_wrong_rule_is_caught(monkeypatch, mode):
    assert outcomes("sin", mode) == {"compiled"}
    monkeypatch.setitem(RULES, aten.sin, RULES[aten.cos])
    assert outcomes("sin", mode) == {"wrong"}


@pytest.mark.parametrize(
    ("mode", "missing"),
    [("forward", aten.sin), ("dynamic", aten.sin), ("dynamic-backward", aten.cos)],
)
def test_a_fallback_is_not_a_pass(monkeypatch, mode, missing):
    monkeypatch.delitem(RULES, missing)
    record = {"verdicts": verdicts(Task("sin", "f32", mode, samples=1))}
    assert [result[1] for result in record["verdicts"]] == ["fallback"]
    assert not table.compiles([record])


def test_a_known_difference_is_expected_only_as_far_as_it_is_known(monkeypatch):
    task = Task("nn.functional.layer_norm", "f64", "backward")
    chosen = [(n, call) for n, call in samples.calls(task) if difference_for(task, call.tensors)]
    monkeypatch.setattr("operators.database.verdicts.calls", lambda _: chosen)
    assert {result[1] for result in verdicts(task)} <= {"expected", "compiled"}
    monkeypatch.setitem(RULES, aten.sub, RULES[aten.add])
    assert {result[1] for result in verdicts(task)} == {"wrong"}


def test_fewer_samples_do_not_replace_a_fault():
    records = {("sin", "f32", "forward", "cpu"): {"samples": None, "verdicts": [(3, "wrong")]}}
    assert is_due(Task("sin", "f32", "forward"), records)
    assert not is_due(Task("sin", "f32", "forward", samples=1), records)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_dies_or_hangs_costs_one_task(monkeypatch, fate):
    def judged(task):
        if task.entry == "sin":
            os.kill(os.getpid(), fate)
        return [(0, "compiled", "", "")]

    monkeypatch.setattr(workers, "verdicts", judged)
    tasks = [Task(name, "f32", "forward") for name in ("sin", "cos")]
    results = workers.run_in_workers(tasks, jobs=1, time_limit=60, task_limit=2)
    assert [found[0][1] for _, found in results] == ["crashed", "compiled"]
