"""Programs in which greedy fusion would hold several times eager's memory."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, numbers, with_gradients
from peaks import measurable, peak_bytes
from torch.utils.checkpoint import checkpoint


def loss(hidden, head):
    return F.cross_entropy(hidden @ head, torch.arange(len(hidden)), reduction="sum")


def loss_in_chunks(x, w):
    return sum(loss(chunk, w.repeat(1, 4)) for chunk in x.chunk(4))


def checkpointed_loss_in_chunks(x, w):
    head = w.repeat(1, 4)
    return sum(checkpoint(loss, chunk, head, use_reentrant=False) for chunk in x.chunk(4))


def sum_of_experts(x, w):
    return sum((x @ (w + n)).relu() for n in range(6))


def accumulated_in_place(x, w):
    total = x @ w
    for n in range(4):
        total += x @ (w + n)
    return total


def operands_that_share_a_read(x, w):
    y = x @ w
    return sum((y + n) @ w.t() for n in range(6))


def sum_of_transposed_scans(x, w):
    total = y = x @ w
    for n in range(5):
        total = total + (y + n).cumsum(1).t()
    return total


def inputs_of_one_region(x, w):
    products = [x @ (w + n) for n in range(6)]
    return [products.pop(0).t().contiguous() for _ in range(6)]


def calls_without_operands(x, w):
    return sum(torch.randperm(512 * 512) // (512 * 512) for _ in range(6))


def filled_by_slices(x, w):
    result = x.new_empty(512, 512)
    for start in range(0, 512, 128):
        result[start : start + 128] = (x[start : start + 128] @ w).relu()
    return result


def assert_as_lean(fn, compiled, run, *arguments):
    torch.testing.assert_close(run(compiled)(*arguments), run(fn)(*arguments))
    ours, eager = (peak_bytes(lambda f=f: run(f)(*arguments)) for f in (compiled, fn))
    assert ours <= 1.1 * eager
    assert compiled.kernels


OPERANDS = numbers(512, 4), numbers(4, 512) / 4


@pytest.mark.sliced(most=4)
@pytest.mark.parametrize(
    "fn",
    [
        loss_in_chunks,
        sum_of_experts,
        accumulated_in_place,
        operands_that_share_a_read,
        sum_of_transposed_scans,
        inputs_of_one_region,
        calls_without_operands,
    ],
)
def test_inference_holds_no_more_than_eager(fn):
    assert_as_lean(fn, measurable(fn), lambda f: f, *OPERANDS)


def test_a_graph_first_seen_at_small_sizes():
    compiled = measurable(sum_of_experts, dynamic=True)
    compiled(numbers(20, 4), numbers(4, 30))
    assert_as_lean(sum_of_experts, compiled, lambda f: f, *OPERANDS)
    assert len(compiled.graphs) == 1


def trained(f):
    def gradients(*arguments):
        leaves = [argument.detach().requires_grad_() for argument in arguments]
        return [g / 512 for g in torch.autograd.grad(f(*leaves).sum(), leaves)]

    return gradients


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("fn", [checkpointed_loss_in_chunks, filled_by_slices])
def test_training_holds_no_more_than_eager(fn):
    assert_as_lean(fn, measurable(fn), trained, *OPERANDS)


def test_products_of_ours_do_not_wait_with_their_operands():
    def fn(x, w):
        return sum(checkpoint(loss, chunk, w.T, use_reentrant=False) for chunk in x.chunk(6))

    compiled = measurable(fn)
    assert_as_lean(fn, compiled, trained, numbers(768, 16), numbers(8192, 16) / 16)
    assert not compiled.fallbacks


def test_fusion_that_costs_no_memory_stays():
    def fn(x, w):
        return F.silu(x @ w) * (x @ (w + 1))

    compiled = check(fn, *OPERANDS, left_to_aten={"aten.mm.default"})
    assert sum("silu" in kernel.name and "mul" in kernel.name for kernel in compiled.kernels) == 1


def test_a_gradient_takes_the_place_of_the_saved_logits():
    run = with_gradients(measurable(loss))
    assert peak_bytes(lambda: run(*OPERANDS)) < 1.2 * 512 * 512 * 4


def test_a_retained_graph_keeps_what_it_saved():
    x, w = (operand.clone().requires_grad_() for operand in OPERANDS)
    compiled = measurable(loss)
    value = compiled(x, w)
    first, second = (torch.autograd.grad(value, w, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert compiled.kernels


def test_atens_max_pool_saves_only_narrow_indices():
    def fn(x):
        return F.max_pool2d(x * 2, 7, 2, 1)

    saved, compiled = [], measurable(fn)
    x = numbers(2, 4, 20, 20).contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = with_gradients(compiled)(x)
    torch.testing.assert_close(got, with_gradients(fn)(x), rtol=0, atol=0)
    assert [(t.dtype, t.shape) for t in saved] == [(torch.int16, got[0].shape)]


def test_a_small_repeated_value_is_computed_once():
    def fn(x, w):
        for _ in range(3):
            x = x @ (w * 2)
        return x, w + 1, w + 1

    compiled = check(fn, numbers(3, 8), numbers(8, 8), left_to_aten={"aten.mm.default"})
    computed = [name for r in compiled.graphs[0].regions for use in r.uses for name in use]
    assert sum(name.startswith("mul") for name in computed) == 1
    _, first, second = compiled(numbers(3, 8), numbers(8, 8))
    assert first.data_ptr() != second.data_ptr()
