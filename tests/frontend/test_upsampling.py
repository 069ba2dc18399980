"""Interpolation reads the pixels that eager reads, and has eager's gradients."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, numbers, on, strides_that_matter, with_gradients
from operators.exactly import check_exactly, check_outcome
from torch._dynamo.backends.common import aot_autograd

from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu

pytestmark = pytest.mark.sliced

aten = torch.ops.aten
REAL_DEVICES = [device for device in DEVICES if device != "emulator"]
KERNELS = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel()).float().view(shape)


@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize("name", KERNELS)
def test_a_decomposition_agrees_with_its_kernel(name, device):
    kernel, choose, is_nearest = getattr(aten, name).default, random.Random(name), "nearest" in name
    decomposed = decompositions(eager_random=True)[kernel]
    compared = 0
    for _ in range(200 if is_nearest else 30):
        size = [choose.randint(1, 4) for _ in range(KERNELS[name])]
        size[choose.randrange(len(size))] = choose.randint(1, choose.choice([8, 150]))
        scales = [choose.choice([1.2, 2.2, 2.0, 3.0, choose.randint(30, 400) / 100]) for _ in size]
        scales = choose.choice([scales, scales[:1] * len(size)])
        new_size = [max(1, int(n * scale)) for n, scale in zip(size, scales, strict=True)]
        x = torch.rand(2, choose.choice([1, 3, 4]), *size, device=device) * 200
        x = x.to(choose.choice([torch.float32, torch.float64, *[torch.uint8] * is_nearest]))
        x = channels_last(x) if choose.random() < 0.5 else x
        align_corners = [] if is_nearest else [choose.random() < 0.5]
        arguments = x, new_size, *align_corners, *choose.choice([scales, []])
        got, eager = decomposed(*arguments), kernel(*arguments)
        if got is NotImplemented and is_nearest and device == "cpu":
            continue
        compared += 1
        # An ulp of a position near 150 is 2**-16, and neighbours differ by up to 200.
        torch.testing.assert_close(got, eager, rtol=0, atol=0 if is_nearest else 0.02)
        assert strides_that_matter(got) == strides_that_matter(eager)
    assert compared


@pytest.mark.parametrize("device", DEVICES)
def test_nearest_pixels_at_whole_scales_and_given_sizes_fuse(device):
    def fn(x):
        doubled = F.interpolate(x, scale_factor=2, mode="nearest-exact")
        return doubled, F.interpolate(x, scale_factor=(3, 0.5)), F.interpolate(x, (4, 41))

    check_exactly(fn, channels_last(ramp(2, 3, 4, 8)), device=device)


@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_pixels_at_static_sizes(device, mode):
    def fn(image, row, volume):
        scaled = [F.interpolate(x, scale_factor=2.2, mode=mode) for x in (image, row, volume)]
        sized = F.interpolate(row, 41, mode=mode)
        return *scaled, sized, F.interpolate(image, scale_factor=(1.2, 1.75), mode=mode)

    arguments = on(device, (ramp(2, 3, 4, 8), ramp(2, 3, 2), channels_last(ramp(1, 4, 2, 3, 4))))
    compiled = Compiled(fn, device)
    assert check_outcome(fn, compiled, *arguments)
    assert bool(compiled.fallbacks) == (device == "cpu")


@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_pixels_and_gradients_at_changing_sizes(device, mode):
    def fn(x):
        return F.interpolate(x, scale_factor=(1.2, 2.2), mode=mode) + 1

    compiled = Compiled(fn, device, dynamic=True)
    for width in (9, 70, 33):  # eager's CPU kernel changes with the size
        x = on(device, ramp(2, 3, 4, width))
        got, eager = with_gradients(compiled)(x), with_gradients(fn)(x)
        torch.testing.assert_close(got, eager, rtol=0, atol=0, check_stride=True)
    assert len(compiled.graphs) == 2
    assert compiled.kernels
    assert bool(compiled.graphs[0].fallbacks) == (device == "cpu")


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 1), ("linear", 1), ("trilinear", 3)])
def test_gradients_at_changing_sizes(device, mode, rank):
    def fn(x):
        return F.interpolate(x, [2 * n for n in x.shape[2:]], mode=mode)

    compiled = Compiled(fn, device, dynamic=True)
    for n in (5, 6):
        # At dynamic sizes AOTAutograd makes a gradient contiguous, and CUDA's kernel follows it.
        x = numbers(2, 3, *[n] * rank)
        x = on(device, x if device == "cuda" else channels_last(x))
        got, eager = with_gradients(compiled)(x), with_gradients(fn)(x)
        torch.testing.assert_close(got, eager, rtol=0, atol=0, check_stride=True)
    assert len(compiled.graphs) == 2
    assert compiled.kernels


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
def test_a_gpu_finds_eagers_pixels_by_integers_at_powers_of_two(device):
    def fn(x):
        modes = "bilinear", "nearest", "nearest-exact"
        scaled = [F.interpolate(x, scale_factor=(2, 8), mode=mode) for mode in modes]
        return *scaled, F.interpolate(x, (12, 10), mode="bilinear")

    x = numbers(1, 2, 3, 5)
    x[0, 0, 1, 1] = x[0, 1, 2, 4] = torch.inf
    with standing_in_for_a_gpu() if device == "emulator" else contextlib.nullcontext():
        check(fn, x, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_blend_keeps_an_infinity_and_an_unchanged_axis(device):
    x = numbers(1, 2, 4, 8)
    x[0, 0, 1, 3] = torch.inf
    check(lambda x: F.interpolate(x, scale_factor=(1.2, 2), mode="bilinear"), x, device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_empty_batch_at_changing_sizes(mode):
    def fn(x):
        return F.interpolate(x, scale_factor=1.5, mode=mode)

    x = torch.zeros(0, 4, 5, 6)
    got = with_gradients(Compiled(fn, dynamic=True))(x)
    torch.testing.assert_close(got, with_gradients(fn)(x))


@pytest.mark.parametrize("scale", [1.2, 2])
def test_a_batch_whose_size_depends_on_data(scale):
    def fn(x):
        return F.interpolate(x[x[:, 0, 0, 0] > 0], scale_factor=scale) + 1

    compiled = Compiled(fn, fullgraph=True)
    for x in (ramp(3, 2, 4, 8), -ramp(3, 2, 4, 8)):
        assert check_outcome(fn, compiled, x)
    assert compiled.kernels


def test_other_backends_keep_torchs_decompositions():
    decompositions(eager_random=True)
    traced = []

    def compiler(graph, _):
        traced.extend(node.target for node in graph.graph.nodes)
        return graph

    backend = aot_autograd(fw_compiler=compiler)
    torch.compile(lambda x: F.interpolate(x, scale_factor=2), backend=backend)(ramp(1, 1, 2, 2))
    assert aten._unsafe_index.Tensor in traced
