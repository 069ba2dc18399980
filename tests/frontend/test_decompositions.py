"""Decompositions against the kernels that they replace: layouts, dtypes, NaN and empty tensors."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICES,
    Compiled,
    check,
    check_backward,
    numbers,
    on,
    strides_that_matter,
    with_gradients,
)
from operators.exactly import check_exactly
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mlirfuse.frontend.decompositions import decompositions

pytestmark = pytest.mark.sliced

aten = torch.ops.aten
REAL_DEVICES = [device for device in DEVICES if device != "emulator"]
every_device = pytest.mark.parametrize("device", DEVICES)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def reversed_layout(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def holding(value):
    def changed(x):
        return torch.where(torch.arange(x.numel(), device=x.device).view(x.shape) == 0, value, x)

    return changed


LAYOUTS = [channels_last, reversed_layout, lambda x: torch.stack([x, x], -1)[..., 0]]
TYPES = [lambda x: x.to(torch.complex64), torch.Tensor.long, torch.Tensor.bool]
SPECIALS = [holding(value) for value in (torch.nan, torch.inf, -torch.inf, 0.0)]
EVERYTHING = LAYOUTS + TYPES + SPECIALS

UNARY = [F.glu, F.hardsigmoid, F.leaky_relu, F.mish, F.softplus]
UNARY += [torch.nan_to_num, torch.sinc, torch.frac, torch.deg2rad, torch.special.entr]
BINARY = [torch.logaddexp, torch.logaddexp2, torch.xlogy, torch.special.xlog1py]
LOSSES = [F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss]
LOSSES += [F.binary_cross_entropy_with_logits]


def reduced_and_not(loss):
    return lambda x, y: loss(x, y.detach(), reduction="none") + loss(x, y.detach())


# Each is a function of two images, with the changes to make to its operators' operands.
AUDITED = {
    **{f.__name__: (lambda x, _, f=f: f(x), EVERYTHING) for f in UNARY},
    **{f.__name__: (f, EVERYTHING) for f in BINARY},
    **{f.__name__: (reduced_and_not(f), EVERYTHING) for f in LOSSES},
    "prelu": (lambda x, y: F.prelu(x, y[0, 0, 0, :4]), LAYOUTS + SPECIALS),
    "threshold": (lambda x, _: F.threshold(x, 0.5, 2), EVERYTHING),
    "heaviside": (lambda x, y: x + x.detach().heaviside(y.detach()), EVERYTHING),
    "cross": (lambda x, y: x[..., :3].cross(y[..., 3:], dim=-1), EVERYTHING),
    "renorm": (lambda x, _: x.renorm(2, 1, 1), LAYOUTS + SPECIALS),
    "slices": (lambda x, y: x[:, 1:, :, 1:].sum() + y.diagonal(0, 1, 2).diag_embed(), EVERYTHING),
    "moves": (lambda x, y: torch.stack([x.roll(1, 1), F.pad(y, [0] * 4, "reflect")]), EVERYTHING),
    "shuffles": (lambda x, _: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), EVERYTHING),
    "dropout": (lambda x, y: aten.native_dropout_backward(x, y > 0.5, 2.0), LAYOUTS + SPECIALS),
    # Their gradients at NaN depend on whether eager's vector loop or its tail gets the element.
    "steps": (lambda x, _: F.softshrink(F.hardshrink(F.hardswish(F.hardtanh(x)))), LAYOUTS + TYPES),
    "elu": (lambda x, _: F.elu(x - 0.5) + F.celu(x - 0.5), LAYOUTS + TYPES + SPECIALS[1:]),
    "logit": (lambda x, _: x.logit(0.1), LAYOUTS + TYPES),
    # Its gradient reads a buffer, which a special value in `x` alone would contradict.
    "log_sigmoid": (lambda x, _: F.logsigmoid(x), LAYOUTS + TYPES),
    "softmax": (lambda x, y: x.softmax(1) + y.log_softmax(2), LAYOUTS + TYPES + SPECIALS[:1]),
    "entropy": (lambda x, y: F.binary_cross_entropy(x, y, reduction="none"), LAYOUTS + TYPES),
    "batch_norm": (lambda x, _: F.batch_norm(x, None, None, training=True), LAYOUTS[:2] + TYPES),
    "layer_norm": (lambda x, _: F.layer_norm(x, x.shape[-1:]), LAYOUTS[:2] + TYPES),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        if operator in decompositions(eager_random=True) and not operator.is_view:
            self.seen.append((operator, arguments, keywords or {}))
        return operator(*arguments, **(keywords or {}))


def variants(arguments, changes):
    """Each change to every image, and each layout or special value in one image at a time."""
    images = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.numel() > 64]
    for change in changes:
        for chosen in [images, *([x] for x in images if change not in TYPES)]:

            def changed(x, chosen=chosen, change=change):
                return change(x.detach()) if any(x is other for other in chosen) else x.detach()

            yield tree_map_only(torch.Tensor, changed, arguments)


def outcome(operator, arguments, keywords):
    try:
        return operator(*arguments, **keywords)
    except (RuntimeError, TypeError):
        return None


@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize("name", AUDITED)
def test_a_decomposition_agrees_with_its_kernel_or_declines(name, device):
    (fn, changes), compared = AUDITED[name], 0
    torch.manual_seed(0)
    with Calls() as calls:
        result = fn(*torch.rand(2, 2, 4, 4, 6, device=device, requires_grad=True))
        result.backward(torch.rand_like(result))
    for operator, original, keywords in calls.seen:
        for arguments in variants(original, changes):
            got = outcome(decompositions(eager_random=True)[operator], arguments, keywords)
            if got is NotImplemented:
                continue
            eager = outcome(operator, arguments, keywords)
            assert (got is None) == (eager is None), operator
            if eager is not None:
                got, eager, compared = tree_leaves(got)[0], tree_leaves(eager)[0], compared + 1
                assert got.dtype == eager.dtype, operator
                assert torch.allclose(got, eager, 1e-4, 1e-5, equal_nan=True), operator
                assert strides_that_matter(got) == strides_that_matter(eager), operator
    assert compared


@every_device
def test_cat_with_an_empty_piece_is_contiguous(device):
    def fn(x, nothing):
        joined = torch.cat([x[:, :, :0], x * 2], 2), torch.cat([x, nothing, x], 1)
        return *joined, joined[0].view(-1) + 1

    x = channels_last(numbers(2, 3, 4, 5))
    compiled = Compiled(fn, device)
    arguments = on(device, (x, torch.zeros(0)))
    torch.testing.assert_close(compiled(*arguments), fn(*arguments), check_stride=True)
    assert compiled.kernels
    assert "aten.cat.default" not in compiled.fallbacks


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_complex_operands_stay_with_aten(device):
    def fn(a, b):
        return torch.logaddexp(a, b), torch.logaddexp(b.real, a), a.roll(1), (a / 0).nan_to_num()

    arguments, compiled = on(device, [*torch.randn(2, 4, dtype=torch.cfloat)]), Compiled(fn, device)
    torch.testing.assert_close(compiled(*arguments), fn(*arguments))
    assert "aten.logaddexp.default" in compiled.fallbacks


@every_device
def test_gradients_at_nan(device):
    def fn(x, y):
        return F.smooth_l1_loss(x, y, reduction="none") + F.softshrink(y) * x

    check_backward(fn, torch.tensor([torch.nan, 0.2, 3]), torch.tensor([0.1, 1, 1]), device=device)


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_the_mean_loss_of_nothing_has_a_gradient(device):
    def fn(x, y):
        return F.mse_loss(x, y) + F.huber_loss(x, y) + F.smooth_l1_loss(x, y)

    arguments = on(device, (torch.zeros(0, 3), torch.zeros(0, 3)))
    got, eager = with_gradients(Compiled(fn, device))(*arguments), with_gradients(fn)(*arguments)
    torch.testing.assert_close(got, eager, equal_nan=True)


@every_device
def test_margin_losses_skip_nan_and_labels_after_the_end(device):
    def fn(x, label, labels):
        single = F.multi_margin_loss(x, label, 2, weight=x[1].abs(), reduction="none")
        return single, F.multilabel_margin_loss(x, labels, reduction="none")

    x, labels = numbers(3, 4), torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 0], [0, 1, 2, -1]])
    x[0, 1] = torch.nan
    check(fn, x, torch.tensor([0, 3, 1]), labels, device=device)


@every_device
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo itself refuses it")
def test_view_copy_takes_any_strides(device):
    check_exactly(lambda x: torch.view_copy(x.t(), [-1]), numbers(3, 4), device=device)


@every_device
def test_a_transposed_operand_beside_one_of_lower_rank(device):
    def fn(x, row, single):
        x = x.permute(2, 1, 0)
        steps = x.heaviside(row), x[:, :1].heaviside(x[0])
        return *steps, x.copysign(single), x // single, row.ldexp(x.round().clamp(0, 1))

    check_exactly(fn, numbers(3, 4, 5), numbers(3), torch.tensor(-2.0), device=device)


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_the_gradient_of_a_channels_last_group_norm(device):
    def gradient(f):
        return torch.autograd.grad(f(x), x, x.detach().sin())

    def fn(x):
        return F.group_norm(x, 2)

    x = on(device, channels_last(numbers(2, 4, 3, 5))).requires_grad_()
    compiled = Compiled(fn, device)
    torch.testing.assert_close(gradient(compiled), gradient(fn), check_stride=True)
    assert not compiled.fallbacks


@every_device
def test_pixel_shuffles_of_a_channels_last_image(device):
    def fn(x):
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)

    check_exactly(fn, channels_last(numbers(2, 8, 4, 6)), device=device)


@pytest.mark.parametrize("device", REAL_DEVICES)
@pytest.mark.parametrize("name", ["_softmax_backward_data", "_log_softmax_backward_data"])
def test_the_gradient_of_a_half_softmax_does_not_widen(device, name):
    def fn(gradient, result):
        return getattr(torch, name)(gradient, result, 1, torch.float32)

    arguments = numbers(3, 4).half(), numbers(3, 4).softmax(1).half()
    if device == "cuda":
        check_exactly(fn, *arguments, device=device, raises=RuntimeError)
    else:
        got = (compiled := Compiled(fn, device))(*arguments)
        torch.testing.assert_close(got, fn(*arguments), rtol=2e-3, atol=2e-3)
        assert compiled.kernels


def test_the_gradient_of_dropout_promotes_integers():
    def fn(x):
        return torch.ops.aten.native_dropout_backward(x + 1, x > 1, 1.5)

    compiled, x = Compiled(fn), torch.arange(5)
    torch.testing.assert_close(compiled(x), fn(x))
    assert compiled.kernels


@pytest.mark.parametrize("sizes", [(3,), (300,), (2, 70_000)], ids=str)
def test_an_identity_matrix_of_any_size(sizes):
    check(lambda x: x + torch.eye(*sizes), numbers(sizes[-1]), kernels=1)
