"""Writes of several values through a mask."""

import pytest
import torch
from harness import DEVICES, Compiled, check, check_backward, numbers
from operators.exactly import check_exactly

pytestmark = pytest.mark.sliced


def chosen(*shape, count):
    order = torch.randperm(torch.Size(shape).numel(), generator=torch.Generator().manual_seed(0))
    return (order < count).view(shape)


def assigned(x, mask, values):
    x = x * 2
    x[mask] = values
    return x


def columns_assigned(x, mask, values):
    x = x.clone()
    x[:, mask] = values
    return x


def added(x, mask, values):
    return x.index_put((mask,), values, accumulate=True)


CASES = {
    "elements": (assigned, numbers(9, 7).t(), chosen(7, 9, count=30), numbers(30)),
    "few_rows": (assigned, numbers(5, 8, 33), chosen(5, 8, count=3), numbers(3, 33)),
    "one_row_for_all": (added, numbers(9, 7), chosen(9, count=4), numbers(7)),
    "columns": (columns_assigned, numbers(4, 9, 3), chosen(9, count=6), numbers(6, 1)),
}


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_each_chosen_element_gets_its_own_value(case, device):
    check_exactly(*CASES[case], device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("case", CASES)
def test_the_values_get_their_gradient(case, device):
    check_backward(*CASES[case], device=device)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("width", [2, 300], ids=["passed_over", "searched"])
def test_one_graph_takes_any_count_and_refuses_a_wrong_one(width):
    compiled = Compiled(assigned, dynamic=True)
    for rows, count in (20, 3), (31, 31):
        arguments = numbers(rows, width), chosen(rows, count=count), numbers(count, width)
        check(assigned, *arguments, compiled=compiled)
    for count in (0, 4, 6):
        with pytest.raises(RuntimeError, match="shape mismatch"):
            compiled(numbers(20, width), chosen(20, count=count), numbers(5, width))
    assert len(compiled.graphs) == 1


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("width", [2, 300], ids=["passed_over", "searched"])
def test_a_wrong_count_leaves_an_input_alone(width):
    compiled = Compiled(lambda x, mask, values: x.index_put_((mask,), values))
    x, values = numbers(20, width), numbers(5, width) + 9
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(x, chosen(20, count=4), values)
    assert torch.equal(x, numbers(20, width))
    compiled(x, mask := chosen(20, count=5), values)
    assert torch.equal(x, numbers(20, width).index_put((mask,), values))
    assert compiled.kernels and not compiled.fallbacks
