"""A very short innermost axis, such as a point's coordinates."""

import pytest
from harness import DEVICES, check, numbers


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("width", [3, 6])
def test_a_few_columns_in_each_batch_are_reduced_in_whole_vectors(device, width):
    def fn(x):
        return x - x.mean(1, keepdim=True), *x.max(1)

    compiled = check(fn, numbers(3, 4096, width), device=device)
    assert (3, width, 64) in [kernel.extents for kernel in compiled.kernels]
