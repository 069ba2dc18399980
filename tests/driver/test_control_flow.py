"""The bodies of branches, loops and repeated regions run our kernels, and give eager's results."""

import pytest
import torch
from harness import DEVICES, Compiled, check, check_backward, numbers
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import mlirfuse
from mlirfuse.dumps import read_dumps

pytestmark = pytest.mark.sliced


def norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1)


block = torch.compiler.nested_compile_region(lambda x: norm(x) + 1)


def branch(x):
    return torch.cond(x.sum() > 0, norm, lambda x: x.sin(), (x,))


def loop(x):
    start = x.new_zeros((), dtype=torch.int64), x
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, norm(x)), start)[1]


def scanned(x):
    return scan(lambda state, row: (norm(state + row).tanh(), state * row), x[0] * 2, x)[1]


def mapped(x):
    return map_rows(norm, x)


def repeated(x):
    return block(block(block(x)))


def nested(x):
    return torch.cond(x.sum() != 0.5, loop, lambda x: x.sin(), (x,))


PROGRAMS = [branch, loop, scanned, mapped, repeated]


def bodies(compiled):
    """The graphs other than the whole, in which kernels ran."""
    ran = (g.name for g in compiled.graphs if any(region.kernels for region in g.regions))
    return [name for name in ran if "_" in name]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [*PROGRAMS, nested])
def test_a_body_is_compiled(fn, dynamic):
    compiled = check(fn, numbers(5, 24).abs(), dynamic=dynamic)
    count = len(compiled.graphs)
    check(fn, -numbers(*((7, 40) if dynamic else (5, 24))).abs(), compiled=compiled)
    assert bodies(compiled)
    assert len(compiled.graphs) == count


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("fn", [branch, loop, repeated])
def test_a_body_on_a_gpu(fn, device):
    assert bodies(check(fn, numbers(5, 24), device=device))


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(("fn", "dynamic"), [*((fn, False) for fn in PROGRAMS), (repeated, True)])
def test_gradients(fn, dynamic):
    compiled = check_backward(fn, numbers(5, 24).abs(), dynamic=dynamic)
    assert any(name.startswith("backward") for name in bodies(compiled))


@pytest.mark.parametrize("fn", [repeated, lambda x: branch(branch(x))])
def test_a_repeated_body_compiles_once(fn):
    assert len(bodies(check(fn, numbers(5, 24).abs()))) == 1


def test_a_loop_that_counts_in_python_and_may_not_run():
    def fn(x, limit):
        return torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, x * i + 1), (0, x))[1]

    compiled = Compiled(fn, dynamic=True)
    for limit in (3, 0):
        check(fn, numbers(5, 24), limit, compiled=compiled)
    assert bodies(compiled)


def test_a_repeated_region_updates_its_operand():
    @torch.compiler.nested_compile_region
    def step(cache, x):
        cache[1] = x * 2
        return cache[:2].sum(0)

    def fn(cache, x):
        return step(cache, step(cache, x)), cache

    compiled = Compiled(fn)
    with torch.no_grad():
        results = [f(numbers(5, 24), numbers(24)) for f in (compiled, fn)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert bodies(compiled)


def test_explain_and_dumps_show_a_body(tmp_path):
    report = mlirfuse.explain(loop, numbers(5, 24), dump_dir=tmp_path)
    assert "while_loop_body" in str(report)
    assert not report.fallbacks
    dumped = [g for g in read_dumps(tmp_path) if "while_loop_body" in g.name]
    assert any("aten.rsqrt" in str(k.ops) for g in dumped for r in g.regions for k in r.kernels)
