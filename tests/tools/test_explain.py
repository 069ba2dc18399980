"""`mlirfuse.explain`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

import mlirfuse
from mlirfuse.errors import OptionError
from mlirfuse.targets import parse_target


def attention(x, w):
    return (x @ w).mul(0.5).softmax(-1)


def test_kernels_fallbacks_and_stages():
    report = mlirfuse.explain(attention, torch.randn(8, 16), torch.randn(16, 64), strict=True)
    (kernel,), (fallback,) = report.kernels, report.fallbacks
    assert set(kernel.ops) == {"aten.mul", "aten._softmax"}
    assert kernel.lines == ((__file__, attention.__code__.co_firstlineno + 1),)
    assert kernel.bytes_moved == 2 * 8 * 64 * 4
    assert f"{kernel.name}:" in kernel.asm
    assert fallback.op == "aten.mm.default"
    assert "linalg.generic" in report.stages["inference/region_0/linalg"]
    for text in (kernel.name, kernel.plan, kernel.reason, fallback.op, fallback.reason):
        assert text in str(report)


def test_a_refusal_has_its_reason():
    report = mlirfuse.explain(lambda x: x - x.sum(0) - x.sum(1, keepdim=True), torch.ones(512, 512))
    assert len(report.kernels) > 1
    assert report.refusals[0] in str(report)


def test_ptx_without_a_gpu():
    report = mlirfuse.explain(lambda x: x.sum(-1), torch.ones(64, 512), target="sm_90", strict=True)
    assert ".target sm_90" in report.kernels[0].asm
    assert report.measure().timings == {}


def test_measuring():
    report = mlirfuse.explain(lambda x: x.sum(-1), torch.ones(64, 512)).measure()
    assert list(report.timings) == report.kernels
    assert "times a copy's" in str(report)


def test_dynamic_sizes():
    report = mlirfuse.explain(lambda x: x.sum(-1), torch.ones(64, 512), dynamic=True)
    assert "tensor<?x?xf32" in report.stages["inference/region_0/linalg"]


def test_a_module_is_covered_backward_and_left_as_it_was():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(8)

        def forward(self, x):
            return F.dropout(self.norm(x.add_(1)))

    net, x = Net(), torch.zeros(16, 8)
    state, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    for module in (net, net.norm):
        report = mlirfuse.explain(module, x, strict=True)
        assert list(report.graphs) == ["forward", "backward"]
        assert all(graph.regions[0].kernels for graph in report.graphs.values())
    assert not any("rehearsal" in file for kernel in report.kernels for file, _ in kernel.lines)
    assert not x.any()
    assert net.norm.weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(net.state_dict(), state)


def test_the_users_autograd_graph_survives():
    leaf = torch.ones(8, requires_grad=True)
    outer = leaf.exp()
    assert "backward" in mlirfuse.explain(lambda x: x.mul_(2) * outer, outer).graphs
    outer.sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.exp())


def test_strides_are_kept():
    report = mlirfuse.explain(lambda x: x.sum(), torch.ones(8, 64)[:, ::2])
    assert "f32[8, 32][64, 2]" in report.stages["inference/fx"]


def test_the_users_compiled_function_is_undisturbed():
    def fn(x):
        return x + 1

    compiled = torch.compile(fn, backend=(counter := CompileCounter()))
    compiled(torch.ones(4))
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(5, 9):
            assert mlirfuse.explain(compiled, torch.ones(size)).kernels[0].extents == (size,)
        compiled(torch.ones(4))
        assert counter.frame_count == 1
        compiled(torch.ones(4, dtype=torch.int32))
        assert counter.frame_count == 2


def test_graph_breaks_in_a_callee_are_covered_every_time():
    def inner(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(3):
            report = mlirfuse.explain(lambda x: inner(x), torch.ones(4))
            assert list(report.graphs) == ["inference", "inference.2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "gpu"}, "use 'cpu', or a GPU from 'sm_80' on"),
        ({"strcit": True}, "did you mean 'strict'"),
        ({"mode": "fast"}, "the modes are default, reduce-overhead"),
        ({"dump_dir": 3}, "'dump_dir' cannot be 3"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(mlirfuse.OptionError, match=message):
        mlirfuse.explain(torch.relu, torch.ones(4), **settings)


def test_code_for_instructions_that_this_processor_lacks_is_not_run(monkeypatch):
    portable = parse_target("cpu:isa=portable")
    monkeypatch.setattr("mlirfuse.tools.explain.explain.host_cpu", lambda: portable)
    report = mlirfuse.explain(torch.exp, torch.ones(999), target="cpu:isa=avx512", strict=True)
    assert "zmm" in report.kernels[0].asm
    assert not report.measure().timings


def test_a_target_is_a_string():
    with pytest.raises(OptionError, match="target must be a string"):
        mlirfuse.explain(torch.exp, torch.ones(9), target=90)
