"""The passes of the tile level decide the machine code, and its ops are all that back ends need."""

from pathlib import Path

import pytest
import torch
from harness import DEVICES, check, device_named, numbers, on

from mlirfuse.driver.host_code import routines
from mlirfuse.driver.variants import binaries
from mlirfuse.errors import CompileError
from mlirfuse.launch import THREADS, changing_arguments
from mlirfuse.passes.manager.registry import find_pass
from mlirfuse.runtime.device import Request
from mlirfuse.schedule.size_class import Variant, any_size
from mlirfuse.schedule.transforms import parse_plan

ALONG = "reorder(0, 1) merge(rows=1) vectorize(swept, 4)"
ON_GPU = f"{ALONG} unroll(2) bind(lanes=32)"


def softmax(x):
    return (x / 4).softmax(-1)


def summed(x):
    return x.sum(-1)


def scanned(x):
    return x.cumsum(-1)


@pytest.fixture
def compiled_without(monkeypatch):
    """Runs a function with a pass left out, and gives the machine code of its kernel."""
    monkeypatch.setenv("MLIRFUSE_CACHE_SIZE_MB", "0")
    codes, compile_kernel = [], binaries.compile_kernel

    def recorded(*arguments):
        codes.append(result := compile_kernel(*arguments))
        return result

    def forget():
        binaries.cached_binary.cache_clear()
        device_named("emulator").kernels.clear()
        getattr(device_named(DEVICES[-1]), "_functions", {}).clear()

    def run(name, fn, device, plan):
        forget()
        with monkeypatch.context() as patch:
            patch.setattr(binaries, "compile_kernel", recorded)
            if name:
                patch.setattr(find_pass(name), "run", lambda *_: None)
            check(fn, numbers(3, 3000), device=device, kernels=1, plans={"*": plan})
        return codes.pop()[1]

    yield run
    forget()


CASES = [
    ("fuse-split", "cpu", softmax, f"{ALONG} rfactor(parts)"),
    ("fuse-split", "cpu", scanned, f"{ALONG} rfactor(parts)"),
    ("fuse-online", "cpu", softmax, f"{ALONG} rfactor(online)"),
    ("fuse-jam", "cpu", summed, f"{ALONG} jam(2)"),
    ("fuse-distribute", "cpu", softmax, ALONG),
    ("fuse-vectorize", "cpu", softmax, ALONG),
    ("fuse-promote", "cpu", softmax, f"{ALONG} compute_at(cache)"),
]
for gpu in DEVICES[1:]:
    CASES += [
        ("fuse-split", gpu, softmax, f"{ON_GPU} rfactor(parts)"),
        ("fuse-split", gpu, softmax, f"{ALONG} bind(lanes=32, cluster=2)"),
        ("fuse-online", gpu, softmax, f"{ON_GPU} rfactor(online)"),
        ("fuse-vectorize", gpu, softmax, f"{ON_GPU} compute_at(shared)"),
        ("fuse-promote", gpu, softmax, f"{ON_GPU} compute_at(shared)"),
        ("fuse-promote", gpu, scanned, f"{ON_GPU} rfactor(parts) compute_at(registers)"),
    ]


@pytest.mark.sliced(most=6)
@pytest.mark.parametrize(("name", "device", "fn", "plan"), CASES)
def test_without_a_pass_the_code_differs_and_is_still_right(
    name, device, fn, plan, compiled_without
):
    assert compiled_without(name, fn, device, plan) != compiled_without(None, fn, device, plan)


@pytest.mark.parametrize(
    ("name", "message"),
    [("fuse-tile", "run fuse-tile first"), ("fuse-launch", "run fuse-launch first")],
)
def test_there_is_no_code_without_loops_or_a_launch(name, message, compiled_without):
    with pytest.raises(CompileError, match=message):
        compiled_without(name, softmax, "cpu", ALONG)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vectors", ["swept", "rows"])
def test_a_reduction_nests_in_another(device, vectors):
    threads = "" if device == "cpu" else "split(rows=4) bind(lanes=8)"
    plan = parse_plan(f"reorder(0, 1) merge(rows=1) vectorize({vectors}, 4) {threads}")
    source = Path(__file__).with_name("nested.mlir").read_text()
    if vectors == "rows":
        source = source.replace(", fastest", "").replace("i64: 0>}", "i64: 0>, fastest}")
    where = device_named(device)
    binary = binaries.cached_binary("best", source, Variant(plan, any_size(0), ""), where.target)
    where.load(binary)
    launch = where.launcher(
        Request(binary, [], {THREADS: 2}, changing_arguments([], 3), {}, routines())
    )
    queries, keys, best = tensors = on(device, [numbers(10, 7), numbers(7, 45), torch.empty(10)])
    launch(*(tensor.data_ptr() for tensor in tensors))
    assert torch.equal(best, (queries @ keys).amax(1))
