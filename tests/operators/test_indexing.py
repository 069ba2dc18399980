"""Views, pads and concatenations at changing sizes, indices from tensors, and layouts."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, numbers, on
from operators.exactly import check_exactly, check_outcome, normal

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sliced]

SYMBOLIC = {
    "slices": lambda x, n: (x[n:] * 2, x[-n:] * 2, x[:, 1:-1:2] * 2, x[:, -7:] * 2, x[:, ::n] * 2),
    "selects": lambda x, n: (x[n] * 2, x[-n] * 2, x[:, -1] * 2, x[x.shape[0] // 2] * 2),
    "pads": lambda x, n: (F.pad(x, (n, 1, 0, n), value=7), F.pad(x, (-1, 2)), F.pad(x, (-n, n))),
    "cats": lambda x, n: (torch.cat([x[n:], -x, x[:n]]), torch.stack([x, -x], 1), x.roll(n, 1)),
    "windows": lambda x, n: (x.unfold(1, 2, n) * 2, x.diagonal(n - 1) * 2, x.repeat(n, 2)),
    "reshapes": lambda x, n: (x.t().flatten() * 2, x.flatten()[n:].flip(0), x.chunk(2, 1)[1] * 2),
    "scatters": lambda x, n: (
        x.slice_scatter(-x[n::2], 0, n, None, 2),
        x.select_scatter(x[0], 0, -n),
    ),
}


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes_and_offsets(device, name):
    compiled = None
    for rows, columns, n in [(7, 9, 2), (6, 5, 3), (13, 34, 4)]:
        x = normal(rows, columns)
        compiled = check_exactly(
            SYMBOLIC[name], x, n, device=device, dynamic=True, compiled=compiled
        )


def test_a_flip_of_a_reshape_that_needs_division(device):
    def fn(x, i):
        flipped = x.reshape(7, 2, 15).flip(2)
        return flipped.sum(2), flipped[..., i]

    x = numbers(7, 15, 2).permute(1, 2, 0)
    check_exactly(fn, x, torch.tensor([14, 0, 9]), device=device)


@pytest.mark.sliced(most=1)
def test_a_slice_that_becomes_empty(device):
    def fn(x, n):
        return x[n:].sum(0), torch.cat([x[n:], x]), x[n:] * 2, x[-n:] * 2

    compiled = Compiled(fn, device, dynamic=True)
    for n in (2, 5, 6, 9):
        arguments = on(device, (normal(6, 4).round(), n))
        torch.testing.assert_close(compiled(*arguments), fn(*arguments), rtol=0, atol=0)


READS = {
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "embedding": lambda x, i: F.embedding(i, x),
    "take": lambda x, i: x[:, 0].take(i),
    "nll_loss": lambda x, i: F.nll_loss(x.t()[:3], i, reduction="none"),
}


@pytest.mark.parametrize("name", READS)
def test_a_bad_index_raises_and_the_next_call_works(device, name):
    rows = 5
    fn, x, good = READS[name], normal(rows, 4), torch.tensor([0, rows - 1, 0])
    compiled = check_exactly(fn, x, good, device=device)
    if device == "cuda":
        return  # eager's assertion would end the CUDA context
    wraps = name in ("index", "take")
    for bad in (rows, -rows - 1 if wraps else -1, 2**32):
        indices = torch.tensor([0, bad, 0])
        check_exactly(
            fn, x, indices, device=device, raises=(IndexError, RuntimeError), compiled=compiled
        )
    check_exactly(fn, x, good - rows * wraps, device=device, compiled=compiled)


def test_indices_broadcast_together(device):
    def fn(x, i, j):
        return x[i, :, j], x[:, i, j], x[i.int()], x[..., j]

    i, j = torch.tensor([[0], [-1], [2]]), torch.tensor([1, -2])
    check_exactly(fn, normal(3, 4, 5), i, j, device=device)


@pytest.mark.sliced(most=1)
def test_results_are_laid_out_as_eagers(device):
    def fn(a, b):
        direct = a + b, b + a, a.copysign(b), a // b, a % b, a.div(b, rounding_mode="floor")
        chosen = a.fmax(b), a.heaviside(b), a.masked_fill(b > 0, 1), a.clamp(b), a.where(b > 0, b)
        return *direct, *chosen, a.lerp(b, 0.5), a.ldexp(b.sign())

    check_exactly(fn, normal(11, 7).round().t(), normal(7, 11, seed=1).round(), device=device)


def test_no_dimensions(device):
    def fn(s):
        return s.softmax(-1), s.log_softmax(0), s.mean(-1), s.argmin(0), s.cumsum(0), *s.max(0)

    check(fn, torch.tensor(-2.75), device=device)


def test_views_and_statistics_of_nothing(device):
    def fn(x):
        return x.view(4, 0) + 1, x.t().reshape(-1) * 2, x.sum(0), x.prod(0), x.mean(0), x.softmax(0)

    (x,) = on(device, (torch.zeros(0, 4),))
    torch.testing.assert_close(Compiled(fn, device)(x), fn(x), equal_nan=True)


def test_a_row_of_one_element_is_its_own_norm(device):
    def fn(x):
        return [torch.linalg.vector_norm(x, order, 1) for order in (2, 0.5, -3)]

    check_exactly(fn, normal(9, 1) * 1e30, device=device)


def test_take_with_no_dimensions(device):
    check_exactly(torch.take, normal(3, 4).t(), torch.tensor(-5), device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (3, 2, 1, 0)], ids=["channels_last", "reversed"])
def test_decomposed_results_are_laid_out_as_eagers(device, order):
    def fn(x):
        loss = F.binary_cross_entropy(
            x.sigmoid(), (x > 0).to(x.dtype).contiguous(), reduction="none"
        )
        can_shuffle = x.is_cpu or x.stride(1) == 1  # eager on CUDA takes a view
        moved = x.roll(1, 1), F.channel_shuffle(x if can_shuffle else x.contiguous(), 2)
        return loss, *moved, F.logsigmoid(x), 2**x, F.batch_norm(x, None, None, training=True)

    check(fn, normal(2, 4, 6, 8).permute(order), device=device)


def test_a_clamp_between_tensors_is_laid_out_as_eagers(device):
    low, high = normal(1, 4, 4).permute(2, 1, 0), normal(4, 4).t()[:, None]
    check_exactly(torch.clamp, normal(4, 8)[:, ::2], low, high, device=device)


def test_a_group_norm_with_gaps_is_refused_if_eager_refuses_it(device):
    def fn(x):
        return torch.native_group_norm(x, None, None, 2, 4, 3, 2, 1e-5)

    check_outcome(fn, Compiled(fn, device), on(device, normal(2, 4, 6))[..., ::2])


def test_integer_spacings_are_eagers(device):
    def fn(x):
        return x + torch.linspace(4.3, 50, 50, dtype=torch.int64, device=x.device)

    check_exactly(fn, torch.arange(50), device=device, left_to_aten=["aten.linspace.default"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_evenly_spaced_halves_have_eagers_rounded_step(device, dtype):
    def fn(x):
        made = {"dtype": dtype, "device": x.device}
        return x + torch.linspace(-4.3, 50, 50, **made), x + torch.logspace(0, 4.3, 50, 1.1, **made)

    left = ["aten.linspace.default", "aten.logspace.default"]
    check_exactly(fn, torch.zeros(50, dtype=dtype), device=device, left_to_aten=left)


def test_a_product_of_sizes_that_only_the_host_needs(device):
    def fn(x, mean, variance):
        return F.instance_norm(x, mean * 1, variance * 1, use_input_stats=False)

    check(fn, normal(3, 2, 5, 4), normal(2), normal(2).abs(), device=device, dynamic=True)
