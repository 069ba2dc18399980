"""Index arithmetic, which torch writes in 64 bits and with checks, cut down by its ranges."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from mlirfuse.codegen.math.formats import F32
from mlirfuse.codegen.scalars import ScalarOps
from mlirfuse.ir.builders.values import Value, constant
from mlirfuse.ir.tiles.kernel import TiledKernel
from mlirfuse.ir.views.nodes import Index, Node, Scalar
from mlirfuse.ir.views.ranges import Range, ranges_of, whole_range
from mlirfuse.sizes import Atom, Expr, Kind
from mlirfuse.units import LARGEST_32_BIT_INDEX

# These give the same number in any width that holds it and their operands.
_ANY_WIDTH = {"math.absi", "arith.sitofp", "arith.cmpi", "arith.select"} | {
    f"arith.{op}i" for op in ("add", "sub", "mul", "mins", "maxs", "divs", "rems", "and")
}
_UNSIGNED = {"arith.divsi": "arith.divui", "arith.remsi": "arith.remui"}  # which need no fix-up


def _bounds(polynomial: Expr) -> tuple[float, float]:
    """At any sizes, with each axis inside its extent."""

    def greatest(atom: Atom) -> float:
        if atom.kind is Kind.AXIS:
            return max(0, _bounds(atom.bound)[1] - 1)
        low, high = _bounds(atom.dividend)
        is_known = atom.kind is Kind.QUOTIENT and low >= 0 and high < math.inf
        return high // max(1, _bounds(atom.bound)[0]) if is_known else math.inf

    low = high = 0.0
    for monomial, factor in polynomial.terms:
        factors = [factor, *map(greatest, monomial)]
        ends = 0 if monomial else factor, math.prod(factors) if all(factors) else 0
        low, high = low + min(ends), high + max(ends)
    return low, high


def _range_of_index(node: Index) -> Range:
    """In a kernel whose indices have 32 bits."""
    quotients = node.offset.of_kind(Kind.QUOTIENT)
    if any(_bounds(atom.dividend)[0] < 0 for atom in quotients):
        return whole_range("i32")  # where a guard fails, a quotient may be anything
    low, high = _bounds(node.offset)
    return int(max(low, -LARGEST_32_BIT_INDEX)), int(min(high, LARGEST_32_BIT_INDEX))


def is_exact_in_f32(position: Expr) -> bool:
    """With room for the lanes past its axes' ends."""
    is_plain = not position.of_kind(Kind.QUOTIENT)
    return is_plain and max(map(abs, _bounds(position))) < 1 << F32.mantissa_bits


class Integers:
    """The ranges hold at the kernel's own points. A lane outside its row must be masked."""

    def __init__(self, kernel: TiledKernel, ops: ScalarOps) -> None:
        self.kernel, self.ops = kernel, ops

    @functools.cached_property
    def _ranges(self) -> dict[Node, Range]:
        kernel = self.kernel
        if kernel.launch.index_bits != 32 or kernel.rows.block:
            return {}  # the tile of a product reaches past its axes
        indices = (node for node in kernel.nodes if isinstance(node, Index))
        return ranges_of(kernel.nodes, {node: _range_of_index(node) for node in indices})

    def _fits(self, node: Node) -> bool:
        (low, high), (least, most) = self._ranges.get(node, whole_range("i64")), whole_range("i32")
        return least <= low and high <= most

    def _fits_unsigned(self, node: Node) -> bool:
        low, high = self._ranges.get(node, whole_range("i64"))
        return low >= 0 and high < 1 << 32

    def is_in_bounds(self, check: Node) -> bool:
        if check not in self._ranges:
            return False
        (low, high), (size, _) = (self._ranges[operand] for operand in check.operands)
        return low >= 0 and high < size

    def narrowed(self, nodes: Sequence[Node], values: Sequence[Value]) -> list[Value]:
        """Those of 64 bits in 32, if they all fit."""
        if not all(self._fits(node) for node in nodes if node.dtype == "i64"):
            return list(values)
        return [value.to("i32") if value.dtype == "i64" else value for value in values]

    def apply(self, node: Scalar, operands: Sequence[Value]) -> Value:
        if node.name not in _ANY_WIDTH or node.operands[-1].dtype != "i64":
            return self.ops.apply(node, operands)
        if node.name in _UNSIGNED and all(map(self._fits_unsigned, node.operands)):
            narrow = [value.to("i32") for value in operands]
            value = self.ops.apply(replace(node, name=_UNSIGNED[node.name]), narrow)
            return value.to("i64", signed=False)
        low, high = self._ranges.get(node, (0, 1))
        if node.dtype == "i1" and low == high:
            return constant(low, "i1", max(value.lanes for value in operands))
        if not all(self._fits(each) for each in (node, *node.operands) if each.dtype == "i64"):
            return self.ops.apply(node, operands)
        value = self.ops.apply(node, self.narrowed(node.operands, operands))
        return value.to("i64") if node.dtype == "i64" else value
