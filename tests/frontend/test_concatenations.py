"""Costly or many pieces of a `cat` are computed straight into their places."""

import contextlib

import pytest
import torch
from harness import DEVICES, Compiled, check, check_backward, numbers

from mlirfuse.frontend.rewrites import concatenations
from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu

EMPTY = "aten.empty.memory_format"


def costly(*pieces):
    return torch.cat([piece.erf().sin() for piece in pieces], 1)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_costly_piece_has_its_own_loop(dynamic):
    pieces = [torch.randn(5, width) for width in (16, 37, 20)]
    compiled = check(costly, *pieces, dynamic=dynamic, left_to_aten=[EMPTY])
    assert sorted(kernel.extents for kernel in compiled.kernels) == [(5, 16), (5, 20), (5, 37)]
    check(costly, *(torch.randn(3, n) for n in (40, 2, 9)), compiled=compiled, left_to_aten=[EMPTY])


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
def test_a_gpu_gives_a_launch_only_to_large_pieces(device, monkeypatch):
    monkeypatch.setattr(concatenations, "SHORTEST_GPU_PIECE", 100)
    with standing_in_for_a_gpu() if device == "emulator" else contextlib.nullcontext():
        for rows, left in ((5, [EMPTY]), (2, [])):
            pieces = [torch.randn(rows, width) for width in (16, 37, 20)]
            check(costly, *pieces, device=device, left_to_aten=left)


def test_gradients_and_a_channels_last_result():
    pieces = [torch.randn(2, 3, 4, n).permute(0, 3, 1, 2) for n in (16, 24)]
    check_backward(costly, *pieces, left_to_aten=[EMPTY])


def test_many_pieces_are_not_copied():
    def fn(x, y):
        return torch.cat([x * n for n in range(9)] + [y, y]).sum(1)

    check(fn, numbers(2, 24), numbers(3, 24), left_to_aten=[EMPTY])


def test_a_piece_is_read_before_its_source_is_updated():
    def fn(x):
        joined = costly(x, x + 1)
        x[1].zero_()
        joined[0] += 1
        return joined, x @ joined[:, :16].t()

    ours = torch.randn(4, 16)
    theirs, compiled = ours.clone(), Compiled(fn)
    torch.testing.assert_close((compiled(ours), ours), (fn(theirs), theirs))
    assert EMPTY in compiled.fallbacks


def test_cheap_pieces_still_fuse_with_their_reader():
    check(lambda x: torch.cat([-x[:, 32:], x[:, :32]], 1) * x, numbers(3, 64), kernels=1)
