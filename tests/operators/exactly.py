"""Holds a compiled function to eager's very bits."""

import re

import pytest
import torch
from harness import Compiled, on, strides_that_matter
from torch.utils._pytree import tree_leaves


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (3 * torch.randn(shape, generator=generator, dtype=torch.float64)).to(dtype)


def _difference(got, eager):
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        return f"{got.dtype}{list(got.shape)} is not {eager.dtype}{list(eager.shape)}"
    if got.numel() and strides_that_matter(got) != strides_that_matter(eager):
        return f"the strides {got.stride()} are not {eager.stride()}"
    if got.is_floating_point():
        got, eager = got.double(), eager.double()
    differs = (got != eager) & ((got == got) | (eager == eager))
    if differs.any():
        return f"{differs.sum()} differ: {got[differs][0].item()} is not {eager[differs][0].item()}"
    return None


def _assert_same(got, eager):
    pairs = zip(tree_leaves(got), tree_leaves(eager), strict=True)
    differences = {n: why for n, pair in enumerate(pairs) if (why := _difference(*pair))}
    assert not differences, differences


def check_outcome(fn, compiled, *arguments):
    """Eager's bits or eager's error, whichever this torch gives. True if it gave a result."""
    try:
        eager = fn(*arguments)
    except (RuntimeError, OverflowError) as error:
        with pytest.raises(type(error), match=re.escape(str(error).splitlines()[0])):
            compiled(*arguments)
        return False
    _assert_same(compiled(*arguments), eager)
    return True


def check_exactly(fn, *arguments, device, left_to_aten=(), raises=None, compiled=None, **options):
    """Equal dtypes, strides and values, from our kernels; or `raises`, from eager and from us."""
    compiled = compiled or Compiled(fn, device, **options)
    arguments = on(device, arguments)
    if raises:
        for version in (fn, compiled):
            with pytest.raises(raises):
                version(*arguments)
        return compiled
    _assert_same(compiled(*arguments), fn(*arguments))
    assert set(compiled.fallbacks) == set(left_to_aten), compiled.fallbacks
    assert compiled.kernels, "no kernel ran"
    return compiled
