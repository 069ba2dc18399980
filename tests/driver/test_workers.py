"""Other processes compile the kernels of a large graph, and nothing depends on them."""

import subprocess
import sys
import threading

import pytest
import torch
from harness import Compiled, EmulatedGpu, check, numbers

from mlirfuse.driver.variants import ahead, binaries, lowering, servers, workers


def large(x):
    """Kernels that cannot merge, of which one combines partial results."""
    for _ in range(3):
        x = x.cumsum(0).cummax(1)[0][1:].clamp(-9, 9)
    return x, x.sum()


@pytest.fixture
def pool(monkeypatch, tmp_path):
    """Its `here` lists what this process compiled."""
    own = workers.Workers()
    own.here = []

    def compile_here(*arguments):
        own.here.append(arguments)
        return lowering.compile_kernel(*arguments)

    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MLIRFUSE_COMPILE_WORKERS", "1")
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(binaries, "workers", lambda: own)
    monkeypatch.setattr(binaries, "compile_kernel", compile_here)
    binaries.cached_binary.cache_clear()
    return own


@pytest.fixture
def jobs(monkeypatch):
    """Each is done before the graph is, so that a test does not depend on who is faster."""
    ordered, order, finish = [], ahead.order_binary, ahead.Ahead.finish

    def patient(self):
        assert all(job.done.wait(120) for job in ordered if job)
        finish(self)

    monkeypatch.setattr(ahead, "order_binary", lambda *a: ordered.append(order(*a)) or ordered[-1])
    monkeypatch.setattr(ahead.Ahead, "finish", patient)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 5)
    return ordered


class LoadingGpu(EmulatedGpu):
    loads_in_background = True


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", ["cpu", pytest.param(LoadingGpu(), id="emulator")])
def test_a_worker_makes_the_very_code_that_this_process_would(pool, jobs, device):
    compiled = check(large, numbers(40, 70), device=device)
    assert len(jobs) > ahead.FEW_KERNELS
    assert len(jobs) + len(pool.here) == len(compiled.kernels)
    assert jobs[0].result == lowering.compile_kernel(*jobs[0].arguments)


def test_a_small_graph_starts_nothing(pool, monkeypatch):
    monkeypatch.setattr(pool, "order", lambda *_: pytest.fail("a kernel was ordered"))
    check(lambda x: x.softmax(1).sum(0), numbers(40, 70))
    assert pool.here


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("fault", ["absent", "outdated", "killed"])
def test_this_process_compiles_what_a_worker_did_not(pool, monkeypatch, fault):
    ended, stop, call, run = threading.Event(), servers.Server.stop, servers.Server.call, pool._run
    if fault == "absent":
        monkeypatch.setattr(sys, "executable", "/no/such/python")
    elif fault == "outdated":
        monkeypatch.setattr(servers, "compiler_fingerprint", lambda: "another")
    else:
        monkeypatch.setattr(servers.Server, "call", lambda own, *job: stop(own) or call(own, *job))
    monkeypatch.setattr(pool, "_run", lambda: run() or ended.set())
    monkeypatch.setattr(ahead.Ahead, "finish", lambda _: ended.wait(120))
    compiled = check(large, numbers(40, 70))
    assert ended.is_set() and len(pool.here) == len(compiled.kernels)


def test_this_process_takes_other_jobs_while_it_waits(pool, monkeypatch):
    def compile_and_release(name):
        slow.result = "from the worker"
        slow.done.set()
        return f"{name} from here"

    monkeypatch.setenv("MLIRFUSE_COMPILE_WORKERS", "0")
    monkeypatch.setattr(workers, "compile_kernel", compile_and_release)
    for name in "abc":
        pool.order(name, name)
    slow = pool._next(patience=0)
    assert [pool.result(name) for name in "abc"] == ["from the worker", "b from here", None]


def test_a_count_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("MLIRFUSE_COMPILE_WORKERS", "many")
    with pytest.raises(Exception, match="MLIRFUSE_COMPILE_WORKERS must be a number"):
        Compiled(lambda x: x + 1)(torch.ones(3))


SCRIPT = """
import torch
from mlirfuse.driver.variants import workers

print("started")
def large(x):
    for _ in range(4):
        x = x.cumsum(0).cummax(1)[0][1:].clamp(-9, 9)
    return x
x = torch.ones(40, 70)
assert torch.equal(torch.compile(large, backend="mlirfuse")(x), large(x))
print(workers.workers()._count)
"""


@pytest.mark.long
def test_a_script_needs_no_main_guard(pool, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["started", "1"]
