"""`unfold`, `fold`, the gradients of padding, and the maximum of a whole image."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, check_backward, numbers
from operators.exactly import check_exactly


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (2, 1)},
        {"kernel_size": (3, 4), "stride": (3, 4)},
    ],
    ids=["overlapping", "tiles"],
)
def test_unfold_and_its_gradient_which_is_fold(device, geometry):
    check_backward(
        lambda x: F.unfold(x, **geometry), numbers(2, 3, 9, 20), device=device, kernels=2
    )


def test_a_fold_with_strides_stays_a_scatter():
    fn, x = lambda x: F.unfold(x, 3, padding=1, stride=2), numbers(2, 3, 9, 20)
    check_backward(fn, x, left_to_aten=["aten.col2im.default"], dynamic=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_pixel_gathers_the_gradients_of_its_copies(device, mode):
    check_backward(lambda x: F.pad(x, (3, 0, 2, 2), mode), numbers(2, 3, 3, 20), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_global_maximum_is_the_first_one_or_the_last_nan(device):
    x = numbers(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    check_backward(lambda x: F.adaptive_max_pool2d(x, 1), x, device=device)
    x[0, 1, 1:3, 2], x[1, 0] = math.nan, -math.inf
    check_exactly(lambda x: F.adaptive_max_pool2d(x, 1, return_indices=True), x, device=device)
