"""Scans along any axis: fused with their neighbours, and split when long."""

import math

import pytest
import torch
from harness import DEVICES, check, check_backward, numbers

pytestmark = [pytest.mark.parametrize("device", ["cpu:cores=4", *DEVICES[1:]]), pytest.mark.sliced]

SCANS = {
    "cumsum": lambda x, axis: (x * 2).cumsum(axis) + x,
    "cumprod": lambda x, axis: x.sign().add(0.5).sign().cumprod(axis) * x,
    "cummax": lambda x, axis: (x + 1).cummax(axis),
    "cummin": lambda x, axis: (x + 1).cummin(axis),
    "logcumsumexp": lambda x, axis: (x / 2).logcumsumexp(axis) + x,
}


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_is_one_kernel_with_its_neighbours(scan, axis, device):
    check(lambda x: SCANS[scan](x, axis), numbers(3, 37, 70), device=device, kernels=1)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("scan", SCANS)
def test_a_long_scan_is_split(scan, device):
    compiled = check(lambda x: SCANS[scan](x, 0), numbers(100_003), device=device, kernels=1)
    assert "parts" in compiled.plans[0]


def test_infinities_and_nan_carry_on(device):
    x = numbers(6, 300)
    x[0, :150] = x[1] = x[2, 9] = -math.inf
    x[2, 200] = x[3, 5] = x[3, 99] = math.inf
    x[4, 77] = x[4, 201] = math.nan
    check(lambda x: (x.cumsum(1), x.cummax(1), x.logcumsumexp(1)), x, device=device, kernels=1)


def test_a_scan_of_a_scan_and_a_reduction_share_a_kernel(device):
    def fn(x):
        twice = x.cumsum(1).cumsum(1)
        return twice - twice.amax(1, keepdim=True)

    check(fn, numbers(5, 301), device=device, kernels=1)


def test_integers_widen_as_in_eager(device):
    x = numbers(3, 500).to(torch.int8).abs()
    check(lambda x: (x.cumsum(1), (x > 1).cumsum(1)), x, device=device, kernels=1)


@pytest.mark.parametrize("dim", [0, -1])
def test_the_gradient_of_a_running_product_with_zeros(dim, device):
    x = 1 + numbers(9, 40) / 50
    x[1, 0] = x[2, 7] = x[3, 5] = x[3, 30] = x[4, 39] = x[8, 7] = 0
    compiled = check_backward(lambda x: x.cumprod(dim), x, device=device)
    assert not compiled.fallbacks and len(compiled.kernels) <= 6
