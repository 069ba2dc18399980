"""The work around convolutions, pools and matmuls."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check_backward, numbers, on

from mlirfuse.frontend.decompositions import libraries
from mlirfuse.frontend.decompositions import table as decompositions

MATMULS = {"aten.mm.default", "aten.addmm.default"}
CONVOLUTIONS = {"aten.convolution.default", "aten.convolution_backward.default"}


@pytest.fixture(params=DEVICES[1:])
def gpu(request, monkeypatch):
    """The emulator's tensors are on the CPU, so there the forms for CUDA are forced."""
    if request.param == "emulator":
        monkeypatch.setattr(libraries, "_on_cuda", lambda decomposition: decomposition)
    decompositions.decompositions.cache_clear()
    yield request.param
    decompositions.decompositions.cache_clear()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_bias_joins_its_neighbours(gpu, layout):
    image, weight = (numbers(*s).to(memory_format=layout) for s in [(2, 8, 6, 6), (16, 8, 3, 3)])
    compiled = check_backward(
        lambda x, w, b: F.conv2d(x, w, b).relu(),
        *(image, weight, numbers(16)),
        device=gpu,
        kernels=2,
        left_to_aten=CONVOLUTIONS,
    )
    assert all(any("convolution" in op for op in kernel.ops) for kernel in compiled.kernels)


def test_a_computed_weight_is_written_in_its_images_format(gpu):
    image, weight = numbers(2, 8, 6, 6).to(memory_format=torch.channels_last), numbers(16, 8, 3, 3)
    compiled = check_backward(
        lambda x, w: F.conv2d(x, w * 2),
        image,
        weight,
        device=gpu,
        left_to_aten=CONVOLUTIONS,
        keeps_stages=True,
    )
    assert "f32[16, 8, 3, 3][72, 1, 24, 8]" in compiled.graphs[0].stages[0].text


def test_a_gate_on_channels_saves_only_the_convolutions_result(gpu):
    def gated(x, w, b, gain):
        y = F.conv2d(x, w, b)
        return (y * F.conv2d(y.mean((2, 3), keepdim=True), w, b).relu()).mul_(gain)

    shapes, saved = [(2, 8, 8, 8), (8, 8, 1, 1), (8,), (1,)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        Compiled(gated, gpu)(*(on(gpu, numbers(*shape)).requires_grad_() for shape in shapes))
    assert sum(tensor.shape == shapes[0] for tensor in saved) == 2  # and the image


def test_a_matmul_with_odd_rows_is_padded_and_its_gradient_only_once(gpu, monkeypatch):
    monkeypatch.setattr(libraries, "_WORTH_PADDING", 1)
    operands = [numbers(*shape).bfloat16() for shape in [(24, 16), (13, 16), (13,)]]
    compiled = check_backward(
        lambda x, w, b: F.linear(x, w, b).relu(),
        *operands,
        device=gpu,
        left_to_aten=MATMULS,
        keeps_stages=True,
    )
    forward, backward = (graph.stages[0].text for graph in compiled.graphs)
    assert "bf16[24, 16]" in next(line for line in forward.splitlines() if "addmm.def" in line)
    assert sum("pad_nd.def" in line and "[24, 16]" in line for line in backward.splitlines()) == 1


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_padding_changes_no_product(transposed, monkeypatch):
    monkeypatch.setattr(libraries, "_WORTH_PADDING", 1)
    a, b = (
        (numbers(*shape[::-1]).t() if flag else numbers(*shape)).bfloat16()
        for shape, flag in zip([(11, 13), (13, 9)], transposed, strict=True)
    )
    result = libraries.aligned_matmul(a, b)
    assert torch.equal(result, a @ b)
    assert result.is_contiguous()


def test_a_small_matmul_is_not_padded():
    a = numbers(100, 100).bfloat16()
    assert libraries.aligned_matmul(a, a) is NotImplemented


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_average_pool_that_tiles_the_image_fuses(device, layout):
    image = torch.randn(2, 16, 8, 12).to(memory_format=layout)
    check_backward(lambda x: F.avg_pool2d(x.tanh(), (2, 3)), image, device=device, kernels=2)


def test_large_overlapping_windows_stay_with_aten():
    pools = {"aten.avg_pool2d.default", "aten.avg_pool2d_backward.default"}
    check_backward(lambda x: F.avg_pool2d(x * x, 6, 2), numbers(2, 4, 9, 9), left_to_aten=pools)
