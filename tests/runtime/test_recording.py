"""What a replay gives for each kind of result, with a stand-in for the CUDA graph."""

import contextlib
import threading
import types

import torch
from harness import numbers

from mlirfuse.runtime.replay.recording import Recording


class RerunningPool:
    """Its graph computes again, from and into the very memory that the capture used."""

    lock, charged = threading.Lock(), contextlib.nullcontext

    def capture(self, work):
        def replay():
            for old, new in zip(results, work(), strict=True):
                if isinstance(old, torch.Tensor):
                    old.untyped_storage().copy_(new.untyped_storage())

        results = work()
        return types.SimpleNamespace(replay=replay), results


def fn(arguments):
    x, w = arguments
    y = (x @ w).t()
    return y[1:], None, y, x, w[2], 7, y, x[1:].t(), y.argmax(0), (x * 2)[:, :3]


def test_results_are_fresh_and_share_what_plain_ones_do():
    w = numbers(5, 4)
    recording = Recording(fn, [numbers(3, 5), w], [0], RerunningPool())
    moved = [numbers(4, 5).add(number)[1:] for number in range(3)]
    for x, got in [(x, recording.replay([x, w])) for x in moved]:
        torch.testing.assert_close(got, fn([x, w]), check_stride=True)
        assert got[2] is got[6]
        assert got[3] is x
        assert got[0].data_ptr() == got[2][1:].data_ptr()
        assert (got[4].data_ptr(), got[7].data_ptr()) == (w[2].data_ptr(), x[1:].data_ptr())
