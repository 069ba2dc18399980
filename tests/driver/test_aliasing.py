"""An updated input that is also visible another way: through a view, or as another argument."""

import copy
from random import Random

import pytest
import torch
from harness import DEVICES, Compiled, numbers, on
from torch._functorch import config as functorch_config
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from mlirfuse.runtime.overlap import Operands, OverlapCheck

pytestmark = pytest.mark.sliced

library = torch.library.Library("aliasing_test", "DEF")
library.define("transposed(Tensor x) -> Tensor")
library.impl("transposed", lambda x: x.detach().t(), "CompositeExplicitAutograd")
torch.library.register_fake("aliasing_test::transposed", lambda x: torch.empty_like(x).t())

VIEWS = {
    "bytes": lambda x: x.view(torch.uint8)[:, 3::4].t(),
    "as_strided": lambda x: x.as_strided((32, 32), (1, 32)),
    "as_strided of a view": lambda x: x[0].as_strided((32, 32), (1, 32)),
    "complex": lambda x: (
        torch.view_as_real(torch.view_as_complex(x.view(32, 16, 2))).view(32, 32).t()
    ),
    "negative": lambda x: torch._neg_view(x).t(),
    "custom operator": lambda x: torch.ops.aliasing_test.transposed(x),
}


def assert_same_effect(compiled, fn, make_arguments, device="cpu"):
    """The results, and all the memory that the arguments view."""

    def effect(f):
        buffers = on(device, [numbers(32, 32), numbers(32, 32) * 3])
        return f(*make_arguments(*buffers)), buffers

    assert_close(effect(compiled), effect(fn), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:aliasing_test")
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@functorch_config.patch(error_on_custom_op_aliasing=False)  # torch's default follows $CI
def test_an_input_is_read_through_a_view_with_no_rule(view):
    def fn(x):
        before = view(x) + 1
        x.copy_(view(x) * 2)
        return before

    compiled = Compiled(fn)
    assert_same_effect(compiled, fn, lambda a, _: [a])
    assert compiled.kernels


def test_a_view_from_before_an_update_sees_it():
    def fn(x):
        bits = x.view(torch.int32)
        old = bits.t() + 0
        x[1:].mul_(2)
        bits[0].zero_()
        return old, bits.t() + 0, x.as_strided((4,), (33,)) + 0

    assert_same_effect(Compiled(fn), fn, lambda a, _: [a])


def test_an_input_that_is_set_to_another():
    def fn(x, y):
        old = x * 2
        x.data = y
        y.add_(1)
        return old + x

    def effect(f):
        x, y = numbers(8), numbers(8) * 3
        return f(x, y), x.clone(), y.add_(1), x

    assert_close(effect(Compiled(fn)), effect(fn))


@pytest.mark.parametrize(
    ("fn", "part"),
    [
        (lambda x: x.add_(1).as_strided((3, 3), (1, 32), 64) * 2, lambda a: a[2:8]),
        (lambda x: x.add_(1).as_strided((3, 3), (1, 64)) * 2, lambda a: a[:2]),
        (lambda x: x.as_strided((3, 3), (1, 32)).add_(1) * 2, lambda a: a[:, ::2]),
        (lambda x: x[None][0].as_strided((3, 3), (1, 32)).add_(1) * 2, lambda a: a),
    ],
)
def test_as_strided_sees_the_memory_around_an_updated_input(fn, part):
    assert_same_effect(Compiled(fn), fn, lambda a, _: [part(a)])


@torch.library.custom_op("aliasing::add_to_second_row", mutates_args={"x"})
def add_to_second_row(x: torch.Tensor, row: torch.Tensor) -> None:
    x[1] += row


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize(
    "update",
    [lambda x: x, lambda x: x[0].add_(1), lambda x: x.index_copy_(0, torch.arange(2), x[2:4] + 1)],
)
@pytest.mark.parametrize("view", [lambda x: x.t(), lambda x: x[2:], lambda x: x[:, 1::2]])
@pytest.mark.parametrize("whole_first", [True, False])
def test_a_custom_operator_finds_its_view_of_any_input(update, view, whole_first):
    def fn(x):
        update(x)
        add_to_second_row(part := view(x), part.sum(0))
        return part * 2

    parts = [lambda a: a[:8], lambda a: a[3:11], lambda a: a[:8].t(), lambda a: a[:8, :8]]
    compiled = Compiled(fn)
    for part in parts if whole_first else reversed(parts):
        assert_same_effect(compiled, fn, lambda a, _, part=part: [part(a)])
    assert compiled.kernels


def test_an_update_through_complex_numbers_and_a_transpose():
    def fn(x):
        pairs = torch.view_as_real(torch.view_as_complex(x.unflatten(1, (-1, 2))))
        return pairs.flatten(1).t().scatter_(1, x.argmax(1, True), 2.0) * 2

    assert_same_effect(Compiled(fn), fn, lambda a, _: [a])


def test_as_strided_of_an_input_that_is_only_read_keeps_its_kernel():
    def fn(x):
        return x.as_strided((3, 3), (1, 32), 64) * 2

    compiled = Compiled(fn)
    assert_same_effect(compiled, fn, lambda a, _: [a[2:, ::2]])
    assert compiled.kernels


def test_a_list_has_one_tensor_twice():
    def fn(x, y):
        torch._foreach_add_([x, y], 1)

    compiled = Compiled(fn)
    for pair in (lambda a, b: (a, b), lambda a, _: (a, a), lambda a, _: (a, a[:])):
        assert_same_effect(compiled, fn, pair)


def shift(target, source):
    target.copy_(source * 2)
    return source + 1


PAIRS = [
    lambda a, b: (a[1:17], b[:16]),
    lambda a, _: (a[1:17], a[:16]),
    lambda a, _: (a[:16], a[5:21]),
    lambda a, _: (a[:16], a[16:]),
    lambda a, _: (a[:16], a[:16]),
    lambda a, _: (a[:16], torch.from_dlpack(a[2:18])),
]


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "emulator"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_arguments_overlap_in_some_calls(device, dynamic, first):
    compiled = Compiled(shift, device, dynamic=dynamic)
    for pair in PAIRS[first:] + PAIRS:
        assert_same_effect(compiled, shift, pair, device)
    assert compiled.kernels


def test_arguments_grow_into_each_other():
    compiled = Compiled(shift, dynamic=True)
    for rows in (4, 8, 12):
        assert_same_effect(compiled, shift, lambda a, _, n=rows: (a[8 : 8 + n], a[:n]))


@pytest.mark.parametrize(
    "pair",
    [
        lambda a, _: (a[:, :16], a[:, 16:]),
        lambda a, _: (a[:, 1::2], a[:, ::2]),
        lambda a, _: a.view(4, 2, 8, 16).unbind(1),
    ],
)
def test_interleaved_arguments_keep_their_kernels(pair):
    compiled = Compiled(shift)
    assert_same_effect(compiled, shift, pair)
    assert compiled.kernels


def test_arguments_of_two_dtypes_overlap():
    def fn(x, bits):
        x.add_(1)
        return bits + 1

    assert_same_effect(Compiled(fn), fn, lambda a, _: (a, a.view(torch.int32)))


def test_the_parts_of_a_subclass_overlap():
    compiled = Compiled(shift)
    for pair in PAIRS[:2]:

        def effect(f, pair=pair):
            a, b = (TwoTensor(numbers(32, 32) * n, numbers(32, 32) + n) for n in (1, 3))
            return f(*pair(a, b)).b, a.b

        assert_close(effect(compiled), effect(shift))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("row_stride", [0, 3])
def test_an_updated_argument_overlaps_itself(dynamic, row_stride):
    def fn(x):
        x[0].add_(1)
        return x * 2

    compiled = Compiled(fn, dynamic=dynamic)
    for stride in (32, row_stride):
        assert_same_effect(compiled, fn, lambda a, _, s=stride: [a.as_strided((4, 8), (s, 1))])


def test_an_update_through_windows_that_overlap():
    def fn(x):
        x[1:].unfold(0, 4, 2).zero_()
        return x + 1

    assert_same_effect(Compiled(fn), fn, lambda a, _: [a])


def test_buffers_are_tied_after_the_first_call():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(numbers(8))
            self.count, self.scale = torch.nn.Buffer(numbers(8)), torch.nn.Buffer(numbers(8) + 1)

        def forward(self, x):
            self.count.add_(1)
            return x * self.weight * self.scale.clone()

    ours = Counting()
    theirs, compiled = copy.deepcopy(ours), Compiled(ours)
    for _ in range(2):
        for module, call in ((ours, compiled), (theirs, theirs)):
            call(numbers(8)).sum().backward()
            module.scale.data = module.count.data
        assert_close((ours.weight.grad, ours.count), (theirs.weight.grad, theirs.count))
    assert compiled.kernels


def test_an_update_that_autograd_records_overlaps():
    def gradient(f, offset):
        leaf = numbers(20).requires_grad_()
        x = leaf * 1
        (f(x[offset : offset + 8], x[:8]).square().sum() + x.square().sum()).backward()
        return leaf.grad

    compiled = Compiled(shift)
    for offset in (10, 3):
        assert_close(gradient(compiled, offset), gradient(shift, offset))


def test_an_update_that_autograd_records_is_beside_a_saved_tensor():
    def fn(target, beside, weight):
        twice = beside * 2
        target.copy_(weight + twice)
        return twice * weight

    def gradient(f):
        buffer, weight = numbers(16), numbers(8).requires_grad_()
        return torch.autograd.grad(f(buffer[:8], buffer[8:], weight).sum(), weight)

    assert_close(gradient(Compiled(fn)), gradient(fn))


def test_a_checkpoint_keeps_its_dropout_mask_when_arguments_overlap():
    def fn(x, target, source):
        shift(target, source)
        return checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)

    x, shared = torch.ones(256, requires_grad=True), numbers(9)
    y = Compiled(fn)(x, shared[1:], shared[:-1])
    y.sum().backward()
    assert_close(x.grad, y.detach())


def test_the_check_misses_no_shared_byte():
    random, memory, verdicts = Random(0), torch.zeros(512, dtype=torch.uint8), set()

    def view():
        typed = memory.view(random.choice([torch.uint8, torch.int16]))
        shape = [random.randrange(4) for _ in range(random.randrange(3))]
        strides = [random.choice([0, 1, 2, 4, 8, 12]) for _ in shape]
        return typed.as_strided(shape, strides, random.randrange(16))

    def addresses(t):
        elements = torch.arange(256).as_strided(t.shape, t.stride(), t.storage_offset())
        return [e * t.itemsize + b for e in elements.flatten().tolist() for b in range(t.itemsize)]

    for _ in range(1000):
        views, updated = [view() for _ in range(3)], random.sample(range(3), random.choice([1, 2]))
        everything = [address for t in views for address in addresses(t)]
        shared = any(everything.count(a) > 1 for n in updated for a in addresses(views[n]))
        verdicts.add((shared, OverlapCheck(Operands.of(views, updated))(views)))
    assert (True, False) not in verdicts
    assert {(True, True), (False, False)} <= verdicts


def test_an_update_beside_an_operator_with_effects():
    def fn(x, y):
        return torch.linalg.inv(x) + y.add_(1)

    x, y = torch.eye(3) * 2, torch.zeros(3)
    compiled = Compiled(fn)
    assert torch.equal(compiled(x, y), x / 4 + 1)
    assert y.tolist() == [1, 1, 1]
    assert compiled.kernels
