"""Graphs whose kernels, or whose indices, would grow faster than they do."""

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, numbers


def butterfly(x, step):
    x = x.view(-1, 2, 1 << step % 5)
    return torch.stack([x[:, 0] + x[:, 1], x[:, 0] - x[:, 1]], 1).view(-1).clamp(-9, 9)


def stencil(x, _):
    return (x.roll(1) - x.roll(-1) + x.flip(0)).clamp(-9, 9)


def reshape(x, _):
    return x.t().reshape(x.shape) + 1


def only_views(x, _):
    return x.t().reshape(x.shape)


def shuffle(x, step):
    return F.channel_shuffle(x, (2, 3, 5)[step % 3]) + 1


def doubled_deviation(x, step):
    x = x if step else x - x.amax(-1, keepdim=True)
    return (x + x).sum(-1) if step == 23 else x + x


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(
    ("step", "shape", "dynamic"),
    [
        (butterfly, [64], False),
        (stencil, [40], False),
        (reshape, [30, 77], False),
        (only_views, [30, 77], True),
        (shuffle, [2, 30, 3], False),
        (doubled_deviation, [3, 8], False),
    ],
)
def test_the_code_is_linear_in_the_graph(step, shape, dynamic):
    steps = 24

    def fn(x):
        for number in range(steps):
            x = step(x, number)
        return x

    x, compiled = numbers(*shape), Compiled(fn, dynamic=dynamic, keeps_stages=True)
    assert torch.equal(compiled(x), fn(x))
    assert not compiled.fallbacks
    (region,) = compiled.graphs[0].regions
    fused = next(stage.text for stage in region.stages if stage.name == "group")
    assert len(fused) < steps * 8000
