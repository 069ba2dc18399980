"""Tensors with Python's operators, for writing import rules.

An operator becomes a torch-dialect op. `op`, `math` and `view` build what torch-mlir lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch_mlir import ir

from mlirfuse.dtypes import BITS
from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder, tensor_type
from mlirfuse.ir.functions import Function
from mlirfuse.ir.views.nodes import CHECKED_INDEX, Node, NodeTable
from mlirfuse.sizes import ZERO, Expr, indices_of
from mlirfuse.torch_private import OpOverload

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


def at_least_f32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def computation_type(dtype: torch.dtype) -> torch.dtype:
    """Narrow floats compute in f32. bool and uint8 widen, so that all arithmetic is signed."""
    if dtype.is_floating_point:
        return dtype if dtype == torch.float64 else torch.float32
    return torch.int32 if dtype in (torch.bool, torch.uint8) else dtype


@cache
def overload(name: str) -> OpOverload:
    """ATen's operator of a name such as `exp` or `add.Tensor`."""
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


class TermBuilder(TensorBuilder):
    """`import_call(operator, arguments, keywords, type)` builds an op of the torch dialect."""

    def __init__(self, function: Function, import_call: Callable[..., ir.Value]) -> None:
        super().__init__(function)
        self.import_call = import_call
        self.constants: dict[object, Tensor] = {}


class Term:
    """A tensor in the function being built. Operands have one shape, or no dimensions."""

    def __init__(self, builder: TermBuilder, tensor: Tensor, dtype: torch.dtype) -> None:
        self.builder, self._given, self.dtype = builder, tensor, dtype

    @property
    def shape(self) -> Shape:
        return self._given.shape

    @cached_property
    def tensor(self) -> Tensor:
        """As a builtin tensor, which linalg and fuse ops take."""
        raw, shape, element = self._given.raw, self.shape, self._given.dtype
        if not isinstance(raw.type, ir.RankedTensorType):
            kind = tensor_type(shape, element)
            raw = ir.Operation.create("torch_c.to_builtin_tensor", [kind], [raw]).result
        return Tensor(raw, shape, element)

    @cached_property
    def as_torch(self) -> ir.Value:
        if not isinstance(self._given.raw.type, ir.RankedTensorType):
            return self._given.raw
        kind = _value_tensor_type(self.shape, self.dtype)
        return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [self._given.raw]).result

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Term:
        return Term(self.builder, tensor, dtype or self.dtype)

    @staticmethod
    def constant(builder: TermBuilder, number: float, dtype: torch.dtype) -> Term:
        """Rounded or wrapped to `dtype`, as eager converts a Python number."""
        if dtype.is_floating_point and BITS[ELEMENT_TYPES[dtype]] < 32:
            return Term.constant(builder, number, torch.float32).to(dtype)
        value = NodeTable().constant(
            bool(number) if dtype == torch.bool else number, ELEMENT_TYPES[dtype]
        )
        if value.key() not in builder.constants:
            # A fill hides the number from torch-mlir's folders, which do not round as eager does.
            builder.constants[value.key()] = builder.fill(value, ())
        return Term(builder, builder.constants[value.key()], dtype)

    def of(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else Term.constant(self.builder, other, self.dtype)

    # Through torch-mlir

    @staticmethod
    def call(
        builder: TermBuilder,
        name: str,
        shape: Shape,
        dtype: torch.dtype,
        /,
        *more: Any,
        **named: Any,
    ) -> Term:
        """ATen's operator `name`, with its result's shape and dtype, and then its arguments."""
        raw = builder.import_call(overload(name), more, named, _value_tensor_type(shape, dtype))
        return Term(builder, Tensor(raw, shape, ELEMENT_TYPES[dtype]), dtype)

    def aten(self, name: str, *others: Operand, dtype: torch.dtype | None = None) -> Term:
        terms = [self, *map(self.of, others)]
        return Term.call(self.builder, name, common_shape(terms), dtype or self.dtype, *terms)

    # Our own

    def mapped(
        self, body: Callable[..., Node], *others: Term, dtype: torch.dtype | None = None
    ) -> Term:
        """A generic whose body is `body(table, *arguments)`."""
        terms, table = (self, *others), NodeTable()
        arguments = [table.argument(n, term.tensor.dtype) for n, term in enumerate(terms)]
        inputs = [term.tensor for term in terms]
        (result,) = self.builder.generic(
            common_shape(terms), inputs, arguments, [body(table, *arguments)]
        )
        return self.like(result, dtype)

    def op(self, name: str, *others: Operand) -> Term:
        return self.mapped(lambda table, *all: table.op(name, *all), *map(self.of, others))

    def __add__(self, other: Operand) -> Term:
        return self.aten("add.Tensor", other)

    def __mul__(self, other: Operand) -> Term:
        return self.aten("mul.Tensor", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Term:
        return self.aten("sub.Tensor", other)

    def __rsub__(self, other: Operand) -> Term:
        return self.of(other) - self

    def __truediv__(self, other: Operand) -> Term:
        return self.aten("div.Tensor", other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.of(other) / self

    def __neg__(self) -> Term:
        return self.aten("neg") if self.is_float else 0 - self

    def __abs__(self) -> Term:
        return self.aten("abs")

    def __and__(self, other: Operand) -> Term:
        return self.aten("bitwise_and.Tensor", other)

    def __or__(self, other: Operand) -> Term:
        return self.aten("bitwise_or.Tensor", other)

    def __xor__(self, other: Operand) -> Term:
        return self.aten("bitwise_xor.Tensor", other)

    def compare(self, predicate: str, other: Operand) -> Term:
        if predicate == "eq" and self.is_float:  # torch-mlir folds `x == x` to true, even for NaN
            return self.mapped(
                lambda t, a, b: t.compare("eq", a, b), self.of(other), dtype=torch.bool
            )
        return self.aten(f"{predicate}.Tensor", other, dtype=torch.bool)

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
        return self.op("arith.maximumf", other) if self.is_float else self.aten("maximum", other)

    def minimum(self, other: Operand) -> Term:
        return self.op("arith.minimumf", other) if self.is_float else self.aten("minimum", other)

    def where(self, if_true: Operand, if_false: Operand) -> Term:
        model = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(model, Term)
        return self.aten("where.self", model.of(if_true), model.of(if_false), dtype=model.dtype)

    def checked(self, size: Operand) -> Term:
        """This i64 index, which the kernel reports if it lies outside [0, size)."""
        return self.op(CHECKED_INDEX, size)

    def to(self, dtype: torch.dtype) -> Term:
        source = self.dtype
        if dtype == source:
            return self
        narrow = any(t.is_floating_point and t.itemsize < 4 for t in (source, dtype))
        if narrow and torch.float32 not in (source, dtype):
            return self.to(torch.float32).to(dtype)  # as eager does, even from f64
        if self.is_float and dtype in (torch.uint8, torch.int8, torch.int16):
            return self.to(torch.int64 if dtype == torch.uint8 else torch.int32).to(dtype)
        if ELEMENT_TYPES[dtype] == ELEMENT_TYPES[source]:
            return self.like(self.tensor, dtype)
        return Term.call(self.builder, "to.dtype", self.shape, dtype, self, dtype)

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


def common_shape(terms: Sequence[Term]) -> Shape:
    shape = max((term.shape for term in terms), key=len)
    assert all(term.shape in (shape, ()) for term in terms), "operands must be expanded first"
    return shape


def _value_tensor_type(shape: Shape, dtype: torch.dtype) -> ir.Type:
    # The bindings have no constructor for torch's types.
    element = ELEMENT_TYPES[dtype]
    if element[0] == "i" and dtype != torch.bool:
        element = f"{'s' if dtype.is_signed else 'u'}{element}"
    sizes = ",".join("?" if extent.constant is None else str(extent.constant) for extent in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")
