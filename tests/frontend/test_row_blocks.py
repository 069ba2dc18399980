"""A large product that is only reduced runs on one block of rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, check_backward, with_gradients
from operators.exactly import normal
from peaks import measurable, peak_bytes
from torch._functorch import config

from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu

ROWS, DEPTH, CLASSES = 250, 12, 301


@pytest.fixture(autouse=True)
def _small_products_count(monkeypatch):
    sizes = {"FEWEST_ROWS": 60, "FEWEST_ROWS_ON_A_BUDGET": 60, "FEWEST_ELEMENTS": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(f"mlirfuse.frontend.rewrites.row_blocks.{name}", value)


def operands(rows=ROWS, classes=CLASSES, dtype=torch.float32):
    labels = torch.arange(rows) * 7 % classes
    labels[3::9] = -100
    floats = normal(2, rows // 2, DEPTH) / 4, normal(classes, DEPTH, seed=1) / 4, normal(classes)
    return *(tensor.to(dtype) for tensor in floats), labels


def loss(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), labels)


def blocks(compiled):
    return sum(name in ("aten.addmm.default", "aten.mm.default") for name in compiled.fallbacks)


def test_inference_holds_one_block_at_any_size():
    compiled, many = measurable(loss, dynamic=True), operands(2000)
    for arguments in (many, operands(ROWS), operands(4)):  # the last leaves most blocks empty
        left = ["aten.addmm.default", "aten.cat.default"]
        check(loss, *arguments, compiled=compiled, left_to_aten=left)
    assert len(compiled.graphs) == 1
    assert peak_bytes(lambda: compiled(*many)) < 2000 * CLASSES * 4 / 8
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        compiled(*many[:3], many[3] + CLASSES)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_on_a_budget(device, dtype):
    left = {"aten.addmm.default", "aten.mm.default", "aten.addmm_.default"}
    if device == "cuda" and dtype != torch.float32:
        left = left - {"aten.addmm_.default"} | {"aten.mm.dtype", "aten.addmm.dtype_out"}
    with config.patch(activation_memory_budget=0.99):
        compiled = check_backward(
            loss, *operands(dtype=dtype), device=device, left_to_aten=left, gemm_template=False
        )
    assert blocks(compiled) > 8


@pytest.mark.long
def test_no_blocks_where_a_float32_gradient_would_outweigh_the_logits():
    arguments = normal(2, 64, 70) / 8, normal(CLASSES, 70) / 8, normal(CLASSES)
    arguments = *(tensor.bfloat16() for tensor in arguments), torch.arange(128)
    with config.patch(activation_memory_budget=0.99):
        left = ["aten.addmm.default", "aten.mm.default"]
        compiled = check_backward(loss, *arguments, left_to_aten=left)
    assert blocks(compiled) == 2 + 3  # two blocks forward, and three whole products backward


@pytest.mark.long
def test_a_budget_bounds_the_peak_of_training():
    arguments, step = operands(2000), with_gradients(measurable(loss, dynamic=True))
    with config.patch(activation_memory_budget=0.99):
        assert peak_bytes(lambda: step(*arguments)) < 2000 * CLASSES * 4 / 4
        few = operands(4)
        torch.testing.assert_close(step(*few), with_gradients(loss)(*few))


def test_the_gradient_overwrites_logits_that_were_padded(monkeypatch):
    monkeypatch.setattr("mlirfuse.frontend.decompositions.libraries._WORTH_PADDING", 0)
    arguments = operands(2000, dtype=torch.bfloat16)
    without_scratch = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with standing_in_for_a_gpu(), without_scratch:
        left = ["aten.addmm.default", "aten.mm.default"]
        compiled = check_backward(loss, *arguments, compiled=measurable(loss), left_to_aten=left)
        assert peak_bytes(lambda: with_gradients(compiled)(*arguments)) < 1.5 * 2000 * CLASSES * 2


def distilled(x, weight, bias, _):
    teacher = (x.flip(-1) @ weight.T).softmax(-1)
    return -(teacher * F.linear(x, weight, bias).log_softmax(-1)).sum() / 7


def best(x, weight, bias, labels):
    logits = (
        3 * (F.linear(x, weight, bias) * labels.view(2, -1, 1) / 3000).tanh()
    )  # never saturated
    return *logits.max(-1), logits[..., 5:].var(-1, keepdim=True), logits.sum((0, 1))


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("fn", [distilled, best])
def test_any_work_along_the_rows(fn):
    compiled = Compiled(fn)
    torch.testing.assert_close(compiled(*operands()), fn(*operands()), check_stride=True)
    assert blocks(compiled) >= 4 and compiled.kernels


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(
    "reduced",
    [
        lambda logits: (logits, logits.amax(-1)),
        lambda logits: logits.amax(0).sum() + logits.amax(1).sum(),
        lambda logits: (logits - logits.sum(0)).amax(1),
        lambda logits: (logits - logits.amax(1)).amin(1),
    ],
    ids=["returned", "a column's maximum", "a total is read", "a row's result along the columns"],
)
def test_logits_that_are_needed_whole(reduced):
    arguments = normal(ROWS, DEPTH), normal(DEPTH, ROWS, seed=1)
    compiled = check(lambda x, w: reduced(x @ w), *arguments, left_to_aten=["aten.mm.default"])
    assert blocks(compiled) == 1
