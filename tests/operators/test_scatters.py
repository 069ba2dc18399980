"""Reductions by index, and binary searches."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, check_backward, numbers, on
from operators.exactly import check_exactly, normal


def indices(*shape, below):
    generator = torch.Generator().manual_seed(below)
    return (torch.rand(shape, generator=generator) ** 2 * below).long()


def sorts_in(compiled):
    return sum("fuse.sort" in kernel.stages[0].text for kernel in compiled.kernels)


X, VALUES = numbers(37, 24), numbers(300, 24)
ROWS, ELEMENTS = indices(300, below=37), indices(300, 24, below=37)


@pytest.mark.parametrize("device", DEVICES)
def test_messages_are_gathered_scaled_and_summed_in_one_kernel(device):
    def fn(x, weight, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None], alpha=2)

    compiled = Compiled(fn, device, dynamic=True)
    for edges in (300, 2):
        arguments = X, VALUES[:edges, 0].clone(), ROWS[:edges].flip(0), ROWS[:edges].clone()
        check(fn, *arguments, device=device, compiled=compiled, kernels=2)  # one clears


@pytest.mark.sliced
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_every_reduction_with_and_without_the_destination(device, dtype):
    def fn(x, index, values):
        return [
            x.scatter_reduce(
                0, index, values, reduce, include_self=n % 2 == dtype.is_floating_point
            )
            for n, reduce in enumerate(["sum", "prod", "mean", "amax", "amin"])
        ]

    x, values = X.to(dtype), VALUES.to(dtype, copy=True)
    if dtype.is_floating_point:
        values[3, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    check_exactly(fn, x, ELEMENTS[:20, :22], values, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_writes(device):
    def fn(x, rows, values):
        return (
            x.index_copy(0, rows, values[:20]),
            x.t().index_fill(1, rows - 37, 7),
            x.scatter(0, rows[:, None].expand(20, 5), 2.5),
            x.index_put((rows, rows % 24 - 24), values[:20, 0]),
            x.index_put((x > 0,), torch.full((), 3.0, device=x.device)),
        )

    check_exactly(fn, X, torch.randperm(37)[:20], VALUES, device=device)


def test_the_cpu_takes_values_in_eagers_order_with_any_number_of_threads():
    def fn(x, rows, values):
        last = x.index_put(
            (rows.view(50, -1),), values.view(-1, 50, 24).transpose(0, 1).contiguous()
        )
        return x.index_add(0, rows, values), last

    arguments, threads = (
        (normal(37, 24), indices(6000, below=37), normal(6000, 24)),
        torch.get_num_threads(),
    )
    compiled = Compiled(fn)
    try:
        torch.set_num_threads(1)
        expected = fn(*arguments)
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert torch.equal(compiled(*arguments)[0], expected[0])
            assert torch.equal(compiled(*arguments)[1], expected[1])
    finally:
        torch.set_num_threads(threads)
    assert compiled.kernels and not compiled.fallbacks


@pytest.mark.parametrize("device", DEVICES)
def test_halves_accumulate_in_float32(device):
    def fn(index):
        ones = torch.ones(4096, dtype=torch.bfloat16, device=index.device)
        return ones[:3].index_add(0, index, ones)

    compiled = Compiled(fn, device)
    assert compiled(on(device, torch.zeros(4096, dtype=torch.long))).tolist() == [4096, 1, 1]
    assert not compiled.fallbacks


@pytest.mark.parametrize("device", DEVICES)
def test_a_busy_histogram_has_private_copies(device):
    x = normal(190001)
    x[:4] = torch.tensor([-1, 2, math.nan, math.inf])
    compiled = check_exactly(lambda x: x.histc(20, -1, 2), x, device=device)
    if device == "cpu":
        assert any(20 in kernel.extents[:-1] for kernel in compiled.kernels), "none combines them"
    else:
        assert any("compute_at(shared)" in plan for plan in compiled.plans)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize(("count", "below"), [(300, 37), (5000, 37), (3000, 1)])
def test_a_gpu_sums_in_sorted_order_where_eager_does(device, count, below):
    def fn(table, tokens):
        return F.embedding(tokens, table, padding_idx=3) * table[tokens - 37]

    tokens = indices(count, below=below)
    assert sorts_in(check_backward(fn, X, tokens, device=device, keeps_stages=True))


@pytest.mark.parametrize("device", DEVICES[1:])
def test_the_scan_of_a_sorted_sum_writes_its_totals_itself(device):
    def fn(x, rows, values):
        return x.index_put((rows,), values, accumulate=True)

    arguments = numbers(40, 128), indices(3000, below=40), numbers(3000, 128)
    compiled = check(fn, *arguments, device=device)
    assert sum(kernel.bytes_moved > arguments[2].nbytes for kernel in compiled.kernels) == 1


@pytest.mark.parametrize("device", DEVICES[1:])
def test_deterministic_sums_by_the_same_indices_share_a_sort(device):
    def fn(x, rows, values):
        spread = rows[:, None].expand_as(values)
        return x.index_add(0, rows, values, alpha=2), x.scatter_add(0, spread, values.abs())

    torch.use_deterministic_algorithms(True)
    try:
        compiled = check(fn, X, ROWS, VALUES, device=device, keeps_stages=True)
        arguments = on(device, (X, ROWS, normal(300, 24)))
        assert all(map(torch.equal, compiled(*arguments), compiled(*arguments)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert sorts_in(compiled) == 1


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_the_gradients_of_gathers(device):
    def fn(table, tokens, elements):
        words = F.embedding(tokens, table, padding_idx=0, scale_grad_by_freq=device == "cpu")
        return words.flatten(0, 1) * table.gather(0, elements) + table[tokens.flatten()]

    check_backward(fn, X, ROWS.view(10, 30), ELEMENTS, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_an_input_is_updated_at_the_cost_of_what_is_written(device):
    def fn(cache, position, new):
        cache[1].index_copy_(1, position, new * 2)
        cache[0].index_add_(1, position, new)

    compiled, arguments = Compiled(fn, device), (torch.tensor([5, 900]), numbers(3, 2, 8))
    caches = [on(device, numbers(2, 3, 1000, 8)) for _ in range(2)]
    for version, cache in zip((compiled, fn), caches, strict=True):
        version(cache, *on(device, arguments))
    assert torch.equal(*caches) and not compiled.fallbacks
    assert max(math.prod(kernel.extents) for kernel in compiled.kernels) == 48


def test_values_that_come_from_the_updated_input_are_read_first():
    def fn(x, y, rows):
        old = x[:20] * 2
        x.index_copy_(0, rows, y[:20] + old)
        y.index_add_(0, rows, old)

    arguments = [[X.clone(), X + 1, torch.arange(20) + 3] for _ in range(2)]
    Compiled(fn)(*arguments[0])
    fn(*arguments[1])
    torch.testing.assert_close(*arguments, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [37, -1, 2**40])
def test_a_bad_index_raises_and_leaves_the_input_alone(bad):
    compiled, x, rows = Compiled(lambda x, r, v: x.index_add_(0, r, v)), X.clone(), ROWS.clone()
    rows[0] = bad
    with pytest.raises((IndexError, RuntimeError), match="index"):
        compiled(x, rows, VALUES)
    assert torch.equal(x, X) and not compiled.fallbacks


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_one_length_and_ragged_ones(mode):
    def fn(table, tokens, offsets, weights):
        weights = weights if mode == "sum" else None
        ragged = F.embedding_bag(tokens, table, offsets, mode=mode, per_sample_weights=weights)
        closed = F.embedding_bag(
            tokens[:90], table, offsets[:5], mode=mode, include_last_offset=True
        )
        even = F.embedding_bag(tokens.view(6, 50), table, mode=mode, padding_idx=0)
        return torch.cat([ragged, closed, even])

    offsets, weights = torch.tensor([0, 7, 7, 40, 90, 300]), numbers(300)
    check(fn, X, ROWS, offsets, weights)
    check_backward(lambda table, *rest: fn(table, *rest, weights.to(table)), X, ROWS, offsets)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_a_binary_search_probes_where_eager_does(device):
    def fn(ordered, x):
        sides = [torch.searchsorted(ordered, x, side=side) for side in ("left", "right")]
        return *sides, torch.bucketize(x, ordered[0], out_int32=True)

    ordered, x = numbers(3, 100).sort().values, numbers(3, 41) * 1.5
    ordered[1, -9:], x[:, :3] = math.nan, torch.tensor([math.nan, math.inf, -math.inf])
    check_exactly(fn, ordered, x, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_values_that_lie_across_the_destination(device):
    def fn(x, index, values):
        return x.index_copy(0, index, values.t())

    check_exactly(fn, numbers(200, 70), torch.arange(90) * 2, numbers(70, 90), device=device)
    x = numbers(17, 15).t().int()
    check_exactly(lambda x: x.t().median(0)[0], x, device=device, dynamic=True)
