"""Updates that cost what they write, and those that must leave the old value alone."""

import pytest
import torch
from harness import DEVICES, Compiled, check_backward, numbers, on
from peaks import measurable, peak_bytes
from torch._inductor import config


@torch.library.custom_op("in_place::store", mutates_args={"cache"})
def store(cache: torch.Tensor, new: torch.Tensor) -> None:
    cache[2:4] = new


def assign(view, value):
    view[...] = value


AT = torch.tensor([5, 1])
UPDATES = {
    "slice": lambda x, new, at: assign(x[3:5], new * 2),
    "nest": lambda x, new, at: assign(x[1:][::2, :8].t()[1, :2], new[:, 0]),
    "through a reshape": lambda x, new, at: x.view(-1)[3:9].mul_(2),
    "accumulation": lambda x, new, at: x.__setitem__(7, x[7].add_(new[0])),
    "from itself": lambda x, new, at: assign(x[1:3], x[:2] + 1),
    "diagonal": lambda x, new, at: x.diagonal().add_(1),
    "index_copy_": lambda x, new, at: x.index_copy_(0, at, new),
    "index_copy_ of a view": lambda x, new, at: x[2:].t().index_copy_(1, at, new.t()),
    "index_put_": lambda x, new, at: x.__setitem__(at, new),
    "index_add_": lambda x, new, at: x.index_add_(0, at, new, alpha=2),
    "scatter_": lambda x, new, at: x.scatter_(0, at[:, None], new),
    "custom operator": lambda x, new, at: store(x, new + 1),
    "custom operator on a view": lambda x, new, at: store(x[4:], new + 1),
    "all of it, then a part": lambda x, new, at: x.mul_(2).index_copy_(0, at, new),
    "a part, then all of it": lambda x, new, at: x.index_copy_(0, at, new).mul_(2),
    "all of it, for a library": lambda x, new, at: new.copy_((x.neg_() @ new.t())[:64].t()),
}


def reading_after(update):
    def fn(x, new, at):
        before = x[:8] * 2
        update(x, new, at)
        return before + x[:8]

    return fn


def assert_same_effects(fn, compiled, device="cpu", layout=lambda x: x):
    def effects(f):
        x, new, at = on(device, (numbers(512, 64), numbers(2, 64), AT))
        return f(layout(x), new, at), x, new

    torch.testing.assert_close(effects(compiled), effects(fn), rtol=0, atol=0)
    assert compiled.kernels


def assert_no_copy(compiled, copies=0):
    x, new = numbers(512, 64), numbers(2, 64)
    assert peak_bytes(lambda: compiled(x, new, AT)) < (copies + 0.1) * x.nbytes


@pytest.mark.sliced(most=8)
@pytest.mark.parametrize("update", UPDATES)
def test_an_input_is_not_copied(update):
    compiled = measurable(fn := reading_after(UPDATES[update]))
    assert_same_effects(fn, compiled)
    assert_no_copy(compiled)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("update", ["nest", "from itself", "index_copy_"])
def test_updates_on_a_gpu(update, device):
    fn = reading_after(UPDATES[update])
    assert_same_effects(fn, Compiled(fn, device), device)


@pytest.mark.parametrize("update", ["slice", "index_put_", "custom operator"])
def test_an_input_with_gaps_and_dynamic_sizes_is_not_copied(update):
    compiled = measurable(fn := reading_after(UPDATES[update]), dynamic=True)
    assert_same_effects(fn, compiled, layout=lambda x: x[1::2])
    assert_no_copy(lambda x, *rest: compiled(x[1::2], *rest))


@config.patch(enable_auto_functionalized_v2=False)
def test_the_older_wrapper_of_custom_operators():
    compiled = measurable(fn := reading_after(UPDATES["custom operator"]))
    assert_same_effects(fn, compiled)
    assert_no_copy(compiled)


@pytest.mark.parametrize("update", ["slice", "index_add_", "custom operator"])
def test_a_dead_buffer_is_not_copied(update):
    def fn(x, new, at):
        product = x @ x[:64]
        UPDATES[update](product, new * 2, at)
        return product

    compiled = measurable(fn)
    assert_same_effects(fn, compiled)
    assert_no_copy(compiled, copies=1)


def test_a_strided_part_of_a_dead_buffer_is_written_in_place():
    def fn(x, new, at):
        return (x @ x[:64]).as_strided_scatter(new[:, :3] + 1, (2, 3), (64, 2), 5)

    compiled = measurable(fn)
    assert_same_effects(fn, compiled)
    assert_no_copy(compiled, copies=1)


def test_one_kernel_computes_and_stores_slices_of_two_inputs():
    def fn(x, new, at):
        x[3] = x[3] * 2 + 1
        new[1] = at.sum()

    compiled = Compiled(fn)
    assert_same_effects(fn, compiled)
    assert [len(graph.regions) for graph in compiled.graphs] == [1]
    assert not compiled.fallbacks


def old_view_is_read_later(x, new, at):
    product = x @ x[:64]
    return product.index_copy(0, at, new) + product.flip(0)


def source_overlaps(x, new, at):
    product = x @ x[:64]
    return product.slice_scatter(product[:9], 0, 1, 10), x + 1


def old_value_is_computed_late(x, new, at):
    old = x + 1
    x.index_copy_(0, at, new)
    return old * (x @ x[:64])


def new_value_outlives_the_next(x, new, at):
    kept = x.index_copy(0, at, new)
    x.copy_(kept * 2)
    return kept


def aliases_are_returned(x, new, at):
    early = x[1]
    x[1:3] = new * 2
    return early, x, x.t()[2]


@pytest.mark.parametrize(
    "fn",
    [
        old_view_is_read_later,
        source_overlaps,
        old_value_is_computed_late,
        new_value_outlives_the_next,
        aliases_are_returned,
    ],
)
def test_results_stay_right_where(fn):
    assert_same_effects(fn, Compiled(fn))


def test_a_saved_tensor_is_not_overwritten():
    def fn(x, w):
        product = (x @ w).relu()
        return product.index_copy(0, AT, x[:2]) @ w

    check_backward(fn, numbers(8, 8), numbers(8, 8).t(), left_to_aten={"aten.mm.default"})


def test_a_bad_index_is_eagers_error():
    compiled, x = Compiled(reading_after(UPDATES["index_copy_"])), numbers(512, 64)
    with pytest.raises(IndexError, match="index 512 is out of bounds"):
        compiled(x, numbers(2, 64), torch.tensor([512, 1]))
    assert torch.equal(x[2:], numbers(512, 64)[2:])
