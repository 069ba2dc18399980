"""Products that exist only to be reduced run in chains over blocks of rows, on the CPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, check, check_backward, numbers, with_gradients
from operators.exactly import check_exactly, normal
from peaks import measurable, peak_bytes
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@pytest.fixture(autouse=True)
def _small_products_count(monkeypatch):
    monkeypatch.setattr("mlirfuse.frontend.partition.reduced_products.FEWEST_ELEMENTS", 1 << 12)


def operands(queries, keys, heads=3):
    sizes = enumerate([queries, keys, keys])
    return [normal(1, heads, length, 40, seed=seed) / 6 for seed, length in sizes]


def gap(scores):
    return torch.arange(scores.shape[-1]) - torch.arange(scores.shape[-2])[:, None]


def attention(masked):
    return lambda q, k, v: masked(q @ k.mT * 0.2).softmax(-1) @ v


def launches(fn, *arguments):
    """The names of the kernels and chains, and the largest allocation's bytes."""
    with torch.profiler.profile(profile_memory=True) as profile:
        fn(*arguments)
    names = [event.name for event in profile.events() if event.name.startswith(("gemm", "fused"))]
    return names, max(event.cpu_memory_usage for event in profile.events())


def test_attention_is_one_launch_that_stores_no_scores_at_any_size():
    fn = attention(lambda scores: 5 * scores.tanh() - gap(scores).abs() / 64)
    compiled = Compiled(fn, dynamic=True)
    for queries, keys in [(301, 203), (2, 5), (97, 50), (1700, 1501)]:
        check(fn, *(arguments := operands(queries, keys)), compiled=compiled)
    (name,), largest = launches(compiled, *arguments)
    assert name.count("+") == 2 and len(compiled.graphs) == 1
    assert largest < 3 * 1700 * 1501 * 4 * torch.get_num_threads() // 16


def block(scores, dim):
    return torch.arange(scores.shape[dim]) // 50


MASKS = {
    "causal": lambda s: s.masked_fill(gap(s) > 0, -math.inf),
    "tril": lambda s: s.masked_fill(torch.ones(s.shape[-2:]).tril(-1) == 0, -math.inf),
    "added": lambda s: s + torch.full(s.shape[-2:], -math.inf).triu(4),
    "blocks": lambda s: s.where(block(s, -2)[:, None] == block(s, -1), -math.inf),
    "window": lambda s: torch.where((gap(s) <= 3) & (gap(s) > -40), s, -math.inf),
}


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("name", MASKS)
def test_columns_that_an_index_mask_rules_out_are_never_read(name):
    """Some rows have no column left, and are NaN as in eager."""
    fn, arguments = attention(MASKS[name]), operands(500, 300)
    compiled = check(fn, *arguments)
    arguments = operands(400, 600)
    expected = fn(*arguments)
    arguments[2][:, :, 450:] = math.nan
    torch.testing.assert_close(compiled(*arguments), expected, equal_nan=True)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(
    "fn",
    [
        attention(lambda s: s.masked_fill(gap(s) > 0, -3)),
        attention(lambda s: s.masked_fill((gap(s) > 0) & (gap(s) < 9), -math.inf)),
        attention(lambda s: MASKS["causal"](s - s.mean(-1, keepdim=True) * s)),
        lambda q, k, v: (weights := MASKS["causal"](q @ k.mT).softmax(-1), weights @ v),
    ],
    ids=["finite", "a stripe", "reduced before", "returned"],
)
def test_columns_that_still_count_are_kept(fn):
    assert "+" in launches(check(fn, *(arguments := operands(300, 300))), *arguments)[0][0]


def test_distances_and_a_narrow_layer():
    def nearest(x, centres):
        return (centres.square().sum(-1) - 2 * x @ centres.T).min(-1)

    def layer(x, weight, bias):
        return F.layer_norm(F.linear(x, weight, bias) + x, [48])

    arguments = numbers(1001, 40), numbers(77, 40)
    assert "+" in launches(check_exactly(nearest, *arguments, device="cpu"), *arguments)[0][-1]
    check(layer, normal(7, 143, 48), normal(48, 48) / 20, normal(48))


def test_an_epilogue_alone_is_no_chain():
    arguments = normal(1000, 40) / 6, normal(40, 64) / 6, normal(1000, 1)
    compiled = check(lambda x, w, b: (x @ w + b).tanh(), *arguments, kernels=1, gemm_template=True)
    assert compiled.plans[0].startswith("gemm")


def test_a_reduction_across_the_rows_follows_the_chain():
    def contrastive(a, b):
        logits = a @ b.T
        return logits.logsumexp(0).sum() + logits.logsumexp(1).sum() - 2 * logits.trace()

    check(contrastive, normal(800, 40) / 9, normal(800, 40, seed=1) / 9)


@pytest.mark.long
def test_training_stores_no_scores_at_any_size():
    fn = attention(lambda scores: MASKS["causal"](5 * scores.tanh()))
    compiled = measurable(fn, dynamic=True)
    for queries, keys in [(301, 203), (2, 5), (97, 250), (1700, 1501)]:
        check_backward(fn, *(arguments := operands(queries, keys)), compiled=compiled)
    assert len(compiled.graphs) == 2
    scratch = 3 * 96 * 1501 * 4 * torch.get_num_threads()
    peak = peak_bytes(lambda: with_gradients(compiled)(*arguments))
    assert peak - scratch < 3 * 1700 * 1501 * 4 / 3


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    """One head is cut into parts. The masked keys' gradients stay zero, though never computed."""
    fn, arguments = attention(MASKS["window"]), operands(800, 1000, heads=1)
    step = with_gradients(check_backward(fn, *arguments, device="cpu:cores=3"))
    expected, before = step(*arguments), torch.get_num_threads()
    arguments[2][:, :, 900:] = math.nan
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            assert all(map(torch.equal, step(*arguments), expected))
    finally:
        torch.set_num_threads(before)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: attention(MASKS["causal"])(q, q, q) + k + v,
        lambda q, k, v: attention(MASKS["causal"])(q, k[:, :1], v[:, :1]),
        lambda q, k, v: attention(MASKS["causal"])(q, k.detach(), v.detach()) + k + v,
        lambda q, k, v: (q @ k.mT).sigmoid() @ v,
    ],
    ids=["one tensor for all", "shared keys", "only the queries learn", "no softmax"],
)
def test_a_backward_pass_is_one_chain(fn):
    arguments = operands(600, 600, heads=2)
    names, _ = launches(with_gradients(check_backward(fn, *arguments)), *arguments)
    assert sum("gemm" in name for name in names) == 2


def test_many_independent_products_do_not_hold_a_block_each():
    def fn(x, weights):
        return sum((x @ w).relu() for w in weights)

    arguments = normal(800, 40), normal(8, 40, 300) / 6
    names, _ = launches(check(fn, *arguments, gemm_template=True), *arguments)
    assert max(name.count("+") for name in names) < 4


def test_a_bad_index():
    compiled = Compiled(lambda q, k, bias, index: (q @ k.mT + bias[index]).amax(-1))
    with pytest.raises(IndexError):
        compiled(*operands(300, 300)[:2], numbers(4), torch.arange(300) % 5)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_such_a_chain():
    slopes, documents = normal(4).abs() / 50, torch.arange(300) // 70

    def visible(batch, head, query, key):
        return (query > key) & (documents[query] == documents[key])

    def fn(q, k, v):
        return flex_attention(
            q,
            k,
            v,
            lambda s, b, h, i, j: s + slopes[h] * (j - i) + (i - j) * 0.01,
            mask,
            enable_gqa=True,
            return_lse=True,
        )

    mask = create_block_mask(visible, None, None, 300, 300, device="cpu")
    query = operands(300, 300, heads=4)[0].transpose(1, 2).contiguous().transpose(1, 2)
    arguments, compiled = (query, *operands(300, 300, heads=2)[1:]), Compiled(fn)
    torch.testing.assert_close(compiled(*arguments), fn(*arguments), check_stride=True)
    assert not compiled.fallbacks
    assert any(name.count("+") == 2 for name in launches(compiled, *arguments)[0])
