"""`mlirfuse.explain`."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

import mlirfuse
from mlirfuse.dumps import read_dumps
from mlirfuse.errors import OptionError
from mlirfuse.targets import parse_target
from mlirfuse.tools.explain.report import Report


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
    assert "times its floor" in str(report)


def test_keyword_inputs_are_copied_too():
    x = torch.ones(8)
    for fn in (lambda *, x, scale: x.mul_(scale), functools.partial(lambda x, scale: x * scale)):
        assert mlirfuse.explain(fn, kwargs={"x": x, "scale": 3}).kernels[0].extents == (8,)
    assert x.tolist() == [1] * 8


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
        report = mlirfuse.explain(module, x, strict=True, eager_random=True)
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


def test_a_graph_break_and_a_recompile_have_their_reasons_and_lines(tmp_path):
    def layer(x):
        x = x.sin()
        print(end="")
        return x[1:]

    def model(x):
        for _ in range(2):
            x = layer(x)
        return x

    torch.compile(model, backend="eager")(torch.ones(9))  # which is no reason to recompile
    torch._dynamo.eval_frame.reset_code(model.__code__)
    start = layer.__code__.co_firstlineno
    for _ in range(2):
        report = mlirfuse.explain(model, torch.ones(9), dump_dir=tmp_path)
        ending, given_up = report.graph_breaks
        assert (ending.file, ending.line, given_up.line) == (__file__, start + 2, start + 2)
        assert "`print`" in ending.reason
        assert given_up.reason.startswith("all of `model` runs eagerly")
        recompile = report.recompiles[0]
        assert (recompile.file, recompile.line) == (__file__, start)
        assert "`layer` failed the guard: tensor 'x' size mismatch" in recompile.reason
    dumped = Report(read_dumps(tmp_path))
    for text in (ending.reason, recompile.reason):
        assert text in str(report)
        assert text in str(dumped)


def test_a_function_that_gives_no_graph_says_why():
    def search(x):
        while x.sum() > 1:
            x = x / 2

    (found, *_) = mlirfuse.explain(search, torch.ones(4)).graph_breaks
    assert "Data-dependent" in found.reason
    assert found.line == search.__code__.co_firstlineno + 1


def library_calls(fn, *arguments, **settings):
    report = mlirfuse.explain(fn, *arguments, strict=True, **settings)
    return {cost.name: cost.shapes for cost in report.costs if cost.kind == "call"}


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.bfloat16, "flash"), (torch.float32, "efficient")]
)
def test_a_gpu_has_its_own_attention(dtype, kind):
    def attend(q):
        return F.scaled_dot_product_attention(q, q.detach(), q.detach(), dropout_p=0.5)

    q, name = torch.ones(1, 2, 8, 16, dtype=dtype), f"aten._scaled_dot_product_{kind}_attention"
    assert set(library_calls(attend, q.requires_grad_(), target="sm_90")) == {
        name,
        f"{name}_backward",
    }
    with torch.inference_mode():
        assert set(library_calls(attend, q, target="sm_90")) == {name}
    if kind == "efficient":
        assert "aten.bmm" in library_calls(attend, q.detach())


def test_a_gpu_adds_a_convolutions_bias_in_a_kernel():
    arguments = torch.ones(1, 2, 8, 8), torch.ones(4, 2, 3, 3), torch.ones(4)
    shapes = "f32[1, 2, 8, 8], f32[4, 2, 3, 3]"
    assert library_calls(F.conv2d, *arguments, target="sm_90") == {"aten.convolution": shapes}
    assert library_calls(F.conv2d, *arguments) == {"aten.convolution": f"{shapes}, f32[4]"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "gpu"}, "use 'cpu', or a GPU from 'sm_80' on"),
        ({"strcit": True}, "did you mean 'strict'"),
        ({"mode": "fast"}, "the modes are default, reduce-overhead"),
        ({"kwargs": [1]}, "kwargs must map names to inputs"),
        ({"mask": torch.ones(2)}, "give inputs as kwargs={'mask'"),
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
