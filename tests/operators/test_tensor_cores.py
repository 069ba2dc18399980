"""Products on tensor cores: thin ones, and short ones nested in the kernels that reduce them."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, assert_as_accurate, check, check_backward, numbers, on
from operators.exactly import check_exactly
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mlirfuse.frontend.partition import nested_products
from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu


@pytest.fixture(params=DEVICES[1:])
def device(request, monkeypatch):
    monkeypatch.setattr(nested_products, "FEWEST_ELEMENTS", 1 << 10)
    with standing_in_for_a_gpu() if request.param == "emulator" else contextlib.nullcontext():
        yield request.param


def halves(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_on_tensor_cores(compiled, count=1):
    assert len({k.name for k in compiled.kernels if "mma(" in k.plan}) == count, compiled.plans


def distance(scores):
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return columns - rows[:, None]


def causal(q, k, v):
    scores = 30 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30)
    return scores.masked_fill(distance(scores) > 0, -math.inf).softmax(-1) @ v


def sliding(q, k, v):
    scores = q @ k.mT / 8
    is_seen = (distance(scores) <= 3) & (distance(scores) > -70)
    return scores.where(is_seen, -math.inf).softmax(-1) @ v


def in_blocks(q, k, v):
    scores, block = q @ k.mT / 8, torch.arange(q.shape[-2], device=q.device) // 24
    is_seen = (block[:, None] >= block) & (block[:, None] - block < 2)
    return scores.where(is_seen, -math.inf).softmax(-1) @ v


@pytest.mark.sliced
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 512, 96), (8, 1024, 40), (19, 333, 101)]
)
def test_a_thin_product_with_its_epilogue(device, dtype, rows, depth, columns):
    def fn(x, gate, up, bias):
        return F.linear(x, gate, bias).relu() * F.linear(x, up)

    shapes = (rows, depth), (columns, depth), (columns, depth), (columns,)
    arguments = [numbers(*shape).sign().to(dtype) for shape in shapes]
    assert_on_tensor_cores(check(fn, *arguments, device=device, kernels=1))


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
@pytest.mark.parametrize("widths", [(256, 64, 64), (70, 133, 90)])
def test_products_of_one_input_share_a_launch(device, rows, dtype, widths):
    def fn(x, *parameters):
        pairs = zip(parameters[::2], parameters[1::2], strict=True)
        return [F.linear(x, weights.to(x.dtype), bias).relu() for weights, bias in pairs]

    parameters = [
        each
        for width in widths
        for each in (numbers(width, 512).sign().to(torch.int8), numbers(width).to(dtype))
    ]
    check(fn, numbers(rows, 512).sign().to(dtype), *parameters, device=device, kernels=1)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
@pytest.mark.parametrize(("rows", "depth"), [(1, 2048), (3, 333)])
def test_each_block_computes_the_norm_before_a_product(device, norm, rows, depth):
    def fn(x, gain, gate, up):
        h = norm(x, (depth,), gain)
        return F.linear(h, gate).relu() * F.linear(h, up)

    arguments = halves((rows, depth), (depth,), (104, depth), (104, depth))
    assert_on_tensor_cores(check(fn, *arguments, device=device, kernels=1))


def test_many_weights_along_the_columns_go_to_the_library(device, monkeypatch):
    monkeypatch.setattr("mlirfuse.frontend.partition.thin.MOST_STAGED_WEIGHTS", 1 << 16)
    for columns, left in ((128, []), (512, ["aten.mm.default"])):
        arguments = halves((3, 256), (256, columns))
        check(lambda x, w: (x @ w).relu(), *arguments, device=device, left_to_aten=left)


def test_a_norm_before_nibbles(device):
    def fn(x, packed):
        weights = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(x.dtype)
        return F.linear(F.rms_norm(x, (1024,)), weights - 8)

    packed = torch.randint(256, (72, 512), dtype=torch.uint8)
    assert_on_tensor_cores(check(fn, *halves((2, 1024)), packed, device=device, kernels=1))


def test_a_norm_whose_input_the_product_overwrites_runs_first(device):
    def fn(x, weights):
        return x.add_(F.linear(F.rms_norm(x, (256,)), weights))

    x, weights = on(device, halves((1, 256), (256, 256)))
    compiled, exact, eager = Compiled(fn, device), fn(x.double(), weights.double()), x.clone()
    assert_as_accurate(compiled(x, weights), fn(eager, weights), exact)
    assert len(compiled.kernels) == 2


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_one_dynamic_graph_leaves_many_rows_to_the_library(device):
    def fn(x, weights, scale):
        return (F.linear(x, weights.to(x.dtype)) * scale).relu()

    weights, scale = numbers(128, 256).to(torch.int8), numbers(128).bfloat16()
    compiled, calls = Compiled(fn, device, dynamic=None), {}
    for rows in (200, 3, 32, 33):
        arguments = on(device, [numbers(rows, 256).sign().bfloat16(), weights, scale])
        torch._dynamo.mark_dynamic(arguments[0], 0)
        with torch.profiler.profile() as profile:
            result = compiled(*arguments)
        assert torch.equal(result, fn(*arguments))
        calls[rows] = sum(event.name == "aten::mm" for event in profile.events())
    assert [graph.name for graph in compiled.graphs] == ["inference", "inference_few_rows"]
    assert calls[3] == calls[32] == 0 < min(calls[33], calls[200])


def by_halves(x):
    return torch.cat([-x[..., 16:], x[..., :16]], -1)


def by_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


@pytest.mark.sliced
@pytest.mark.parametrize("rotated", [by_halves, by_neighbours])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_rotation_and_the_caches_update_follow_in_one_kernel(device, rotated, batch):
    def fn(x, weights, angles, position, keys, values):
        q, k, v = (F.linear(x, w).view(batch, 1, -1, 32).transpose(1, 2) for w in weights)
        q, k = (t * angles[0, position] + rotated(t) * angles[1, position] for t in (q, k))
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        return q

    x, angles = numbers(batch, 1, 512).sign().half(), numbers(2, 9, 32).half()
    weights = [numbers(rows, 512).roll(n).sign().half() for n, rows in enumerate((128, 64, 64))]
    arguments = on(device, [x, weights, angles, torch.tensor([5])])
    ours, eager = (on(device, halves(*[(batch, 2, 9, 32)] * 2, dtype=torch.half)) for _ in "oe")
    compiled = Compiled(fn, device)
    results = [compiled(*arguments, *ours), *ours], [fn(*arguments, *eager), *eager]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(compiled.kernels) == 1 and not compiled.fallbacks, compiled.refusals


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (5, 200), (20, 131)])
def test_weights_that_lie_along_the_columns(device, rows, columns):
    x, weights = halves((rows, 700), (700, columns))
    assert_on_tensor_cores(check(lambda x, w: x @ w + 1, x, weights, device=device, kernels=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", [torch.int8, torch.uint8])
def test_every_byte_is_converted_exactly(device, dtype, stored):
    weights = (
        torch.arange(256 * 128).view(256, 128).t().contiguous().t().add(torch.arange(256)[:, None])
    )
    x = torch.eye(128, dtype=dtype)[5:12]
    compiled = check_exactly(
        lambda x, w: F.linear(x, w.to(dtype)), x, weights.to(stored).contiguous(), device=device
    )
    assert_on_tensor_cores(compiled)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 8])
def test_nibbles_are_unpacked_and_scaled_in_registers(device, dtype, rows):
    def fn(x, packed, scale):
        weights = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(x.dtype)
        weights = (weights.float() - 8).to(x.dtype) if rows == 1 else weights - 8
        return F.linear(x, (weights.unflatten(-1, (-1, 128)) * scale[..., None]).flatten(-2))

    x, scale = halves((rows, 1024), (72, 8), dtype=dtype)
    packed = torch.randint(256, (72, 512), dtype=torch.uint8)
    compiled = check(fn, x, packed, scale, device=device, kernels=1, keeps_stages=True)
    assert_on_tensor_cores(compiled)
    assert "cvt.rn.f32.u" not in compiled.kernels[0].stages[-1].text


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("attention", [causal, sliding, in_blocks])
@pytest.mark.parametrize(("length", "width"), [(256, 64), (49, 32), (203, 24), (130, 19)])
def test_attention_is_one_kernel(device, attention, length, width):
    arguments = halves(*[(2, 2, length, width)] * 3)
    compiled = check(attention, *arguments, device=device, kernels=1, keeps_stages=True)
    assert_on_tensor_cores(compiled)
    tiled = next(stage for stage in compiled.kernels[0].stages if stage.name == "tile")
    assert "band = " in tiled.text


@pytest.mark.parametrize(
    "last", [(2, 2, 5, 24), pytest.param((2, 2, 5, 264), marks=pytest.mark.long)]
)
def test_attention_follows_its_sizes(device, last):
    compiled = Compiled(causal, device, dynamic=True)
    for shape in ((2, 3, 150, 32), (3, 2, 37, 16), last):
        check(causal, *halves(shape, shape, shape), device=device, compiled=compiled)
    assert len(compiled.graphs) == 1 and any("mma(" in plan for plan in compiled.plans)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("length", "width"), [(130, 64), (96, 128)])
def test_hoppers_warpgroups_multiply(device, dtype, length, width):
    def fn(q, k, v):
        return ((q * 0.125) @ k.mT).softmax(-1) @ v

    arguments = halves(*[(1, length, width)] * 3, dtype=dtype)
    compiled = check(fn, *arguments, device=device, kernels=1)
    is_hopper = device == "emulator" or torch.cuda.get_device_capability() == (9, 0)
    assert ("warps=4" in compiled.plans[0]) == is_hopper


def test_heads_that_are_views_and_weights_without_a_softmax(device):
    def fn(x, bias):
        q, k, v = x.unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return (torch.sigmoid(q @ k.mT + bias) @ v).transpose(1, 2).flatten(2)

    arguments = halves((2, 100, 192), (2, 100, 100), dtype=torch.float16)
    assert_on_tensor_cores(check(fn, *arguments, device=device))


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(("attention", "length"), [(causal, 160), (sliding, 171)])
def test_a_backward_pass_stores_no_scores(device, attention, length):
    compiled = check_backward(attention, *halves(*[(1, 2, length, 32)] * 3), device=device)
    assert max(kernel.bytes_moved for kernel in compiled.kernels) < 2 * length * length * 4
    assert sum("mma(" in plan for plan in compiled.plans) == 3, compiled.plans


def test_a_backward_pass_computes_a_mask_of_blocks_again(device):
    arguments = halves(*[(1, 2, 171, 32)] * 3)
    compiled = check_backward(in_blocks, *arguments, device=device, keeps_stages=True)
    tiled = (s.text for kernel in compiled.kernels for s in kernel.stages if s.name == "tile")
    assert sum("band = " in text for text in tiled) == 3


def test_a_mask_of_documents_is_never_stored(device):
    def fn(q, k, v, document):
        return (q @ k.mT / 8).where(document[:, None] == document, -math.inf).softmax(-1) @ v

    arguments = *halves(*[(1, 2, 171, 32)] * 3), torch.arange(171) // 50
    assert len(check_backward(fn, *arguments, device=device).kernels) == 4  # and the rows' sums


def test_statistics_that_lie_at_a_small_stride(device):
    def fn(q, k, v):
        return causal(q, k, v).transpose(0, 1).contiguous()

    check_backward(fn, *halves((2, 16, 32), (2, 192, 32), (2, 192, 32)), device=device)


def test_a_trained_attentions_result_may_be_overwritten(device):
    def scaled(attention):
        return lambda *qkv: attention(*qkv).mul_(2)

    def fn(q, k, v):
        scores = q @ k.mT / 8
        return (scores - (distance(scores).abs() / 4).to(v.dtype)).softmax(-1) @ v

    compiled = Compiled(fn, device, keeps_stages=True)
    compiled.call = scaled(compiled.call)
    check_backward(scaled(fn), *halves(*[(1, 96, 64)] * 3), device=device, compiled=compiled)
    tiled = [s.text for k in compiled.kernels for s in k.stages if s.name == "tile"]
    assert [text.count('"fuse.sweep"') for text in tiled] == [1] * 4


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("length", [700, 2100])
def test_few_queries_share_each_key_and_split_the_cache(device, length):
    def fn(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    visible = torch.arange(length) < torch.tensor([length - 30, 0]).view(2, 1, 1, 1)
    arguments = halves((2, 4, 1, 64), *[(2, 1, length, 64)] * 2)
    compiled = check(fn, *arguments, visible, device=device, kernels=1)
    assert "parts, online" in compiled.plans[0]


def test_a_long_sweep_without_statistics_is_split(device):
    def fn(q, k, v):
        return (q @ k.T).relu() @ v

    q, k, v = (numbers(*shape).sign().bfloat16() for shape in ((70, 16), (1500, 16), (1500, 16)))
    compiled = check(fn, q, k, v, device=device, kernels=1, keeps_stages=True)
    assert "rfactor(parts)" in compiled.plans[0]
    assert "fuse.nested" in next(s for s in compiled.kernels[0].stages if s.name == "tile").text


def test_the_statistics_of_stored_scores_are_those_of_the_rounded_ones(device):
    def fn(q, k):
        return (q @ k.mT).float().log_softmax(-1)[..., 0]

    q, k = halves((2, 16, 16), (2, 100, 16))
    compiled = check_backward(fn, q, k, device=device, left_to_aten=["aten.bmm.default"])
    assert_on_tensor_cores(compiled)


def test_nearest_centres_keep_eagers_ties(device):
    def fn(x, centres):
        return (centres.square().sum(-1) - 2 * x @ centres.T).min(-1)

    compiled = check_exactly(
        fn, numbers(150, 24).bfloat16(), numbers(333, 24).bfloat16() * 3, device=device
    )
    assert_on_tensor_cores(compiled)


def test_late_interaction(device):
    def fn(queries, documents):
        return torch.einsum("qid,njd->qnij", queries, documents).amax(-1).sum(-1)

    assert_on_tensor_cores(check(fn, *halves((3, 32, 32), (5, 90, 32)), device=device))


def test_a_contrastive_loss(device):
    def fn(a, b):
        logits = (a @ b.T).float()
        return (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()).mean()

    assert_on_tensor_cores(check(fn, *halves((140, 32), (140, 32)), device=device), 2)


def test_a_narrow_linear_layer_with_its_norm(device):
    def fn(x, weight, residual):
        return F.layer_norm(F.linear(x, weight) + residual, (96,))

    compiled = check(fn, *halves((1000, 48), (96, 48), (1000, 96)), device=device, kernels=1)
    assert "compute_at(registers)" in compiled.plans[0]


@pytest.mark.long
def test_flex_attention_with_its_gradient(device, monkeypatch):
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)
    q, k, v = on(device, halves(*[(1, 2, 128, 32)] * 3))
    mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 128, 128, device=q.device)

    def plain(q, k, v):
        scores = (q @ k.mT * 32**-0.5).tanh()
        return torch.ops.aten._safe_softmax(scores.where(distance(scores) < 0, -math.inf), -1) @ v

    compiled = Compiled(lambda *qkv: flex_attention(*qkv, lambda s, *_: s.tanh(), mask), device)
    check_backward(plain, q, k, v, device=device, compiled=compiled)
    assert sum("mma(" in plan for plan in compiled.plans) == 3, compiled.plans


@pytest.mark.parametrize("device", ["cuda"] * ("cuda" in DEVICES), indirect=True)
def test_attention_for_which_torch_has_no_kernel(device):
    def fn(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible.expand(2, 1, 128, 128))

    visible = torch.ones(128, 1, dtype=torch.bool)
    compiled = check(fn, *halves(*[(2, 3, 128, 64)] * 3), visible, device=device)
    assert_on_tensor_cores(compiled)


@pytest.mark.parametrize("device", ["cuda"] * ("cuda" in DEVICES), indirect=True)
def test_a_mask_that_repeats_along_the_keys_gets_a_fused_kernel(device):
    def fn(q, k, v, visible):
        mask = visible.expand(2, 1, 128, 128)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=1e-9)

    arguments = on(device, [*halves(*[(2, 3, 128, 64)] * 3), torch.ones(128, 1, dtype=torch.bool)])
    compiled = Compiled(fn, device)
    torch.testing.assert_close(compiled(*arguments), fn(*arguments), atol=1e-2, rtol=2e-2)
    assert any("_scaled_dot_product" in name for name in compiled.fallbacks)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("pieces", [lambda x: x.chunk(2), lambda x: x.view(2, 64, 32).unbind()])
def test_operands_in_float32_may_be_pieces_of_one_tensor(device, pieces):
    def fn(x):
        q, k = pieces(x)
        return (q @ k.mT).amax(-1)

    check(fn, numbers(128, 32), device=device, left_to_aten=["aten.mm.default"])
