"""Scalars and vectors with Python's operators, which build `arith` and `vector` ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch_mlir import ir

from mlirfuse.dtypes import BITS, is_float

FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13, "uno": 14}
INTEGER_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5, "ult": 6, "uge": 9}


@functools.lru_cache(maxsize=512)
def _parsed_type(context: ir.Context, dtype: str, lanes: int) -> ir.Type:
    if dtype.startswith("ptr"):
        return ir.Type.parse(f"!llvm.{dtype}", context)
    element = ir.Type.parse(dtype, context)
    return element if lanes == 1 else ir.VectorType.get([lanes], element)


def mlir_type(dtype: str, lanes: int = 1) -> ir.Type:
    """The type of `lanes` elements. One lane is a scalar; `ptr` and `ptr<3>` are pointers."""
    return _parsed_type(ir.Context.current, dtype, lanes)


def number_attribute(number: float, dtype: str) -> ir.Attribute:
    if is_float(dtype):
        return ir.FloatAttr.get(mlir_type(dtype), float(number))
    half = 1 << (BITS.get(dtype, 64) - 1)
    return ir.IntegerAttr.get(mlir_type(dtype), (int(number) + half) % (2 * half) - half)


class Value:
    """An SSA value. Integers are signed. Python numbers and scalars widen to fit the other side."""

    __slots__ = ("dtype", "lanes", "raw")

    def __init__(self, raw: ir.Value, dtype: str, lanes: int = 1) -> None:
        self.raw, self.dtype, self.lanes = raw, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("an SSA value is not known at compile time: use select() or when()")

    def like(self, raw: ir.Value) -> Value:
        return Value(raw, self.dtype, self.lanes)

    def _arithmetic(self, on_floats: str, on_integers: str, a: Operand, b: Operand) -> Value:
        return apply(on_floats if is_float(self.dtype) else on_integers, a, b)

    def __add__(self, other: Operand) -> Value:
        if type(other) is int and other == 0 and not is_float(self.dtype):
            return self
        return self._arithmetic("arith.addf", "arith.addi", self, other)

    def __mul__(self, other: Operand) -> Value:
        if type(other) is int and other == 1:
            return self
        return self._arithmetic("arith.mulf", "arith.muli", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("arith.subf", "arith.subi", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._arithmetic("arith.subf", "arith.subi", other, self)

    def __neg__(self) -> Value:
        return apply("arith.negf", self) if is_float(self.dtype) else 0 - self

    def __truediv__(self, other: Operand) -> Value:
        return apply("arith.divf", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("arith.divf", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Unsigned, as `%` is: both are meant for indices."""
        return self if type(other) is int and other == 1 else apply("arith.divui", self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply("arith.remui", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("arith.andi", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("arith.ori", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("arith.xori", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return apply("arith.shli", self, other)

    def __rshift__(self, other: Operand) -> Value:
        """Shifts the sign in. `shift_in_zeros` is the logical shift."""
        return apply("arith.shrsi", self, other)

    def shift_in_zeros(self, other: Operand) -> Value:
        return apply("arith.shrui", self, other)

    def compare(self, predicate: str, other: Operand) -> Value:
        floats = is_float(self.dtype)
        code = (FLOAT_PREDICATES if floats else INTEGER_PREDICATES)[predicate]
        name = "arith.cmpf" if floats else "arith.cmpi"
        return apply(name, self, other, dtype="i1", predicate=number_attribute(code, "i64"))

    def __lt__(self, other: Operand) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("ge", other)

    def eq(self, other: Operand) -> Value:
        return self.compare("eq", other)

    def ne(self, other: Operand) -> Value:
        return self.compare("ne", other)

    def is_nan(self) -> Value:
        return self.compare("uno", self)

    def to(self, dtype: str, *, signed: bool = True) -> Value:
        """Convert by value. Floats round to nearest, and go to integers towards zero."""
        if dtype == self.dtype:
            return self
        sign = "s" if signed and self.dtype != "i1" else "u"
        widens = BITS[dtype] > BITS[self.dtype]
        match is_float(self.dtype), is_float(dtype):
            case True, True:
                name = "extf" if widens else "truncf"
            case True, False:
                name = f"fpto{sign}i"
            case False, True:
                name = f"{sign}itofp"
            case _:
                name = f"ext{sign}i" if widens else "trunci"
        return apply(f"arith.{name}", self, dtype=dtype)

    def bitcast(self, dtype: str) -> Value:
        """The same bits as another type. The number of lanes follows the width."""
        if dtype == self.dtype:
            return self
        lanes = self.lanes * BITS[self.dtype] // BITS[dtype]
        name = "arith.bitcast" if lanes == self.lanes else "llvm.bitcast"
        return build(name, dtype, lanes, [self])

    def splat(self, lanes: int) -> Value:
        return self if lanes == self.lanes else build("vector.broadcast", self.dtype, lanes, [self])

    def __getitem__(self, lane: int) -> Value:
        """One lane. A scalar has the same value in every lane."""
        if self.lanes == 1:
            return self
        position = ir.DenseI64ArrayAttr.get([lane])
        return build("vector.extract", self.dtype, 1, [self], static_position=position)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `picks` of this vector followed by `other`."""
        sources = [self, self if other is None else other]
        if len(picks) == 1:
            return sources[picks[0] // self.lanes][picks[0] % self.lanes]
        mask = ir.DenseI64ArrayAttr.get(list(picks))
        return build("vector.shuffle", self.dtype, len(picks), sources, mask=mask)


Operand = Value | int | float


def build(
    name: str, dtype: str, lanes: int, operands: Sequence[Value], **attributes: ir.Attribute
) -> Value:
    """Any op with one result, with its operands as given."""
    raws = [operand.raw for operand in operands]
    op = ir.Operation.create(name, [mlir_type(dtype, lanes)], raws, attributes)
    return Value(op.result, dtype, lanes)


def constant(number: float, dtype: str, lanes: int = 1) -> Value:
    value = number_attribute(number, dtype)
    if lanes > 1:
        value = ir.DenseElementsAttr.get_splat(mlir_type(dtype, lanes), value)
    return build("arith.constant", dtype, lanes, [], value=value)


def constants(numbers: Sequence[float], dtype: str) -> Value:
    """A constant vector with one number in each lane."""
    if len(numbers) == 1:
        return constant(numbers[0], dtype)
    elements = [number_attribute(number, dtype) for number in numbers]
    value = ir.DenseElementsAttr.get(elements, mlir_type(dtype, len(numbers)))
    return build("arith.constant", dtype, len(numbers), [], value=value)


def from_lanes(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    return build("vector.from_elements", scalars[0].dtype, len(scalars), scalars)


def as_value(operand: Operand, dtype: str, lanes: int = 1) -> Value:
    return operand.splat(lanes) if isinstance(operand, Value) else constant(operand, dtype, lanes)


def _matched(operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max(lanes, *(value.lanes for value in values))
    return [as_value(operand, values[0].dtype, lanes) for operand in operands]


def apply(name: str, *operands: Operand, dtype: str = "", **attributes: ir.Attribute) -> Value:
    """An elementwise op. The result has the operands' type unless `dtype` is given."""
    values = _matched(operands)
    return build(name, dtype or values[0].dtype, values[0].lanes, values, **attributes)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = _matched([if_true, if_false], condition.lanes)
    return build("arith.select", a.dtype, a.lanes, [condition, a, b])


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return apply("math.fma", a, b, c)


def smaller(a: Operand, b: Operand) -> Value:
    """Of two integers."""
    return apply("arith.minsi", a, b)


def larger(a: Operand, b: Operand) -> Value:
    """Of two integers."""
    return apply("arith.maxsi", a, b)
