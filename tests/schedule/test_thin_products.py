"""Products with few rows, as reductions of ours in the default mode."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, check_backward, numbers
from operators.exactly import check_exactly, normal

from mlirfuse.errors import OptionError

CPUS = ["cpu", "cpu:isa=avx2"]
CODES = torch.randint(256, (131, 128), generator=torch.Generator().manual_seed(0)).byte()


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def in_groups(weights, scale):
    return (weights.unflatten(-1, (-1, 128)) * scale[..., None]).flatten(-2)


@pytest.mark.sliced
@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 13])
def test_either_layout_at_odd_sizes(device, transposed, rows):
    weights = numbers(131, 301).t() if transposed else numbers(301, 131)
    arguments = numbers(131), numbers(rows, 301), weights
    compiled = check_exactly(lambda *all: torch.addmm(*all).relu(), *arguments, device=device)
    (plan,) = compiled.plans
    assert "jam(" in plan


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_of_one_input_share_a_kernel_with_their_gate(dtype):
    def fn(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    x, gate, up = (
        normal(*s, dtype=dtype, seed=n) / 8 for n, s in enumerate([(3, 256), *[(130, 256)] * 2])
    )
    check(fn, x, gate, up, kernels=1)


def test_a_vector_a_batch_and_gradients():
    check_exactly(torch.mv, numbers(200, 170), numbers(170), device="cpu")
    check_backward(
        torch.bmm, numbers(3, 2, 130), numbers(3, 130, 100), left_to_aten=["aten.bmm.default"]
    )


def test_experts_are_read_where_they_lie():
    def fn(x, experts, chosen):
        return torch.einsum("tk,tnk->tn", x, experts[chosen])

    arguments = numbers(4, 128), numbers(9, 96, 128), torch.tensor([8, 0, 8, 3])
    assert len(check_exactly(fn, *arguments, device="cpu").kernels) == 1


FORMATS = {
    "int8": lambda codes, scale: codes.view(torch.int8).repeat(1, 2).to(scale.dtype) * scale[:, :1],
    "int4": lambda codes, scale: in_groups(nibbles(codes).to(scale.dtype) - 8, scale),
    "codebook": lambda codes, scale: in_groups(scale[:8].flatten()[nibbles(codes).long()], scale),
    "int2": lambda codes, scale: in_groups(
        torch.stack([codes[:, :64] >> n & 3 for n in (0, 2, 4, 6)], -1).flatten(1) - scale[:, 1:],
        scale,
    ),
}


@pytest.mark.sliced
@pytest.mark.parametrize("device", [*CPUS, *DEVICES[1:]])
@pytest.mark.parametrize("unpack", FORMATS.values(), ids=FORMATS)
def test_quantised_weights_are_never_stored(device, unpack):
    def fn(x, codes, scale):
        return F.linear(x, unpack(codes, scale))

    compiled = check_exactly(fn, numbers(2, 256), CODES, numbers(131, 2), device=device)
    *copies, _ = compiled.kernels
    assert all(math.prod(copy.extents) <= 256 for copy in copies)


def test_nibbles_are_looked_up_with_eagers_roundings():
    def fn(x, codes, scale):
        return F.linear(x, FORMATS["int4"](codes, scale))

    x, scale = torch.eye(256)[[5, 200]].bfloat16(), normal(131, 2, dtype=torch.bfloat16)
    compiled = check_exactly(fn, x, CODES, scale, device="cpu:isa=avx2", keeps_stages=True)
    assert "vpermd" in compiled.kernels[-1].asm or "vpermps" in compiled.kernels[-1].asm


def test_one_dynamic_graph_serves_few_rows_and_many():
    compiled, weights = Compiled(lambda x, w: F.linear(x, w) + 1, dynamic=True), numbers(131, 301)
    for rows in (3, 100):
        check_exactly(
            lambda x, w: F.linear(x, w) + 1,
            numbers(rows, 301),
            weights,
            device="cpu",
            compiled=compiled,
        )
    assert len(compiled.graphs) == 1
    assert ["jam(" in compiled.plans[0], compiled.plans[1].startswith("gemm(")] == [True, True]


@pytest.mark.parametrize(
    ("rows", "columns", "device", "options"),
    [
        (33, 131, "cpu", {}),
        (2, 9, "cpu", {}),
        (2, 131, "emulator", {}),
        (2, 131, "cpu", {"gemm_template": False}),
    ],
)
def test_what_a_library_does_as_well_stays_a_call(rows, columns, device, options):
    arguments = numbers(rows, 301), numbers(columns, 301)
    check(
        lambda x, w: F.linear(x, w) + 1,
        *arguments,
        device=device,
        left_to_aten=["aten.mm.default"],
        **options,
    )


def test_a_pinned_jam_is_checked():
    plan = "reorder(1, 0, 2) merge(rows=2) vectorize(swept, 8) jam({})"
    arguments = numbers(5, 301), numbers(131, 301)
    compiled = check_exactly(F.linear, *arguments, device="cpu", plans={"*": plan.format("3, 7")})
    assert "jam(3, 7)" in compiled.plans[0]
    with pytest.raises(OptionError, match="a factor for each of the 2 parallel axes"):
        Compiled(F.linear, plans={"*": plan.format("3")})(*arguments)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_follows_its_cache_and_gives_zeros_for_a_masked_row(dtype):
    def fn(query, keys, values, visible):
        return F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)

    compiled, query = (
        Compiled(fn, dynamic=True),
        normal(2, 1, 6, 64, dtype=dtype).transpose(1, 2) / 4,
    )
    for length in (200, 301, 150):
        keys, values = (normal(2, 2, length, 64, dtype=dtype, seed=n) for n in (1, 2))
        visible = (torch.arange(length) < torch.tensor([0, 140])[:, None]).view(2, 1, 1, -1)
        check(fn, query, keys, values, visible, compiled=compiled)
    assert len(compiled.graphs) == 1
    assert not compiled(query, keys, values, visible)[0].any()
    assert any("jam(1, " in plan for plan in compiled.plans), "a group shares its keys"


def test_attention_with_few_queries_still_has_its_gradient():
    arguments = (normal(1, 4, length, 64, seed=n) / 4 for n, length in enumerate([2, 130, 130]))
    backward = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
    check_backward(F.scaled_dot_product_attention, *arguments, left_to_aten=[backward])
