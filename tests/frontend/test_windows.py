"""Pools, small depthwise convolutions and the gradients of interpolation, as gathers."""

import contextlib
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICES,
    Compiled,
    check_backward,
    numbers,
    on,
    strides_that_matter,
    with_gradients,
)
from operators.exactly import check_exactly
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from mlirfuse.frontend.decompositions import adaptive_maxima, decompositions, pooling
from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu

pytestmark = pytest.mark.sliced

REAL_DEVICES = [device for device in DEVICES if device != "emulator"]
SCATTER = {"aten.max_pool2d_with_indices_backward.default", "aten.new_empty_strided.default"}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def geometry(choose, rank):
    size = [choose.randint(1, 5 if rank < 3 else 3) for _ in range(rank)]
    stride = choose.choice([size, [choose.randint(1, 4) for _ in size]])
    return size, stride, [choose.randint(0, k // 2) for k in size]


def average_pool(choose, x, rank):
    settings = *geometry(choose, rank), choose.random() < 0.5, choose.random() < 0.5
    divisor = [choose.choice([None, None, -3])] * (rank > 1)
    return lambda x: getattr(F, f"avg_pool{rank}d")(x, *settings, *divisor)


def adaptive_pool(choose, x, rank):
    size = [choose.randint(2, 12) for _ in range(rank)]
    return lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x, size)


def max_pool(choose, x, rank):
    settings = *geometry(choose, rank), 1, choose.random() < 0.5
    x[x == 4], x[x < 0] = torch.nan, -1 if x.is_cuda else -torch.inf
    return lambda x: getattr(F, f"max_pool{rank}d_with_indices")(x, *settings)


def dilated_max_pool(choose, x, rank):
    size, stride, padding = geometry(choose, rank)
    gaps = [
        choose.randint(1, min(3, (n - 1) // max(k - 1, 1)))
        for n, k in zip(x.shape[2:], size, strict=True)
    ]
    settings = size, stride, padding, gaps, choose.random() < 0.5
    x[x == 4], x[x < 0] = torch.nan, -1 if x.is_cuda else -torch.inf
    return lambda x: getattr(F, f"max_pool{rank}d_with_indices")(x, *settings)


def adaptive_max_pool(choose, x, rank):
    size = [choose.randint(1, 7) for _ in range(rank)]
    x[x == 4], x[x < 0] = torch.nan, -1 if x.is_cuda else -torch.inf
    return lambda x: getattr(F, f"adaptive_max_pool{rank}d_with_indices")(x, size)


def linear(choose, x, rank):
    mode, align = ["linear", "bilinear", "trilinear"][rank - 1], choose.random() < 0.5
    scales = tuple(
        choose.choice([2, 0.5, choose.randint(30, 600 // rank) / 100]) for _ in range(rank)
    )
    size = [int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    given = choose.choice([(size, None), (None, scales)])
    return lambda x: F.interpolate(x, *given, mode, align)


def nearest(choose, x, rank):
    scales = tuple(choose.randint(1, 8 if rank < 3 else 3) for _ in range(rank))
    mode = choose.choice(["nearest", "nearest-exact"])
    return lambda x: F.interpolate(x, scale_factor=scales, mode=mode)


def results_and_gradient(fn, x):
    result, *indices = tree_leaves(fn(x))
    seed = torch.empty_like(result).copy_(
        torch.arange(result.numel()).view(result.shape).to(x.device) % 7 - 3
    )
    return result, *indices, *torch.autograd.grad(result, x, seed)


@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize(
    "family",
    [average_pool, adaptive_pool, max_pool, dilated_max_pool, adaptive_max_pool, linear, nearest],
)
@pytest.mark.parametrize("count", [3, pytest.param(12, marks=pytest.mark.long)])
def test_random_geometries_agree_with_eager(family, device, count, monkeypatch):
    monkeypatch.setattr(pooling, "_gathers_quickly", lambda *_: True)
    monkeypatch.setattr(adaptive_maxima, "is_for_gpu", lambda _: True)
    choose, gathered = random.Random(family.__name__), 0
    for _ in range(count):
        rank = choose.choice([1, 2, 2, 3])
        x = numbers(2, choose.choice([1, 3, 16]), *(choose.randint(5, 12) for _ in range(rank)))
        x = on(device, channels_last(x) if choose.random() < 0.5 else x)
        fn = family(choose, x, rank)
        both = functools.partial(results_and_gradient, fn)
        graph = make_fx(both, decompositions(eager_random=True))(x.requires_grad_())
        gathered += "backward" not in graph.code
        for got, eager in zip(graph(x), both(x), strict=True):
            torch.testing.assert_close(got, eager, equal_nan=True)
            assert strides_that_matter(got) == strides_that_matter(eager)
    assert gathered >= count // 3


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "fn",
    [
        # Eager's CUDA gradient is wrong for a channels-last image with padding.
        lambda x: F.avg_pool2d(x, 3, 2, int(x.is_cpu), ceil_mode=True, count_include_pad=False),
        lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
        lambda x: F.max_pool2d(x, 2, 1, 1, dilation=(2, 3)),
        lambda x: F.adaptive_avg_pool2d(x.contiguous(), (4, 5)),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ],
    ids=["average", "max", "dilated", "adaptive", "bilinear"],
)
def test_nothing_is_left_to_aten(fn, device):
    check_backward(fn, channels_last(numbers(2, 16, 6, 7)), device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.max_pool2d(F.avg_pool1d(x, 3, 1, 1)[:, :, None], (1, 2), 1),
        lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    ],
    ids=["pools", "linear"],
)
def test_changing_sizes_share_their_graphs(fn):
    compiled = Compiled(fn, dynamic=True)
    for length in (6, 9, 12):
        check_backward(fn, numbers(2, 3, length) * 3, compiled=compiled)
    assert len(compiled.graphs) == 2


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_ties_nan_and_windows_of_minus_infinity_have_eagers_indices(device):
    x = numbers(1, 2, 7, 9)
    x[x == 4], x[x < 2] = torch.nan, -torch.inf
    check_exactly(lambda x: F.max_pool2d_with_indices(x, 3, 2, 1), x.half(), device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_an_adaptive_maximum_of_images_of_changing_sizes(device):
    def fn(x):
        return F.adaptive_max_pool2d_with_indices(x, (3, 4))

    compiled = Compiled(fn, device, dynamic=True)
    for shape in (2, 5, 7, 9), (3, 2, 20, 11), (2, 3, 5, 6):
        x = numbers(*shape)
        x[x == 4], x[x < 2] = torch.nan, -torch.inf
        check_exactly(fn, x, device=device, compiled=compiled)
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_gathers_the_gradient_of_an_adaptive_maximum(device):
    x = channels_last(numbers(2, 16, 6, 7))
    with standing_in_for_a_gpu():
        check_backward(lambda x: F.adaptive_max_pool2d(x, (4, 3)), x, device=device)


def test_a_max_pool_saves_a_byte_for_each_window():
    saved, compiled = [], Compiled(lambda x: F.max_pool2d(x, 2))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result, _ = with_gradients(compiled)(channels_last(numbers(2, 16, 6, 8)))
    assert sum(t.nbytes for t in saved) == result.numel()
    assert not compiled.fallbacks


def test_a_cpu_scatters_the_gradient_of_strided_rows():
    check_backward(lambda x: F.max_pool2d(x, 2), numbers(2, 3, 6, 8), left_to_aten=SCATTER)


def test_a_max_pools_gradient_in_the_forward_graph():
    def fn(x, w):
        return torch.func.grad(lambda y: F.max_pool2d(y, 2).sum())(x * w) * w

    compiled = Compiled(fn)
    x, w = numbers(2, 3, 6, 8), numbers(8).requires_grad_()
    torch.testing.assert_close(compiled(x, w), fn(x, w))
    assert compiled.kernels


def test_an_infinite_gradient_reaches_only_the_pixels_that_were_blended():
    def fn(x):
        return F.interpolate(x, scale_factor=1.5, mode="linear")

    x, seed = numbers(1, 2, 10).requires_grad_(), numbers(1, 2, 15)
    seed[..., 6] = torch.inf
    compiled = Compiled(fn)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, seed) for f in (compiled, fn)))
    assert not compiled.fallbacks


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_a_causal_convolution_fuses(device):
    def fn(x, w, b):
        return F.conv1d(F.pad(x, (3, 0)), w, b, groups=len(w)).relu()

    check_backward(fn, numbers(2, 3, 21), numbers(3, 1, 4), numbers(3), device=device)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_leaves_only_the_weights_gradient_to_the_library(device):
    def fn(x, w):
        return F.conv2d(x, w, padding=(2, 1), groups=16).relu()

    x = numbers(2, 16, 9, 8).contiguous(memory_format=torch.channels_last)
    with standing_in_for_a_gpu() if device == "emulator" else contextlib.nullcontext():
        arguments = on(device, [x.requires_grad_(), numbers(16, 1, 5, 5).requires_grad_()])
        compiled = Compiled(fn, device)
        got, eager = (torch.autograd.grad(f(*arguments).sum(), arguments) for f in (compiled, fn))
    torch.testing.assert_close(got, eager)
    assert compiled.fallbacks == ["aten.convolution_backward.default"]
    assert any("convolution_backward" in kernel.name for kernel in compiled.kernels)


def test_a_depthwise_convolution_with_more_padding_than_it_needs():
    def fn(x, w):
        return F.conv2d(x, w, padding=(3, 1), groups=4)

    x, w = numbers(2, 4, 5, 13).bfloat16(), numbers(4, 1, 2, 3).bfloat16()
    check_backward(fn, x, w)


def test_a_costly_gradient_is_stored_before_it_is_padded_for_its_taps():
    def fn(x, w):
        return F.silu(F.conv1d(F.pad(x, (3, 0)), w, groups=len(w)))

    compiled = check_backward(fn, numbers(2, 64, 512) / 4, numbers(64, 1, 4) / 4)
    assert sum("silu_backward" in kernel.name for kernel in compiled.kernels) == 1


def test_a_depthwise_convolution_at_changing_lengths():
    layer = torch.nn.Conv1d(4, 4, 3, padding=2, groups=4)
    compiled = Compiled(layer, dynamic=True)
    for length in (9, 40):
        x = numbers(2, 4, length).requires_grad_()
        leaves = [x, *layer.parameters()]
        got, eager = (torch.autograd.grad(f(x).square().sum(), leaves) for f in (compiled, layer))
        torch.testing.assert_close(got, eager)
    assert len(compiled.graphs) == 2
    assert not compiled.fallbacks
