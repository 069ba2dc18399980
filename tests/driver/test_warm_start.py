"""A graph that is in the cache is neither traced by AOTAutograd nor fused again."""

import contextlib
import io
import subprocess
import sys

import pytest
import torch
from export_harness import profiled
from harness import numbers

import mlirfuse
from mlirfuse.driver import backend, regions
from mlirfuse.driver.cache import disk, stored_graph
from mlirfuse.driver.variants import kernel

pytestmark = pytest.mark.filterwarnings("error::mlirfuse.FallbackWarning")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The kinds of the graphs that have been compiled since the last `restart`."""
    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torchs"))
    kinds, compile_graph = [], backend.compile_graph
    monkeypatch.setattr(
        backend, "compile_graph", lambda *a: kinds.append(a[2]) or compile_graph(*a)
    )
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield kinds


def restart(kinds, fn, **options):
    torch._dynamo.reset()
    kinds.clear()
    return mlirfuse.compile(fn, **options)


def on_kernels(fn, *arguments):
    fn(*arguments)  # tracing calls the operators too
    result, called = profiled(lambda: fn(*arguments))
    assert not called & {"aten::exp", "aten::tanh", "aten::mul"}, called
    return result


def layer(x, weight):
    return ((x @ weight).tanh() * 3).softmax(-1)


X, WEIGHT = numbers(6, 8) / 4, numbers(8, 8) / 4


def test_both_passes_are_warm_and_may_retain_their_graph_or_batch_it(compiled):
    def gradients(fn, **keywords):
        weight = WEIGHT.clone().requires_grad_()
        result = fn(X, weight)
        if keywords:
            return [torch.autograd.grad(result, weight, **keywords) for _ in range(2)]
        return torch.autograd.grad(result, weight, X)

    cold = gradients(restart(compiled, layer))
    assert compiled == ["forward", "backward"]
    warm = restart(compiled, layer)
    torch.testing.assert_close(gradients(warm), cold, rtol=0, atol=0)
    for seeds in X, torch.stack([X, -X]):
        keywords = {"grad_outputs": seeds, "is_grads_batched": seeds.dim() == 3}
        results = (gradients(fn, retain_graph=True, **keywords) for fn in (warm, layer))
        torch.testing.assert_close(*results)
    assert compiled == []


def test_a_warm_graph_compiles_new_variants_and_falls_back(compiled, monkeypatch):
    def total(x, indices):
        return x[indices].exp().sum()

    x, few, many = numbers(10) / 4, torch.arange(7), torch.arange(1 << 20) % 10
    restart(compiled, total, dynamic=True)(x, few)
    warm = restart(compiled, total, dynamic=True)
    torch.testing.assert_close(on_kernels(warm, x, many), total(x, many))
    with pytest.raises(IndexError, match="out of bounds"):
        warm(x, few + 5)
    monkeypatch.setattr(kernel, "cached_binary", None)
    with pytest.warns(mlirfuse.FallbackWarning, match="test_warm_start.py"):
        torch.testing.assert_close(warm(x, many[:3000]), total(x, many[:3000]))
    assert compiled == []


def test_guards_from_tracing_hold_for_a_warm_graph(compiled):
    def norm(x, order):
        return torch.linalg.vector_norm(x, order)  # only our decomposition asks for the order

    for orders, graphs in ((2, 3), 2), ((3, 2), 0), ((2, 4), 1):
        fn = restart(compiled, norm, dynamic=True)
        for order in orders:
            torch.testing.assert_close(fn(X, order), norm(X, order))
        assert len(compiled) == graphs


def test_updates_bodies_and_constants_are_warm(compiled):
    def step(x, y):
        x.mul_(torch.tensor([1.0, 2.0, 3.0, 4.0]))
        return torch.cond(y.sum() > 0, torch.tanh, torch.exp, (x + y,))

    for kinds in ["inference"], []:
        fn = restart(compiled, step)
        for second in slice(4, 8), slice(2, 6):
            ours, theirs = torch.arange(8.0) / 8, torch.arange(8.0) / 8
            expected = (theirs[:4].mul_(torch.arange(1, 5)) + theirs[second]).tanh()
            torch.testing.assert_close((fn(ours[:4], ours[second]), ours), (expected, theirs))
        assert compiled == kinds


def test_what_changes_the_code_changes_the_key(compiled, monkeypatch):
    def scaled(factor):
        return lambda x: x * torch.tensor([factor] * 8)

    def misses(fn=layer, arguments=(X, WEIGHT), context=None, **options):
        with context or contextlib.nullcontext():
            result = restart(compiled, fn, **options)(*arguments)
            torch.testing.assert_close(result, fn(*arguments))
        return bool(compiled)

    assert (misses(), misses()) == (True, False)
    assert misses(arguments=(X, WEIGHT.t()))
    assert misses(context=torch.autocast("cpu"))
    assert misses(context=torch._functorch.config.patch(cse=False))
    assert misses(gemm_template=False)
    assert [misses(scaled(factor), [X]) for factor in (2.0, 3.0, 2.0)] == [True, True, False]
    monkeypatch.setattr(disk, "compiler_fingerprint", lambda: "a later release")
    assert misses()


def test_what_is_never_warm(compiled, monkeypatch, tmp_path):
    @torch.library.custom_op("warm_start::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def is_cold_twice(fn, **options):
        for _ in range(2):
            restart(compiled, fn, **options)(X)
        return bool(compiled)

    twice.register_fake(torch.empty_like)
    assert not is_cold_twice(lambda x: x + 1)
    assert is_cold_twice(lambda x: twice(x) + 1)
    assert is_cold_twice(lambda x: x + 1, check=True)
    assert is_cold_twice(lambda x: x + 1, dump_dir=tmp_path / "dump")
    with monkeypatch.context() as patch, pytest.warns(mlirfuse.FallbackWarning):
        patch.setattr(regions, "import_region", None)
        patch.setattr(regions, "write_reproducer", None)
        assert is_cold_twice(lambda x: x + 2)
    monkeypatch.setenv("MLIRFUSE_CACHE_SIZE_MB", "0")
    assert is_cold_twice(lambda x: x + 1)


def damage(folder):
    for path in (path for path in folder.rglob("*") if path.is_file() and path.stat().st_size):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def test_damage_is_a_miss_and_is_mended(compiled, tmp_path):
    restart(compiled, layer)(X, WEIGHT)
    damage(tmp_path)
    for kinds in ["inference"], []:
        torch.testing.assert_close(restart(compiled, layer)(X, WEIGHT), layer(X, WEIGHT))
        assert compiled == kinds


def test_cache_artifacts_bring_the_graph_and_its_machine_code(compiled, tmp_path, monkeypatch):
    torch.compiler._cache.CacheArtifactManager.clear()
    restart(compiled, layer)(X, WEIGHT)
    saved, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path / "elsewhere"))
    torch.compiler.load_cache_artifacts(saved)
    with monkeypatch.context() as patch:
        patch.setattr(stored_graph, "FusedKernel", None)
        result = on_kernels(restart(compiled, layer), X, WEIGHT)
    torch.testing.assert_close(result, layer(X, WEIGHT))
    assert compiled == []
    damage(tmp_path / "torchs")
    restart(compiled, layer)(X, WEIGHT)
    assert compiled == ["inference"]


def update(x, y, weight):
    x.add_(1)
    return ((x * y) @ weight).tanh()


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_aot_compile(compiled, tmp_path, monkeypatch):
    def results(fn, overlaps):
        x, weight = X.clone(), WEIGHT.clone().requires_grad_()
        result = fn(x, x.view(6, 8) if overlaps else X, weight)
        return x, result, torch.autograd.grad(result.sum(), weight)

    example = X.clone(), X, WEIGHT.clone().requires_grad_()
    function = torch.compile(update, backend="mlirfuse", fullgraph=True).aot_compile((example, {}))
    function.save_compiled_function(path := tmp_path / "function")
    assert compiled == ["forward", "backward"]
    loaded = torch.compiler.load_compiled_function(io.BytesIO(path.read_bytes()))
    on_kernels(loaded, *example)
    for fn, overlaps in (function, False), (loaded, False), (loaded, True):
        torch.testing.assert_close(results(fn, overlaps), results(update, overlaps))
    assert compiled == ["forward", "backward"]
    monkeypatch.setattr(stored_graph, "compiler_fingerprint", lambda: "a later release")
    with pytest.raises(mlirfuse.LoadError, match="another build of mlirfuse"):
        torch.compiler.load_compiled_function(io.BytesIO(path.read_bytes()))


def test_a_second_process_is_warm(compiled, monkeypatch):
    script = """
import torch
from mlirfuse.driver import backend
backend.compile_graph = None
print(torch.compile(lambda x: x.exp().sum(), backend="mlirfuse", dynamic=True)(torch.zeros(9)))
"""
    torch.compile(lambda x: x.exp().sum(), backend="mlirfuse", dynamic=True)(torch.zeros(5))
    monkeypatch.delenv("TORCHINDUCTOR_AUTOGRAD_CACHE")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "tensor(9.)\n", done.stderr
