"""A compiled graph is a value, which the runtime runs where MLIR cannot be imported."""

import subprocess
import sys

import pytest
import torch
from harness import Compiled

from mlirfuse.driver import graph
from mlirfuse.errors import CompileError
from mlirfuse.runtime.program import load

RUN_ALONE = """
import sys
import torch

sys.modules["torch_mlir"] = None
from mlirfuse.runtime.program import load

artifact, arguments = torch.load(sys.argv[1], weights_only=False)
torch.save(load(artifact)(arguments), sys.argv[2])
"""


def block(x, weight):
    y = (x - x.mean(-1, keepdim=True)).relu() @ weight
    return y.softmax(-1).view(x.shape[0] * 2, -1).sort().values


@pytest.fixture
def artifacts(monkeypatch):
    found = []

    def remembered(artifact, regions):
        found.append(artifact)
        return load(artifact, regions)

    monkeypatch.setattr(graph, "load", remembered)
    return found


def test_an_artifact_runs_without_mlir_at_another_size(artifacts, tmp_path):
    x, weight = torch.randn(40, 64), torch.randn(64, 32)
    torch._dynamo.mark_dynamic(x, 0)
    Compiled(block)(x, weight)
    (artifact,), x = artifacts, torch.randn(41, 64)
    assert len(artifact.regions) == 2
    torch.save((artifact, [41, x, weight]), tmp_path / "graph")
    subprocess.run(
        [sys.executable, "-c", RUN_ALONE, tmp_path / "graph", tmp_path / "results"], check=True
    )
    torch.testing.assert_close(torch.load(tmp_path / "results")[0], block(x, weight))


def test_an_artifact_refuses_sizes_that_it_has_no_variant_for(artifacts):
    Compiled(lambda x: x.softmax(-1), dynamic=True)(torch.randn(40, 64))
    with pytest.raises(CompileError, match="not compiled for sizes like these"):
        load(artifacts[0])([2, 1 << 20, torch.randn(2, 1 << 20)])
