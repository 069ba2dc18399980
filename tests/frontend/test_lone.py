"""ATen's faster kernel gets an operator with which nothing fuses."""

import pytest
import torch
from harness import Compiled, check


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="eager is faster through MKL")
def test_a_function_is_ours_only_if_it_fuses():
    def fn(x, y):
        return x.t().tan(), y.tan() + 1, (y * 0.5).erfc(), y[0].erfinv()

    x, y = torch.rand(2, 128, 128)
    compiled = check(fn, x, y, left_to_aten=["aten.tan.default"])
    assert len(compiled.fallbacks) == 1


def test_a_complex_product_is_ours_only_if_it_fuses():
    def fn(a, b):
        return a * b, (a * a).real + 1

    a, b = torch.randn(2, 128, 128, dtype=torch.complex64)
    compiled = Compiled(fn)
    torch.testing.assert_close(compiled(a, b), fn(a, b))
    assert compiled.kernels and compiled.fallbacks == ["aten.mul.Tensor"]
