"""The functions of `torch.special` that compile, against float64 and at eager's special values."""

import math

import pytest
import torch
from harness import DEVICES, Compiled, on

NAMES = ["gammaln", "digamma", "erfinv", "ndtri", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e"]
# The worst errors that docs/math.md gives, rounded up.
MOST_ULP = {"erfinv": 5, "ndtri": 5, "i0": 2, "i1": 2}
MOST_ULP_ON_A_GPU = {"digamma": 12}  # and 8 for the others


def samples(count):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (count,), generator=generator).int().view(torch.float32)
    unit = torch.rand(count, generator=generator)
    near = 2.0 ** -(24 * unit)
    ends = torch.tensor([0, 0.5, 1e-45, 1e-38, 88.0, 90.0, 3.4e38, math.inf, math.nan])
    sizes = torch.cat([unit, 12 * unit, 100 * unit, 1 - near, 1 + near, 2 + near, ends])
    sizes = torch.cat([sizes, torch.arange(12.0)])
    return torch.cat([bits, sizes, -sizes])


def errors_in_ulp(name, x, device="cpu"):
    """Ours and the CPU's eager ones, and the size of an ulp. Special values must be eager's."""
    function = getattr(torch.special, name)
    compiled = Compiled(lambda x: function(x) * 1, device)  # alone, it might be left to ATen
    got, eager, exact = compiled(on(device, x)).cpu(), function(x), function(x.double())
    assert compiled.kernels and not compiled.fallbacks
    # Eager's f32 overflows on the way to some results that are finite.
    is_special = ~eager.isfinite() & ~(got.isfinite() & exact.float().isfinite())
    torch.testing.assert_close(got[is_special], eager[is_special], equal_nan=True)
    ulp = (2.0 ** (exact.abs().log2().floor() - 23)).clamp(min=2.0**-149)
    errors = (((each - exact).abs() / ulp).where(~is_special, 0) for each in (got, eager))
    return *errors, ulp.where(~is_special, 1)


@pytest.mark.parametrize("name", NAMES)
def test_accuracy(name):
    assert errors_in_ulp(name, samples(1 << 12))[0].max() <= MOST_ULP.get(name, 1)


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_accuracy_on_a_gpu(name, device):
    ours, eagers, ulp = errors_in_ulp(name, x := samples(1 << 10), device)
    if name in ("gammaln", "digamma"):  # near these zeros the error is absolute
        cancels = (x < 0) | (name == "digamma")
        ours = ours.where(~cancels, ours * (ulp * 2.0**23).clamp(max=1))
    # An exponential multiplies the rounding of x**2, in eager too.
    allowed = 2 * eagers.nan_to_num(0, 0).max() if name in ("erfcx", "log_ndtr") else 0
    assert ours.max() <= max(allowed, MOST_ULP_ON_A_GPU.get(name, 8))


def test_other_types_are_promoted_and_float64_stays_with_aten():
    def fn(*tensors):
        return [x.lgamma() for x in tensors]

    tensors = [torch.arange(-3, 40).to(t) for t in (torch.int64, torch.bfloat16, torch.float64)]
    compiled = Compiled(fn)
    torch.testing.assert_close(compiled(*tensors), fn(*tensors))
    assert compiled.kernels and compiled.fallbacks == ["aten.lgamma.default"]
