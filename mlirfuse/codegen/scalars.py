"""Applies scalar ops to values with any number of lanes. Both targets vectorise through this."""

from collections.abc import Sequence

from torch_mlir import ir

from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.precision import is_representable
from mlirfuse.dtypes import integer_like, is_narrow_float
from mlirfuse.errors import CompileError
from mlirfuse.ir.builders.values import Value, apply, constant, number_attribute, select
from mlirfuse.ir.views.nodes import Argument, Combiner, Constant, Node, Scalar, in_order

_DIVISIONS = {f"arith.{op}" for op in ("divsi", "divui", "remsi", "remui", "floordivsi")}
_EXACT_MATH = {
    f"math.{op}" for op in ("absf", "absi", "floor", "ceil", "trunc", "roundeven", "copysign")
}


def stored_type(dtype: str) -> str:
    """The type that a value has in memory. bf16 and float8 have it in registers too."""
    if dtype == "i1":
        return "i8"
    return integer_like(dtype) if is_narrow_float(dtype) and dtype != "f16" else dtype


def to_stored(value: Value) -> Value:
    """A boolean takes a byte in memory."""
    return value.to("i8") if value.dtype == "i1" else value


def from_stored(stored: Value, dtype: str) -> Value:
    return stored.ne(0) if dtype == "i1" else stored


class ScalarOps:
    def __init__(self, math: MathLibrary, coarse: set[Node]) -> None:
        self.math, self.coarse = math, coarse

    def constant(self, node: Constant) -> Value:
        if is_narrow_float(node.dtype):
            return self.math.narrow(constant(node.value, "f32"), node.dtype)
        return constant(node.value, node.dtype)

    def apply(self, node: Scalar, operands: Sequence[Value]) -> Value:
        if node.name == "arith.select":
            return select(*operands)
        if node.name == "arith.bitcast":
            return operands[0].bitcast(stored_type(node.dtype))
        wide = [
            self.math.widen(value, source.dtype) if is_narrow_float(source.dtype) else value
            for value, source in zip(operands, node.operands, strict=True)
        ]
        if is_narrow_float(node.dtype):
            return self.math.narrow(self._apply_wide(node, wide, "f32"), node.dtype)
        return self._apply_wide(node, wide, node.dtype)

    def rounded(self, cast_down: Scalar, value: Value) -> Value:
        """`value` cast down and up again, as eager does between two ops on a half type."""
        if is_representable(cast_down.operands[0], cast_down.dtype):
            return value
        return self.math.round_to(value, cast_down.dtype)

    def _apply_wide(self, node: Scalar, operands: list[Value], dtype: str) -> Value:
        name = node.name
        if name in ("arith.extf", "arith.truncf"):
            return operands[0].to(dtype)
        if self.math.handles(name):
            return self.math.call(name, operands, node.approximate or node in self.coarse)
        if name == "math.fma":
            return self.math.fma(*operands)
        if name.startswith("math.") and name not in _EXACT_MATH:
            raise CompileError(f"'{name}' has no vector form")
        if name in _DIVISIONS:  # idle lanes hold zeros, and must not trap
            operands[1] = select(operands[1].eq(0), 1, operands[1])
        if name == "math.absi":
            return select(operands[0] < 0, -operands[0], operands[0])
        if node.predicate is not None:
            predicate = number_attribute(node.predicate, "i64")
            return apply(name, *operands, dtype=dtype, predicate=predicate)
        if node.contracts:  # a chain of products and sums becomes one of fused multiply-adds
            flags = ir.Attribute.parse("#arith.fastmath<contract, reassoc>")
            return apply(name, *operands, fastmath=flags)
        # A 32-bit index stays 32 bits wide through a combiner, although its node says i64.
        same_type = node.dtype == node.operands[0].dtype
        return apply(name, *operands, dtype=operands[0].dtype if same_type else dtype)

    def combine(self, combiner: Combiner, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        arguments, values = [*a, *b], dict[Node, Value]()
        for node in in_order(combiner.results):
            if isinstance(node, Argument):
                values[node] = arguments[node.position]
            elif isinstance(node, Constant):
                values[node] = self.constant(node)
            else:
                assert isinstance(node, Scalar)
                values[node] = self.apply(node, [values[operand] for operand in node.operands])
        results = zip((values[result] for result in combiner.results), a, b, strict=True)
        return [own[0].splat(max(value.lanes for value in own)) for own in results]
