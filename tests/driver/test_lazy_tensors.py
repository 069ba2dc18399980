"""Tensors whose memory is not their value: negative, conjugate, zero, batched and dual ones."""

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, numbers
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

LAZY = {"negative": torch._neg_view, "zero": lambda x: torch._efficientzerotensor(x.shape)}
every_kind = pytest.mark.parametrize("kind", LAZY)

library = torch.library.Library("lazy_test", "DEF")
library.define("lazy(Tensor x, str kind) -> (Tensor, Tensor)")
library.impl("lazy", lambda x, kind: (x + 1, LAZY[kind](x + 2)), "CPU")
torch.library.register_fake("lazy_test::lazy", lambda x, _: (x + 1, x + 2))


def polynomial(x):
    return x * x * 2 + 1


@every_kind
@pytest.mark.parametrize("first", [True, False])
def test_a_lazy_input(kind, first):
    def fn(x, weight):
        return (x + 1) * weight + x.t().sum(1)

    def effect(f, x):
        weight = numbers(6).requires_grad_()
        result = f(x, weight)
        return result, torch.autograd.grad(result.sum(), weight)

    compiled, inputs = Compiled(fn), [numbers(4, 6), LAZY[kind](numbers(4, 6))]
    for x in reversed(inputs) if first else inputs:
        assert_close(effect(compiled, x), effect(fn, x))


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag])
def test_a_lazy_input_is_updated_and_viewed(view):
    def fn(x):
        x[1:].add_(1)
        return x * 2, x[1:]

    def effect(f):
        z = torch.complex(numbers(8), numbers(8) + 1)
        return f(view(z)), z

    assert_close(effect(Compiled(fn)), effect(fn))


def test_lazy_views_inside_a_graph():
    def fn(x, y):
        z = torch.complex(x, y).conj()
        return z.imag * y + z.real + x.sgn() * y + torch._efficientzerotensor(x.shape) * x

    def effect(f):
        x, y = numbers(8).requires_grad_(), (numbers(8) + 1).requires_grad_()
        result = f(x, y)
        return result, torch.autograd.grad(result.sum(), (x, y))

    assert_close(effect(Compiled(fn)), effect(fn))


@every_kind
def test_a_custom_operator_returns_a_lazy_tensor(kind):
    def fn(x):
        plain, lazy = torch.ops.lazy_test.lazy(x, kind)
        return plain + lazy

    compiled = Compiled(fn)
    for _ in range(2):
        assert_close(compiled(numbers(8)), fn(numbers(8)))
    assert compiled.kernels


@every_kind
def test_a_lazy_gradient(kind):
    compiled, x = Compiled(polynomial), numbers(8).requires_grad_()
    for gradient in (LAZY[kind](numbers(8)), numbers(8)):
        got, expected = (torch.autograd.grad(f(x), x, gradient) for f in (compiled, polynomial))
        assert_close(got, expected)
    assert len(compiled.kernels) == 2


def test_a_conjugate_gradient():
    def fn(x):
        return torch.view_as_complex(x * 2)

    x, gradient = numbers(8, 2).requires_grad_(), torch.randn(8, dtype=torch.complex64).conj()
    assert_close(*(torch.autograd.grad(f(x), x, gradient) for f in (Compiled(fn), fn)))


def block(x):
    y = F.layer_norm(x, x.shape[-1:]).softmax(0).t()[1:].double()
    return F.gelu(y).flatten().cumsum(0) + x.var() + x.amax(1).sum()


def test_batched_gradients():
    x = numbers(3, 4)
    got, expected = (jacobian(f, x, vectorize=True) for f in (Compiled(block), block))
    assert_close(got, expected)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("first", [True, False])
def test_forward_mode_keeps_its_tangents(requires_grad, first):
    compiled, x = Compiled(polynomial), numbers(8).requires_grad_(requires_grad)
    if not first:
        compiled(x)
    with forward_ad.dual_level():
        y = compiled(forward_ad.make_dual(x, torch.ones(8)))
        assert_close(forward_ad.unpack_dual(y).tangent, 4 * x)
    assert_close(compiled(x), polynomial(x))
    assert compiled.kernels


def test_forward_mode_across_a_graph_break():
    def fn(x):
        with forward_ad.dual_level():
            y = polynomial(forward_ad.make_dual(x, torch.ones(8)))
            torch._dynamo.graph_break()
            return forward_ad.unpack_dual(y * 2).tangent

    assert_close(Compiled(fn, fullgraph=False)(numbers(8)), fn(numbers(8)))


def test_a_gradient_keeps_its_tangent():
    x = numbers(8).requires_grad_()
    y = Compiled(polynomial)(x)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(y, x, forward_ad.make_dual(numbers(8), torch.ones(8)))
        assert_close(forward_ad.unpack_dual(gradient).tangent, 4 * x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacfwd, torch.func.jacrev])
def test_a_transform_of_a_compiled_function(transform):
    compiled, x = Compiled(polynomial, fullgraph=False), numbers(3, 4)
    compiled(x)
    assert_close(transform(compiled)(x), transform(polynomial)(x))
