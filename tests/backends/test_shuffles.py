"""Strided, repeated and interleaved elements are loaded as vectors on the CPU."""

import pytest
import torch
from guard_pages import guarded_bytes
from harness import check, numbers

from mlirfuse.backends.cpu.shuffles import patterns_of
from mlirfuse.sizes import axis, expr, symbol


def swapped(x):
    return torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1)


GRAPHS = {
    "every other": lambda x: x[:, 1::2] - x[:, ::2],
    "every third, backwards": lambda x: x[:, 2::3].flip(1) + 1,
    "swapped pairs": lambda x: swapped(x) * x,
    "joined pairs": lambda x: torch.cat([x[:, :38], swapped(x)[:, :-1], x[:, :1]], 1),
    "colours": lambda x: x.view(-1, 3) * x[0, :3] + x.view(-1, 3)[:, :1],
    "planes to pixels": lambda x: x[:3].t().contiguous(),
    "a sum of pairs": lambda x: (x.view(4, -1, 2).flip(2) * x.view(4, -1, 2)[..., :1]).sum((1, 2)),
}


@pytest.mark.sliced(most=7)
@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_values_up_to_the_last_element(name, dtype):
    x = guarded_bytes(4 * 384 * dtype.itemsize, alignment=1).view(dtype).view(4, 384)
    compiled = check(GRAPHS[name], x.copy_(numbers(4, 384)), kernels=1)
    assert compiled.kernels[0].extents[-1] > 4


def test_dynamic_rows_with_a_tail():
    compiled = check(GRAPHS["swapped pairs"], numbers(3, 70), dynamic=True)
    check(GRAPHS["swapped pairs"], numbers(5, 134), compiled=compiled)


def test_only_known_patterns_are_shuffled():
    index, size = axis(0, expr(1024)), symbol(0).expr
    assert len(patterns_of(index.expr % 3, index, 16)) == 3
    assert [len(p) for p in patterns_of(index.expr // 2 + index.expr % 2 * size, index, 16)] == [2]
    assert patterns_of(index.expr * size, index, 16) is None
    assert patterns_of(index.expr % size, index, 16) is None
    assert patterns_of(index.expr * 100, index, 16) is None
