"""`mode="reduce-overhead"`, and capture by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled
from torch.fx.experimental.proxy_tensor import make_fx

from mlirfuse.driver.cuda_graph_trees import capture_objection

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LONG = 1 << 22  # so many elements that a sum is split among blocks


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of a CUDA graph."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(1), replay(g))[1])
    yield seen
    torch._dynamo.reset()
    reset_cudagraph_trees()


def overheadless(fn, device="cuda", **options):
    return Compiled(fn, device, mode="reduce-overhead", **options)


def test_cpu_tensors_run_without_a_graph():
    x = torch.randn(4, 8, requires_grad=True)
    compiled = overheadless(lambda x: x.softmax(-1)[:, 0].sum(), "cpu")
    expected = torch.autograd.grad(x.softmax(-1)[:, 0].sum(), x)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), expected)
    assert compiled.kernels


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x + 1, "not all on one CUDA device"),
        (lambda x: x.nonzero(), "needs the host"),
    ],
)
def test_objections(fn, reason):
    assert reason in capture_objection(make_fx(fn, tracing_mode="symbolic")(torch.ones(3)))


@needs_cuda
@pytest.mark.parametrize("dynamic", [False, True])
def test_inference_replays_on_new_inputs(replays, dynamic):
    def fn(x):
        return x.softmax(-1), x.abs().sum()

    compiled = overheadless(fn, dynamic=dynamic)
    for rows in [64] * 4 + [96] * 4:
        x = torch.randn(rows, LONG // 64, device="cuda")
        torch.testing.assert_close(compiled(x), fn(x), rtol=1e-4, atol=1e-6)
    assert len(replays) >= 4


@needs_cuda
def test_training_replays_both_passes_and_sees_new_parameters(replays):
    layers = torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.GELU()
    eager = torch.nn.Sequential(*layers, torch.nn.LayerNorm(64)).cuda()
    model = copy.deepcopy(eager)
    compiled = overheadless(model)
    optimisers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (eager, model)]
    for _ in range(6):
        replays.clear()
        x, wanted = torch.randn(2, 512, 64, device="cuda")
        for run, optimiser in zip((eager, compiled), optimisers, strict=True):
            optimiser.zero_grad()
            F.mse_loss(run(x), wanted).backward()
            optimiser.step()
    assert len(replays) == 2
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


@needs_cuda
@pytest.mark.parametrize("offset", [0, 1])
def test_an_update_reaches_the_input(replays, offset):
    compiled, x = overheadless(lambda x: x.add_(1).sum()), torch.zeros(65, device="cuda")[offset:]
    for step in range(1, 5):
        assert compiled(x).item() == step * len(x)
    assert x.eq(4).all()


@needs_cuda
def test_a_graph_with_a_cpu_tensor_runs_plainly(replays):
    compiled, x = overheadless(lambda x, scale: x * scale), torch.ones(8, device="cuda")
    for scale in range(4):
        assert compiled(x, torch.tensor(float(scale))).eq(scale).all()
    assert not replays


@needs_cuda
def test_replayed_dropout_draws_anew(replays):
    compiled, x = overheadless(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device="cuda")
    masks = {tuple(compiled(x).tolist()) for _ in range(5)}
    assert len(masks) == 5
    assert replays


def captured(compiled, x):
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    return graph, result


@needs_cuda
def test_capturing_a_split_reduction_by_hand():
    x = torch.rand(LONG, device="cuda")
    graph, total = captured(Compiled(lambda x: x.sum(), "cuda"), x)
    for _ in range(3):
        x.uniform_()
        graph.replay()
        torch.testing.assert_close(total, x.double().sum().float())


@needs_cuda
def test_capturing_dropout_by_hand():
    compiled = Compiled(lambda x: F.dropout(x, 0.5), "cuda")
    graph, dropped = captured(compiled, x := torch.ones(4096, device="cuda"))
    masks = set()
    for _ in range(3):
        graph.replay()
        assert abs(dropped.mean() - x.mean()) < 0.1
        masks.add(tuple(dropped.tolist()))
    assert len(masks) == 3
