"""No access leaves its tensor. Inputs touch a guard page here; the harness does so for outputs."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from guard_pages import guarded
from harness import Compiled, check, numbers

TARGETS = ["cpu", "cpu:isa=avx2", "emulator"]
GRAPHS = {
    "pointwise": lambda x: x.flip(1) + x,
    "rows": lambda x: x - x.amax(1, keepdim=True),
    "columns": lambda x: (x.sum(0), x.argmax(0)),
    "both_ways": lambda x: (x - x.amax(1, keepdim=True)).sum(0),
    "transposed": lambda x: x.t().contiguous(),
    "scan": lambda x: x.cumsum(1),
    "padded": lambda x: F.pad(x, (3, 5, 1, 2)).sum(1),
    "joined": lambda x: torch.cat([x, x * 2], 1),
    "gathered": lambda x: x.gather(1, x.argmin(1, keepdim=True)) * x,
}


@pytest.mark.sliced(most=14)
@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize("name", GRAPHS)
def test_ragged_edges_stay_inside(name, device):
    compiled = Compiled(GRAPHS[name], device, dynamic=True)
    # The first ends at its page and is aligned for wide accesses, though its rows are not.
    for shape, at_end in [((4, 67), True), ((5, 67), False)]:
        x = guarded(numbers(*shape), at_end=at_end)
        check(GRAPHS[name], x, device=device, compiled=compiled)


@pytest.mark.sliced
@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.float8_e5m2, torch.bfloat16])
@pytest.mark.parametrize("width", [17, 33])
def test_a_tail_of_one_narrow_element_spares_its_neighbours(width, dtype, device):
    def fn(x, into):
        into.copy_((x * 3).to(dtype))
        return x.sum(1)

    x, compiled = numbers(16, width + 3)[:, :width], Compiled(fn, device)
    ours, theirs = (torch.ones(16, width + 8).to(dtype) for _ in "ab")
    assert torch.equal(compiled(x, ours[:, :width]), fn(x, theirs[:, :width]))
    assert torch.equal(ours.float(), theirs.float())
    assert compiled.kernels


@pytest.mark.parametrize("index", [-8, 7, 1 << 40])
def test_a_bad_index_raises_and_reads_nothing(index):
    compiled, x = Compiled(lambda x, i: x[i] * 2), guarded(numbers(7, 1024))
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([0, index]))
    assert torch.equal(compiled(x, torch.tensor([-7, 6])), x[[0, 6]] * 2)


def test_the_guard_page_faults():
    script = (
        "import ctypes, guard_pages; memory = guard_pages.guarded_bytes(5);"
        "ctypes.string_at(memory.data_ptr(), 5); print('inside', flush=True);"
        "ctypes.string_at(memory.data_ptr(), 6)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        check=False,
    )
    assert (done.stdout, done.returncode) == (b"inside\n", -signal.SIGSEGV)


BROKEN_PROMISES = {
    "strides": lambda x: x.t().contiguous().t(),
    "dtype": lambda x: x.bfloat16(),
    "shape": lambda x: x[:1].clone(),
}


@pytest.mark.parametrize("kind", BROKEN_PROMISES)
def test_a_result_that_is_not_what_its_meta_function_promised(kind):
    @torch.library.custom_op(f"mlirfuse_tests::other_{kind}", mutates_args=())
    def other(x: torch.Tensor) -> torch.Tensor:
        return guarded(BROKEN_PROMISES[kind](x))

    def fn(x):
        return other(x * 2) + x

    other.register_fake(torch.empty_like)
    x, compiled = numbers(40, 64), Compiled(fn)
    assert torch.equal(compiled(x), fn(x))
    assert len(compiled.kernels) == 1 + (kind == "strides")  # the others cannot be copied to fit


def test_a_failed_call_leaves_the_input_that_it_would_have_updated():
    def fn(a, b):
        b.copy_(a // b)
        return a + 1

    compiled, a, b = Compiled(fn), torch.tensor([6, 6, 6]), torch.tensor([2, 0, 3])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(a, b)
    assert b.tolist() == [2, 0, 3]
    assert compiled.kernels
