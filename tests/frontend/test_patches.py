"""`unfold`, `fold`, the gradients of padding, and the maximum of a whole image."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check_backward, numbers
from operators.exactly import check_exactly

from mlirfuse.frontend.decompositions.patches import patch_decompositions


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("geometry", "kernels"),
    [
        ({"kernel_size": (3, 2), "dilation": (1, 2), "padding": (2, 1)}, 2),
        ({"kernel_size": (3, 4), "stride": (3, 4)}, 2),
        ({"kernel_size": 3, "padding": 1, "stride": (2, 4)}, 3),
    ],
    ids=["overlapping", "tiles", "strided"],
)
def test_unfold_and_its_gradient_which_is_fold(device, geometry, kernels):
    check_backward(
        lambda x: F.unfold(x, **geometry), numbers(2, 3, 9, 20), device=device, kernels=kernels
    )


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_a_fold_with_strides_at_changing_sizes(device):
    def fn(x):
        return F.unfold(x, 3, padding=1, stride=2)

    compiled = Compiled(fn, device, dynamic=True)
    for shape in (2, 4, 9, 20), (3, 5, 12, 7):
        check_backward(fn, numbers(*shape), device=device, compiled=compiled)


def test_folds_of_random_geometries_agree_with_eager():
    choose, gathered = random.Random(0), 0
    for _ in range(600):
        size, dilation, stride = ([choose.randint(1, n) for _ in "hw"] for n in (4, 3, 5))
        geometry = size, dilation, [choose.randint(0, 5) for _ in "hw"], stride
        image = [k * gap + choose.randint(0, 6) for k, gap in zip(size, dilation, strict=True)]
        patches = numbers(*F.unfold(torch.empty(2, 3, *image), *geometry).shape)
        got = patch_decompositions()[torch.ops.aten.col2im.default](patches, image, *geometry)
        if got is not NotImplemented:
            assert torch.equal(got, F.fold(patches, image, *geometry)) and got.is_contiguous()
            gathered += 1
    assert gathered > 500


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_pixel_gathers_the_gradients_of_its_copies(device, mode):
    check_backward(lambda x: F.pad(x, (3, 0, 2, 2), mode), numbers(2, 3, 3, 20), device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_a_global_maximum_is_the_first_one_or_the_last_nan(device):
    x = numbers(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    check_backward(lambda x: F.adaptive_max_pool2d(x, 1), x, device=device)
    x[0, 1, 1:3, 2], x[1, 0] = math.nan, -math.inf
    check_exactly(lambda x: F.adaptive_max_pool2d(x, 1, return_indices=True), x, device=device)
