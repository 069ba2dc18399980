"""Reversed, shifted and clamped indices: eager's elements, by vector, and none from outside."""

import re

import pytest
import torch
import torch.nn.functional as F
from guard_pages import guarded
from harness import DEVICES, Compiled, check, on

from mlirfuse.codegen.evaluator import Evaluator

TARGETS = ["cpu", "cpu:isa=avx2", "cpu:isa=portable", "emulator"]


def distinct(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 251).view(shape).to(dtype)


def moved(x):
    columns = torch.arange(x.shape[-1])
    return (
        x.flip(-1),
        x.roll((1, 21), (1, 2)),
        F.pad(x, (19, 3, 1, 2), mode="reflect"),
        F.pad(x, (2, 20), mode="replicate"),
        x[..., columns // 2],
        # The ends of a vector look like a run here, and the lanes between them are none.
        x[..., torch.where(columns < 21, columns, torch.where(columns < 23, 0, columns))],
    )


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", TARGETS)
def test_every_element_comes_from_its_place(device):
    compiled = Compiled(moved, device, dynamic=device == "cpu")
    for at_end in (True, False):
        x = guarded(distinct(2, 4, 67), at_end=at_end)
        for got, wanted in zip(compiled(x), moved(x), strict=True):
            assert torch.equal(got, wanted)
    assert compiled.kernels
    assert not compiled.fallbacks


@pytest.mark.parametrize("device", ["cpu", "cpu:isa=avx2"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_elements_of_any_width_are_moved(dtype, device):
    def fn(x):
        return x.flip(1), F.pad(x, (5, 2), mode="reflect")

    x, compiled = guarded(distinct(3, 150, dtype=dtype)), Compiled(fn, device)
    assert all(map(torch.equal, compiled(x), fn(x)))
    assert compiled.kernels


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", ["cpu", "cpu:isa=avx2"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("step", [2, 4])
def test_shifted_and_padded_elements_with_gaps_come_from_their_places(step, dtype, device):
    def fn(x, dense):
        return x.roll(5, 1), F.pad(x, (40, 2), mode="reflect"), F.pad(dense, (37, 41), value=7)

    compiled = Compiled(fn, device)
    for at_end in (True, False):
        x = guarded(distinct(3, 149 * step + 1, dtype=dtype), at_end=at_end)[:, ::step]
        dense = guarded(x.contiguous(), at_end=at_end)
        assert all(map(torch.equal, compiled(x, dense), fn(x, dense)))
    assert compiled.kernels
    assert not compiled.fallbacks


def test_a_computed_index_that_runs_past_the_end_raises():
    compiled = Compiled(lambda x: x[torch.arange(128) + 40] * 2)
    with pytest.raises(IndexError):
        compiled(guarded(distinct(128)))
    assert compiled.kernels


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_reversed_row_is_never_read_by_lane(device, monkeypatch):
    def fn(x):
        y = x.flip(1)
        return y - y.amax(1, keepdim=True)

    monkeypatch.delattr(Evaluator, "load_lanes")
    check(fn, guarded(distinct(4, 2048)), device=device, kernels=1)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_shifts_along_several_dimensions_are_one_kernel(device):
    def fn(x):
        return F.pad(x.roll(2, 0), (2, 2, 1, 1), mode="reflect")

    check(fn, distinct(3, 9, 20), device=device, kernels=1)


def shifted(x):
    width = x.shape[1]
    return (
        x.roll(3, 1),
        F.pad(x, (5, 2), mode="reflect"),
        F.pad(x, (1, 2, 1, 0), value=7),
        torch.cat([x[:, 1 : width // 2], x[:, 6:]], 1),
    )


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_a_gpu_loads_long_shifted_rows_by_vector(dtype, dynamic, device):
    compiled = Compiled(shifted, device, dynamic=dynamic, keeps_stages=True)
    # The first ends at its page and is aligned, and the last is not aligned.
    for width, skipped, at_end in [(2064, 0, True), (2067, 0, False), (2064, 1, False)]:
        flat = on(device, guarded(distinct(3 * width + skipped, dtype=dtype), at_end=at_end))
        x = flat[skipped:].view(3, width)
        assert all(map(torch.equal, compiled(x), shifted(x)))
    first = compiled.kernels[: len(shifted(x))]
    assert all(re.search(r"ld\.global[.\w]*\.(v[24]\.b32|b64)", k.asm) for k in first)
    assert not compiled.fallbacks
