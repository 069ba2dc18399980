"""Backward graphs, and what real graphs put between their reductions."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, check_backward, numbers, on
from torch.utils.checkpoint import checkpoint

from mlirfuse.frontend.rewrites import recomputation

pytestmark = pytest.mark.sliced

every_device = pytest.mark.parametrize("device", DEVICES)
SEED = "aten.randint.default"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def full_passes(compiled, elements):
    return [kernel for kernel in compiled.kernels if torch.Size(kernel.extents).numel() >= elements]


@pytest.mark.sliced(most=2)
@every_device
@pytest.mark.parametrize("shape", [(300, 96), (5, 2050), (7, 9, 33)])
def test_a_norms_three_gradients_take_one_pass(device, shape):
    x, weight, bias = torch.randn(shape), torch.randn(shape[-1]), torch.randn(shape[-1])
    compiled = check_backward(
        lambda x, w, b: F.layer_norm(x, w.shape, w, b), x, weight, bias, device=device, kernels=3
    )
    forward, backward, _ = compiled.kernels
    assert forward.extents == backward.extents


@pytest.mark.sliced(most=1)
@every_device
def test_a_pointwise_gradient_and_its_bias_sum_take_one_pass(device):
    check_backward(
        lambda x, b: F.gelu(x + b), torch.randn(200, 72), torch.randn(72), device=device, kernels=2
    )


@pytest.mark.sliced(most=2)
@every_device
@pytest.mark.parametrize(
    "settings",
    [{}, {"ignore_index": 3, "reduction": "sum"}, {"label_smoothing": 0.1, "weight": True}],
)
def test_cross_entropy_builds_no_one_hot(device, settings):
    def loss(logits, labels):
        weight = torch.arange(1, 204, device=logits.device).to(logits.dtype) / 64
        return F.cross_entropy(
            logits, labels, **settings | {"weight": weight if "weight" in settings else None}
        )

    logits, labels = torch.randn(40, 203), torch.randint(6, (40,)) * 3
    compiled = check_backward(loss, logits, labels, device=device)
    forward, backward = full_passes(compiled, logits.numel())
    assert forward.bytes_moved < 1.2 * logits.nbytes
    assert backward.bytes_moved < 2.2 * logits.nbytes


@every_device
def test_rotary_embedding_is_one_kernel_each_way(device):
    def rotary(q):
        angle = torch.arange(q.shape[1], device=q.device, dtype=q.dtype)[:, None] / 8
        low, high = q.chunk(2, -1)
        return q * angle.cos() + torch.cat([-high, low], -1) * angle.sin()

    check_backward(rotary, torch.randn(3, 10, 32), device=device, kernels=2)


@every_device
def test_embedding_pad_flip_and_mask_join_a_norm(device):
    def encode(table, tokens, mask):
        rows = F.pad(F.embedding(tokens, table).flip(-1), (3, 5), value=0.5)
        return F.rms_norm(rows.masked_fill(mask[..., None], 1), rows.shape[-1:], eps=1e-6)

    check(
        encode,
        torch.randn(50, 40),
        torch.randint(50, (4, 9)),
        torch.rand(4, 9) < 0.3,
        device=device,
        kernels=1,
    )


@pytest.mark.parametrize(("device", "error"), [("cpu", IndexError), ("emulator", RuntimeError)])
@pytest.mark.parametrize("bad", [50, -1, 1 << 40])
def test_an_index_out_of_range_raises(device, error, bad):
    compiled = Compiled(lambda table, tokens: F.embedding(tokens, table).sum(-1), device)
    with pytest.raises(error, match="index"):
        compiled(torch.randn(50, 40), torch.tensor([3, bad, 7]))
    assert compiled.kernels


@every_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_updates_its_running_statistics_in_its_own_kernel(device, layout):
    (x,) = on(device, [torch.randn(6, 8, 5, 4).to(memory_format=layout) * 3 + 1])
    eager = torch.nn.BatchNorm2d(8).to(x.device)
    ours = copy.deepcopy(eager)
    compiled = Compiled(ours, device)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), eager(x))
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert len(compiled.kernels) == 2  # the other counts the batches
    assert not compiled.fallbacks


@every_device
def test_a_float8_cast_joins_the_reduction_that_scales_it(device):
    def quantize(x):
        return (x * (448 / x.abs().amax(-1, keepdim=True))).clamp(-448, 448).to(torch.float8_e4m3fn)

    (x,), compiled = (
        on(device, [torch.randint(-64, 65, (9, 128)).float().index_fill(1, torch.tensor(0), 64)]),
        Compiled(quantize, device),
    )
    assert torch.equal(compiled(x).view(torch.int8), quantize(x).view(torch.int8))
    assert len(compiled.kernels) == 1
    assert not compiled.fallbacks


@every_device
def test_an_optimiser_step_writes_in_place(device):
    def step(weights, gradient, momentum):
        momentum.mul_(0.9).add_(gradient)
        weights.sub_(momentum, alpha=0.1)
        return weights

    ours = on(device, [torch.randn(33, 20) for _ in range(3)])
    eager, compiled = [t.clone() for t in ours], Compiled(step, device)
    result = compiled(*ours)
    step(*eager)
    torch.testing.assert_close(ours, eager)
    assert result.data_ptr() == ours[0].data_ptr()
    (kernel,) = compiled.kernels
    assert kernel.bytes_moved == 5 * ours[0].nbytes
    assert not compiled.fallbacks


@every_device
def test_dropout_follows_the_seed_and_keeps_its_share(device):
    compiled = Compiled(lambda x: F.dropout(x, 0.25).cumsum(0).diff(dim=0), device)
    (x,) = on(device, [torch.full((101, 400), 3.0)])
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(compiled(x))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[2], compiled(x))
    assert runs[0].unique().tolist() == [0, 4]
    assert abs((runs[0] == 0).float().mean() - 0.25) < 0.01  # 4.6 standard deviations
    assert set(compiled.fallbacks) == {SEED}


def test_kernels_draw_the_same_numbers_as_a_region_that_runs_eagerly():
    def draw(x):
        return torch.rand_like(x) + torch.rand(37)

    results = []
    for device in ("cpu", "emulator"):
        torch.manual_seed(5)
        results.append(Compiled(draw, device)(torch.empty(6, 37)))
    torch.manual_seed(5)
    first, second = (
        torch.ops.mlirfuse.uniform(torch.randint(1 << 62, ()), size) for size in ([6, 37], [37])
    )
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], first + second)


def test_eager_random_keeps_eagers_stream():
    def block(x):
        return F.dropout(x, 0.5).relu()

    x, compiled = torch.randn(20, 30), Compiled(block, eager_random=True)
    torch.manual_seed(3)
    got = compiled(x)
    torch.manual_seed(3)
    assert torch.equal(got, block(x))
    assert compiled.kernels


@every_device
@pytest.mark.parametrize("inside", [True, False])
def test_dropout_is_replayed_under_checkpointing(device, inside):
    def block(x):
        return F.dropout(x * x, 0.5) * x

    (x,) = on(device, [torch.ones(40, 50)])
    x.requires_grad_()
    if inside:
        compiled = Compiled(lambda x: checkpoint(block, x, use_reentrant=False), device)
        y = compiled(x)
    else:
        compiled = Compiled(block, device)
        y = checkpoint(compiled, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 3 * y)
    assert 0.4 < (y == 0).float().mean() < 0.6
    assert compiled.kernels


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            torch.nn.LayerNorm(32),
            torch.nn.Linear(32, 64),
            torch.nn.Linear(64, 32),
        )

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def gradients(model, run, x, dtype):
    model.zero_grad()
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        run(x).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "emulator"])
def test_a_model_trains_under_autocast_at_changing_sizes(device):
    model = torch.nn.Sequential(*(Block() for _ in range(4))).to(device)
    compiled = Compiled(model, device, dynamic=True)
    for batch, length in [(3, 17), (8, 5), (2, 130)]:
        x = torch.randn(batch, length, 32, device=device)
        exact = gradients(model, model, x, None)
        errors = [
            (gradients(model, run, x, torch.bfloat16) - exact).norm() for run in (compiled, model)
        ]
        assert errors[0] < 1.5 * errors[1]
    assert [graph.name for graph in compiled.graphs] == ["forward", "backward"]
    assert set(compiled.fallbacks) <= {"aten.mm.default", "aten.addmm.default"}
    assert max(len(region.uses) for region in compiled.graphs[0].regions) == 4  # compiled once


def test_a_buffer_is_freed_at_its_last_use():
    seen = []

    @torch.library.custom_op("mlirfuse_tests::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        alive = sum(reference() is not None for reference in seen)
        seen.append(weakref.ref(x.untyped_storage()))
        return x + alive

    note.register_fake(torch.empty_like)
    compiled = Compiled(lambda x: note(note(note(x * 2) * 2) * 2))
    assert not compiled(torch.zeros(100)).any()
    assert len(seen) == 3
    assert compiled.kernels


@every_device
def test_a_returned_view_of_an_updated_input_with_gaps(device):
    def fn(x):
        return x.unflatten(1, (-1, 1)), x.add_(x * 2)

    ours, eagers = (on(device, torch.arange(1170.0).view(9, 130))[:, 2:128:2] for _ in range(2))
    compiled = Compiled(fn, device, dynamic=True)
    torch.testing.assert_close(compiled(ours), fn(eagers), rtol=0, atol=0)
    assert compiled.kernels


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_draws_its_dropout_mask_again(device, monkeypatch):
    monkeypatch.setattr(recomputation, "_DRAWS_QUICKLY", {"cpu", "cuda"})  # emulated on CPU tensors
    x, saved = on(device, torch.ones(64, 200)).requires_grad_(), []
    compiled = Compiled(lambda x: F.dropout(x * 2, 0.5), device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(x)
    assert [tensor.numel() for tensor in saved] == [1]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert 0.4 < (y == 0).float().mean() < 0.6
    assert compiled.fallbacks == ["aten.randint.default"]


@pytest.mark.sliced(most=2)
@every_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_norms_gradient_finds_its_relu_again_and_reads_no_result(device, layout):
    def fn(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True).relu()

    x = torch.randn(4, 16, 6, 8).contiguous(memory_format=layout)
    compiled = check_backward(fn, x, torch.randn(16), torch.randn(16), device=device, kernels=2)
    assert compiled.kernels[1].bytes_moved < 3.2 * x.nbytes


def test_an_input_that_eager_does_not_save_may_change_before_the_backward_pass():
    def gradient(run):
        x, weight, shift = numbers(32, 8).requires_grad_(), numbers(8).requires_grad_(), numbers(8)
        y = run(x, weight, shift)
        shift.neg_()
        return torch.autograd.grad(y.sum(), (x, weight))

    def fn(x, weight, shift):
        return (x * weight + shift).relu()

    compiled = Compiled(fn)
    torch.testing.assert_close(gradient(compiled), gradient(fn), rtol=0, atol=0)
    assert compiled.kernels


def test_a_saved_view_notices_that_its_base_was_changed():
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    y = Compiled(lambda x, weight: F.linear(x, weight).sin())(x, weight)
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_returned_view_shares_its_version_with_what_is_saved():
    def fn(x, weight):
        y = (x @ weight).softmax(-1)
        return y.detach(), y @ weight

    y, z = Compiled(fn)(*(torch.randn(4, 4, requires_grad=True) for _ in range(2)))
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


def test_equal_calls_are_merged_unless_their_values_or_results_must_differ():
    def fn(x, w):
        shared = (x @ w).sum() + (x @ w).amax()
        return shared, 1 / (x * 0.0), 1 / (x * -0.0), x.exp(), x.exp()

    x, w = (numbers(*shape).abs().requires_grad_() for shape in [(8, 6), (6, 4)])
    got = (compiled := Compiled(fn, gemm_template=False))(x, w)
    torch.testing.assert_close(got, fn(x, w))
    assert got[-1].data_ptr() != got[-2].data_ptr()
    assert compiled.fallbacks == ["aten.mm.default"] and compiled.kernels
