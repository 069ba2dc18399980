"""A seeded slice of the random graphs. `python -m fuzz` runs any number."""

from random import Random

import pytest
import torch
from harness import DEVICES
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from fuzz.cases import Case, Input, Line
from fuzz.graphs import random_case
from fuzz.oracle import Oracle
from fuzz.runner import run_case

GRAPHS = 12
every_device = pytest.mark.parametrize("device", ["cpu:cores=4", *DEVICES[1:]])


@pytest.mark.sliced(most=2)
@every_device
@pytest.mark.parametrize("seed", range(1, 5))
def test_a_seeded_graph_matches_eager(seed, device):
    assert run_case(random_case(Random(seed)), device).kernels


@pytest.mark.long
@every_device
def test_random_graphs_match_eager(device):
    variants = []

    # Shrinking would compile hundreds of graphs.
    @settings(
        max_examples=GRAPHS,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def run(random):
        case = random_case(random)
        note(case.script(device))
        variants.extend(run_case(case, device).kernels)

    run()
    assert len(variants) > GRAPHS


def test_an_unbacked_case_meets_zero_in_the_same_graph():
    lines = [Line("y", "(x * 2).sum(0)", "sum")]
    case = Case(0, [Input("x", (5, 7))], lines, ["y"], resized={5: 0}, unbacked=True)
    assert len(run_case(case, "cpu").graphs) == 1


def test_a_failure_prints_a_script_that_runs(monkeypatch):
    case, calls = random_case(Random(1)), []
    monkeypatch.setattr("fuzz.runner.run_case", lambda *arguments: calls.append(arguments))
    exec(case.script("cpu"), {})
    assert repr(calls) == repr([(case, "cpu")])


@pytest.mark.parametrize(("text", "kind"), [("x.sum(1)", "sum"), ("x.softmax(1)", "rounded")])
def test_the_oracle_notices_one_lost_element(text, kind):
    x, oracle = Input("x", (3, 1000)).make(0), Oracle()
    x[0, -1] = 4
    oracle.give("x", x)
    oracle.add(Line("y", text, kind))
    oracle.compare("y", eval(text, {"x": x}))
    with pytest.raises(AssertionError):
        oracle.compare(
            "y", eval(text, {"x": x.index_put((torch.tensor(0), torch.tensor(-1)), x[0, 0] * 0)})
        )
