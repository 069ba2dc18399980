"""Computes a product's operand in pairs of halves, as when weights are unpacked and scaled.

A sum or product of two halves, rounded to a half, is the same whether or not it passes through
f32. A small integer becomes a half by bit operations, which are faster than a conversion.
"""

from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.codegen.points import Point, both
from mlirfuse.codegen.scalars import stored_type
from mlirfuse.ir.builders.values import Value, apply, constant, select
from mlirfuse.ir.views.nodes import Constant, Load, Node, Scalar, in_order
from mlirfuse.ir.views.ranges import ranges_of

_ARITHMETIC = "arith.addf", "arith.subf", "arith.mulf"
# The bits of the number whose last place is worth 1, and that number.
_UNIT_STEP = {"bf16": (0x4300, 128), "f16": (0x6400, 1024)}
_BOTH = 0x10001  # times a pattern for one half


def words_of(evaluator: GpuEvaluator, point: Point, operand: Node) -> Value:
    """The operand's lanes, two to an i32. Those that do not exist are zero."""
    value = _Halves(evaluator, point, operand.dtype).of(operand).bitcast("i16")
    is_real = both(point.active, point.mask)
    return (value if is_real is None else select(is_real, value, 0)).bitcast("i32")


class _Halves:
    def __init__(self, evaluator: GpuEvaluator, point: Point, dtype: str) -> None:
        self.evaluator, self.point, self.dtype = evaluator, point, dtype

    def of(self, node: Node) -> Value:
        match node:
            case Scalar(name="arith.truncf", operands=(Scalar() as wide,)) if (
                wide not in self.point
            ):
                if wide.name in _ARITHMETIC and all(map(self._is_half, wide.operands)):
                    return apply(wide.name, *(self.of(each.operands[0]) for each in wide.operands))
                if wide.name in ("arith.sitofp", "arith.uitofp") and (
                    small := self._converted(wide)
                ):
                    return small[0]
        stored = self.evaluator.value(self.point, node).splat(self.point.lanes)
        return stored.bitcast(stored_type(self.dtype)).bitcast(self.dtype)

    def _is_half(self, wide: Node) -> bool:
        is_widened = isinstance(wide, Scalar) and wide.name == "arith.extf"
        return is_widened and wide.operands[0].dtype == self.dtype

    def _converted(self, conversion: Scalar) -> list[Value]:
        """Empty unless the integer is some bits of a loaded byte."""
        (number,), (bits, unit) = conversion.operands, _UNIT_STEP[self.dtype]
        low, high = ranges_of(in_order([number]))[number]
        is_byte = isinstance(number, Load) and number.dtype == "i8"
        if not (is_byte or (0 <= low <= high < unit and _is_field(number))):
            return []

        def above_unit(words: Value) -> Value:
            return (words | bits * _BOTH).bitcast(self.dtype)

        words = self._field(number)
        if not is_byte:
            return [above_unit(words) - unit]
        is_signed = conversion.name == "arith.sitofp"
        words = words if is_signed else words ^ 0x80 * _BOTH
        if self.dtype == "bf16":  # its top bit falls into the exponent, and so doubles the unit
            signed = above_unit(words & 0x7F * _BOTH) - above_unit(words & 0x80 * _BOTH)
        else:
            signed = above_unit(words ^ 0x80 * _BOTH) - (unit + 0x80)
        return [signed if is_signed else signed + 0x80]

    def _field(self, number: Node) -> Value:
        """Unsigned, in 16 bits for each lane."""
        match number:
            case Scalar(name="arith.andi", operands=(source, Constant(value=mask))):
                return self._field(source) & (int(mask) & 0xFF) * _BOTH
            case Scalar(name="arith.shrsi", operands=(source, Constant(value=distance))):
                return (
                    self._field(source).shift_in_zeros(distance) & (0xFF >> int(distance)) * _BOTH
                )
            case Scalar(operands=(source,)):
                return self._field(source)
        loaded = self.evaluator.value(self.point, number).splat(self.point.lanes)
        picks = [pick for lane in range(loaded.lanes) for pick in (lane, loaded.lanes)]
        return loaded.shuffle(picks, constant(0, "i8", loaded.lanes)).bitcast("i32")


def _is_field(number: Node) -> bool:
    """Whether it only masks and shifts a loaded byte, and no sign comes in."""
    match number:
        case Scalar(name="arith.andi", operands=(source, Constant())):
            return _is_field(source)
        case Scalar(name="arith.shrsi", operands=(source, Constant(value=distance))):
            return source.dtype != "i8" and 0 <= distance < 8 and _is_field(source)
        case Scalar(name="arith.extui" | "arith.trunci", operands=(source,)):
            return number.dtype != "i1" and _is_field(source)
    return isinstance(number, Load) and number.dtype == "i8"
