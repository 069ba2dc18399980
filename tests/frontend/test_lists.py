"""The `_foreach_*` operators: eager's results, in place, from one kernel for any shapes."""

from unittest import mock

import pytest
import torch
from harness import DEVICES, Compiled, check, check_backward, device_named, numbers, on
from operators.exactly import check_exactly, normal
from peaks import measurable, peak_bytes
from torch._inductor import inductor_prims

from mlirfuse.frontend.rewrites.lists import SCALARS_PER_CALL

aten = torch.ops.aten
SHAPES = [(4, 6), (24,), (2, 3, 2, 2), (5, 7)]


def tensors(shapes=SHAPES, seed=0, dtype=torch.float32):
    made = [normal(*shape, seed=seed + 10 * n, dtype=dtype) for n, shape in enumerate(shapes)]
    return [t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in made]


def kernel_count(compiled):
    """Not counting the variants for other sizes."""
    return sum(len({k.name for k in r.kernels}) for g in compiled.graphs for r in g.regions)


def check_updates(fn, make, device="cpu", **options):
    """Gives `fn` its arguments from `make`, and compares those too."""
    compiled, got, eager = Compiled(fn, device, **options), on(device, make()), on(device, make())
    torch.testing.assert_close((compiled(*got), got), (fn(*eager), eager), rtol=0, atol=0)
    assert compiled.kernels
    assert not compiled.fallbacks
    return compiled


def every_overload(xs, ys, scale):
    floats = [
        0.3141,
        -1.7,
        2.0,
        0.9,
    ]  # no quotient is a tie, which a half type may round either way
    for name in ("add", "sub", "mul", "div", "maximum", "minimum", "clamp_min", "clamp_max"):
        operator = getattr(torch, f"_foreach_{name}")
        xs = operator(operator(operator(xs, 0.7), floats), ys)
        yield xs
    yield torch._foreach_add(torch._foreach_sub(xs, ys, alpha=0.5), scale, alpha=2)
    yield torch._foreach_div(torch._foreach_mul(xs, scale), scale + 1)
    yield torch._foreach_addcmul(
        torch._foreach_addcmul(xs, ys, ys, 2), xs, ys, [1.0, 2.0, 4.0, 8.0]
    )
    yield torch._foreach_addcdiv(torch._foreach_addcdiv(xs, xs, ys, 2), xs, ys, floats)
    yield torch._foreach_lerp(
        torch._foreach_lerp(torch._foreach_lerp(xs, ys, 0.3), ys, floats), xs, ys
    )
    yield torch._foreach_frac(torch._foreach_neg(torch._foreach_pow(xs, 2)))


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_overload_rounds_as_eager_does(dtype):
    arguments = tensors(dtype=dtype), tensors(seed=1, dtype=dtype), torch.tensor(0.37, dtype=dtype)
    check_exactly(lambda *a: list(every_overload(*a)), *arguments, device="cpu")


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
def test_reductions_and_powers(device):
    def fn(xs):
        sizes = torch._foreach_add(torch._foreach_abs(xs), 1)
        powers = torch._foreach_pow(sizes, torch._foreach_pow(0.5, sizes))
        norms = torch._foreach_norm(xs, 1, dtype=torch.float64)
        return (
            torch._foreach_div(xs, aten._foreach_max(xs)),
            norms,
            torch._foreach_norm(powers),
        )

    check(fn, tensors(), device=device)


def test_integers_promote():
    xs = [numbers(*shape).int() for shape in SHAPES]

    def fn(xs):
        return (torch._foreach_div(xs, 2), torch._foreach_mul(xs, [1, 2.5, 3, 0.5]))

    check_exactly(fn, xs, device="cpu")


def test_gradients():
    def fn(a, b):
        return torch.cat([t.flatten() for t in torch._foreach_mul([a, b], [a.sin(), b])])

    check_backward(fn, normal(3, 4), normal(5))


def test_fma_rounds_once():
    a = torch.full((8,), 1 + 2.0**-12)
    compiled = Compiled(lambda a, b: inductor_prims.fma(a, a, b))
    assert compiled(a, -torch.ones(8)).tolist() == [2.0**-11 + 2.0**-24] * 8


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "emulator"])
def test_scaled_products_and_quotients_round_as_eager_does(device):
    def fn(x, a, b):
        return [op(x, a, b, value=v) for op in (aten.addcmul, aten.addcdiv) for v in (1, 0.3)]

    check_exactly(fn, *(normal(64, seed=seed) for seed in range(3)), device=device)


def optimized(kind, shapes, device="cpu", foreach=True, **settings):
    parameters = [torch.nn.Parameter(t) for t in on(device, tensors(shapes))]
    optimizer = kind(parameters, lr=0.1, weight_decay=0.1, foreach=foreach, **settings)

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return parameters, step


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(
    ("kind", "settings", "kernels", "device"),
    [
        *((torch.optim.AdamW, {}, 5, device) for device in DEVICES),
        (torch.optim.Adam, {"amsgrad": True, "foreach": False}, 5, "cpu"),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, 5, "cpu"),
    ],
)
def test_an_optimizer_has_one_kernel_for_all_shapes(kind, settings, kernels, device):
    """The others: the norms, their total, the clipping, and the counters or SGD's first step."""
    (ours, step), (theirs, eager) = (optimized(kind, SHAPES, device, **settings) for _ in range(2))
    compiled = Compiled(step, device, fullgraph=False)
    for seed in range(1, 4):
        for parameters in (ours, theirs):
            for parameter, gradient in zip(parameters, on(device, tensors(seed=seed)), strict=True):
                parameter.grad = gradient
        compiled(), eager()
        torch.testing.assert_close(ours, theirs)
    assert not compiled.fallbacks
    assert kernel_count(compiled) == kernels


def test_a_step_allocates_nothing_of_a_parameters_size():
    parameters, step = optimized(torch.optim.AdamW, [(64, 64), (4096,)])
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    assert peak_bytes(measurable(step, fullgraph=False)) < 4096


@pytest.mark.parametrize("dynamic", [False, True])
def test_numbers_that_differ_by_tensor_share_the_kernel(dynamic):
    def fn(xs, ys):
        torch._foreach_mul_(xs, [0.1, 0.2, 0.3, 0.4])
        torch._foreach_copy_(ys, xs)

    def make():
        return tensors(), tensors(dtype=torch.bfloat16)

    assert kernel_count(check_updates(fn, make, dynamic=dynamic)) == 1


def test_counters_share_a_launch():
    def make():
        return ([normal(seed=seed) for seed in range(2 * SCALARS_PER_CALL)],)

    assert kernel_count(check_updates(lambda xs: torch._foreach_add_(xs, 1), make)) == 1


def swapped(xs, ys):
    old = torch._foreach_mul(xs, 2)
    torch._foreach_copy_(xs, torch._foreach_neg(ys))
    torch._foreach_copy_(ys, old)


def read_before(xs, ys):
    before = [x.flip(0) + 1 for x in xs]
    torch._foreach_add_(xs, ys)
    ys[0].copy_(before[0])
    return before[1:], xs[0][1:]


def read_by_another(xs, ys):
    doubled = torch._foreach_mul(xs, 2)
    torch._foreach_add_(xs, 1)
    return doubled, aten._foreach_max(xs)


def read_through_a_view(xs, ys):
    torch._foreach_add_(xs, [x.view(-1).view(x.shape) for x in ys])
    torch._foreach_mul_(ys[:1], [ys[0][0, 0] * 1])
    torch._foreach_sub_(ys[1:2], [ys[1].flip(0)])


def updated_after_a_reduction(xs, ys):
    torch._foreach_add_(xs, ys)
    torch._foreach_div_(ys, aten._foreach_max(xs))


@pytest.mark.parametrize(
    "fn", [swapped, read_before, read_by_another, read_through_a_view, updated_after_a_reduction]
)
def test_old_values_are_read_before_they_are_overwritten(fn):
    check_updates(fn, lambda: (tensors(SHAPES[:2]), tensors(SHAPES[:2], seed=1)))


def test_operands_that_cannot_be_flat():
    def make():
        xs = [normal(4, 6), normal(4, 6)[:, ::2], normal(3, 4), normal(1), normal()]
        return xs, [normal(6, 4).t(), normal(4, 3), normal(4), normal(1, seed=1), normal(seed=1)]

    check_updates(lambda xs, ys: torch._foreach_mul_(xs, ys), make)


def test_a_library_result_is_flattened_in_its_own_order():
    def fn(x, weight):
        image = torch.conv2d(x, weight, padding=1)
        return torch._foreach_add([image], [x])

    x = numbers(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    left = ["aten.convolution.default"]
    check_exactly(fn, x, numbers(3, 3, 3, 3), device="cpu", left_to_aten=left)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_launches_once_for_all_tensors(device):
    def step(parameters, gradients):
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_add_(parameters, torch._foreach_div(gradients, norm), alpha=-0.5)
        return norm

    shapes = [(3, 5), (70001,), (2,), (129, 3, 3), *((n + 2, 7) for n in range(20))]
    gradients = on(device, [numbers(*shape) for shape in shapes])
    ours, eager = ([g.flip(0) for g in gradients] for _ in range(2))
    for parameters in (ours, eager):  # one that no vector can load
        parameters[1] = torch.cat([gradients[1][:1], parameters[1]])[1:]
    compiled, target = Compiled(step, device), device_named(device)
    with mock.patch.object(target, "launch_listed", wraps=target.launch_listed) as launch:
        torch.testing.assert_close(compiled(ours, gradients), step(eager, gradients))
    torch.testing.assert_close(ours, eager)
    assert launch.call_count == 2
