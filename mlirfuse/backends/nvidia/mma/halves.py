"""Computes a product's operand in pairs of halves, as when weights are unpacked and scaled.

A sum or product of two halves, rounded to a half, is the same whether or not it passes through
f32. A small integer becomes a half by bit operations, which are faster than a conversion.
"""

from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.codegen.points import Point, both
from mlirfuse.codegen.scalars import stored_type
from mlirfuse.ir.builders.values import Value, apply, constant, select
from mlirfuse.ir.views.nodes import Constant, Node, Scalar, in_order, loads_chosen_by
from mlirfuse.ir.views.ranges import ranges_of
from mlirfuse.units import WORD

_ARITHMETIC = "arith.addf", "arith.subf", "arith.mulf"
_CONVERSIONS = "arith.sitofp", "arith.uitofp"
# The high byte of the number whose last place is worth 1, and that number.
_UNIT_STEP = {"bf16": (0x43, 128), "f16": (0x64, 1024)}


def words_of(evaluator: GpuEvaluator, point: Point, operand: Node) -> Value:
    """The operand's lanes, two to an i32. Those that do not exist are zero."""
    value = _Halves(evaluator, point, operand.dtype).of(operand).bitcast("i16")
    is_real = both(point.active, point.mask)
    return (value if is_real is None else select(is_real, value, 0)).bitcast("i32")


class _Halves:
    def __init__(self, evaluator: GpuEvaluator, point: Point, dtype: str) -> None:
        self.evaluator, self.point, self.dtype = evaluator, point, dtype
        self.high_byte, self.unit = _UNIT_STEP[dtype]

    def of(self, node: Node) -> Value:
        match self._before_rounding(node):
            case Scalar(name=name, operands=operands) if name in _ARITHMETIC:
                if all(map(self._is_half, operands)):
                    return self._arithmetic(name, *operands)
            case Scalar(name=name, operands=(number,)) if name in _CONVERSIONS:
                if _is_byte(number):
                    return self._of_byte(number, is_signed=name == "arith.sitofp")
                if self._is_small(number):
                    return self._above_unit(self._field(number)) - self.unit
        stored = self.evaluator.value(self.point, node).splat(self.point.lanes)
        return stored.bitcast(stored_type(self.dtype)).bitcast(self.dtype)

    def _before_rounding(self, node: Node) -> Node | None:
        is_rounded = isinstance(node, Scalar) and node.name == "arith.truncf"
        return node.operands[0] if is_rounded and node.operands[0] not in self.point else None

    def _is_half(self, wide: Node) -> bool:
        is_widened = isinstance(wide, Scalar) and wide.name == "arith.extf"
        is_exact = (literal := _literal(wide)) is not None and _is_short(literal)
        return is_exact or (is_widened and wide.operands[0].dtype == self.dtype)

    def _arithmetic(self, name: str, first: Node, second: Node) -> Value:
        """A whole zero point joins the conversion's own subtraction, as neither rounds."""
        source = self._before_rounding(first.operands[0]) if first.operands else None
        match name, source, _literal(second):
            case "arith.subf", Scalar(name=kind, operands=(number,)), float(zero):
                if kind in _CONVERSIONS and zero in range(self.unit) and self._is_small(number):
                    return self._above_unit(self._field(number)) - (self.unit + zero)
        return apply(name, *map(self._narrowed, (first, second)))

    def _narrowed(self, wide: Node) -> Value:
        if isinstance(wide, Constant):
            return constant(wide.value, self.dtype, self.point.lanes)
        return self.of(wide.operands[0])

    def _is_small(self, number: Node) -> bool:
        low, high = ranges_of(in_order([number]))[number]
        return 0 <= low <= high < self.unit and _is_field(number)

    def _above_unit(self, words: Value) -> Value:
        """Each byte of them in the last places of a half."""
        low = words.bitcast("i8")
        picks = [pick for lane in range(self.point.lanes) for pick in (lane, low.lanes)]
        return low.shuffle(picks, constant(self.high_byte, "i8", low.lanes)).bitcast(self.dtype)

    def _of_byte(self, number: Node, *, is_signed: bool) -> Value:
        words, top = self._field(number), _in_each_byte(0x80)
        words = words if is_signed else words ^ top
        if self.dtype == "bf16":  # its top bit falls into the exponent, and so doubles the unit
            signed = self._above_unit(words & _in_each_byte(0x7F)) - self._above_unit(words & top)
        else:
            signed = self._above_unit(words ^ top) - (self.unit + 0x80)
        return signed if is_signed else signed + 0x80

    def _field(self, number: Node) -> Value:
        """Unsigned, in a byte for each lane."""
        match number:
            case Scalar(name="arith.andi", operands=(source, Constant(value=mask))):
                return self._field(source) & _in_each_byte(int(mask))
            case Scalar(name="arith.shrsi", operands=(source, Constant(value=distance))):
                shifted = self._field(source).shift_in_zeros(distance)
                return shifted & _in_each_byte(0xFF >> int(distance))
            case Scalar(operands=(source,)):
                return self._field(source)
        loaded = self.evaluator.value(self.point, number).splat(self.point.lanes)
        if loaded.lanes < WORD:
            loaded = loaded.shuffle([lane % loaded.lanes for lane in range(WORD)])
        return loaded.bitcast("i32")


def _literal(wide: Node) -> float | None:
    """Eager rounds a number to the other operand's type on the CPU, but not on a GPU."""
    while isinstance(wide, Scalar) and wide.name in ("arith.extf", "arith.truncf"):
        (wide,) = wide.operands
    return wide.value if isinstance(wide, Constant) else None


def _is_short(number: float) -> bool:
    """Whether it is a multiple of a half that both half types hold."""
    return abs(number) <= _UNIT_STEP["bf16"][1] and number % 0.5 == 0


def _in_each_byte(pattern: int) -> int:
    return int.from_bytes([pattern & 0xFF] * WORD, signed=True)


def _is_byte(number: Node) -> bool:
    return number.dtype == "i8" and bool(loads_chosen_by(number))


def _is_field(number: Node) -> bool:
    """Whether it only masks and shifts a loaded byte, and no sign comes in."""
    match number:
        case Scalar(name="arith.andi", operands=(source, Constant())):
            return _is_field(source)
        case Scalar(name="arith.shrsi", operands=(source, Constant(value=distance))):
            return source.dtype != "i8" and 0 <= distance < 8 and _is_field(source)
        case Scalar(name="arith.extui" | "arith.trunci", operands=(source,)):
            return number.dtype != "i1" and _is_field(source)
    return _is_byte(number)
