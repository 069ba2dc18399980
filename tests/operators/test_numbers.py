"""Python numbers and tensors with no dimensions, beside tensors of every width."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, on
from operators.exactly import check_exactly, check_outcome, normal

from mlirfuse.frontend.importer.rules.base import Site

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sliced]

HALVES = [torch.bfloat16, torch.float16]
INEXACT = 0.3003  # neither half type holds it


@pytest.mark.parametrize("dtype", HALVES)
def test_a_number_beside_a_half_is_rounded_where_eager_rounds_it(device, dtype):
    def fn(x, y):
        s = INEXACT
        sums = x + s, x - s, s - x, torch.add(x, y, alpha=s), torch.lerp(x, y, s)
        products = x * s, torch.mul(s, x), x / s, torch.div(s, x), x * 1e5, F.leaky_relu(x, s)
        return *sums, *products, x == s, x > s, x < s, x.clamp(max=s), x % s, x.fmod(s)

    x = normal(512, dtype=dtype)
    x[:4] = INEXACT
    check_exactly(fn, x, normal(512, dtype=dtype, seed=1), device=device)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_wider_tensor_with_no_dimensions_beside_a_half(device, dtype):
    def fn(x, s):
        return x * s, s * x, x / s, s / x, x + s, s - x, torch.lerp(x, -x, s)

    check_exactly(fn, normal(512, dtype=dtype), torch.tensor(INEXACT), device=device)


@pytest.mark.parametrize("dtype", HALVES)
def test_whole_quotients_of_halves(device, dtype):
    def fn(x, y):
        by_tensor = x // y, x.div(y, rounding_mode="trunc"), x % y
        return *by_tensor, x // INEXACT, x.div(INEXACT, rounding_mode="trunc")

    check_exactly(
        fn, normal(512, dtype=dtype) * 16, normal(512, dtype=dtype, seed=1), device=device
    )


def test_a_double_keeps_its_digits(device):
    def fn(x):
        return 0.1 - x, x * 0.1, x + 1e300, x.clamp(min=0.1), x.masked_fill(x > 0, 1e-300)

    check_exactly(fn, normal(37, dtype=torch.float64), device=device)


def test_numbers_beyond_a_float(device):
    def fn(x):
        return x * 1e40, x + float("-inf"), x * float("nan"), x * 1e-42, x + (2**62 + 1), x < 1e40

    check_exactly(fn, normal(37), device=device)


def test_an_int64_keeps_its_digits(device):
    big = 2**60 + 1

    def fn(x):
        return x + big, x == big, x // 3, x % 1000003, x.clamp(max=big), x & big, big - x, x * 0.5

    check_exactly(fn, torch.tensor([big, big - 1, big + 1, -big, 7, -(2**63)]), device=device)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_an_integer_beyond_a_narrow_type(device, dtype):
    def fn(x):
        return x + 300, x * -3, x == -1, x < 300, x > 2**32 + 5, x + 0.5, x / 300, x // 259

    check_exactly(fn, torch.arange(-128, 128).to(dtype), device=device)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: torch.full_like(x, 300, dtype=torch.int8),
        lambda x: x.to(torch.int8).clamp(-1, 300),
        lambda x: F.pad(x.half(), (1, 1), value=1e9),
        lambda x: torch.add(x.to(torch.int8), x.to(torch.int8), alpha=300),
    ],
)
def test_a_number_that_does_not_fit_is_refused_if_eager_refuses_it(device, fn):
    compiled = Compiled(fn, device)
    if check_outcome(fn, compiled, on(device, normal(9))):
        assert compiled.fallbacks, "the conversion is ATen's to decide"


BEYOND_INT64 = {
    "bitwise": lambda x, n: (x ^ n, x & n, x | n),
    "arithmetic": lambda x, n: (x + n, n - x, x * n),
    "floats": lambda x, n: (x.float() + n, x.double() * n, x.float() / n),
    "comparisons": lambda x, n: (x < n, x == n, x.double() >= n),
    "fill": lambda x, n: torch.full_like(x, n),
    "fill_floats": lambda x, n: x.float().masked_fill(x > 0, n),
    "update": lambda x, n: x.clone().mul_(2).add_(n * n % 7).bitwise_xor_(n + 1),
}


@pytest.mark.parametrize("name", BEYOND_INT64)
def test_an_int_argument_that_outgrows_int64(device, name):
    fn, x = BEYOND_INT64[name], torch.arange(-2, 3)
    compiled = check_exactly(fn, x, 3, device=device, dynamic=True)
    for n in (2**63 - 1, 2**63, 0xBF58476D1CE4E5B9, 2**64, -(2**63), -(2**63) - 1, 5):
        check_outcome(fn, compiled, on(device, x), n)
    assert len(compiled.graphs) == 1


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_float_argument_that_changes(device, dtype):
    def fn(x, s):
        return x * s, x + s, x / s, x.clamp(max=s), x > s, torch.full_like(x, s), s - x

    x, compiled = normal(64, dtype=dtype), None
    for s in (0.1, 1.7, -2.3, 1e-3):
        compiled = check_exactly(fn, x, s, device=device, dynamic=None, compiled=compiled)


def test_an_int_argument_that_changes(device):
    def fn(x, n):
        whole = x * n, x // n, x % n, x == n, x.add(x, alpha=n), x.masked_fill(x > 0, n)
        return *whole, x / n, x + n // 2, x.float() * (1 / n), x.view(4, 5).triu(n)

    x, compiled = torch.arange(-10, 10), None
    for n in (3, 2, -7, 2**40 + 1):
        compiled = check_exactly(fn, x, n, device=device, dynamic=True, compiled=compiled)


def test_sizes_as_numbers(device):
    def fn(x):
        n = x.shape[0]
        return x * n, x + n % 3, x * n**2, x * max(n, 6), x * n**-0.5, x + (n > 6), x - (4 - n)

    compiled = None
    for n in (5, 8, 11):
        compiled = check_exactly(fn, normal(n), device=device, dynamic=True, compiled=compiled)


def test_the_sign_of_zero_survives(device):
    def fn(x):
        zeros = (
            x * 0.0,
            x * -0.0,
            x + 0.0,
            x - 0.0,
            0.0 - x,
            -x,
            torch.full_like(x, -0.0),
            x.trunc(),
        )
        return [1 / zero for zero in zeros]

    check_exactly(fn, torch.tensor([0.0, -0.0, 0.5, -0.5]), device=device)


def test_constants_fold_as_eager_computes_them(device):
    def fn(x):
        big, byte = torch.full_like(x, 2**60 + 1), torch.full_like(x, 200, dtype=torch.uint8)
        tenth, true = torch.full_like(x, 0.1, dtype=torch.bfloat16), torch.ones_like(x).bool()
        whole = big + 1, big // 3, byte + byte, byte.long(), true + true, true.sum(), byte.sum()
        return *whole, byte.float(), (tenth * 3).float(), 1 / (tenth - tenth), tenth.sum()

    check_exactly(fn, torch.arange(5), device=device)


def test_quotients_round_as_eager_does_on_cuda(device, monkeypatch):
    """The emulator's tensors are on the CPU, so these are the figures of an H100."""
    monkeypatch.setattr(Site, "on_cpu", False)
    x, y = normal(512, dtype=torch.bfloat16) * 16, normal(512, dtype=torch.bfloat16, seed=1)
    floors = Compiled(lambda x, y: x // y, device)(*on(device, (x, y))).cpu()
    differs = floors != x // y
    assert (differs.sum(), floors[differs][0]) == (10, -378)
    assert Compiled(lambda x: x / 1.7, device)(on(device, normal(64)))[0] == -4.077197551727295
