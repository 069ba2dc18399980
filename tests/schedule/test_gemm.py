"""The CPU's matmul template: every layout, epilogues, and the choice between it and ATen."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, check, check_backward

from mlirfuse.driver import products
from mlirfuse.frontend.partition import template
from mlirfuse.schedule.facts import KernelFacts, ProductFacts, Strides
from mlirfuse.schedule.plan import ProductPlan
from mlirfuse.schedule.products.cpu import blocks_of
from mlirfuse.schedule.transforms import parse_plan
from mlirfuse.sizes import ONE, axes_of, expr
from mlirfuse.targets import parse_target
from mlirfuse.tiling import Packing

pytestmark = pytest.mark.sliced

DTYPES = [torch.float32, torch.bfloat16]
# A small cache, so that small matrices have several blocks.
TARGETS = ["cpu:cache=65536", "cpu:isa=portable,cache=16384"]
if "avx2" in parse_target("cpu").features:
    TARGETS.append("cpu:isa=avx2,cache=32768")


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose products sum exactly in any order."""
    seed = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randint(-3, 4, shape, generator=seed).to(dtype)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def forced(fn, device="cpu", **options):
    return Compiled(fn, device, gemm_template=True, **options)


def templates(compiled):
    return [kernel for kernel in compiled.kernels if kernel.plan.startswith("gemm(")]


def check_exact(compiled, fn, *arguments):
    torch.testing.assert_close(
        compiled(*arguments), fn(*arguments), rtol=0, atol=0, equal_nan=True, check_stride=True
    )
    assert templates(compiled)
    assert not compiled.fallbacks


def is_fused(compiled):
    return all(len(kernel.ops) > 1 for kernel in templates(compiled)) and (
        compiled.kernels == templates(compiled)
    )


def among_nans(matrix, shape, view):
    """The matrix as a view of a larger tensor, so that a stray read shows."""
    return view(matrix.new_full(shape, torch.nan)).copy_(matrix)


def layouts_of(x):
    rows, columns = x.shape
    return [
        x,
        x.t().contiguous().t(),
        among_nans(x, (rows + 3, columns + 5), lambda t: t[2:-1, 1:-4]),
        among_nans(x, (columns + 3, rows + 5), lambda t: t[2:-1, 1:-4].t()),
        among_nans(x, (3 * rows, 2 * columns), lambda t: t[1::3, 1::2]),
        x[:1].expand(rows, columns),
        x[:, :1].expand(rows, columns),
    ]


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_operands_are_read_from_any_strides(target, dtype):
    def fn(lefts, rights):
        return [left @ right for left, right in zip(lefts, rights, strict=True)]

    compiled, step = forced(fn, target), 2 + TARGETS.index(target)
    m, k, n = (55, 37, 83) if dtype == torch.float32 else (17, 530, 130)
    lefts, rights = layouts_of(whole(m, k, dtype=dtype)), layouts_of(whole(k, n, dtype=dtype))
    rights = rights[step:] + rights[:step]
    expected = fn([t.double() for t in lefts], [t.double() for t in rights])
    for got, exact in zip(compiled(lefts, rights), expected, strict=True):
        assert torch.equal(got, exact.to(dtype))
    plans = [parse_plan(kernel.plan).product for kernel in templates(compiled)]
    assert {plan.right for plan in plans} == set(Packing) - {Packing.IN_PLACE}
    assert len({plan.left for plan in plans}) == 3
    assert len(plans) == len(lefts)
    assert not compiled.fallbacks


@pytest.mark.parametrize("sizes", [(1, 1, 1), (100, 16, 1), (1, 33, 64), (9, 1, 20)])
def test_a_product_with_an_axis_of_one_is_an_ordinary_kernel(sizes):
    m, k, n = sizes
    compiled = check(lambda a, b: a @ b, whole(m, k), whole(k, n), kernels=1, gemm_template=True)
    assert not templates(compiled)


def test_a_plan_for_every_kernel_passes_products_by():
    def fn(a, b):
        return (a @ b).amax(1)

    compiled = forced(fn, plans={"*": "reorder(0, 1) merge(rows=1) vectorize(swept, 4)"})
    check_exact(compiled, fn, whole(40, 9), whole(9, 40))
    assert "vectorize(swept, 4)" in compiled.plans[1]


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_left_operand_whose_layout_a_kernel_decides(dtype):
    """As in ResMLP's token mixing: size (3072, 196), stride (1, 3072)."""

    def mix(x, gain, w, b):
        return F.linear((x * gain).t(), w, b).relu()

    arguments = [whole(*shape, dtype=dtype) for shape in [(196, 3072), (3072,), (196, 196), (196,)]]
    operand = (arguments[0] * arguments[1]).t()
    assert (operand.shape, operand.stride()) == ((3072, 196), (1, 3072))
    compiled = forced(mix)
    check_exact(compiled, mix, *arguments)
    (kernel,) = templates(compiled)
    assert "left=along-width" in kernel.plan
    assert "aten.relu" in kernel.ops


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_linear_layer_on_transposed_tokens(batch):
    def fn(x, gain, w, b):
        return F.linear((x * gain).transpose(1, 2), w, b).relu()

    check_exact(forced(fn), fn, whole(batch, 49, 24), whole(24), whole(35, 49), whole(35))


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_linear_and_gelu_are_one_kernel(target, dtype):
    def fn(x, w, b):
        return F.gelu(F.linear(x, w, b))

    arguments = [normal(*shape, dtype=dtype) for shape in [(3, 23, 600), (77, 600), (77,)]]
    assert is_fused(check(fn, *arguments, device=target, kernels=1, gemm_template=True))


def permuted_tiles(y, skip):
    return (y.view(2, 3, 4, 5, 32).transpose(1, 2) + skip.view(2, 4, 3, 5, 32)).relu().contiguous()


EPILOGUES = {
    "permuted": permuted_tiles,
    "transposed": lambda y, skip: (y + skip).t().contiguous(),
    "wide heads": lambda y, skip: (y * 2).view(4, 30, 2, 16).transpose(1, 2).contiguous(),
    "narrow heads": lambda y, skip: (y * 2).view(4, 30, 8, 4).transpose(1, 2).contiguous(),
    "two results": lambda y, skip: (y > skip, (y - skip[:, :1]).double()),
    "also a result": lambda y, skip: (y.relu(), y),
    "a view is a result": lambda y, skip: (y.relu(), y.t()),
    "read again later": lambda y, skip: (y.relu() @ skip[:32]) + y,
    "positions": lambda y, skip: y.tril(3) + torch.arange(32),
    "gather": lambda y, skip: y + skip[0][skip.abs().long()],
}


@pytest.mark.sliced(most=5)
@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_may_read_and_store_anywhere(name):
    def fn(x, w, b, skip):
        return EPILOGUES[name](F.linear(x, w, b), skip)

    compiled = forced(fn)
    check_exact(compiled, fn, whole(120, 40), whole(32, 40), whole(32), whole(120, 32))
    assert is_fused(compiled)


NOT_EPILOGUES = {
    "reduction": lambda y: y.amax(1),
    "across rows": lambda y: y.view(25, 64) + torch.arange(64),
    "slice": lambda y: y[:, :20] + 1,
    "two places": lambda y: y + y.t(),
    "broadcast": lambda y: y[:, :, None] * torch.arange(3),
}


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("name", NOT_EPILOGUES)
def test_other_readers_get_the_plain_product(name):
    def fn(a, b):
        return NOT_EPILOGUES[name](a @ b)

    compiled = forced(fn)
    check_exact(compiled, fn, whole(40, 9), whole(9, 40))
    assert templates(compiled)[0].ops == ("aten.mm",)


def test_an_operand_may_be_updated_from_the_product():
    def fn(a, b):
        return a.add_(a @ b)

    compiled, a, b = forced(fn), whole(70, 70), whole(70, 70)
    assert torch.equal(compiled(a.clone(), b), fn(a.clone(), b))
    assert templates(compiled)


def test_a_bad_index_in_an_epilogue_raises():
    compiled = forced(lambda a, b, table, index: a @ b + table[index])
    with pytest.raises(IndexError):
        compiled(whole(8, 8), whole(8, 8), whole(5), torch.full((8, 8), 5))
    assert "aten.index" in templates(compiled)[0].ops


def test_the_product_is_rounded_before_the_epilogue():
    def fn(a, b):
        return (a @ b).float() - 256

    a, b = torch.ones(2, 257, dtype=torch.bfloat16), torch.ones(257, 3, dtype=torch.bfloat16)
    compiled = forced(fn)
    assert torch.equal(compiled(a, b), torch.zeros(2, 3))  # 257 is no bf16
    assert is_fused(compiled)


def test_bf16_accumulates_in_f32():
    a, b = (whole(*shape).abs().bfloat16() for shape in [(2, 5, 1500), (2, 1500, 19)])
    compiled = forced(lambda a, b: a @ b)
    assert torch.equal(compiled(a, b), (a.double() @ b.double()).bfloat16())
    assert templates(compiled)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("shape", [(), (9,), (20, 1), (20, 9)])
def test_addmm_scales_and_broadcasts(shape):
    def fn(c, a, b):
        return torch.addmm(c, a, b, beta=0.5, alpha=-2)

    check_exact(forced(fn), fn, whole(*shape), whole(20, 6), whole(6, 9))


def test_a_beta_of_zero_does_not_read_the_addend():
    def fn(c, a, b):
        return torch.addmm(c, a, b, beta=0, alpha=2)

    c = torch.tensor([torch.nan, torch.inf, -torch.inf] * 3)
    check_exact(forced(fn), fn, c, whole(20, 6), whole(6, 9))


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    a, b = whole(13, 21), whole(70, 21).t()
    a[12, 20], b[3, 69] = torch.nan, torch.inf
    check_exact(forced(lambda a, b: a @ b), torch.mm, a, b)


def test_batches_with_an_expanded_operand_and_an_addend():
    def fn(c, a, b):
        return torch.baddbmm(c, a.mT, b.expand(5, -1, -1)).relu()

    compiled = forced(fn)
    check_exact(compiled, fn, whole(5, 1, 19), whole(5, 31, 14), whole(1, 31, 19))
    assert is_fused(compiled)


def test_one_variant_serves_all_sizes():
    def fn(x, w, b, skip, scale):
        return F.linear(x, w, b).relu() * scale + skip

    compiled = forced(fn, dynamic=True)
    for batch, m, k, n in [(2, 7, 33, 50), (3, 401, 520, 17), (5, 2, 3, 200)]:
        arguments = whole(batch, m, k), whole(n, k), whole(n), whole(batch, 1, n), m + 10
        check_exact(compiled, fn, *arguments)
    assert (len(compiled.graphs), len(compiled.kernels)) == (1, 1)
    assert is_fused(compiled)


def test_empty_operands_are_left_to_aten():
    compiled = forced(lambda a, b: a @ b)
    assert torch.equal(compiled(torch.ones(3, 0), torch.ones(0, 4)), torch.zeros(3, 4))
    assert compiled.fallbacks == ["aten.mm.default"]


def test_an_epilogue_whose_other_input_turns_out_empty():
    def fn(a, b, table, index):
        return a @ b + table[index]

    def arguments(rows):
        torch._dynamo.decorators.mark_unbacked(table := whole(rows, 20), 0)
        return whole(9, 33), whole(33, 20), table, torch.zeros(9, dtype=torch.int64)

    compiled = forced(fn, dynamic=None)
    check_exact(compiled, fn, *arguments(5))
    assert is_fused(compiled)
    with pytest.raises(IndexError):
        compiled(*arguments(0))
    assert len(compiled.graphs) == 1


def test_gradients():
    def fn(x, w, b):
        return F.linear(x, w, b).tanh()

    arguments = normal(30, 20) / 4, normal(17, 20), normal(17)
    assert len(templates(check_backward(fn, *arguments, gemm_template=True))) == 3


def test_weights_are_never_stale():
    layer, x = torch.nn.Linear(24, 40, bias=False).requires_grad_(False), whole(9, 24)
    compiled = forced(lambda x: layer(x))
    layer.weight.copy_(whole(40, 24))
    check_exact(compiled, layer, x)
    layer.weight.data[3] += 1  # neither of these moves the version counter
    check_exact(compiled, layer, x)
    layer.weight.numpy()[:, 5] = 2
    check_exact(compiled, layer, x)


def test_the_bits_do_not_depend_on_the_threads():
    compiled = forced(lambda a, b: (a @ b).tanh(), TARGETS[0])
    a, b, before = normal(100, 1100) / 30, normal(1100, 200), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(threads) or compiled(a, b) for threads in (1, 2, 3)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
    assert is_fused(compiled)


@pytest.mark.parametrize("threads", [2, 7, 16])
def test_blocks_keep_every_thread_busy(threads):
    plan = ProductPlan(8, 3, 16, Packing.IN_PLACE, Packing.ALONG_DEPTH)
    product = ProductFacts((0,), (1,), Strides(ONE, ONE), Strides(ONE, ONE), "f32", True)
    axes = tuple(axes_of([expr(512), expr(3072), expr(768)]))
    sizes = KernelFacts(axes, 2, (), (), product=product).at([])
    block, _ = blocks_of(plan, sizes, parse_target(f"cpu:cache=1048576,cores={threads}"))
    height, width = block["block_rows"], block["block_columns"]
    rounds = math.ceil(math.ceil(512 / height) * math.ceil(3072 / width) / threads)
    assert rounds * height * width * threads <= 1.1 * 512 * 3072


@pytest.mark.parametrize("template_wins", [True, False])
def test_max_autotune_keeps_and_remembers_the_faster(template_wins, tmp_path, monkeypatch):
    races = []

    def race(_, calls):
        races.append([call() for call in calls])
        return [1.0, 2.0] if template_wins else [2.0, 1.0]

    def fn(a, b):
        return (a @ b).relu()

    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(products, "median_seconds", race)
    a, b = whole(20, 30), whole(30, 40)
    for _ in range(2):  # the second is like a new process, and has only the disk cache
        monkeypatch.setattr(products, "_timings", {})
        compiled = Compiled(fn, mode="max-autotune")
        assert torch.equal(compiled(a, b), fn(a, b))
        assert len(templates(compiled)) == template_wins
        assert compiled.fallbacks == ([] if template_wins else ["aten.mm.default"])
    ((ours, atens),) = races
    assert torch.equal(ours[0], -atens)


def test_max_autotune_says_what_it_measured(caplog):
    compiled = Compiled(lambda a, b: a @ b, mode="max-autotune", dynamic=True)
    a, b = whole(9, 8), whole(8, 7)
    with caplog.at_level("DEBUG", "mlirfuse"):
        assert torch.equal(compiled(a, b), a @ b)
    assert "at [(9, 8), (8, 7)]: the template took" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"mode": "max-autotune", "gemm_template": False}),
        (torch.float64, {"gemm_template": True}),
    ],
)
def test_aten_keeps_the_rest(dtype, options):
    compiled, a = Compiled(lambda a: a @ a, **options), whole(8, 8, dtype=dtype)
    assert torch.equal(compiled(a), a @ a)
    assert (compiled.kernels, compiled.fallbacks) == ([], ["aten.mm.default"])


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("size", [(19, 13), (1, 300)])
def test_a_small_convolution_of_single_pixels_is_a_product(has_bias, size, monkeypatch):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias if has_bias else None).relu()

    for module in ("partition.template", "decompositions.pointwise"):
        monkeypatch.setattr(f"mlirfuse.frontend.{module}.has_slow_library", lambda _: True)
    x = torch.randn(2, *size, 24).movedim(-1, 1)
    arguments = x, torch.randn(40, 24, 1, 1), torch.randn(40)
    check(fn, *arguments, kernels=1)
    check_backward(
        lambda *given: fn(*given) + given[2].sum(),
        *arguments,
        left_to_aten=["aten.convolution_backward.default"],
    )
    check(fn, x.contiguous(), *arguments[1:], left_to_aten=["aten.convolution.default"])


@pytest.mark.parametrize(
    ("processor", "isa", "transposed", "calls"),
    [
        ("znver3", "avx2", False, []),
        ("znver3", "avx2", True, ["aten.mm.default"]),
        ("znver5", "avx512f", True, []),
        ("skylake", "avx512f", False, ["aten.mm.default"]),
    ],
)
def test_the_default_mode_takes_the_template_where_mkl_is_slower(
    processor, isa, transposed, calls, monkeypatch
):
    def beats_library(node, _):
        return template.beats_library(node, SimpleNamespace(cores=2, features={"avx2", isa}))

    monkeypatch.setattr(template, "host_processor", lambda: (processor, ""))
    monkeypatch.setattr(products, "beats_library", beats_library)
    arguments = (
        torch.randn(512, 64).t() if transposed else torch.randn(64, 512),
        torch.randn(512, 512),
    )
    check(lambda x, w: F.linear(x, w).relu(), *arguments, left_to_aten=calls)
