"""Tensors with Python's operators, for writing import rules.

An operation becomes a torch-dialect op wherever torch-mlir lowers that to exactly the scalar op
that is wanted, and a `linalg.generic` of our own everywhere else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch_mlir import ir

from mlirfuse.dtypes import BITS
from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder, tensor_type
from mlirfuse.ir.builders.values import number_attribute
from mlirfuse.ir.views.nodes import CHECKED_INDEX, Node, NodeTable
from mlirfuse.sizes import ZERO, Expr, indices_of

ELEMENT_TYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
_SCALAR_TYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bfloat16: 15}
_SAME_NAME = "exp expm1 log log2 log10 log1p sqrt rsqrt tanh erf sin cos tan floor ceil"
_TORCH_OPS = {f"math.{name}": name for name in _SAME_NAME.split()} | {
    **dict.fromkeys(["arith.addf", "arith.addi"], "add.Tensor"),
    **dict.fromkeys(["arith.subf", "arith.subi"], "sub.Tensor"),
    **dict.fromkeys(["arith.mulf", "arith.muli"], "mul.Tensor"),
    "arith.divf": "div.Tensor",
    "arith.negf": "neg",
    "math.absf": "abs",
}


def at_least_f32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def computation_type(dtype: torch.dtype) -> torch.dtype:
    """Narrow floats compute in f32. bool and uint8 widen, so that all arithmetic is signed."""
    if dtype.is_floating_point:
        return dtype if dtype == torch.float64 else torch.float32
    return torch.int32 if dtype in (torch.bool, torch.uint8) else dtype


class Term:
    """A tensor in the function being built. Operands have one shape, or no dimensions."""

    def __init__(self, builder: TensorBuilder, tensor: Tensor, dtype: torch.dtype) -> None:
        self.builder, self.tensor, self.dtype = builder, tensor, dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Term:
        return Term(self.builder, tensor, dtype or self.dtype)

    @staticmethod
    def constant(builder: TensorBuilder, number: float, dtype: torch.dtype) -> Term:
        """Rounded or wrapped to `dtype`, as eager converts a Python number."""
        if dtype.is_floating_point and BITS[ELEMENT_TYPES[dtype]] < 32:
            return Term.constant(builder, number, torch.float32).to(dtype)
        element = ELEMENT_TYPES[dtype]
        value = number_attribute(bool(number) if dtype == torch.bool else number, element)
        attribute = ir.DenseElementsAttr.get_splat(tensor_type((), element), value)
        op = ir.Operation.create("arith.constant", [attribute.type], [], {"value": attribute})
        return Term(builder, Tensor(op.result, (), element), dtype)

    def of(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else Term.constant(self.builder, other, self.dtype)

    # Through torch-mlir

    @cached_property
    def _as_torch(self) -> ir.Value:
        kind = _value_tensor_type(self.shape, self.dtype)
        return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [self.tensor.raw]).result

    def _aten(self, name: str, terms: Sequence[Term], dtype: torch.dtype, *more: ir.Value) -> Term:
        shape, element = _common_shape(terms), ELEMENT_TYPES[dtype]
        operands = [*(term._as_torch for term in terms), *more]
        op = ir.Operation.create(f"torch.aten.{name}", [_value_tensor_type(shape, dtype)], operands)
        raw = ir.Operation.create(
            "torch_c.to_builtin_tensor", [tensor_type(shape, element)], [op.result]
        )
        result = self.like(Tensor(raw.result, shape, element), dtype)
        result.__dict__["_as_torch"] = op.result
        return result

    # Our own

    def mapped(
        self, body: Callable[..., Node], *others: Term, dtype: torch.dtype | None = None
    ) -> Term:
        """A generic whose body is `body(table, *arguments)`."""
        terms, table = (self, *others), NodeTable()
        arguments = [table.argument(n, term.tensor.dtype) for n, term in enumerate(terms)]
        inputs = [term.tensor for term in terms]
        (result,) = self.builder.generic(
            _common_shape(terms), inputs, arguments, [body(table, *arguments)]
        )
        return self.like(result, dtype)

    def op(self, name: str, *others: Operand) -> Term:
        terms = [self, *map(self.of, others)]
        if name in _TORCH_OPS:
            alpha = (
                [_torch_constant("int", 1)]
                if _TORCH_OPS[name] in ("add.Tensor", "sub.Tensor")
                else []
            )
            return self._aten(_TORCH_OPS[name], terms, self.dtype, *alpha)
        return self.mapped(lambda table, *operands: table.op(name, *operands), *terms[1:])

    def _either(self, on_floats: str, on_integers: str, *others: Operand) -> Term:
        return self.op(f"arith.{on_floats if self.is_float else on_integers}", *others)

    def __add__(self, other: Operand) -> Term:
        return self._either("addf", "addi", other)

    def __mul__(self, other: Operand) -> Term:
        return self._either("mulf", "muli", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Term:
        return self._either("subf", "subi", other)

    def __rsub__(self, other: Operand) -> Term:
        return self.of(other) - self

    def __truediv__(self, other: Operand) -> Term:
        return self.op("arith.divf", other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.of(other) / self

    def __neg__(self) -> Term:
        return self.op("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> Term:
        return self.op("math.absf") if self.is_float else (self < 0).where(-self, self)

    def __and__(self, other: Operand) -> Term:
        return self.op("arith.andi", other)

    def __or__(self, other: Operand) -> Term:
        return self.op("arith.ori", other)

    def __xor__(self, other: Operand) -> Term:
        return self.op("arith.xori", other)

    def __invert__(self) -> Term:
        return self ^ -1

    def compare(self, predicate: str, other: Operand) -> Term:
        return self.mapped(
            lambda table, a, b: table.compare(predicate, a, b), self.of(other), dtype=torch.bool
        )

    def __lt__(self, other: Operand) -> Term:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Term:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Term:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Term:
        return self.compare("ge", other)

    def eq(self, other: Operand) -> Term:
        return self.compare("eq", other)

    def ne(self, other: Operand) -> Term:
        return self.compare("ne", other)

    def math(self, name: str, *others: Operand) -> Term:
        return self.op(f"math.{name}", *others)

    def maximum(self, other: Operand) -> Term:
        return self._either("maximumf", "maxsi", other)

    def minimum(self, other: Operand) -> Term:
        return self._either("minimumf", "minsi", other)

    def where(self, if_true: Operand, if_false: Operand) -> Term:
        model = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(model, Term)
        choices = model.of(if_true), model.of(if_false)
        return self.mapped(
            lambda table, *all: table.op("arith.select", *all), *choices, dtype=model.dtype
        )

    def checked(self, size: Operand) -> Term:
        """This i64 index, which the kernel reports if it lies outside [0, size)."""
        return self.op(CHECKED_INDEX, size)

    def to(self, dtype: torch.dtype) -> Term:
        source, target = self.dtype, ELEMENT_TYPES[dtype]
        if dtype == source:
            return self
        narrow = any(t.is_floating_point and t.itemsize < 4 for t in (source, dtype))
        if narrow and torch.float32 not in (source, dtype):
            return self.to(torch.float32).to(dtype)  # as eager does, even from f64
        if dtype == torch.bool:
            return self.ne(0)
        if source in _SCALAR_TYPE_CODES and dtype in _SCALAR_TYPE_CODES:
            no, none = _torch_constant("bool", False), _torch_constant("none")
            return self._aten(
                "to.dtype",
                [self],
                dtype,
                _torch_constant("int", _SCALAR_TYPE_CODES[dtype]),
                no,
                no,
                none,
            )
        if self.is_float and not dtype.is_floating_point and dtype.itemsize < 4:
            return self.to(torch.int64 if dtype == torch.uint8 else torch.int32).to(dtype)
        if target == self.tensor.dtype:
            return self.like(self.tensor, dtype)
        name = _cast_name(source, dtype)
        return self.mapped(lambda table, value: table.op(name, value, dtype=target), dtype=dtype)

    def widened(self) -> Term:
        return self.to(computation_type(self.dtype))

    def view(
        self,
        shape: Shape,
        indices: Sequence[Expr],
        guards: Sequence[Expr] = (),
        data: Sequence[Term] = (),
    ) -> Term:
        if shape == self.shape and list(indices) == indices_of(shape) and not guards:
            return self
        return self.like(
            self.builder.view(self.tensor, shape, indices, guards, [term.tensor for term in data])
        )

    def expand(self, shape: Shape) -> Term:
        place = indices_of(shape)[len(shape) - len(self.shape) :]
        return self.view(
            shape, [ZERO if n == 1 else i for n, i in zip(self.shape, place, strict=True)]
        )


Operand = Term | int | float


def _cast_name(source: torch.dtype, target: torch.dtype) -> str:
    sign = "u" if source in (torch.bool, torch.uint8) else "s"
    widens = BITS[ELEMENT_TYPES[target]] > BITS[ELEMENT_TYPES[source]]
    if source.is_floating_point:
        return (
            ("arith.extf" if widens else "arith.truncf")
            if target.is_floating_point
            else "arith.fptosi"
        )
    if target.is_floating_point:
        return f"arith.{sign}itofp"
    return f"arith.ext{sign}i" if widens else "arith.trunci"


def _common_shape(terms: Sequence[Term]) -> Shape:
    shape = max((term.shape for term in terms), key=len)
    assert all(term.shape in (shape, ()) for term in terms), "operands must be expanded first"
    return shape


def _value_tensor_type(shape: Shape, dtype: torch.dtype) -> ir.Type:
    # The bindings have no constructor for torch's types.
    element = ELEMENT_TYPES[dtype]
    element = f"s{element}" if element[0] == "i" and dtype != torch.bool else element
    sizes = ",".join("?" if extent.constant is None else str(extent.constant) for extent in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")


def _torch_constant(kind: str, value: int | None = None) -> ir.Value:
    attributes = (
        {}
        if value is None
        else {"value": number_attribute(value, "i1" if kind == "bool" else "i64")}
    )
    return ir.Operation.create(
        f"torch.constant.{kind}", [ir.Type.parse(f"!torch.{kind}")], [], attributes
    ).result
