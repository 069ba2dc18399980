"""What a user meets when a compilation fails, or a kernel is wrong."""

import re
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled

import mlirfuse
from mlirfuse.driver import regions
from mlirfuse.driver.variants import kernel
from mlirfuse.runtime import cuda_device, devices

# A region compiles with its graph, and a kernel at the first call that needs it.
STEPS = {"region": (regions, "import_region"), "kernel": (kernel, "cached_binary")}


def centre(x):
    return x - x.mean(-1, keepdim=True) / x.shape[0]


@pytest.fixture(params=STEPS)
def broken(request, monkeypatch, tmp_path):
    """Breaks the compiler, and gives a function that mends it."""

    def fail(*_, **__):
        raise RuntimeError("the cause\nin two lines")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*STEPS[request.param], fail)
        yield patch.undo


def test_one_warning_names_the_cause_and_the_line(broken):
    compiled = Compiled(centre, dynamic=True, strict=False)
    with pytest.warns(mlirfuse.FallbackWarning) as caught:
        for x in (torch.randn(4, 8), torch.randn(5, 3000), torch.randn(4, 8)):
            torch.testing.assert_close(compiled(x), centre(x))
    (warning,) = (w for w in caught if w.category is mlirfuse.FallbackWarning)
    line = centre.__code__.co_firstlineno + 1
    assert f"{__file__}:{line}: RuntimeError: the cause" in str(warning.message)


@pytest.mark.sliced
@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [(centre, True), (lambda x: x.mul_(F.dropout(x)).clamp(max=float("inf")), False)],
)
def test_strict_raises_and_the_reproducer_fails_until_the_fix(broken, capsys, fn, dynamic):
    with pytest.raises(Exception, match="could not compile the region at") as error:
        Compiled(fn, dynamic=dynamic)(torch.randn(4, 8))
    script = re.search(r"To reproduce it: python (.*)", str(error.value))[1]
    assert "rand_strided([4, 8], [8, 1], torch.float32, 'cpu')" in Path(script).read_text()
    with pytest.raises(Exception, match="RuntimeError: the cause"):
        runpy.run_path(script)
    broken()
    runpy.run_path(script)
    assert capsys.readouterr().out == "The region compiled.\n"


def test_a_failed_graph_is_dumped_beside_its_reproducer(broken, tmp_path):
    with pytest.raises(Exception, match="the cause"):
        Compiled(centre, dump_dir=tmp_path / "dumps")(torch.randn(4, 8))
    assert (tmp_path / "dumps/000-inference/00-fx.py").exists()
    assert len(list(tmp_path.glob("dumps/mlirfuse_repro_*.py"))) == 1


def test_an_unknown_option_of_torch_compile():
    with pytest.raises(Exception, match="unknown option 'chek': did you mean 'check'"):
        torch.compile(lambda x: x + 1, backend="mlirfuse", options={"chek": True})(torch.ones(2))


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("platform.system", "Darwin", "it needs Linux, and this is Darwin"),
        ("mlirfuse.runtime.cpu_device.has_openmp", False, "built with OpenMP"),
    ],
)
def test_a_platform_that_cannot_work_gets_one_message(monkeypatch, name, answer, cause):
    def two_graphs(x):
        x = (x.relu() @ x).exp()
        torch._dynamo.graph_break()
        return x + 1

    monkeypatch.setattr(name, lambda: answer)
    monkeypatch.setattr(devices, "device_for", devices.device_for.__wrapped__)
    x = torch.rand(4, 4)
    with pytest.warns(mlirfuse.FallbackWarning) as caught:
        assert torch.equal(mlirfuse.compile(two_graphs)(x), two_graphs(x))
    (warning,) = (w for w in caught if w.category is mlirfuse.FallbackWarning)
    assert re.fullmatch(f"mlirfuse cannot run here: .*{cause}. The graphs.*", str(warning.message))
    with pytest.raises(Exception, match=f"CompileError: mlirfuse cannot run here: .*{cause}"):
        mlirfuse.compile(two_graphs, strict=True)(x)


def test_rocm_is_not_taken_for_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(mlirfuse.CompileError, match="built for ROCm"):
        cuda_device.CudaDevice(0)


def test_a_missing_cuda_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    cuda_device._driver.cache_clear()
    with pytest.raises(mlirfuse.CompileError, match=r"install `mlirfuse\[cuda\]`"):
        cuda_device.CudaDevice(0)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_check_passes_right_results_and_updates_once(dtype):
    def fn(x, total):
        total.add_(x.sum(0))
        cancelled = (x - x.mean(-1, keepdim=True)).sum(-1)
        return cancelled, x.log(), F.dropout(x).softmax(-1), x.argmax(-1)

    compiled = Compiled(fn, check=True, dynamic=True)
    x, total = torch.randn(16, 300, dtype=dtype), torch.zeros(300, dtype=dtype)
    compiled(x, total)
    torch.testing.assert_close(total, x.sum(0))
    assert compiled.kernels


@pytest.fixture
def wrong_exp(monkeypatch):
    """Kernels compute exp2 where they should compute exp."""
    binary = kernel.cached_binary

    def miscompiled(name, source, *rest):
        return binary(name, source.replace("math.exp ", "math.exp2 "), *rest)

    monkeypatch.setattr(kernel, "cached_binary", miscompiled)


def test_check_names_the_first_region_that_differs(wrong_exp):
    def fn(x):
        x = x.relu() @ x
        x = x.exp()
        return (x @ x).exp() + 1

    line = fn.__code__.co_firstlineno + 2
    with pytest.raises(mlirfuse.MismatchError, match=rf"region_1 .*aten.exp at .*py:{line}: 64 of"):
        Compiled(fn, check=True)(torch.rand(8, 8))


def test_check_sees_a_wrong_update(wrong_exp):
    def fn(x):
        x.exp_()

    with pytest.raises(mlirfuse.MismatchError, match=r"first at \[0\], which is 2.0 and not 2.718"):
        Compiled(fn, check=True)(torch.ones(8))
