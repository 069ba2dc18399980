"""Sorts and selections. Where eager leaves the order of ties open, ours is the stable one."""

import math

import pytest
import torch
from harness import DEVICES, Compiled, check, check_backward, numbers, on
from operators.exactly import check_exactly, normal

SPECIAL = torch.tensor([0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1e-45, -1e-45, -0.0])


def with_ties(*shape, dtype=torch.float32):
    x = numbers(*shape)
    if dtype.is_floating_point:
        places = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0))[:9]
        x.view(-1)[places] = SPECIAL[: len(places)]
    return x.to(dtype)


def assert_is_stable_top(compiled, x, count, dim=-1, largest=True):
    """By the CPU's sort, since CUDA's puts a NaN with a sign first."""
    values, positions = (result.cpu() for result in compiled(x))
    expected = x.cpu().sort(dim=dim, descending=largest, stable=True)
    assert torch.equal(positions, expected.indices.narrow(dim, 0, count))
    assert str(values.tolist()) == str(expected.values.narrow(dim, 0, count).tolist())
    assert compiled.kernels and not compiled.fallbacks


@pytest.mark.parametrize("device", ["cpu", "cpu:isa=avx2"])
def test_a_sort_of_every_length_is_stable_and_keeps_signs(device):
    def fn(x):
        return *x.sort(stable=True), *x.sort(descending=True, stable=True)

    compiled = Compiled(fn, device, dynamic=True)
    for length in (3, 2, 16, 31, 32, 33, 64, 65, 97, 160, 257, 1000):
        x = with_ties(5, length)
        for got, eager in zip(compiled(x), fn(x), strict=True):
            assert str(got.tolist()) == str(eager.tolist())
            assert torch.equal(got.signbit(), eager.signbit())
    assert compiled.kernels and not compiled.fallbacks


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.uint8, torch.bool])
def test_a_sort_along_any_dimension(dtype):
    x = with_ties(5, 37, 3, dtype=dtype)
    if dtype == torch.int32:
        x[0, :2, 0] = torch.tensor([2**31 - 1, -(2**31)])
    check_exactly(lambda x: (*x.sort(dim=1, stable=True), x.argsort(stable=True)), x, device="cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_a_sort_fuses_with_the_work_on_both_sides(device):
    def weights(x):
        return (x * 2).sort(descending=True).values.softmax(-1)

    check(lambda x: weights(x).cumsum(-1), normal(9, 200), device=device, kernels=1)
    # Through a cumsum, the softmax's gradient would be a difference of nearly equal sums.
    check_backward(weights, normal(9, 200), device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("shape", [(70, 3), (5, 33), (3, 1000), (2, 4096), (2, 5001), (1, 40000)])
def test_a_gpu_sorts_in_registers_and_merges_longer_rows(device, shape):
    compiled = Compiled(lambda x: x.sort(descending=True, stable=True), device)
    assert_is_stable_top(compiled, on(device, with_ties(*shape)), shape[1])


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_sorts_rows_of_dynamic_length(device):
    compiled = Compiled(lambda x: x.sort(descending=True, stable=True), device, dynamic=True)
    for length in (100, 3, 700):
        assert_is_stable_top(compiled, on(device, with_ties(3, length)), length)


@pytest.mark.sliced
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "dim", "largest"), [(1, 1, True), (8, 1, True), (3, 0, False)])
def test_a_few_are_found_by_a_sweep_each(device, count, dim, largest):
    compiled = Compiled(lambda x: x.topk(count, dim, largest), device)
    assert_is_stable_top(compiled, on(device, with_ties(21, 70)), count, dim, largest)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "length"), [(20, 100), (4, 4096), (20, 9001)])
def test_more_of_a_longer_row(device, count, length):
    compiled = Compiled(lambda x: x.topk(count), device)
    for x in (with_ties(3, length), normal(3, length), torch.arange(3.0 * length).view(3, -1)):
        assert_is_stable_top(compiled, on(device, x), count)


def test_the_groups_of_a_long_row_also_serve_a_shorter_one():
    compiled = Compiled(lambda x: x.topk(20, largest=False), dynamic=True)
    for length in (9001, 2100, 21):
        x = with_ties(3, length, dtype=torch.int32)
        x[1] = 2**31 - 1
        assert_is_stable_top(compiled, x, 20, largest=False)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_a_router_reads_its_logits_once(device):
    def route(logits):
        weights, experts = logits.softmax(-1).topk(4)
        return weights / weights.sum(-1, keepdim=True), experts

    check(route, normal(50, 64), device=device, kernels=2)
    check_backward(lambda logits: route(logits)[0], normal(50, 64), device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_median_is_the_lower_one_or_the_first_nan(device):
    x = with_ties(12, 30)
    check_exactly(lambda x: (*x.median(1), *x.median(0, keepdim=True)), x, device=device)
    check_exactly(
        lambda x: (*x.kthvalue(3), x.kthvalue(12, 0).values), normal(12, 30), device=device
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_low_rank_in_a_long_row(device):
    x = normal(70, 80)
    check_exactly(lambda x: (*x.kthvalue(3), *x.kthvalue(1, 0, keepdim=True)), x, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_one_sample_follows_its_weights(device):
    compiled = Compiled(lambda weights: torch.multinomial(weights, 1), device)
    weights = on(device, torch.tensor([0, 1, 0, 3, 4.0]).expand(20000, 5).contiguous())
    torch.manual_seed(0)
    shares = compiled(weights).flatten().bincount(minlength=5) / 20000
    torch.testing.assert_close(shares, weights[0] / 8, rtol=0.05, atol=0)
    assert compiled.kernels and "aten.multinomial.default" not in compiled.fallbacks


def test_weights_that_are_no_distribution_raise():
    compiled = Compiled(lambda weights: torch.multinomial(weights, 1))
    for row in ([0.0, 0.0], [1.0, -1.0], [1.0, math.nan], [1.0, math.inf]):
        with pytest.raises(RuntimeError, match="probability tensor"):
            compiled(torch.tensor([[1.0, 2.0], row]))
