"""Symbolic sizes: hints, sizes that depend on data, size classes and 64-bit indices."""

import mmap

import pytest
import torch
from harness import DEVICES, Compiled, check, device_named, numbers, on

import mlirfuse
from mlirfuse.runtime import kernel
from mlirfuse.schedule.transforms import parse_plan

pytestmark = pytest.mark.sliced

every_device = pytest.mark.parametrize("device", DEVICES)
# The CPU only splits for several cores.
WITH_CORES = ["cpu:cores=4", *DEVICES[1:]]


def total(x):
    return x.sum()


def row_sums(x):
    return x.sum(-1)


def softmax(x):
    return x.softmax(-1)


@pytest.mark.parametrize("device", WITH_CORES)
@pytest.mark.parametrize("sizes", [(100, 400_001), (400_001, 100)], ids=["grows", "shrinks"])
def test_one_graph_gives_each_size_its_own_plan(sizes, device):
    compiled = Compiled(total, device, dynamic=True)
    for size in sizes:
        check(total, numbers(size), device=device, compiled=compiled, kernels=1)
    assert len(compiled.graphs) == 1
    assert [parse_plan(plan).split for plan in compiled.plans] == [n > 100 for n in sizes]


@every_device
def test_one_graph_serves_short_rows_and_long_ones(device):
    compiled = Compiled(softmax, device, dynamic=True)
    for shape in [(700, 12), (2, 70001), (700, 12), (9, 197)]:
        check(softmax, numbers(*shape), device=device, compiled=compiled, kernels=1)
    assert len(compiled.graphs) == 1
    assert [k.extents for k in compiled.kernels] == [(700, 12), (2, 70001), (9, 197)]


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_dynamic_kernel_has_the_static_plan(device):
    x = numbers(9, 768)
    static, dynamic = (check(softmax, x, device=device, dynamic=flag) for flag in (False, True))
    assert static.plans == dynamic.plans


@every_device
def test_past_the_bound_a_general_variant_serves(device, monkeypatch):
    monkeypatch.setattr(kernel, "MOST_VARIANTS", 2)
    compiled = Compiled(row_sums, device, dynamic=True)
    for shape in [(50, 3), (5, 40), (3, 9001), (2, 70000), (5, 8), (9, 1000)]:
        check(row_sums, numbers(*shape), device=device, compiled=compiled)
    assert [k.reason for k in compiled.kernels][2:] == ["past 2 variants"]


@pytest.mark.parametrize("device", WITH_CORES)
def test_a_hint_compiles_ahead_of_time(device):
    compiled = check(total, numbers(100), device=device, dynamic=True, hints={"x": {0: 1 << 24}})
    assert [k.extents for k in compiled.kernels] == [(1 << 24,), (100,)]
    assert parse_plan(compiled.plans[0]).split


@pytest.mark.sliced(most=1)
@every_device
@pytest.mark.parametrize("hint", [{0: 1, 1: 1}, {0: 1 << 40, -1: 1 << 61}], ids=["tiny", "vast"])
def test_an_absurd_hint_changes_no_result(hint, device):
    def fn(x):
        y = x - x.amax(-1, keepdim=True)
        return y.sum(0), y.cumsum(-1)

    check(fn, numbers(37, 50), device=device, dynamic=True, hints={"x": hint})


def test_a_hint_for_no_argument_is_an_error():
    with pytest.raises(mlirfuse.OptionError, match="'y' names no argument: there are x"):
        mlirfuse.compile(total, hints={"y": {0: 8}})


def test_a_hint_for_no_axis_is_an_error():
    with pytest.raises(Exception, match="names axis 2, but it has 1 dimensions"):
        Compiled(total, dynamic=True, hints={"x": {2: 8}})(numbers(5))


def test_hint_override_reaches_the_ir():
    x = numbers(100)
    torch._dynamo.mark_dynamic(x, 0, hint_override=7654321)
    (graph,) = check(total, x, dynamic=None, keeps_stages=True).graphs
    assert any("hint = 7654321" in stage.text for stage in graph.regions[0].stages)


@every_device
def test_an_unbacked_size_serves_zero_and_one_too(device):
    compiled = Compiled(softmax, device, dynamic=None)
    for rows in (5, 1, 0, 300):
        x = on(device, numbers(rows, 20))
        torch._dynamo.decorators.mark_unbacked(x, 0)
        check(softmax, x, device=device, compiled=compiled, kernels=1)
    assert len(compiled.graphs) == 1


@every_device
def test_a_size_that_comes_from_a_mask(device):
    def fn(x, limit):
        return (x[x > limit] * 2).sum()

    compiled, x = Compiled(fn, device), numbers(5000)
    for limit in (0, 9, -9):
        arguments = on(device, (x, torch.tensor(limit)))
        assert compiled(*arguments) == fn(*arguments)
    assert len(compiled.graphs) == 1
    assert compiled.fallbacks == ["aten.index.Tensor"]
    assert any("aten.sum" in k.ops for k in compiled.kernels)


@pytest.mark.parametrize("extreme", ["max", "min", "amax", "argmin"])
def test_the_extreme_of_nothing_is_an_error(extreme):
    compiled, x = Compiled(lambda x: getattr(x[x > 0], extreme)()), numbers(50)
    assert compiled(x) == getattr(x[x > 0], extreme)()
    with pytest.raises((RuntimeError, IndexError)):
        compiled(-x.abs())


@every_device
def test_a_size_from_item_has_its_checked_bounds(device):
    def fn(x, count):
        n = count.item()
        torch._check(n >= 3)
        torch._check(n <= 4321)
        return (x[:n] + 1).sum()

    compiled = Compiled(fn, device, keeps_stages=True)
    for count in (3, 4321, 100):
        check(fn, numbers(5000), torch.tensor(count), device=device, compiled=compiled, kernels=1)
    (graph,) = compiled.graphs
    assert any("max = 4321" in s.text and "min = 3" in s.text for s in graph.regions[0].stages)
    with pytest.raises(RuntimeError, match="4321"):
        compiled(*on(device, (numbers(5000), torch.tensor(4322))))


@every_device
@pytest.mark.parametrize(
    "shrunk",
    [lambda x: x[1:], lambda x: x[::2], lambda x: x.diagonal(0, 0, 1)[:-1, None]],
    ids=["difference", "quotient", "minimum"],
)
def test_a_computed_size_of_one_broadcasts(shrunk, device):
    def fn(x, y):
        return shrunk(x) * y, shrunk(x).expand_as(y).sum(0)

    check(fn, numbers(2, 6), numbers(5, 6), device=device, dynamic=True)


@pytest.mark.sliced(most=1)
@every_device
def test_the_order_of_a_norm_as_an_argument(device):
    def fn(x, order):
        return torch.linalg.vector_norm(x, order, 1)

    compiled = Compiled(fn, device, dynamic=True)
    for rows, order in [(5, 2), (5, 3), (7, 2), (7, -2)]:
        check(fn, numbers(rows, 33), order, device=device, compiled=compiled)
    assert len(compiled.graphs) == 3


def _untouched_bytes(count, device):
    if device == "cuda":
        return torch.zeros(count, dtype=torch.int8, device="cuda")
    return torch.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE), dtype=torch.int8)


@every_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_past_two_to_the_32(dynamic, device):
    def fn(x):
        return x.sum(1), x.amax(0), x.flip(0) + 1

    stride = (1 << 30) + 16
    x = _untouched_bytes(4 * stride + 100, device).as_strided((5, 100), (stride, 1))
    check(fn, x.copy_(numbers(5, 100)), device=device, dynamic=dynamic)


@pytest.mark.parametrize("device", ["cpu", *DEVICES[2:]])
def test_more_than_two_to_the_31_elements(device):
    rows, width = (1 << 15) + 2, 1 << 16
    a, b = on(device, [torch.zeros(n, dtype=torch.int8) for n in (rows, width)])
    a[-1], b[77] = 1, 1
    compiled = Compiled(lambda a, b: (a[:, None] + b).argmax(), device)
    assert compiled(a, b) == (rows - 1) * width + 77 > 1 << 31
    assert len(compiled.kernels) == 1


@pytest.mark.parametrize("device", ["cpu:cores=4", "emulator"])
@pytest.mark.parametrize("shape", [(64, 4096), (3, 100_000), (20_000, 16)])
def test_partial_results_take_little_memory(shape, device, monkeypatch):
    def fn(x):
        y = x - x.amax(-1, keepdim=True)
        return y.sum(0), y.sum(), y.sum(1)

    allocated, where = [], device_named(device)

    def allocate(*layout):
        allocated.append(where.allocate(*layout))
        return allocated[-1]

    monkeypatch.setattr(where, "builtins", where.builtins._replace(allocate=allocate))
    x = numbers(*shape)
    check(fn, x, device=device)
    results = sum(result.nbytes for result in fn(x))
    assert results <= sum(t.nbytes for t in allocated) < results + max(x.nbytes / 10, 1 << 20)


def test_pieces_whose_bounds_come_from_data():
    def fn(x, cuts):
        return [piece * 2 for piece in torch.tensor_split(x, cuts)]

    compiled, x = Compiled(fn, dynamic=True), numbers(9, 4)
    for cuts in map(torch.tensor, ([2, 5], [1, 8])):
        torch.testing.assert_close(compiled(x, cuts), fn(x, cuts), rtol=0, atol=0)
    assert compiled.kernels


def test_a_hint_that_the_graph_cannot_have_changes_no_result():
    def fn(x):
        return x.sum(0).unflatten(0, (-1, 4)).sum((0, 1))

    check(fn, numbers(4, 4, 16), dynamic=True, hints={"x": {1: 1}})
