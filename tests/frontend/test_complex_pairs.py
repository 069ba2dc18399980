"""Complex arithmetic compiles as arithmetic on pairs of reals, with eager's answers."""

import itertools
import math

import pytest
import torch
from harness import DEVICES, Compiled, check, check_backward, strides_that_matter


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turned = pairs * torch.view_as_complex(turns).view(1, -1, 1, pairs.shape[-1])
    return torch.view_as_real(turned).flatten(-2).type_as(x)


def wide_rotary(x, turns):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(turns).unsqueeze(1)).flatten(-2)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_rotary_embedding_and_its_gradients(dynamic):
    compiled = check_backward(
        wide_rotary, torch.randn(2, 7, 3, 40), torch.randn(7, 20, 2), dynamic=dynamic
    )
    check_backward(wide_rotary, torch.randn(3, 5, 4, 64), torch.randn(5, 32, 2), compiled=compiled)


@pytest.mark.parametrize("device", DEVICES)
def test_a_rotary_embedding_of_halves(device):
    x, turns = torch.randn(2, 7, 3, 64).bfloat16(), torch.randn(7, 32, 2)
    check(rotary, x, turns, device=device, kernels=1)


def test_the_casts_around_it_share_its_kernel():
    x, turns = torch.randn(2, 7, 3, 64).bfloat16(), torch.randn(7, 32, 2)
    compiled = Compiled(rotary)
    assert torch.equal(compiled(x, turns), rotary(x, turns))
    assert (len(compiled.kernels), compiled.fallbacks) == (1, [])


@pytest.mark.parametrize("device", DEVICES)
def test_polar_form(device):
    def fn(size, angle):
        z = torch.polar(size, angle) * torch.complex(angle, size).conj()
        return z.abs(), z.angle(), z.sum(0).imag

    check(fn, torch.rand(5, 33) + 0.5, torch.rand(5, 33) + 0.5, device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_infinities_nan_and_signed_zeros_are_eagers(dtype):
    def fn(a, b):
        return a * b, a + b, a - b, a * b.real, b.imag + a, a * 2, a - 1j, -a, a * b.conj()

    values = [0.0, -0.0, 1.5, -2.0, 3.0, math.inf, -math.inf, math.nan]
    grid = torch.tensor(list(itertools.product(values, repeat=4)), dtype=dtype.to_real())
    a, b = (torch.view_as_complex(half.contiguous()) for half in grid.split(2, 1))
    compiled = Compiled(fn)
    for number, results in enumerate(zip(compiled(a, b), fn(a, b), strict=True)):
        got, wanted = map(torch.view_as_real, results)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg=str(number))
        assert torch.equal(got.signbit() | got.isnan(), wanted.signbit() | wanted.isnan()), number
    assert compiled.kernels and not compiled.fallbacks


def test_complex_arguments_and_results_keep_their_layouts_and_their_gradients():
    def fn(a, b):
        return torch.fft.ifft(a * b) * a

    def run(fn):
        torch.manual_seed(0)
        a = torch.randn(9, 6, dtype=torch.complex64, requires_grad=True)
        b = torch.randn(9, dtype=torch.complex64, requires_grad=True)
        result = fn(a.t(), b.conj()).mul_(2)
        return result, *torch.autograd.grad(result, (a, b), torch.ones_like(result).conj())

    compiled = Compiled(fn)
    for got, wanted in zip(run(compiled), run(fn), strict=True):
        torch.testing.assert_close(got, wanted)
        assert strides_that_matter(got) == strides_that_matter(wanted)
    assert compiled.kernels and not any("mul" in name for name in compiled.fallbacks)


def test_an_updated_argument_is_read_before_it_is_written():
    def fn(z):
        old = z * z
        z.mul_(1j)
        return old + z

    ours = torch.randn(40, dtype=torch.complex64)
    theirs, compiled = ours.clone(), Compiled(fn)
    torch.testing.assert_close((compiled(ours), ours), (fn(theirs), theirs))
    assert compiled.kernels
