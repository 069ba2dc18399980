"""Integer widths, casts, NaN and the accumulators of narrow types."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, on
from operators.exactly import check_exactly, normal

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sliced]

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.1, -2.5, 1e-40, 3e38, math.inf, -math.inf, math.nan])


def pairs(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def mean_loss(scores, classes, weight):
    return F.nll_loss(scores, classes, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_accumulate_in_float32(device, dtype):
    def fn(x):
        return x.sum(1), (x * 64).mean(1)

    ones = on(device, torch.ones(2, 4096, dtype=dtype))
    check_exactly(fn, ones, device=device)
    scan = Compiled(lambda x: x.cumsum(1), device)  # eager's own loses ones on CUDA
    assert scan(ones)[:, -1].tolist() == [4096, 4096]
    assert scan.kernels
    factors = (1 + normal(500) / 100).to(dtype)
    check(lambda x: x.prod(), factors, device=device)


@pytest.mark.parametrize("shape", [(8192, 4), (2, 4, 64, 64)])
def test_a_mean_loss_whose_sum_overflows_float16(device, shape):
    scores = torch.full(shape, -10.0, dtype=torch.float16)
    classes, compiled = torch.zeros_like(scores[:, 0]).long(), Compiled(mean_loss, device)
    assert compiled(*on(device, (scores, classes, None))) == 10  # eager's own is inf on the CPU
    assert compiled.kernels and not compiled.fallbacks


def test_a_weighted_loss_rounds_once(device):
    scores = torch.tensor([[-1025.0, 0], [0, 1024]], dtype=torch.float16)
    weight, compiled = torch.full((2,), 1.5, dtype=torch.float16), Compiled(mean_loss, device)
    assert compiled(*on(device, (scores, torch.arange(2), weight))) == 0.5
    assert compiled.kernels and not compiled.fallbacks


def test_a_half_log_softmax_rounds_once(device):
    scores = torch.tensor([[0.0, -8], [-4, 0]], dtype=torch.float16)  # eager's CPU kernel gives a 0
    compiled = Compiled(lambda x: x.log_softmax(1), device)
    exact = scores.double().log_softmax(1)
    torch.testing.assert_close(compiled(on(device, scores)).cpu(), exact.half(), rtol=1e-3, atol=0)
    assert compiled.kernels and not compiled.fallbacks


def test_the_float64_gradient_of_hardsigmoid_has_eagers_sixth(device):
    def fn(gradient, x):
        return torch.ops.aten.hardsigmoid_backward(gradient * 2, x)

    x, left = normal(67, dtype=torch.float64), ["aten.hardsigmoid_backward.default"]
    check_exactly(fn, x, x / 2, device=device, left_to_aten=left)


def test_variance_survives_an_offset(device):
    check(lambda x: torch.var_mean(x, 1), normal(4, 300) + 40000, device=device)


@pytest.mark.parametrize("length", [768, 65_536])
def test_a_norm_of_few_distinct_values_far_from_zero(device, length):
    x = (2 * normal(16, length)).round() + (900 + normal(16, 1))
    check(lambda x: F.layer_norm(x, x.shape[1:]), x, device=device)


def test_a_mean_that_no_deviation_can_show(device):
    signs = (normal(1022).argsort() % 2) * 2.0 - 1
    x = torch.cat([signs, torch.tensor([2.0**-16, 0])])
    check(lambda x: torch.var_mean(x), x, device=device)


def test_nan_wins_every_choice(device):
    def fn(a, b):
        return a.maximum(b), a.minimum(b), a.clamp(b, b + 1), a.clamp(-1, 1), a.relu(), a.fmax(b)

    check_exactly(fn, *pairs(SPECIAL), device=device)


def test_nan_is_the_extreme_and_the_first_index_wins(device):
    x = normal(6, 67).round()
    x[0, 66] = x[1, 0] = x[2, 17] = x[2, 40] = math.nan
    x[3], x[4] = -math.inf, math.inf

    def fn(x):
        return x.argmax(1), x.argmin(1), *x.max(0), x.amin(1), x.argmax(), *x.cummax(1)

    check_exactly(fn, x, device=device)


def test_bytes_widen_without_a_sign(device):
    def fn(u):
        return u.sum(), u.float(), u.int() - 1, u > 127, u.amax(), u.argmin(), u >> 1, -u, u.abs()

    check_exactly(fn, torch.tensor([200, 100, 3, 255], dtype=torch.uint8), device=device)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_at_the_limits(device, dtype):
    limits = torch.iinfo(dtype)
    a, b = pairs(torch.tensor([limits.min + 1, limits.max, -7, -2, -1, 1, 2, 7]).to(dtype))

    def fn(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a * b, a**3

    check_exactly(fn, a, b, device=device)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_shifts_by_any_distance(device, dtype):
    a, b = pairs(torch.tensor([-100, -1, 0, 1, 7, 8, 31, 32, 62, 64, 100]).to(dtype))
    check_exactly(lambda a, b: (a << b, a >> b), a, b, device=device)


@pytest.mark.parametrize("fn", [lambda a, b: a // b, lambda a, b: a % b, lambda a, b: a.fmod(0)])
def test_integer_division_by_zero_raises_on_the_cpu(device, fn):
    if device != "cpu":
        pytest.skip("eager's result is unspecified on a GPU")
    compiled = check_exactly(
        fn, torch.arange(5), torch.arange(5), device=device, raises=RuntimeError
    )
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.arange(5), torch.arange(5))


def test_floor_division_of_floats_is_exact(device):
    values = torch.tensor([1, 0.1, -0.1, 0, -3, 7.5, math.inf, math.nan], dtype=torch.float64)
    check_exactly(lambda a, b: (a // b, a % b, a.fmod(b)), *pairs(values), device=device)


def test_expm1_and_log1p_near_zero(device):
    x = torch.tensor([1e-9, -1e-9, 1e-20])
    check_exactly(lambda x: (x.expm1(), x.log1p()), x, device=device)


def assert_no_instruction(compiled, pattern):
    """One that ptxas miscompiles, which only a real GPU would show in the result."""
    listings = [s.text for kernel in compiled.kernels for s in kernel.stages if s.name == "asm"]
    assert listings and not re.search(pattern, "".join(listings))


def test_neighbouring_16_bit_integers_are_not_computed_as_pairs(device):
    def fn(x):
        return x / (x.abs() + 1), x.clamp(-3, 4)

    x = normal(1029, 917, 2, dtype=torch.int16)[..., 0]
    compiled = check_exactly(fn, x, device=device, keeps_stages=True)
    assert_no_instruction(compiled, r"\.[su]16x2")


@pytest.mark.parametrize("extreme", [torch.maximum, torch.minimum])
def test_pairs_of_16_bit_integers_keep_their_relu(device, extreme):
    x = normal(2, 257, 1024, dtype=torch.int16)
    check_exactly(lambda a, b: extreme(a, b).relu(), *x, device=device)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_the_extremes_of_negated_integers(device, dtype):
    def fn(x):
        return (-x).amin(1), (x * -1).amax(1), (0 - x[:, 0]).maximum(-x[:, 1]).maximum(-x[:, 2])

    x = normal(300, 3, dtype=dtype)
    x[0, 1] = torch.iinfo(dtype).min
    compiled = check_exactly(fn, x, device=device, keeps_stages=True)
    assert_no_instruction(compiled, r"neg\.s(16|32)")


def test_arithmetic_on_bools(device):
    def fn(a, b):
        return a + b, a * b, ~a, a ^ b, a > b, a.maximum(b), a.sum(), a.cumsum(0), a / b, a.all()

    check_exactly(fn, *pairs(torch.tensor([False, True])), device=device)


@pytest.mark.parametrize("source", [torch.float64, torch.bfloat16, torch.int64, torch.bool])
def test_casts(device, source):
    targets = [*INTEGERS, torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    x = (normal(67, dtype=torch.float64).abs() * 10).clamp(max=127).to(source)
    check_exactly(lambda x: [x.to(dtype, copy=True) for dtype in targets], x, device=device)


def test_a_written_cast_down_rounds(device):
    def fn(x):
        return x - x.half().float(), x - x.bfloat16().float(), x.double().float(), x.int().float()

    check_exactly(fn, normal(67) * 300, device=device)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_casts(device, dtype):
    def fn(x, narrow):
        down = x.to(dtype), x.bfloat16().to(dtype), x.double().to(dtype), x.to(dtype).float()
        return *down, narrow.float(), narrow.half(), narrow.t().contiguous()

    x = torch.cat([normal(200) * 100, normal(200) / 300, SPECIAL, torch.tensor([464, 465, 61440])])
    every = torch.arange(256, dtype=torch.uint8).view(dtype).view(16, 16)
    check_exactly(fn, x, every, device=device)


def test_dropout_draws_from_torchs_generator(device):
    compiled = Compiled(lambda x: torch.dropout(x, 0.25, True), device)
    (x,), draws = on(device, (torch.ones(4096),)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(compiled(x))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert torch.equal(draws[0].unique().cpu(), torch.tensor([0, 1 / 0.75]))
    assert 0.22 < (draws[0] == 0).float().mean() < 0.28


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8])
def test_narrow_integers_divide_exactly(device, dtype):
    def fn(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = torch.tensor([low + 1, low // 3, -7, -2, -1, 1, 2, 3, 7, high // 3, high - 1, high])
    values = values.to(dtype)
    check(fn, values[:, None], values[values != 0], device=device, kernels=1)


def test_a_dot_product_of_int8_wraps(device):
    if device == "cuda":
        pytest.skip("eager has no such product on CUDA")
    x = torch.arange(-60, 60, dtype=torch.int8)
    check(lambda a, b: (torch.dot(a, b), torch.inner(a, a)), x, x.flip(0) + 3, device=device)
