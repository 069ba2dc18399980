# ruff: noqa: E501 (an op of MLIR reads best on one line)
"""Linalg as other tools write it, normalised, split, fused and run against torch."""

import math

import pytest
import torch
from harness import DEVICES
from linalg_harness import TORCH_TYPES, Fused, generic
from torch_mlir import fx, ir

import mlirfuse
from mlirfuse.errors import LocatedError
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline

pytestmark = pytest.mark.sliced

NAN, INF = math.nan, math.inf
everywhere = pytest.mark.parametrize("device", DEVICES)


def same(got, *expected):
    torch.testing.assert_close(got, expected, equal_nan=True)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def integers(*shape, low=-3, high=4):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def folding(op, dtype="f32"):
    return f"%s = arith.{op} %a, %b : {dtype}\n linalg.yield %s : {dtype}"


ROWS = "i, j", "?x?xf32"


@everywhere
def test_named_ops_fuse_into_one_kernel_and_share_their_symbols(device):
    fused = Fused(
        """func.func @f(%x: tensor<?x?xf32>, %y: tensor<?x?xf32>, %bias: tensor<?xf32>) -> tensor<?x?xf32> {
      %t = linalg.transpose ins(%y : tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) permutation = [1, 0]
      %b = linalg.broadcast ins(%bias : tensor<?xf32>) outs(%x : tensor<?x?xf32>) dimensions = [0]
      %m = linalg.map { arith.mulf } ins(%x, %t : tensor<?x?xf32>, tensor<?x?xf32>) outs(%x : tensor<?x?xf32>)
      %a = linalg.elementwise kind=#linalg.elementwise_kind<add> ins(%m, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) -> tensor<?x?xf32>
      %h = math.tanh %a : tensor<?x?xf32>
      %s = linalg.softmax dimension(1) ins(%h : tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) -> tensor<?x?xf32>
      return %s : tensor<?x?xf32>
    }""",
        device,
    )
    assert (len(fused.program.symbols), len(fused.region.kernels)) == (2, 1)
    for rows, columns in [(5, 37), (33, 1)]:
        x, y, bias = randn(rows, columns), randn(columns, rows), randn(columns)
        same(fused(x, y, bias), (x * y.T + bias).tanh().softmax(1))


@everywhere
def test_matmul_adds_to_its_outs(device):
    text = """func.func @f(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>, %c: tensor<?x?xf32>) -> tensor<?x?xf32> {
      %r = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
      return %r : tensor<?x?xf32>
    }"""
    a, b, c = randn(5, 19), randn(19, 7), randn(5, 7)
    same(Fused(text, device)(a, b, c), torch.addmm(c, a, b))


def test_convolution_reads_at_sums_of_loops():
    text = """func.func @f(%x: tensor<20xf32>, %w: tensor<3xf32>) -> tensor<18xf32> {
      %zero = arith.constant dense<0.0> : tensor<18xf32>
      %r = linalg.conv_1d ins(%x, %w : tensor<20xf32>, tensor<3xf32>) outs(%zero : tensor<18xf32>) -> tensor<18xf32>
      return %r : tensor<18xf32>
    }"""
    x, w = randn(20), randn(3)
    same(Fused(text)(x, w), x.unfold(0, 3, 1) @ w)


@pytest.mark.parametrize(
    ("index", "place"),
    [
        ("(8 - i) floordiv 2", lambda i: (8 - i) // 2),
        ("(-i) floordiv 3 + 4", lambda i: -i // 3 + 4),
        ("(-i) ceildiv 2 + 4", lambda i: 4 - i // 2),
        ("(-i) mod 5", lambda i: -i % 5),
    ],
    ids=["split", "floor", "ceiling", "remainder"],
)
def test_a_map_may_divide_a_negative_number(index, place):
    text = generic([("i", "9xf32"), ("0", "5xf32")], [("i", "9xf32", "0.0")], folding("addf"))
    x, y = randn(9), randn(5)
    fused = Fused(text.replace("-> (0)", f"-> ({index})"))
    same(fused(x, y), x + y[place(torch.arange(9))])


@pytest.mark.parametrize(
    ("body", "start", "expected"),
    [
        ("%s = arith.addf %b, %a : f32", "5.0", lambda x: x.sum(1) + 5),
        ("%s = arith.subf %b, %a : f32", "1.0", lambda x: 1 - x.sum(1)),
        ("%s = math.fma %a, %a, %b : f32", "0.0", lambda x: x.square().sum(1)),
        ("%s = arith.maximumf %a, %b : f32", "1.5", lambda x: x.amax(1).clamp(min=1.5)),
        (
            "%e = math.exp %a : f32\n %p = arith.addf %b, %e : f32\n %s = arith.addf %a, %p : f32",
            "0.0",
            lambda x: (x.exp() + x).sum(1),
        ),
        (
            "%p = arith.cmpf olt, %a, %b : f32\n %s = arith.select %p, %a, %b : f32",
            "-1.5",
            lambda x: x.amin(1).clamp(max=-1.5),
        ),
        (
            """%high = arith.maximumf %a, %b : f32
            %low = arith.minimumf %a, %b : f32
            %gap = arith.subf %low, %high : f32
            %e = math.exp %gap : f32
            %l = math.log1p %e : f32
            %s = arith.addf %high, %l : f32""",
            "2.0",
            lambda x: x.logsumexp(1).logaddexp(torch.tensor(2.0)),
        ),
    ],
    ids=["start", "minus", "fma", "max-start", "chain", "select", "logaddexp"],
)
@everywhere
def test_bodies_that_mix_work_with_the_combiner(device, body, start, expected):
    text = generic([ROWS], [("i", "?xf32", start)], body + "\n linalg.yield %s : f32", "j")
    x = randn(9, 21)
    same(Fused(text, device)(x), expected(x))


@pytest.mark.parametrize(
    ("op", "dtype", "step"),
    [
        ("maxnumf", "f32", torch.fmax),
        ("minnumf", "f64", torch.fmin),
        ("andi", "i1", torch.logical_and),
        ("ori", "i1", torch.logical_or),
        ("xori", "i32", torch.bitwise_xor),
        ("andi", "i16", torch.bitwise_and),
        ("maxsi", "i8", torch.maximum),
        ("muli", "i64", torch.mul),
        ("maxui", "i8", lambda a, b: torch.maximum(a.byte(), b.byte()).char()),
    ],
)
@everywhere
def test_each_kind_of_combiner(device, op, dtype, step):
    text = generic([("i, j", f"?x?x{dtype}")], [("i", f"?x{dtype}")], folding(op, dtype), "j")
    x = integers(12, 4, low=-2, high=2).to(TORCH_TYPES[dtype])
    if x.is_floating_point():
        x[0], x[1, :2] = NAN, NAN
    start = expected = x[:, 0].clone()
    for column in x.T[1:]:
        expected = step(expected, column)
    same(Fused(text, device)(x[:, 1:].contiguous(), start), expected)


def test_half_types_accumulate_in_float32():
    text = generic([("i", "?xbf16")], [("", "bf16", "0.0")], folding("addf", "bf16"), "i")
    ones = torch.ones(1 << 16, dtype=torch.bfloat16)
    same(Fused(text)(ones), ones.sum())


def test_a_reduce_whose_body_is_no_combiner_is_not_taken_for_one():
    text = """func.func @f(%x: tensor<300xf32>) -> tensor<f32> {
      %start = arith.constant dense<3.0> : tensor<f32>
      %r = linalg.reduce ins(%x : tensor<300xf32>) outs(%start : tensor<f32>) dimensions = [0]
        (%in: f32, %sum: f32) {
          %square = arith.mulf %in, %in : f32
          %s = arith.addf %sum, %square : f32
          linalg.yield %s : f32
        }
      return %r : tensor<f32>
    }"""
    x = randn(300)
    same(Fused(text, passes="fuse-split{parts=7}")(x), x.square().sum() + 3)


def test_permuted_results_outs_and_indices():
    body = """%j = linalg.index 1 : index
      %n = arith.index_cast %j : index to i32
      %f = arith.sitofp %n : i32 to f32
      %s = math.fma %a, %f, %b : f32
      linalg.yield %s : f32"""
    x, y = randn(5, 9), randn(9, 5)
    same(Fused(generic([ROWS], [("j, i", "?x?xf32")], body))(x, y), (x * torch.arange(9)).T + y)


def test_sibling_reductions_into_permuted_and_kept_dimensions():
    body = """%s = arith.addf %a, %b : f32
      %m = arith.maximumf %a, %c : f32
      linalg.yield %s, %m : f32, f32"""
    outs = [("k, i", "?x?xf32", "0.0"), ("i, 0, k", "?x1x?xf32", "0xFF800000")]
    x = randn(4, 11, 6)
    fused = Fused(generic([("i, j, k", "?x?x?xf32")], outs, body, "j"))
    same(fused(x), x.sum(1).T, x.amax(1, keepdim=True))


@everywhere
def test_reshapes_slices_casts_and_pads(device):
    text = """func.func @f(%n: index, %x: tensor<?x?x6xf32>, %fill: f32) -> (tensor<?x?xf32>, tensor<6xf32>) {
      %zero = arith.constant 0 : index
      %three = arith.constant 3 : index
      %flat = tensor.collapse_shape %x [[0, 1], [2]] : tensor<?x?x6xf32> into tensor<?x6xf32>
      %rows = tensor.dim %flat, %zero : tensor<?x6xf32>
      %third = arith.divui %rows, %three : index
      %cube = tensor.expand_shape %flat [[0, 1], [2]] output_shape [%third, 3, 6] : tensor<?x6xf32> into tensor<?x3x6xf32>
      %part = tensor.extract_slice %cube[1, 2, 0] [%n, 1, 3] [1, 1, 2] : tensor<?x3x6xf32> to tensor<?x3xf32>
      %any = tensor.cast %part : tensor<?x3xf32> to tensor<?x?xf32>
      %padded = tensor.pad %any low[1, 0] high[0, %n] {
        ^bb0(%i: index, %j: index):
        tensor.yield %fill : f32
      } : tensor<?x?xf32> to tensor<?x?xf32>
      %row = tensor.extract_slice %flat[%n, 0] [1, 6] [1, 1] : tensor<?x6xf32> to tensor<6xf32>
      return %padded, %row : tensor<?x?xf32>, tensor<6xf32>
    }"""
    x = randn(2, 6, 6)
    padded = torch.nn.functional.pad(x.view(4, 3, 6)[1:3, 2, ::2], (0, 2, 1, 0), value=0.5)
    same(Fused(text, device)(x, 0.5, indices=[2]), padded, x.view(12, 6)[2])


def test_concat_and_insert_slice():
    text = """func.func @f(%x: tensor<?x?xf32>, %y: tensor<?x?xf32>, %z: tensor<2xf32>) -> tensor<?x?xf32> {
      %both = tensor.concat dim(1) %x, %y : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
      %r = tensor.insert_slice %z into %both[1, 4] [1, 2] [1, 1] : tensor<2xf32> into tensor<?x?xf32>
      return %r : tensor<?x?xf32>
    }"""
    x, y, z = randn(3, 5), randn(3, 7), randn(2)
    expected = torch.cat([x, y], 1)
    expected[1, 4:6] = z
    same(Fused(text)(x, y, z), expected)


def test_a_gather_divided_by_a_size():
    text = """#id = affine_map<(i) -> (i)>
    func.func @f(%x: tensor<?xf32>, %picks: tensor<4xi32>) -> tensor<4xf32> {
      %zero = arith.constant 0 : index
      %n = tensor.dim %x, %zero : tensor<?xf32>
      %count = arith.index_cast %n : index to i64
      %divisor = arith.sitofp %count : i64 to f32
      %empty = tensor.empty() : tensor<4xf32>
      %r = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
          ins(%picks : tensor<4xi32>) outs(%empty : tensor<4xf32>) {
        ^bb0(%pick: i32, %unused: f32):
        %i = arith.index_cast %pick : i32 to index
        %value = tensor.extract %x[%i] : tensor<?xf32>
        %share = arith.divf %value, %divisor : f32
        linalg.yield %share : f32
      } -> tensor<4xf32>
      return %r : tensor<4xf32>
    }"""
    x, picks = randn(10), torch.tensor([9, 0, 3, 3], dtype=torch.int32)
    same(Fused(text)(x, picks), x[picks] / 10)


def searching(condition, value="arith.select %take, %a, %b", index="i64", start="0xFF800000"):
    """Each row's best value and its index."""
    body = f"""%j = linalg.index 1 : index
      %here = arith.index_cast %j : index to {index}
      {condition}
      %value = {value} : f32
      %index = arith.select %take, %here, %c : {index}
      linalg.yield %value, %index : f32, {index}"""
    return generic([ROWS], [("i", "?xf32", start), ("i", f"?x{index}", "0")], body, "j")


NAN_WINS = """%better = arith.cmpf ugt, %a, %b : f32
  %open = arith.cmpf ord, %b, %b : f32
  %take = arith.andi %better, %open : i1"""
INDEX_BREAKS_TIES = """%greater = arith.cmpf ogt, %a, %b : f32
  %equal = arith.cmpf oeq, %a, %b : f32
  %a_nan = arith.cmpf uno, %a, %a : f32
  %b_number = arith.cmpf ord, %b, %b : f32
  %earlier = arith.cmpi slt, %here, %c : i64
  %tie = arith.andi %equal, %earlier : i1
  %yields = arith.ori %b_number, %earlier : i1
  %nan = arith.andi %a_nan, %yields : i1
  %number = arith.ori %greater, %tie : i1
  %take = arith.ori %number, %nan : i1"""


def ties_and_nans():
    x = integers(6, 101).float()
    x[1, [40, 77]], x[2], x[3], x[4, 100] = NAN, NAN, -INF, 9
    return x


SPLITS = ["normalize", "fuse-split{parts=7}", "fuse-split{parts=9 fan-in=2}"]


@pytest.mark.parametrize("passes", SPLITS)
@pytest.mark.parametrize("condition", [NAN_WINS, INDEX_BREAKS_TIES], ids=["in-order", "combiner"])
@everywhere
def test_argmax_takes_the_first_of_ties_and_nan(device, condition, passes):
    x = ties_and_nans()
    same(Fused(searching(condition), device, passes)(x), *x.max(1))


@pytest.mark.parametrize(
    ("predicate", "takes", "start"),
    [("ogt", torch.gt, -INF), ("oge", torch.ge, -INF), ("olt", torch.lt, -3), ("ole", torch.le, 0)],
)
def test_a_search_gives_what_its_loop_would(predicate, takes, start):
    x = ties_and_nans()
    best, where = torch.full((6,), float(start)), torch.zeros(6, dtype=torch.int32)
    for j, column in enumerate(x.T):
        take = takes(column, best)
        best, where = column.where(take, best), where.masked_fill(take, j)
    literal = "0xFF800000" if start == -INF else float(start)
    text = searching(f"%take = arith.cmpf {predicate}, %a, %b : f32", index="i32", start=literal)
    same(Fused(text)(x), best, where)


def test_argmax_as_torch_mlir_writes_it():
    text = searching("%take = arith.cmpf ogt, %a, %b : f32", "arith.maximumf %a, %b")
    x = integers(6, 101).float()
    same(Fused(text)(x), *x.max(1))


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(
    ("shape", "loops", "dimensions"),
    [
        ("?x?x?", "k", [2]),
        ("?x?x?", "i", [0]),
        ("?x?x?", "ik", [0, 2]),
        ("13x3x29", "ijk", [0, 1, 2]),
    ],
    ids=["inner", "outer", "two-axes", "static"],
)
@pytest.mark.parametrize(("passes", "levels"), [(SPLITS[1], 2), (SPLITS[2], 5)], ids=["2", "5"])
@everywhere
def test_split_sums(device, passes, levels, shape, loops, dimensions):
    kept = [loop for loop in "ijk" if loop not in loops]
    outs = [(", ".join(kept), "?x" * len(kept) + "i64", "0")]
    text = generic([("i, j, k", f"{shape}xi64")], outs, folding("addi", "i64"), loops)
    fused = Fused(text, device, passes)
    assert fused.text.count("linalg.reduce") == levels
    # The second has fewer elements than there are parts.
    for sizes in [(13, 3, 29), (2, 3, 2)][: 1 + ("?" in shape)]:
        x = integers(*sizes, low=1, high=1000)
        same(fused(x), x.sum(dimensions))


def test_split_chooses_its_own_parts():
    text = generic([("i", "1000003xi64")], [("", "i64", "0")], folding("addi", "i64"), "i")
    fused, x = Fused(text, passes="fuse-split{target=sm_90}"), integers(1000003)
    assert "fuse.chunks" in fused.text
    same(fused(x), x.sum())


MEAN_AND_VARIANCE = """%n = arith.addf %c, %f : f32
  %gap = arith.subf %a, %d : f32
  %share = arith.divf %c, %n : f32
  %step = arith.mulf %gap, %share : f32
  %mean = arith.addf %d, %step : f32
  %weighed = arith.mulf %gap, %f : f32
  %both = arith.addf %b, %e : f32
  %squares = math.fma %weighed, %step, %both : f32
  linalg.yield %mean, %squares, %n : f32, f32, f32"""


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("passes", SPLITS)
@everywhere
def test_mean_and_variance_as_one_combiner(device, passes):
    """This combiner gives 0 / 0 on two empty states, which a part with no elements would meet."""
    text = generic([ROWS] * 3, [("i", "?xf32", "0.0")] * 3, MEAN_AND_VARIANCE, "j")
    fused = Fused(text, device, passes)
    for length in (101, 3):
        x = randn(5, length) + 3
        expected = x.mean(1), x.var(1) * (length - 1), torch.full((5,), float(length))
        same(fused(x, torch.zeros_like(x), torch.ones_like(x)), *expected)


@pytest.mark.parametrize(
    "body",
    [
        "%s = arith.subf %a, %b : f32",
        "%s = arith.negf %a : f32",
        "%h = arith.constant 0.5 : f32\n %s = math.fma %b, %h, %a : f32",
        "%h = arith.constant 9.0 : f32\n %t = arith.addf %a, %b : f32\n %s = arith.minimumf %t, %h : f32",
    ],
    ids=["alternating", "last", "decaying", "saturating"],
)
def test_a_body_that_depends_on_the_order_is_refused(body):
    text = generic([ROWS], [("i", "?xf32")], body + "\n linalg.yield %s : f32", "j")
    with pytest.raises(LocatedError, match="cannot be reordered"):
        Fused(text)


class Block(torch.nn.Module):
    def forward(self, x):
        y = torch.nn.functional.layer_norm(x.permute(1, 0, 2).reshape(12, 20), [20]).softmax(-1)
        return y, y.argmax(1), y.mean(0)


def test_the_stock_output_of_torch_mlir():
    x = randn(3, 4, 20)
    text = str(fx.export_and_import(Block(), x, output_type="linalg-on-tensors"))
    assert "fuse." not in text
    same(Fused(text)(x), *Block()(x))


def test_the_output_of_the_importer_is_left_alone():
    report = mlirfuse.explain(Block(), randn(3, 4, 20), target="sm_90")
    with mlir_context():
        module = ir.Module.parse(report.stages["inference/region_0/linalg"])
        before = str(module)
        Pipeline.named("normalize").run(module)
        assert str(module) == before
