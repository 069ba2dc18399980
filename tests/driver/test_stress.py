"""Threads, forks, many shapes, many calls, interruptions and very large graphs."""

import contextlib
import functools
import gc
import operator
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import DEVICES, Compiled, check, device_named, numbers, on
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import mlirfuse
from mlirfuse.backends import machine_code
from mlirfuse.driver.graph import compile_graph
from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.binaries import cached_binary
from mlirfuse.frontend.partition.partitioner import Constraints, Partitioner, Region
from mlirfuse.options import Options
from mlirfuse.passes.fusion.merging import MOST_BUFFERS
from mlirfuse.records import GraphRecord
from mlirfuse.runtime.kernel import MOST_VARIANTS

NATIVE = ["cpu", *DEVICES[2:]]


def centred(x):
    return (x - x.amax(-1, keepdim=True)).sum(-1)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def nothing_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path))
    cached_binary.cache_clear()


def test_the_same_bits_on_any_number_of_threads():
    def fn(x):
        rows = x.softmax(1)
        return x.sum(), x.var(0), rows.sum(0), rows.square().sum(), x.flatten().cumsum(0)

    compiled, x, results = Compiled(fn, "cpu:cores=8"), torch.randn(700, 1001), []
    for count in (1, 2, 3, 7):
        with threads(count):
            results.append(compiled(x))
    assert any("parts" in plan for plan in compiled.plans)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_the_same_bits_on_every_run(device):
    compiled = Compiled(lambda x: (x.sum(), x.cumsum(0)), device)
    x = on(device, torch.randn(100_003))
    first = compiled(x)
    assert all("parts" in plan for plan in compiled.plans)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)


@pytest.mark.parametrize("device", NATIVE)
def test_first_calls_from_several_threads(device, nothing_cached):
    shared, start = Compiled(centred, device, dynamic=True), threading.Barrier(4)
    shared(on(device, numbers(5, 6)))

    def work(number):
        x = on(device, numbers(3 + number, 7 ** (2 + number)))
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else contextlib.nullcontext():
            return all(torch.equal(shared(x), centred(x)) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert len(shared.kernels) > 2


class _Compiling(torch.utils.data.Dataset):
    def __init__(self):
        self.compiled = Compiled(centred, dynamic=True)

    def __len__(self):
        return 2

    def __getitem__(self, number):
        return self.compiled(numbers(*[(600, 500), (70, 3)][number])), len(self.compiled.kernels)


def test_a_forked_data_loader_runs_and_compiles(nothing_cached):
    data = _Compiling()
    with threads(2):
        data[0]  # starts a pool of threads, which the child will not have
        loader = torch.utils.data.DataLoader(
            data, batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=120
        )
        (old, _), (new, variants) = loader
    assert torch.equal(old, centred(numbers(600, 500)))
    assert torch.equal(new, centred(numbers(70, 3)))
    assert variants > len(data.compiled.kernels)


@pytest.mark.parametrize("device", NATIVE)
def test_a_thousand_shapes_share_one_graph_and_few_variants(device):
    compiled = Compiled(centred, device, dynamic=True)
    for number in range(1000):
        x = on(device, numbers(2 + number % 37, 3 + number))
        assert torch.equal(compiled(x), centred(x))
    assert len(compiled.graphs) == 1
    assert 0 < len(compiled.kernels) <= MOST_VARIANTS + 1


def _resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("device", NATIVE)
def test_calls_leave_no_memory_behind(device):
    compiled, x = mlirfuse.compile(centred, strict=True), on(device, numbers(4, 8))
    readings = []
    for count in (1000, 100_000):
        for _ in range(count):
            compiled(x)
        readings.append(_resident_bytes())
    assert readings[1] - readings[0] < 1 << 19  # less than the smallest object for each call


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_the_call_after_an_interrupted_compile_works(error, monkeypatch, nothing_cached):
    def interrupt(*_):
        raise error

    compiled = Compiled(centred)
    with monkeypatch.context() as patch:
        patch.setattr(machine_code, "cpu_object", interrupt)
        with pytest.raises(error):
            compiled(numbers(5, 9))
    check(centred, numbers(5, 9), compiled=compiled, kernels=1)


def check_traced(fn, inputs, device):
    """Without Dynamo, which would take most of the time. Gives the kernels."""
    inputs, record = on(device, inputs), GraphRecord("inference")
    session = Session(Options(strict=True), lambda _: device_named(device), lambda _: record, False)
    traced = make_fx(lambda *xs: tree_leaves(fn(*xs)), tracing_mode="fake")(*inputs)
    compiled = compile_graph(traced, session, record.name)
    torch.testing.assert_close(compiled(list(inputs)), tree_leaves(fn(*inputs)), rtol=0, atol=0)
    assert not record.fallbacks
    return [kernel for region in record.regions for kernel in region.kernels]


@pytest.mark.long
def test_a_chain_of_five_thousand_ops():
    def fn(x):
        for _ in range(2500):
            x = (x - 1).abs()
        return x

    assert 0 < len(check_traced(fn, [numbers(40) * 1000], "cpu")) < 50


def test_a_chain_of_a_thousand_views():
    def fn(x):
        for _ in range(500):
            x = x.t().flip(0)
        return x[1:].t() + 1

    assert check_traced(fn, [numbers(4, 6)], "cpu")


def _pairwise_sum(xs):
    return xs[0] if len(xs) == 1 else _pairwise_sum(xs[::2]) + _pairwise_sum(xs[1::2])


WIDE = {
    "sum": (200, lambda *xs: functools.reduce(operator.add, xs)),
    "tree": (256, lambda *xs: _pairwise_sum(xs)),
    "outputs": (100, lambda *xs: [x + 1 for x in xs]),
    "reductions": (40, lambda x, *xs: [(x * other).sum(0) for other in xs]),
}


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WIDE)
def test_hundreds_of_tensors_are_cut_to_fit(name, device, monkeypatch):
    where, buffers = device_named(device), []
    launcher = type(where).launcher

    def counting(self, request):
        buffers.append(request.changing.size // 8 - 2)
        return launcher(self, request)

    monkeypatch.setattr(type(where), "launcher", counting)
    count, fn = WIDE[name]
    check_traced(fn, [numbers(3, 4) + number for number in range(count)], device)
    assert len(buffers) < count / 10
    assert max(buffers) <= 2 * MOST_BUFFERS


def test_a_gpu_kernel_reads_a_cpu_scalar_before_its_update():
    def fn(x, step):
        return x * step, step.copy_(step + 1)

    with FakeTensorMode():
        graph = make_fx(fn)(torch.empty(4, device="cuda"), torch.empty(())).graph
    regions = [
        step
        for step in Partitioner(graph, lambda _: None).steps(Constraints())
        if isinstance(step, Region)
    ]
    assert [(r.device.type, len(r.updates)) for r in regions] == [("cuda", 0), ("cpu", 1)]
