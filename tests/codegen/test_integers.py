"""Ranges hold every value, and a GPU uses them to narrow indices and to drop their checks."""

import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from emulator.errors import DeviceAssertionError
from harness import Compiled, EmulatedGpu, check, numbers

from mlirfuse.ir.views.nodes import NodeTable, in_order
from mlirfuse.ir.views.ranges import ranges_of


def quotient(a, b):
    return int(a / (b or 1))


OPS = {
    "addi": int.__add__,
    "subi": int.__sub__,
    "muli": int.__mul__,
    "minsi": min,
    "maxsi": max,
    "divsi": quotient,
    "remsi": lambda a, b: a - quotient(a, b) * (b or 1),
}


def test_a_range_holds_every_value():
    table, choose = NodeTable(), random.Random(0)
    x, y = table.argument(0, "i8"), table.argument(1, "i8")
    negative, moved = table.compare("lt", x, table.constant(0, "i8")), table.op("arith.addi", x, y)
    functions = {table.op(f"arith.{name}", x, y): function for name, function in OPS.items()}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        functions[table.compare(name, x, y)] = getattr(int, f"__{name}__")
    functions[table.op("math.absi", x)] = lambda a, _: abs(a)
    functions[table.op("arith.select", negative, moved, x)] = lambda a, b: a + b if a < 0 else a
    for _ in range(200):
        starts = [choose.choice([-128, 120, *range(-7, 7)]) for _ in "xy"]
        values = [range(start, start + choose.randint(1, 8)) for start in starts]
        given = {node: (own[0], own[-1]) for node, own in zip((x, y), values, strict=True)}
        found, pairs = ranges_of(in_order(functions), given), itertools.product(*values)
        for (node, function), pair in itertools.product(functions.items(), pairs):
            low, high = found[node]
            assert low <= (function(*pair) + 128) % 256 - 128 <= high, (node, pair)


def test_padding_and_interpolation_need_no_check_and_no_wide_arithmetic():
    def fn(x):
        scaled = F.interpolate(x, scale_factor=1.5, mode="bilinear")
        return F.pad(x, (2, 2, 1, 1), mode="reflect"), x.roll((3, 1), (2, 3)), scaled

    device = EmulatedGpu()
    check(fn, numbers(1, 2, 6, 12), compiled=Compiled(fn, device))
    for binary in device.kernels:
        assert not re.search(rb"assertfail|(setp\.\w+|abs|rem|min|max)\.[su]64", binary.code)


@pytest.mark.parametrize("shift", [1, -13])
def test_a_computed_index_just_out_of_bounds_is_still_reported(shift):
    compiled = Compiled(lambda x: x[torch.arange(12) + shift] * 2, "emulator")
    with pytest.raises(DeviceAssertionError):
        compiled(numbers(12))


def test_positions_that_outgrow_32_bits_stay_exact():
    def fn(x):
        positions = torch.arange(x.shape[0])
        return (positions * 2**27 + 2**31) % 1000 + x, (positions * 2**26 - 2**31).abs() // 7 + x

    check(fn, numbers(33).long(), device="emulator")
