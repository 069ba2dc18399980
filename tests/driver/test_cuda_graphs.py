"""The default mode replays what the host holds back, and nobody can tell."""

import copy
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, device_named, numbers
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from mlirfuse.driver import cuda_graphs
from mlirfuse.runtime.replay import capture

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CALLS = 10


@torch.library.custom_op("test_cuda_graphs::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)
aten = torch.ops.aten


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, _: aten.mm(x, x), None),
        (lambda x, _: aten.mul(x, aten.scalar_tensor(2.0)), None),
        (lambda x, _: aten._linalg_eigh(x)[0], "calls a solver"),
        (lambda x, _: counted(x), "may do anything on the host"),
        (lambda x, mask: aten.index_put(x, [mask], aten.sum(x)), "may wait for the device"),
        (lambda x, _: aten.mul(x, aten.rand([])), "computes on the host"),
        (lambda x, _: aten._to_copy(x, device="cpu"), "computes on the host"),
        (lambda x, _: aten.copy(x, aten.ones([])), "copies between devices"),
        (lambda x, _: aten._conj(aten.complex(x, x)), "has a flag"),
        (lambda x, _: aten._neg_view(x), "has a flag"),
    ],
)
def test_objections(fn, reason):
    with FakeTensorMode():
        x, mask = (torch.empty(3, 3, dtype=t, device="cuda") for t in (torch.float, torch.bool))
        found = cuda_graphs.capture_objection(make_fx(fn)(x, mask))
    assert found is None if reason is None else reason in found


def test_no_gradient_lies_in_a_saved_tensor():
    """A replay may overwrite a copy of that tensor, and would then return the tensor itself."""

    def fn(x, w):
        return (x + x @ w).tanh().sum()

    x, w = numbers(64, 32).requires_grad_(), numbers(32, 32) / 8
    loss = (compiled := Compiled(fn))(x, w)
    saved = [tensor.detach() for tensor in loss.grad_fn.saved_tensors]
    before = [tensor.clone() for tensor in saved]
    (gradient,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(gradient, torch.autograd.grad(fn(x, w), x)[0])
    assert compiled.kernels
    assert not all(map(torch.equal, saved, before))
    assert gradient.data_ptr() not in [tensor.data_ptr() for tensor in saved]


def test_a_thread_that_knows_torch_holds_captures_off():
    release = threading.Event()
    thread = threading.Thread(target=lambda: release.wait())
    thread.start()
    assert capture.other_threads_may_use_cuda()
    release.set()
    thread.join()
    assert not capture.other_threads_may_use_cuda()


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(1), replay(g))[1])
    return seen


def layers(x, w):
    for _ in range(12):
        x = (x @ w).softmax(-1) * 8 - 0.1
    return x


def inputs(rows=16):
    torch.cuda.current_stream().synchronize()
    return torch.randn(rows, 64, device="cuda"), torch.randn(64, 64, device="cuda") / 8


@needs_cuda
@pytest.mark.parametrize("dynamic", [False, True])
def test_results_stay_valid_and_inputs_may_move(replays, dynamic):
    def fn(x, w):
        y = layers(x, w)
        return y, y[1:], y.argmax(-1), x.t(), y.sum(0)

    compiled, kept = Compiled(fn, "cuda", dynamic=dynamic), []
    for rows in [16, 24] * CALLS:
        arguments = inputs(rows)
        kept.append((arguments, compiled(*arguments)))
    assert len(replays) >= CALLS
    for arguments, results in kept:
        torch.testing.assert_close(results, fn(*arguments), check_stride=True)
        assert results[1].data_ptr() == results[0][1:].data_ptr()
        assert results[3].data_ptr() == arguments[0].data_ptr()


@needs_cuda
def test_an_update_reaches_whichever_input_is_given(replays):
    def fn(total, x, w):
        return layers(total.add_(x), w)

    compiled, (x, w) = Compiled(fn, "cuda"), inputs()
    totals = torch.zeros(2, *x.shape, device="cuda").unbind()
    for _ in range(CALLS):
        for total in totals:
            torch.cuda.synchronize()
            torch.testing.assert_close(compiled(total, x, w), layers(total, w))
    torch.testing.assert_close(totals, (x * CALLS,) * 2)
    assert replays


@needs_cuda
def test_gradients_accumulate_over_calls_that_overlap(replays):
    blocks = [m for _ in range(6) for m in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
    eager = torch.nn.Sequential(*blocks, torch.nn.BatchNorm1d(64)).cuda()
    compiled = Compiled(model := copy.deepcopy(eager), "cuda")
    for _ in range(2 * CALLS):
        first, second = inputs()[0], inputs()[0]
        for run in (eager, compiled):
            (run(first).sin() * run(second)).mean().backward()
    assert len(replays) >= CALLS
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


@needs_cuda
def test_random_numbers_are_those_of_plain_calls(replays):
    def fn(x, w):
        return F.dropout(layers(x, w)) + torch.randn_like(x)

    arguments, drawn = inputs(), []
    for options in ({"cuda_graphs": False}, {}):
        assert not replays
        compiled = Compiled(fn, "cuda", **options)
        torch.manual_seed(0)
        drawn.append([compiled(*arguments).cpu() for _ in range(CALLS)])
    torch.testing.assert_close(*drawn, rtol=0, atol=0)
    assert replays


@needs_cuda
@pytest.mark.parametrize("warm", [False, True])
def test_threads_and_streams(replays, warm):
    compiled, failures = Compiled(layers, "cuda"), []
    streams = [torch.cuda.current_stream()] * 2 + [torch.cuda.Stream() for _ in range(2)]

    def serve(stream, calls):
        try:
            with torch.cuda.stream(stream):
                for _ in range(calls):
                    arguments = inputs()
                    torch.testing.assert_close(compiled(*arguments), layers(*arguments))
                    torch.cuda.synchronize()
        except Exception as failure:
            failures.append(failure)

    for stream in streams:
        serve(stream, CALLS if warm else 1)
    replays.clear()
    threads = [threading.Thread(target=serve, args=(stream, 5 * CALLS)) for stream in streams]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert not failures
    assert replays or not warm


@needs_cuda
def test_inside_the_users_own_capture(replays):
    compiled, (x, w) = Compiled(layers, "cuda"), inputs()
    for _ in range(CALLS):
        compiled(x, w).cpu()
    assert replays
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x, w)
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(result, layers(x, w))


@needs_cuda
def test_a_graph_that_cannot_be_captured_just_runs(replays, caplog):
    def fn(x, w):
        return layers(x, w) + w.histc(64)  # reads the range on the host

    compiled = Compiled(fn, "cuda")
    with caplog.at_level("DEBUG", "mlirfuse"):
        for _ in range(CALLS):
            torch.testing.assert_close(compiled(*(arguments := inputs())), fn(*arguments))
    assert re.search("run without a CUDA graph: .*captur", caplog.text)
    assert not replays


@needs_cuda
def test_a_spoilt_capture_leaves_no_trace(replays):
    pool = capture.GraphPool.of(device_named("cuda"), torch.cuda.current_stream().cuda_stream)
    with pytest.raises(RuntimeError, match="captur"):
        pool.capture(torch.cuda.synchronize)
    compiled = Compiled(layers, "cuda")
    for _ in range(CALLS):
        torch.testing.assert_close(compiled(*(arguments := inputs())), layers(*arguments))
    assert replays


@needs_cuda
def test_the_number_of_graphs_is_bounded(replays, monkeypatch):
    monkeypatch.setattr(capture, "MOST_GRAPHS", 0)
    compiled, arguments = Compiled(layers, "cuda"), inputs()
    for _ in range(CALLS):
        torch.testing.assert_close(compiled(*arguments), layers(*arguments))
    assert not replays
