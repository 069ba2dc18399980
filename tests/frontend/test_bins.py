"""Counts and searches whose bins are only known at run time."""

import math

import pytest
import torch
from harness import DEVICES, Compiled, numbers
from operators.exactly import check_exactly, check_outcome, normal

# ATen is only given the two extremes.
SIZING = ["aten.bincount.default"]


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16])
def test_bincount(dtype, device):
    def fn(x, weights):
        return torch.bincount(x.abs(), weights, minlength=7)

    compiled = Compiled(fn, device, dynamic=True)
    for count, scale in (3000, 1), (50, 31):
        arguments = (numbers(count) * scale).int(), dtype and normal(count).round().to(dtype)
        check_exactly(fn, *arguments, device=device, compiled=compiled, left_to_aten=SIZING)
    assert len(compiled.graphs) == 1


def test_bincount_refuses_a_negative_value():
    compiled = Compiled(lambda x: x.bincount())
    assert not check_outcome(torch.bincount, compiled, numbers(40).long())
    assert compiled.kernels


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_histogram_finds_its_range_in_the_data(dtype, device):
    def fn(x):
        return (x * 2).histc(13)

    compiled = Compiled(fn, device, dynamic=True)
    constants = (
        torch.full((9,), value, dtype=dtype) for value in (0, 2.5, -3e7, 2.0**60, -(2.0**60), 1e30)
    )
    for x in (normal(5000, dtype=dtype), numbers(77).to(dtype), *constants):
        check_exactly(fn, x, device=device, compiled=compiled)


def test_a_histogram_refuses_data_whose_range_is_not_finite():
    compiled = Compiled(lambda x: x.histc(13))
    for special in (math.nan, math.inf, -math.inf):
        assert not check_outcome(lambda x: x.histc(13), compiled, torch.tensor([1, special, 2]))
    assert compiled.kernels and not compiled.fallbacks


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_one_search_serves_many_numbers_of_boundaries(device):
    def fn(ordered, x):
        return torch.searchsorted(ordered, x, right=True), torch.bucketize(x, ordered[0])

    compiled, x = Compiled(fn, device, dynamic=True), normal(3, 41).round()
    x[:, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    for count, graphs in (7, 1), (63, 1), (2, 1), (64, 2):
        ordered = numbers(3, count).sort().values
        ordered[1, -1] = math.nan
        check_exactly(fn, ordered, x, device=device, compiled=compiled)
        assert len(compiled.graphs) == graphs
