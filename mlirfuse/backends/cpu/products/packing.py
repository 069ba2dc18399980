"""Copies blocks of an operand, from whatever strides it has, into f32 in the order of their use.

A packed block is made of lines, and the elements of a line are neighbours in whole vectors.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mlirfuse.codegen.math.conversions import widen_bf16
from mlirfuse.codegen.scalars import stored_type
from mlirfuse.codegen.vectors import iota, transposed
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, load, masked_load, store
from mlirfuse.ir.builders.values import Operand, Value, smaller

# The packed address of an element, from its line and its place in that line.
Place = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Block:
    """`lines` by `length` elements of an operand, from `first` on."""

    first: Value
    dtype: str
    lines: Value
    length: Value
    line_stride: Value
    element_stride: Value

    def address(self, line: Value, element: Value) -> Value:
        offset = line * self.line_stride + element * self.element_stride
        return advance(self.first, offset, self.dtype)

    def read(self, line: Value, element: Value, lanes: int = 1) -> Value:
        return self.widened(load(self.address(line, element), stored_type(self.dtype), lanes))

    def widened(self, stored: Value) -> Value:
        return widen_bf16(stored) if self.dtype == "bf16" else stored


def copy_lines(block: Block, place: Place, lanes: int) -> None:
    """For an element stride of 1. A line's last vector is filled up with zeros."""
    whole = block.length // lanes * lanes
    mask = iota(lanes, "i32") < (block.length - whole).to("i32")
    with loop(0, block.lines) as line:
        with loop(0, whole, lanes) as element:
            store(block.read(line, element, lanes), place(line, element))
        with when(whole < block.length):
            tail = masked_load(block.address(line, whole), stored_type(block.dtype), mask)
            store(block.widened(tail), place(line, whole))


def transpose_lines(block: Block, place: Place, lanes: int) -> None:
    """For a line stride of 1. A line's last vector is filled up with its last element."""
    whole = block.lines // lanes * lanes
    with loop(0, block.length, lanes) as element:
        sources = [smaller(element + lane, block.length - 1) for lane in range(lanes)]
        with loop(0, whole, lanes) as line:
            runs = [block.read(line, source, lanes) for source in sources]
            for number, vector in enumerate(transposed(runs)):
                store(vector, place(line + number, element))
    gather_lines(block, place, lanes, whole)


def gather_lines(block: Block, place: Place, lanes: int, first_line: Operand = 0) -> None:
    """For any strides. A line's last vector is filled up with its last element."""
    padded = (block.length + (lanes - 1)) // lanes * lanes
    with loop(first_line, block.lines) as line, loop(0, padded) as element:
        store(block.read(line, smaller(element, block.length - 1)), place(line, element))
