"""Turns any function of a nibble into one permute.

Unpacking a 4-bit weight takes a conversion, a zero point, a scale and perhaps roundings or a
codebook. Where only the nibble changes along a line, the 16 results are computed once, by the very
same ops, and each weight is then looked up in a register.
"""

from collections.abc import Mapping, Sequence

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.points import Point
from mlirfuse.codegen.vectors import iota
from mlirfuse.dtypes import is_float
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.views.nodes import CHECKED_INDEX, COSTLY_OPS, Load, Node, Scalar, in_order
from mlirfuse.ir.views.ranges import ranges_of
from mlirfuse.sizes import Kind

ENTRIES = 16
OPS_IN_TWO_PERMUTES = 4


class Tables:
    """For the `nodes` of a sweep, at a `line` that knows all which is constant along it."""

    def __init__(self, evaluator: CpuEvaluator, nodes: Sequence[Node], line: Point) -> None:
        self.evaluator, self.lanes = evaluator, evaluator.math.permuted_lanes("f32")
        self.ranges = ranges_of(in_order(nodes))
        sweep = evaluator.kernel.inner
        self.axis = sweep.axes[-1] if sweep.axes else 0
        has_permutes = evaluator.math.table_size and sweep.vector == self.lanes
        self.nibbles = self._functions(nodes, line) if has_permutes else {}
        self.entries = {node: self._entries(node, line) for node in self.nibbles}

    def _functions(self, nodes: Sequence[Node], line: Point) -> dict[Node, Node]:
        """The last f32 values that depend on the position through just one nibble, with that."""
        through: dict[Node, Node] = {}
        for node in nodes:
            if node in line:
                continue
            sources = {through.get(operand) for operand in node.operands if operand not in line}
            is_pure = isinstance(node, (Scalar, Load)) and not any(
                axis.number == self.axis
                for value in node.exprs
                for axis in value.of_kind(Kind.AXIS)
            )
            low, high = self.ranges.get(node, (0, ENTRIES))
            if is_pure and len(sources) == 1 and None not in sources and self._cannot_raise(node):
                through[node] = through[next(o for o in node.operands if o not in line)]
            elif node.dtype in ("i32", "i64") and low >= 0 and 1 < high < ENTRIES:
                through[node] = node
        last = (o for node in nodes if node not in through for o in node.operands if o in through)
        return {n: through[n] for n in last if n.dtype == "f32" and self._pays(n, through)}

    def _pays(self, function: Node, through: Mapping[Node, Node]) -> bool:
        """A table in two registers takes two permutes and a select."""
        steps = [node for node in in_order([function]) if node in through and is_float(node.dtype)]
        are_cheap = all(isinstance(node, Scalar) and node.name not in COSTLY_OPS for node in steps)
        is_plain = are_cheap and len(steps) <= OPS_IN_TWO_PERMUTES
        return self.ranges[through[function]][1] < self.lanes or not is_plain

    def _cannot_raise(self, node: Node) -> bool:
        """An entry that no weight has must not be reported as a bad index."""
        if not isinstance(node, Scalar) or node.name != CHECKED_INDEX:
            return True
        (low, high), (size, _) = (self.ranges[operand] for operand in node.operands)
        return low >= 0 and high < size

    def _entries(self, node: Node, line: Point) -> list[Value]:
        nibble, registers = self.nibbles[node], []
        for first in range(0, self.ranges[nibble][1] + 1, self.lanes):
            point = self.evaluator.vector_at(line, self.axis, self.evaluator.index(0))
            numbers = iota(self.lanes, nibble.dtype) + first
            point.values[nibble] = smaller(numbers, self.ranges[nibble][1])
            registers.append(self.evaluator.value(point, node))
        return registers

    def look_up(self, point: Point) -> None:
        permuted = self.evaluator.math.permuted
        for node, registers in self.entries.items():
            picks = self.evaluator.value(point, self.nibbles[node])
            low, *high = (permuted(register, picks) for register in registers)
            point.values[node] = select(picks < self.lanes, low, high[0]) if high else low
