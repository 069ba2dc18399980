"""The functions of `torch.special` that compile, against float64 and at eager's special values."""

import math

import pytest
import torch
from harness import Compiled

NAMES = ["gammaln", "digamma", "erfinv", "ndtri", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e"]
# The worst errors that docs/math.md gives, rounded up.
MOST_ULP = {"erfinv": 5, "ndtri": 5, "i0": 2, "i1": 2}


def samples(count):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (count,), generator=generator).int().view(torch.float32)
    unit = torch.rand(count, generator=generator)
    near = 2.0 ** -(24 * unit)
    ends = torch.tensor([0, 0.5, 1e-45, 1e-38, 88.0, 90.0, 3.4e38, math.inf, math.nan])
    sizes = torch.cat([unit, 12 * unit, 100 * unit, 1 - near, 1 + near, 2 + near, ends])
    sizes = torch.cat([sizes, torch.arange(12.0)])
    return torch.cat([bits, sizes, -sizes])


def worst_ulp(name, x):
    function = getattr(torch.special, name)
    compiled = Compiled(lambda x: function(x) * 1)  # alone, it might be left to ATen
    got, eager, exact = compiled(x), function(x), function(x.double())
    assert compiled.kernels and not compiled.fallbacks
    # Eager's f32 overflows on the way to some results that are finite.
    is_special = ~eager.isfinite() & ~(got.isfinite() & exact.float().isfinite())
    torch.testing.assert_close(got[is_special], eager[is_special], equal_nan=True)
    ulp = (2.0 ** (exact.abs().log2().floor() - 23)).clamp(min=2.0**-149)
    return ((got - exact).abs() / ulp)[~is_special].max().item()


@pytest.mark.parametrize("name", NAMES)
def test_accuracy(name):
    assert worst_ulp(name, samples(1 << 12)) <= MOST_ULP.get(name, 1)


def test_other_types_are_promoted_and_float64_stays_with_aten():
    def fn(*tensors):
        return [x.lgamma() for x in tensors]

    tensors = [torch.arange(-3, 40).to(t) for t in (torch.int64, torch.bfloat16, torch.float64)]
    compiled = Compiled(fn)
    torch.testing.assert_close(compiled(*tensors), fn(*tensors))
    assert compiled.kernels and compiled.fallbacks == ["aten.lgamma.default"]
