"""A very short innermost axis, such as a point's coordinates."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, check, check_backward, numbers


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("width", [3, 6])
def test_a_few_columns_in_each_batch_are_reduced_in_whole_vectors(device, width):
    def fn(x):
        return x - x.mean(1, keepdim=True), *x.max(1)

    compiled = check(fn, numbers(3, 4096, width), device=device)
    assert (3, width, 64) in [kernel.extents for kernel in compiled.kernels]


def test_a_groups_few_channels_merge_with_the_groups():
    x = numbers(2, 40, 16, 17).contiguous(memory_format=torch.channels_last)
    compiled = check_backward(lambda x, w: F.group_norm(x, 4, w).sin(), x, numbers(40))
    assert (2, 16 * 17, 40) in [kernel.extents for kernel in compiled.kernels]
