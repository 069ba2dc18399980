"""`segment_reduce`, by lengths and by offsets."""

import contextlib
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, check_backward, numbers, with_gradients
from operators.exactly import check_exactly, check_outcome
from torch.fx.experimental.proxy_tensor import make_fx

from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu

pytestmark = pytest.mark.sliced
every_device = pytest.mark.parametrize("device", ["cpu", "emulator"])
REDUCTIONS = ["sum", "mean", "max", "min", "prod"]
LENGTHS = torch.tensor([0, 3, 1, 0, 0, 9, 2, 0])


@pytest.mark.sliced(most=1)
@every_device
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_reduction_and_its_gradient_are_our_kernels(reduce, device):
    def fn(x, lengths):
        return torch.segment_reduce(x * 2, reduce, lengths=lengths, initial=1) + 1

    check_backward(fn, numbers(15, 6), LENGTHS, device=device)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_sums_segments_and_bags_in_sorted_order(device):
    def fn(x, lengths, tokens):
        bags = F.embedding_bag(tokens, x, lengths.cumsum(0)[:6], mode="mean")
        return torch.segment_reduce(x, "sum", lengths=lengths)[:6] + bags

    with standing_in_for_a_gpu() if device == "emulator" else contextlib.nullcontext():
        arguments = numbers(15, 6), LENGTHS, torch.arange(40) % 15
        compiled = check_backward(fn, *arguments, device=device, keeps_stages=True)
    assert any("fuse.sort" in kernel.stages[0].text for kernel in compiled.kernels)


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("reduce", [pytest.param(r, id=r) for r in REDUCTIONS])
def test_ties_nan_empty_segments_and_gaps_are_as_in_eager(reduce):
    x = numbers(2, 15, 8).clamp(-2, 2)
    x[0, 1, 0], x[0, 5:7, 1], x[1, 4, 2], x[1, 8, 3] = math.nan, math.nan, math.inf, -math.inf
    ways = [
        {"lengths": torch.stack([LENGTHS, LENGTHS.flip(0)]).int()},
        {"lengths": torch.tensor([[2, 0, 7], [1, 1, 1]]), "unsafe": True},
        {"offsets": torch.tensor([[2, 2, 7, 14], [0, 9, 15, 15]])},
    ]
    for way, initial in itertools.product(ways, (None, -1)):
        fn = functools.partial(torch.segment_reduce, reduce=reduce, axis=1, initial=initial, **way)
        both = with_gradients(fn)
        graph = make_fx(both, decompositions(eager_random=True))(x)
        assert "aten.segment_reduce" not in graph.code and "backward" not in graph.code
        torch.testing.assert_close(graph(x), both(x), equal_nan=True)


@pytest.mark.sliced(most=1)
@every_device
def test_a_maximum_by_offsets_passes_nan_on(device):
    x = numbers(15, 6).half()
    x[0], x[3, 1], x[5:, 2] = math.nan, math.nan, -math.inf
    offsets = torch.tensor([1, 1, 5, 13], dtype=torch.int32)
    check_exactly(lambda x, o: torch.segment_reduce(x, "max", offsets=o), x, offsets, device=device)


def test_one_graph_takes_any_lengths_and_raises_eagers_errors():
    def fn(x, lengths):
        return torch.segment_reduce(x, "sum", lengths=lengths)

    compiled = Compiled(fn, dynamic=True)
    check(fn, numbers(15, 6), LENGTHS, compiled=compiled)
    check(fn, numbers(40, 5), torch.tensor([30, 0, 10]), compiled=compiled)
    for wrong in ([30, 0, 9], [30, 1, 10], [41, -1, 0], [2**40, 3, 4]):
        assert not check_outcome(fn, compiled, numbers(40, 5), torch.tensor(wrong))
    assert len(compiled.graphs) == 1


@pytest.mark.long
def test_offsets_that_descend_or_leave_the_data_are_errors():
    compiled = Compiled(lambda x, offsets: torch.segment_reduce(x, "sum", offsets=offsets))
    for offsets, message in ([0, 9, 4], "segment_length"), ([0, 9, 16], "outside the data"):
        with pytest.raises(RuntimeError, match=message):
            compiled(numbers(15, 6), torch.tensor(offsets))
    assert compiled.kernels and not compiled.fallbacks
