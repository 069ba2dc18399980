"""What fuses with what, counted in kernels."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from guard_pages import guarded
from harness import DEVICES, Compiled, check, check_backward, numbers, on

from mlirfuse.passes.fusion import uses

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sliced]


def reads_once(compiled, x):
    return sum(kernel.bytes_moved for kernel in compiled.kernels) < 1.3 * x.nbytes


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:], ids=str)
def test_a_copied_permutation_costs_a_reduction_nothing(order, device):
    def fn(x):
        return x.permute(order).contiguous().sum(-1, keepdim=order[0] == 1)

    x = numbers(9, 20, 33)
    assert reads_once(check(fn, x, device=device, kernels=1), x)


LAYOUTS = {
    "strided": lambda: numbers(6, 8, 10, 28)[::2, :, :, ::2],
    "offset": lambda: numbers(3 * 8 * 10 * 12 + 1)[1:].view(3, 8, 10, 12),
    "expanded": lambda: numbers(3, 1, 10, 12).expand(3, 8, 10, 12),
    "channels_last": lambda: numbers(3, 8, 10, 12).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_in_place(layout, device):
    x = LAYOUTS[layout]()
    assert reads_once(check(lambda x: (x * x).sum((0, 2, 3)), x, device=device, kernels=1), x)


@pytest.mark.parametrize(("rows", "kernels_on_cpu"), [(8, 1), (512, 2)])
def test_a_function_is_stored_once_repeating_it_costs_more_than_a_launch(
    rows, kernels_on_cpu, device
):
    x, a = numbers(rows, 128), numbers(128)
    check(
        lambda x, a: x + a.asinh(),
        x,
        a,
        device=device,
        kernels=kernels_on_cpu if device == "cpu" else 1,
    )


def test_softmax_is_one_kernel(device):
    check(lambda x: (x * 0.125).softmax(-1), numbers(7, 197), device=device, kernels=1)


def test_residual_rms_norm_is_one_kernel(device):
    def fn(x, residual, weight):
        h = x + residual
        return h, h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

    check(fn, numbers(7, 96), numbers(7, 96).flip(0), numbers(96), device=device, kernels=1)


def test_sibling_reductions_read_once(device):
    x = numbers(7, 300)
    siblings = check(lambda x: (x.sum(1), x.amax(1), x.argmin(1)), x, device=device, kernels=1)
    assert reads_once(siblings, x)


def test_a_gpu_turns_a_norms_input_without_a_second_kernel(device):
    def fn(x, weight):
        return F.layer_norm(x.transpose(1, 2), weight.shape, weight)

    x, weight = numbers(3, 96, 49), numbers(96)
    compiled = check(fn, x, weight, device=device, kernels=2 if device == "cpu" else 1)
    assert ("staged" in compiled.plans[0]) == (device != "cpu")
    check_backward(fn, x, weight, device=device)


def test_distances_between_points_are_never_stored(device):
    def nearest(x, y):
        differences = x[:, None] - y
        return *differences.square().sum(-1).min(1), differences.abs().argmax(-1).sum(1)

    x, y = numbers(70, 3), numbers(90, 3)
    compiled = check(nearest, x, y, device=device, kernels=1)
    assert compiled.kernels[0].bytes_moved < 70 * 90


def test_a_short_column_stays_with_the_work_that_uses_it(device):
    def fn(x):
        return x.sum(1), x - x.sum(0)

    compiled = check(fn, numbers(24, 700), device=device, kernels=2)
    assert [math.prod(kernel.extents) for kernel in compiled.kernels] == [24 * 700] * 2


@pytest.mark.parametrize("fn", [lambda x: x.sum(0).max(), lambda x: (x - x.amin(0)).amax()])
def test_a_reduction_of_columns_results_leaves_their_vectors_alone(fn, device):
    compiled = check(fn, numbers(1100, 256), device=device)
    assert "vectorize(rows" in compiled.plans[0]


def test_a_refusal_says_why(device):
    def fn(x):
        return (x - x.amax(0)).softmax(1)

    compiled = check(fn, numbers(40, 50), device=device, kernels=2)
    assert any("different axes" in refusal for refusal in compiled.refusals)


def test_a_full_reduction_joins_the_rows_of_a_layer_norm(device):
    x = numbers(300, 128)
    compiled = check(lambda x: F.layer_norm(x, (128,)).abs().amax(), x, device=device, kernels=2)
    assert reads_once(compiled, x)


def test_a_producer_and_an_epilogue_join_a_split_reduction(device):
    x, device = numbers(300_000), "cpu:cores=4" if device == "cpu" else device
    compiled = check(lambda x: ((x * x + 1).sum() / 7).sqrt(), x, device=device, kernels=1)
    assert "parts" in compiled.plans[0]


def test_weight_gradients_join_the_input_gradient(device):
    def fn(x, weight, bias):
        return F.layer_norm(x, (96,), weight, bias)

    arguments = numbers(137, 96), numbers(96), numbers(96).flip(0)
    check_backward(fn, *arguments, device=device, kernels=3)


def _old_value_in_a_later_sweep(x, y):
    centred = x - x.amax(-1, keepdim=True)
    x.add_(1)
    return centred.sum(-1)


def _from_its_own_transpose(x, y):
    x.copy_(x.t() * 2)


def _shifted(x, y):
    x[:, 1:] += x[:, :-1].clone()


def _swapped(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def _from_its_own_scan(x, y):
    y.add_(x)
    x.copy_(x.cumsum(0) + x.sum(0))


def _row_read_by_all(x, y):
    result = (x * y[:, :1]).sum(1, keepdim=True)
    y[:, :1] = result
    return x - result


def _read_after_an_aten_call(x, y):
    before = x * 2
    x.copy_(x @ y)
    return before + x


@pytest.mark.parametrize(
    "fn",
    [
        _old_value_in_a_later_sweep,
        _from_its_own_transpose,
        _shifted,
        _swapped,
        _from_its_own_scan,
        _row_read_by_all,
        _read_after_an_aten_call,
    ],
)
def test_an_update_in_place_waits_for_the_readers_of_the_old_value(fn, device):
    compiled = Compiled(fn, device)
    ours, theirs = (on(device, [guarded(numbers(70, 70)), numbers(70, 70).flip(1)]) for _ in "ab")
    torch.testing.assert_close((compiled(*ours), ours), (fn(*theirs), theirs), rtol=0, atol=0)
    assert compiled.kernels
    assert set(compiled.fallbacks) <= {"aten.mm.default"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_running_total_in_float64_is_updated(dynamic, device):
    def fn(total, x, scale):
        total += x.sum()
        return x.clamp(max=scale) * scale

    compiled, x = Compiled(fn, device, dynamic=dynamic), on(device, numbers(5, 7))
    total = on(device, torch.tensor(0.5, dtype=torch.float64))
    for scale in (1.0, 2.0, 3.0):
        assert torch.equal(compiled(total, x, scale), x.clamp(max=scale) * scale)
    assert total == 0.5 + 3 * x.sum() != 0.5
    assert compiled.kernels


def test_a_symbol_that_an_earlier_function_left_drops_no_update(device):
    def fn(total, x):
        total += x.sum()
        return x * 2

    torch._dynamo.reset()
    x, total = on(device, (numbers(5, 7), torch.tensor(0.5, dtype=torch.float64)))
    # A symbol is named after its argument.
    torch.compile(lambda total: x + total, backend="aot_eager")(total)
    compiled = Compiled(fn, device)
    assert torch.equal(compiled(total, x), x * 2)
    assert total == 0.5 + x.sum() != 0.5
    assert compiled.kernels


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("scan", ["cummax", "cumsum"])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_scan_transposes_its_narrow_operand_and_not_its_wide_results(scan, dim, device):
    x = numbers(40, 72).to(torch.int8).t()
    compiled = check(lambda x: (getattr(x, scan)(dim), x + 1), x, device=device)
    assert sum(kernel.bytes_moved for kernel in compiled.kernels) < 15 * x.numel()


def test_vectors_follow_an_operand_with_small_gaps(device):
    x = numbers(96, 64, 2)[..., 0].t()
    (plan,) = check(lambda x, y: (x - y).amax(-1), x, numbers(96), device=device).plans
    assert "vectorize(swept" not in plan


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(("width", "kernels"), [(8, 2), (64, 1)])
def test_short_slices_are_gathered_from_one_tensor_not_three(width, kernels, device, monkeypatch):
    def fn(a, b, c, order):
        return (a * b + c)[order]

    monkeypatch.setattr(uses, "BEYOND_CACHES", 256)
    operands = [numbers(50, width) + shift for shift in range(3)]
    check(fn, *operands, torch.arange(50) * 7 % 50, device=device, kernels=kernels)
    check(lambda a, b, c: (a * b + c).roll(3, 0), *operands, device=device, kernels=1)


@pytest.mark.sliced(most=1)
def test_a_step_of_an_iteration_does_not_repeat_all_earlier_ones(device):
    def fn(x):
        for step in range(10):
            x = x - x.amax(step % 2, keepdim=True) / 2
        return x

    x = numbers(1100, 48)
    *steps, _ = check(fn, x, device=device).kernels
    assert any(kernel.bytes_moved >= 2 * x.nbytes for kernel in steps), "no step stores its result"
