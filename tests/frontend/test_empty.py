"""A size that the graph does not know can turn out to be zero at a call."""

import logging

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, numbers, on

pytestmark = pytest.mark.sliced

every_device = pytest.mark.parametrize("device", DEVICES)

GRAPHS = {
    "pointwise": lambda x: x * 2,
    "flipped": lambda x: x.flip(0, 1) + 1,
    "repeated": lambda x: x.repeat(2, 3),
    "transposed": lambda x: x.t().contiguous() + 1,
    "sum": lambda x: x.sum(),
    "rows": lambda x: x.sum(1),
    "columns": lambda x: x.sum(0),
    "mean": lambda x: (x.mean(0), x.mean(1)),
    "both_ways": lambda x: (x - x.sum(1, keepdim=True)).sum(0),
    "scans": lambda x: (x.cumsum(0), x.cumsum(1)),
    "softmax": lambda x: (x.softmax(0), x.softmax(-1)),
    "padded": lambda x: F.pad(x, (1, 2, 3, 4)) + 1,
    "joined": lambda x: torch.cat([x.flatten(), x.new_ones(5)]) * 2,
}
if torch.__version__ >= "2.13":  # in 2.11, Dynamo's own tracing of it refuses an empty row
    GRAPHS["log_softmax"] = lambda x: (x.log_softmax(0), x.log_softmax(-1))


def with_unknown_size(x, axis, device):
    x = on(device, x)
    torch._dynamo.decorators.mark_unbacked(x, axis)
    return x


@pytest.mark.sliced(most=3)
@every_device
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", GRAPHS)
def test_one_graph_serves_an_empty_tensor_too(name, axis, device):
    compiled = Compiled(GRAPHS[name], device, dynamic=None)
    for size in (5, 0, 3):
        x = numbers(*((size, 12), (12, size))[axis])
        check(GRAPHS[name], with_unknown_size(x, axis, device), device=device, compiled=compiled)
    # torch guards on the stride of an empty row, and so compiles once more for it.
    assert len(compiled.graphs) <= 1 + axis


@every_device
def test_a_mask_that_selects_nothing(device):
    def fn(x, limit):
        return x[x > limit] * 2

    compiled = Compiled(fn, device)
    for limit in (0, 9):
        arguments = on(device, (numbers(5000), torch.tensor(limit)))
        assert torch.equal(compiled(*arguments), fn(*arguments))
    assert len(compiled.graphs) == 1
    assert compiled.kernels


@pytest.mark.sliced(most=1)
@every_device
def test_a_softmax_of_a_slice_that_leaves_nothing(device):
    def fn(x):
        return x[2:].softmax(0)

    compiled = Compiled(fn, device, dynamic=True)
    check(fn, numbers(7, 3), device=device, compiled=compiled)
    assert compiled(on(device, numbers(2, 3))).shape == (0, 3)


@every_device
def test_a_softmax_that_may_be_empty_is_still_one_kernel(device):
    x = with_unknown_size(numbers(64, 100), 1, device)
    check(lambda x: x.softmax(1), x, device=device, dynamic=None, kernels=1)


@every_device
def test_a_count_of_zero_as_an_argument(device):
    def fn(x, count):
        return x.repeat(count)

    compiled = Compiled(fn, device, dynamic=True)
    x = on(device, numbers(2))
    assert compiled(x, 0).shape == (0,)
    check(fn, x, 3, device=device, compiled=compiled)


def test_the_log_says_why_no_kernel_ran(caplog):
    compiled = Compiled(lambda x: x * 2, dynamic=None)
    with caplog.at_level(logging.DEBUG, "mlirfuse.runtime.region"):
        compiled(with_unknown_size(numbers(0, 8), 0, "cpu"))
    assert "runs eagerly, as a tensor is empty" in caplog.text


@every_device
def test_an_index_into_nothing_raises_and_reads_nothing(device):
    def fn(x, index):
        return x[index] * 2

    compiled, index = Compiled(fn, device, dynamic=None), on(device, torch.tensor([0, 0]))
    check(fn, with_unknown_size(numbers(5, 8), 0, device), index, device=device, compiled=compiled)
    with pytest.raises((IndexError, RuntimeError)):
        compiled(with_unknown_size(numbers(0, 8), 0, device), index)
    assert len(compiled.graphs) == 1
