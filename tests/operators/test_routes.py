"""Why each rule of ours is kept: what torch-mlir's own lowering does on a stated input."""

import faulthandler
import math
import multiprocessing
import signal

import pytest
import torch
from harness import DEVICES, check
from linalg_harness import Fused
from operators.database.programs import StaticPrograms
from operators.exactly import check_exactly, normal
from torch import tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch_mlir import ir
from torch_mlir.extras.fx_importer import FxImporter

from mlirfuse.errors import LocatedError
from mlirfuse.frontend.importer.rules.base import aten, prims
from mlirfuse.frontend.importer.rules.table import EXCEPTIONS
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.torch_dialect import STRICT_SHAPES, load_torch_dialects
from mlirfuse.passes.manager.pipeline import Pipeline

X, INDEX = torch.arange(24.0).view(4, 6) - 7, tensor([0, 3, 1])
NAN, BYTES = tensor([1, math.nan, 3]), tensor([200, 100, 3], dtype=torch.uint8)
ONE, TENTH, THIRD, HUGE, TINY = (tensor([n]) for n in (1.0, 0.1, 1 / 3, 1e30, 1e-30))
ROUNDS_TWICE = 1 + 2**-8 + 2**-30  # eager takes it to bfloat16 through float32


def call(operator, *arguments, **keywords):
    """An argument that is a function is one of the first tensor's sizes, which are then dynamic."""
    return operator, arguments, keywords


def rows(x):
    return x.shape[0]


def left_over(x):
    return [x.shape[0] % 3]


DIFFERS = [
    call(aten.add, -ONE, THIRD, alpha=3),
    call(aten.sub, ONE, THIRD, alpha=3),
    call(aten.eq, NAN, NAN),
    call(aten.maximum, NAN, NAN.roll(1)),
    call(aten.minimum, NAN, NAN.roll(1)),
    call(aten.clamp, NAN, 0, 2),
    call(aten.neg, tensor([2**60 + 1])),
    call(aten.trunc, tensor([-0.0])),
    call(aten.bitwise_left_shift, tensor(1), tensor(65)),
    call(aten.bitwise_right_shift, tensor(8), tensor(65)),
    call(aten.addcmul, ONE, HUGE, HUGE, value=1e-30),
    call(aten.addcdiv, ONE, HUGE, TINY, value=1e-30),
    call(aten.lerp, HUGE, ONE, 1.0),
    call(aten.pow, tensor([-math.inf]), 0.5),
    call(aten.div, ONE, TENTH, rounding_mode="floor"),
    call(aten.floor_divide, ONE, TENTH),
    call(aten.fmod, ONE, TENTH),
    call(aten.relu, tensor([-0.0])),
    call(aten.leaky_relu, -ONE, 0.0),
    call(aten.gelu, ONE, approximate="tanh"),
    call(aten.gelu_backward, ONE, ONE, approximate="tanh"),
    call(aten.sigmoid_backward, TINY, tensor([1e20])),
    call(aten.tanh_backward, tensor([math.inf]), TENTH),
    call(aten.threshold_backward, ONE, tensor([math.nan]), 0),
    call(aten.scalar_tensor, ROUNDS_TWICE, dtype=torch.bfloat16),
    call(aten.full, [2], ROUNDS_TWICE, dtype=torch.bfloat16),
    call(aten.new_full, X.bfloat16(), [2], ROUNDS_TWICE),
    call(aten.arange, 2.0**24 + 1, 2.0**24 + 5),
    call(aten.sum, BYTES),
    call(aten.prod, BYTES),
    call(aten.mean, torch.full((1000,), 100.0).half()),
    call(aten.linalg_vector_norm, HUGE),
    call(aten.max.dim, NAN, 0),
    call(aten.min.dim, NAN, 0),
    call(aten.argmax, NAN),
    call(aten.argmin, NAN),
    call(aten.cat, [X[0], BYTES]),
]
RAISES_IN_EAGER = [
    call(aten.remainder, tensor([1]), tensor([0])),
    call(aten.index_select, X[:3], 0, INDEX),
    call(aten.index.Tensor, X[:3], [INDEX]),
]
DOES_NOT_FUSE = [
    call(aten.rsub, X, X + 1),
    call(aten.hypot, X, X + 1),
    call(aten.copysign, X, X + 1),
    call(aten.reciprocal, X),
    call(aten.signbit, X),
    call(prims.div, INDEX, INDEX + 1),
    call(aten.erfc, X),
    *(call(getattr(aten, name), X) for name in ("lgamma", "digamma", "erfinv", "i0")),
    *(
        call(getattr(aten, f"special_{n}"), X)
        for n in ["ndtri", "erfcx", "log_ndtr", "i0e", "i1", "i1e"]
    ),
    call(aten.silu_backward, X, X + 1),
    call(aten.new_zeros, X, left_over),
    call(aten.new_ones, X, left_over),
    call(aten.embedding, X, INDEX),
    call(aten.gather, X, 0, INDEX[None]),
    call(aten.scatter, X, 0, INDEX[None], X),
    call(aten.scatter_add, X, 0, INDEX[None], X),
    call(aten.index_copy, X, 0, INDEX, X[:3]),
    call(aten.index_fill.int_Scalar, X, 0, INDEX, 1),
    call(aten.index_add, X, 0, INDEX, X[:3]),
    call(aten.index_reduce, X, 0, INDEX, X[:3], "amax"),
    call(aten.index_put.default, X, [INDEX], X[:3]),
    call(aten._unsafe_masked_index_put_accumulate, X, X[:3] > 0, [INDEX], X[:3]),
    call(aten.embedding_dense_backward, X[:3], INDEX, 5, -1, False),
    call(aten.histc, X, 4, 0, 9),
    call(aten.searchsorted.Tensor, X[0], X),
    call(aten.sort.default, X),
    call(aten.topk, X, 2),
    call(aten.kthvalue.default, X, 2),
    call(aten.median.dim, X, 0),
    call(aten.amax, BYTES),
    call(aten.amin, BYTES),
    call(aten.any, BYTES),
    call(aten.all.dims, X, [0]),
    call(aten.std_mean.correction, X),
    call(aten.cumsum, X, 0),
    call(aten.cumprod, X, 0),
    call(aten.logcumsumexp, X, 0),
    call(aten.cummax, X, 0),
    call(aten.cummin, X, 0),
    call(aten.expand, X[:, :1], lambda x: [-1, *left_over(x)]),
    call(aten.view.default, X, lambda x: [x.shape[1], x.shape[0]]),
    call(prims.broadcast_in_dim, X, [2, 4, 6], [1, 2]),
    call(aten.slice.Tensor, X, 0, 1, lambda x: rows(x) - 1),
    call(aten.select.int, X, 1, rows),
    call(aten.split.Tensor, X, rows, 1),
    call(aten.unbind.int, X),
    call(aten.unfold, X, lambda _: 1, 2, 2),
    call(aten.diagonal.default, X, lambda _: 1),
    call(aten.repeat, X, lambda _: [2, 2]),
    call(aten.constant_pad_nd, X, lambda x: [0, *left_over(x)]),
    call(aten.slice_scatter, X, X[:2], 0, 0, 4, 2),
    call(aten.select_scatter, X, X[0], 0, lambda _: -1),
    call(
        prims.iota,
        lambda x: rows(x) % 3,
        start=0,
        step=1,
        dtype=torch.int64,
        device="cpu",
        requires_grad=False,
    ),
]
CRASHES = [call(aten.max.default, BYTES), call(aten.min.default, BYTES)]
# Each is right, and puts this op in the kernel, which ours does without.
COSTS_MORE = [
    (call(aten.exp2, X), "math.powf"),
    (call(aten.silu, X), "arith.mulf"),
    (call(aten.bucketize.Tensor, X, torch.arange(99.0)), "linalg.reduce"),
    (call(aten.var.correction, X), "f64"),
    (call(aten.std.correction, X), "f64"),
    (call(aten.var_mean.correction, X), "f64"),
]


def as_function(case):
    """The call as a function of its distinct tensors, and those."""
    operator, arguments, keywords = case
    tensors = {id(t): t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)}

    def fn(*given):
        known = dict(zip(tensors, given, strict=False))

        def filled(a):
            if isinstance(a, list):
                return list(map(filled, a))
            return a(given[0]) if callable(a) else known.get(id(a), a)

        return operator(*map(filled, arguments), **keywords)

    return fn, list(tensors.values()) or [X]


def by_torch_mlir(case):
    """With no hook and no rule. uint8 goes in as the int8 of the same bits."""
    fn, tensors = as_function(case)
    graph = make_fx(fn, tracing_mode="symbolic" if any(map(callable, case[1])) else "fake")(
        *tensors
    )
    with mlir_context() as context:
        load_torch_dialects(context)
        importer = FxImporter(context=context)
        importer.import_stateless_graph(graph.graph).attributes[STRICT_SHAPES] = ir.UnitAttr.get()
        Pipeline.parse("func.func(canonicalize), import").run(importer.module)
        fused = Fused(str(importer.module))
    return fused, [t.view(torch.int8) if t.dtype == torch.uint8 else t for t in tensors]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: str(case[0]))


def printed(results):
    """Which tells the zeros apart, and finds NaN equal to itself."""
    return str([result.tolist() for result in tree_leaves(results)])


def test_every_rule_has_a_reason():
    cases = [
        *DIFFERS,
        *RAISES_IN_EAGER,
        *DOES_NOT_FUSE,
        *CRASHES,
        *(case for case, _ in COSTS_MORE),
    ]
    operators = [case[0] for case in cases]
    shown = [EXCEPTIONS.get(op) or EXCEPTIONS[op.overloadpacket] for op in operators]
    # A name is that of an operator of our own or of Inductor's, which torch-mlir cannot know.
    unshown = [op for op, rule in EXCEPTIONS.items() if rule not in shown]
    assert unshown == ["prims::fma", "mlirfuse::require", "mlirfuse::uniform"]


@each(DIFFERS)
def test_torch_mlir_differs_from_eager(case):
    (fn, tensors), (fused, inputs) = as_function(case), by_torch_mlir(case)
    assert printed(fused(*inputs)) != printed(fn(*tensors))


def test_our_rules_give_what_eager_gives_there():
    for case in DIFFERS:
        fn, given = as_function(case)
        run, graphs = StaticPrograms().ours(fn, raises=True)  # which keeps no program
        got, eager = run(*given), fn(*given)
        if case[0] in (aten.gelu, aten.gelu_backward):  # no two tanh agree to the bit
            torch.testing.assert_close(got, eager)
        else:
            assert printed(got) == printed(eager), case[0]
        assert not graphs[0].fallbacks, case[0]


@each(RAISES_IN_EAGER)
def test_torch_mlir_does_not_raise_where_eager_does(case):
    (fn, tensors), (fused, inputs) = as_function(case), by_torch_mlir(case)
    fused(*inputs)
    with pytest.raises((IndexError, RuntimeError)):
        fn(*tensors)


@each(DOES_NOT_FUSE)
def test_torch_mlir_gives_nothing_that_fuses(case):
    with pytest.raises(LocatedError):
        by_torch_mlir(case)


@each(CRASHES)
def test_torch_mlir_crashes(case):
    def lower():
        faulthandler.disable()
        by_torch_mlir(case)

    child = multiprocessing.get_context("fork").Process(target=lower, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGSEGV


@pytest.mark.parametrize(("case", "op"), COSTS_MORE, ids=[str(case[0]) for case, _ in COSTS_MORE])
def test_torch_mlir_makes_a_slower_kernel(case, op):
    fn, tensors = as_function(case)
    (ours,) = check(fn, *tensors, keeps_stages=True).kernels
    assert op in by_torch_mlir(case)[0].text
    assert op not in ours.stages[0].text


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_mlirs_linalg_fuses_among_our_own_ops(device, dynamic):
    def fn(x, index):
        masked = x.t().tril(x.shape[0] - 9).flip(1)[index]
        return masked.argmax(1), masked.cumsum(1), masked.triu()

    x = normal(8, 6).round()
    check_exactly(fn, x, INDEX, device=device, dynamic=dynamic)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dot_product_fuses_and_accumulates_in_float32(device, dtype):
    x = normal(4096, dtype=dtype)
    check(lambda x: torch.dot(x.abs(), x + 9), x, device=device, kernels=1)


@pytest.mark.parametrize("device", DEVICES)
def test_bucketize_with_ties_nan_and_mixed_types(device):
    def fn(x, edges):
        sides = [torch.bucketize(x, edges, right=right) for right in (False, True)]
        return *sides, torch.bucketize(x, edges.nan_to_num(9, 9, -9).long(), out_int32=True)

    x = tensor([-math.inf, -1, -0.0, 0, 0.5, 2, 3, math.inf, math.nan]).bfloat16()
    check_exactly(fn, x, tensor([-math.inf, 0, 0.501, 2, 2, math.inf]), device=device)
