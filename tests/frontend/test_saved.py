"""The backward pass sees the values and the random numbers that the forward pass saw."""

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, numbers
from torch._functorch import config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.sliced


def directly(x, scale):
    y = x * scale.clone()
    scale.mul_(0.5)
    return y


def through_views(x, scale):
    y = x * (scale.t() + 1).t() * (scale.view(torch.int32) >> 30)
    scale[1:].add_(x.detach()[1:])
    return y


def before_and_after(x, scale):
    y = x * (scale + 1)
    scale.add_(1)
    return y * x * scale.clone()


def by_as_strided(x, scale):
    y = x * scale[1].as_strided((6,), (2,)).clone()
    scale.mul_(2)
    return y


def recorded_by_autograd(x, scale):
    y = (x + 1) * (x + scale)
    x.mul_(2)
    return y


def after_a_checkpoint(x, scale):
    y = checkpoint(lambda x, s: (x * s).square(), x, scale.clone(), use_reentrant=False)
    scale.mul_(0.5)
    return y


def after_a_graph_break(x, scale):
    y = x * scale.detach().clone()
    torch._dynamo.graph_break()
    scale.mul_(0.5)
    return y


class DelayedScaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        scaled = gradient * ctx.scale
        ctx.scale.add_(1)
        return scaled, None


def in_the_backward_pass(x, scale):
    return DelayedScaling.apply(x * (scale + 1), scale)


@pytest.mark.sliced(most=5)
@pytest.mark.parametrize(
    ("fn", "budget", "step", "dynamic"),
    [
        (directly, 1.0, 1, False),
        (directly, 0.0, 2, True),
        (through_views, 1.0, 2, False),
        (through_views, 0.0, 1, False),
        (before_and_after, 1.0, 1, True),
        (by_as_strided, 0.0, 1, False),
        (recorded_by_autograd, 1.0, 1, False),
        (recorded_by_autograd, 0.0, 1, False),
        (after_a_checkpoint, 1.0, 1, False),
        (after_a_graph_break, 1.0, 1, False),
        (in_the_backward_pass, 1.0, 1, False),
        (in_the_backward_pass, 0.0, 2, True),
    ],
)
def test_gradients_use_an_input_as_it_was_read(fn, budget, step, dynamic):
    def effect(f):
        x, scale = numbers(4, 6).requires_grad_(), numbers(9, 6)[1::step][:4]
        results = f(x * 1, scale) + f(x * 2, scale)  # the second call updates it again
        results.sum().backward()
        return results, x.grad, scale

    compiled = Compiled(fn, dynamic=dynamic, fullgraph=fn is not after_a_graph_break)
    with config.patch(activation_memory_budget=budget):
        assert_close(effect(compiled), effect(fn))
    assert compiled.kernels


@torch.library.custom_op("saved_test::noise", mutates_args=())
def untagged_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


untagged_noise.register_fake(torch.empty_like)


def noisy(x, weight):
    """Linear in `x`, so at ones its gradient is its result."""
    x, ones = x @ weight, torch.ones_like(x)
    factors = [
        torch.rand(x.shape),
        torch.randn(x.shape),
        torch.randn_like(x),
        torch.randint_like(x, 9),
        torch.bernoulli(ones / 2),
        torch.poisson(ones),
        torch.empty_like(x).exponential_(),
        torch.empty_like(x).uniform_(),
        torch.randperm(x.shape[1]),
        untagged_noise(ones),
    ]
    return sum(x * f for f in factors) + F.dropout(x, 0.5) - F.rrelu(-x, training=True)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(("budget", "eager_random"), [(0.0, False), (0.0, True), (0.05, False)])
def test_random_numbers_are_kept_under_a_memory_budget(budget, eager_random):
    x = torch.ones(16, 16, requires_grad=True)
    with config.patch(activation_memory_budget=budget):
        y = Compiled(noisy, eager_random=eager_random)(x, torch.eye(16))
        y.sum().backward()
    assert_close(x.grad, y.detach())


@pytest.mark.parametrize("eager_random", [False, True])
def test_checkpointed_dropout_beside_an_update_under_a_memory_budget(eager_random):
    def fn(x, scale):
        y = checkpoint(F.dropout, x * scale.clone(), use_reentrant=False)
        scale.mul_(2)
        return F.dropout(checkpoint(F.dropout, y, use_reentrant=False))

    x = torch.ones(256, requires_grad=True)
    with config.patch(activation_memory_budget=0.0):
        y = Compiled(fn, eager_random=eager_random)(x, torch.ones(256))
        y.sum().backward()
    assert_close(x.grad, y.detach())


def test_equal_calls_of_a_random_operator_draw_apart():
    def fn(x):
        ones = torch.ones_like(x)
        draws = [torch.randn_like, torch._sample_dirichlet, lambda t: t.clone().exponential_()]
        return [x * (draw(ones) - draw(ones)) for draw in draws]

    for difference in Compiled(fn)(torch.ones(16, requires_grad=True)):
        assert difference.any()


@pytest.mark.parametrize("shown", [lambda y: y, lambda y: y.view(-1)], ids=["itself", "a view"])
def test_a_result_that_eager_would_not_save_may_be_overwritten(shown):
    def fn(x, weights):
        product = x @ weights
        return shown(product), product.exp().sum()

    def gradient(version):
        x = (torch.arange(64.0).view(8, 8) / 640).requires_grad_()
        result, total = version(x, torch.ones(8, 8))
        return torch.autograd.grad(result.mul_(2).sum() + total, x)

    compiled = Compiled(fn)
    torch.testing.assert_close(gradient(compiled), gradient(fn))
    assert compiled.kernels
