"""Prepares what torch-mlir exported for torch-mlir's lowering, which alone would not be eager's."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.builders.values import number_attribute
from mlirfuse.ir.functions import Function, functions_in
from mlirfuse.ir.torch_dialect import STRICT_SHAPES
from mlirfuse.ir.views.graph import GRAPH
from mlirfuse.passes.manager.base import Pass

LITERAL = "fuse.literal"  # of an argument: the constant tensor whose place it takes

# These get their tensors in the result's type, widened, and the result is rounded once.
_COMPUTING = """
    add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar mul.Tensor mul.Scalar div.Tensor
    div.Scalar pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar neg abs reciprocal floor ceil
    round exp expm1 log log2 log10 log1p sqrt rsqrt erf sigmoid relu gelu
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    maximum minimum clamp clamp.Tensor bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor
    bitwise_and.Scalar sum sum.dim_IntList prod prod.dim_int max min max.dim min.dim
    linalg_vector_norm rms_norm mm bmm matmul
"""
_COMPARING = " ".join(f"{n}.Tensor {n}.Scalar" for n in ("eq", "ne", "lt", "le", "gt", "ge"))
# These are right as they are. The last line is arithmetic on sizes.
_PLAIN = """
    to.dtype clone contiguous where.self logical_not logical_and logical_or logical_xor bitwise_not
    any any.dim all all.dim view permute transpose.int unsqueeze squeeze.dim broadcast_to
    slice.Tensor flatten.using_ints unflatten.int cat flip triu tril constant_pad_nd
    arange.start_step
    size.int numel add.int sub.int mul.int floordiv.int Float.Scalar add sub.float ge.float
"""
_STRUCTURE = (
    "torch.constant.",
    "torch.prim.ListConstruct",
    "torch.prim.NumToTensor",
    "torch.tensor_static_info_cast",
    "func.return",
)
_SHAPE_FACTS = ("torch.symbolic_int", "torch.bind_symbolic_shape")
_LOSE_NAN = ("maximum", "minimum", "clamp", "clamp.Tensor")
_WIDENED = {"f16": "f32", "bf16": "f32", "i1": "si32"}
# torch's numbers for its dtypes.
_CODES = {"ui8": 0, "si8": 1, "si16": 2, "si32": 3, "si64": 4, "f16": 5, "f32": 6, "f64": 7}
_CODES |= {"i1": 11, "bf16": 15}
_EPSILON = {"f32": 2.0**-23, "f64": 2.0**-52}
# The bindings have no class for torch's types.
_TENSOR = re.compile(r"!torch\.vtensor<\[([\d?,]*)\],(\w+)>")

Operand: TypeAlias = ir.Value | bool | int | float | None


@dataclass(frozen=True)
class Admit(Pass):
    """Make a function that torch-mlir exported safe to lower, or refuse it at the op's line.

    Half types compute in float32, operands are promoted, and maxima keep NaN. A constant tensor
    that is not a splat, such as a weight, becomes a trailing argument. A function that has
    `torch.assume_strict_symbolic_shapes`, as the importer's do, is left alone. A graph's own
    function is dropped: it only calls, and `host` compiles it.
    """

    name = "fuse-admit"

    def run(self, module: ir.Module) -> None:
        for function in functions_in(module):
            attributes = function.op.attributes
            if GRAPH in attributes:
                function.op.erase()
            elif STRICT_SHAPES not in attributes and "!torch." in str(attributes["function_type"]):
                _admit(function)
                attributes[STRICT_SHAPES] = ir.UnitAttr.get()


def _admit(function: Function) -> None:
    unrounded: dict[ir.Value, ir.Value] = {}
    for op in [op.operation for op in function.block.operations]:
        name = op.name.removeprefix("torch.aten.")
        if op.name in _SHAPE_FACTS or _checks_correction(op):
            if not op.results:
                op.erase()
            continue
        if reason := _objection(op, name):
            raise LocatedError(f"'{op.name}' {reason}", op.location)
        if op.name == "torch.vtensor.literal":
            _lift(function, op)
        elif name == "to.dtype" and _dtype(op.result) == "ui8":  # a float would go through int8
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = _cast(op.operands[0], "si64")
        elif name in _COMPUTING.split():
            with ir.InsertionPoint(op), op.location:
                _rewrite(op, name, unrounded)


def _checks_correction(op: ir.Operation) -> bool:
    """A variance over a dynamic size asserts that its correction is at most that size plus 1."""
    if op.name != "torch.runtime.assert" or "correction" not in op.attributes["message"].value:
        return False
    return _number(op.operands[0].owner.operands[1]) in (0, 1)


def _objection(op: ir.Operation, name: str) -> str | None:
    known = f"{_COMPUTING} {_COMPARING} {_PLAIN} torch.vtensor.literal".split()
    if name not in known and not op.name.startswith(_STRUCTURE):
        return "is not supported: torch-mlir's lowering of it is not known to fuse and match eager"
    for value in (*op.operands, *op.results):
        is_tensor = str(value.type).startswith(("!torch.vtensor", "!torch.tensor"))
        if is_tensor and (_dtype(value) not in _CODES or "0" in _sizes(value)):
            return f"has the type {value.type}, which is not supported"
    given = [_dtype(operand) for operand in op.operands if _dtype(operand)]
    result = _dtype(op.results[0]) if op.results else ""
    if "ui8" in given and result in ("ui8", "i1") and name not in ("to.dtype", "view", "permute"):
        return "may take uint8 for signed: cast to a wider type first"
    if name in _COMPARING.split():
        by_float = str(op.operands[1].type) == "!torch.float" and "f" not in given[0]
        if by_float or len(set(given)) > 1:
            return "compares different types: cast them to one first"
    if name == "view" and _sizes(op.results[0]).count("?") > 1:
        return "has several dynamic sizes, which torch-mlir's lowering would guess"
    if name.startswith("pow.") and "f" not in result:
        return "is not supported on integers"
    if name == "linalg_vector_norm" and _number(op.operands[1]) not in (1, 2):
        return "is supported only for the orders 1 and 2"
    if result == "f64" and any(map(_is_rounded_number, op.operands)):
        return "has a number that the export rounded to float32: pass it as a float64 tensor"
    return None


def _is_rounded_number(value: ir.Value) -> bool:
    """As the 0.1 of `0.1 - x` is. A float32 with few digits was exact."""
    if str(value.type) != "!torch.vtensor<[],f32>" or _producer(value) != "torch.vtensor.literal":
        return False
    number = value.owner.attributes["value"].get_splat_value().value
    return math.isfinite(number) and float(f"{number:.6g}") != number


def _lift(function: Function, op: ir.Operation) -> None:
    value = op.attributes["value"]
    if isinstance(value, ir.DenseElementsAttr) and value.is_splat:
        return
    attributes = [*function.argument_attributes, {LITERAL: value}]
    op.result.replace_all_uses_with(function.block.add_argument(op.result.type, op.location))
    op.erase()
    results = function.op.attributes["function_type"].value.results
    signature = ir.FunctionType.get(list(function.block.arguments.types), results)
    function.op.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.op.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(a) for a in attributes])


def _rewrite(op: ir.Operation, name: str, unrounded: dict[ir.Value, ir.Value]) -> None:
    """`unrounded` gains each sum as it was before its rounding."""
    dtype, operands = _dtype(op.results[0]), list(op.operands)
    wide = _WIDENED.get(dtype, dtype)
    if name == "div.Scalar":  # a mean is exported as a sum and a division, and must not overflow
        operands[0] = unrounded.get(operands[0], operands[0])
    if name.startswith(("sum", "prod", "linalg_vector_norm")):  # the last operand is a dtype
        operands = [_cast(operands[0], dtype), *operands[1:-1], _value(None)]
    operands = [_cast(operand, wide) if _dtype(operand) else operand for operand in operands]
    kind = _with_dtype(op.results[0], wide)
    if name in ("max.dim", "min.dim"):
        best, place = _create(name, [kind, op.results[1].type], operands).results
        if "f" in wide and list(op.results[1].uses):  # the first NaN wins
            flags = _cast(_is_nan(operands[0]), "si32")
            kinds = [_with_dtype(best, "si32"), place.type]
            first_nan = _create("max.dim", kinds, [flags, *operands[1:]]).results[1]
            place = _aten("where.self", place.type, _is_nan(best), first_nan, place)
        op.results[1].replace_all_uses_with(place)
    else:
        best = _computed(name, kind, operands, wide)
    op.results[0].replace_all_uses_with(rounded := _cast(best, dtype))
    if name.startswith("sum") and "f" in dtype:
        unrounded[rounded] = best
    op.erase()


def _computed(name: str, kind: ir.Type, operands: Sequence[ir.Value], dtype: str) -> ir.Value:
    x, last = operands[0], operands[-1]
    if name == "reciprocal":  # which would assert that no element is zero
        return _aten("pow.Tensor_Scalar", kind, x, -1)
    if name == "neg" and "f" not in dtype:  # which would go through floats
        return _aten("mul.Scalar", kind, x, -1)
    if name == "pow.Tensor_Scalar" and _number(last) in (0.5, -0.5):
        return _aten("sqrt" if _number(last) == 0.5 else "rsqrt", kind, x)
    if name == "rms_norm":  # whose lowering needs static sizes, and has no default epsilon
        count = len(operands[1].owner.operands)
        axes = list(map(_value, range(-count, 0)))
        listed = ir.Operation.create("torch.prim.ListConstruct", [operands[1].type], axes).result
        row = _type([*_sizes(x)[:-count], *["1"] * count], dtype)
        mean = _aten("mean.dim", row, _aten("mul.Tensor", x.type, x, x), listed, True, None)
        epsilon = _EPSILON[dtype] if str(last.type) == "!torch.none" else last
        scale = _aten("rsqrt", row, _aten("add.Scalar", row, mean, epsilon, 1))
        scaled = _aten("mul.Tensor", kind, x, scale)
        return _aten("mul.Tensor", kind, scaled, operands[2]) if _dtype(operands[2]) else scaled
    if name == "gelu" and _number(last) == "tanh":  # whose sqrt(2 / pi) is off in the fourth digit
        cubic = _aten("add.Tensor", kind, x, _aten("pow.Tensor_Scalar", kind, x, 3), 0.044715)
        gate = _aten("tanh", kind, _aten("mul.Scalar", kind, cubic, math.sqrt(2 / math.pi)))
        half = _aten("mul.Scalar", kind, x, 0.5)
        return _aten("mul.Tensor", kind, half, _aten("add.Scalar", kind, gate, 1, 1))
    result = _aten(name, kind, *operands)
    for operand in filter(_dtype, operands) if name in _LOSE_NAN and "f" in dtype else ():
        result = _aten("where.self", kind, _is_nan(operand), operand, result)
    return result


def _dtype(value: ir.Value) -> str:
    """Empty for anything but a tensor."""
    found = _TENSOR.fullmatch(str(value.type))
    return found[2] if found else ""


def _sizes(value: ir.Value) -> list[str]:
    found = _TENSOR.fullmatch(str(value.type))
    return found[1].split(",") if found else []


def _type(sizes: Sequence[str], dtype: str) -> ir.Type:
    return ir.Type.parse(f"!torch.vtensor<[{','.join(sizes)}],{dtype}>")


def _with_dtype(value: ir.Value, dtype: str) -> ir.Type:
    return _type(_sizes(value), dtype)


def _producer(value: ir.Value) -> str:
    return "" if isinstance(value.owner, ir.Block) else value.owner.operation.name


def _number(value: ir.Value) -> object:
    """The value of a constant; None for anything else."""
    is_constant = (
        _producer(value).startswith("torch.constant.") and "value" in value.owner.attributes
    )
    return value.owner.attributes["value"].value if is_constant else None


def _value(operand: Operand) -> ir.Value:
    if isinstance(operand, ir.Value):
        return operand
    kind, attributes = "none", dict[str, ir.Attribute]()
    if operand is not None:
        kind = type(operand).__name__
        attributes["value"] = number_attribute(
            operand, {"bool": "i1", "int": "i64"}.get(kind, "f64")
        )
    result = ir.Type.parse(f"!torch.{kind}")
    return ir.Operation.create(f"torch.constant.{kind}", [result], [], attributes).result


def _create(name: str, kinds: Sequence[ir.Type], operands: Sequence[Operand]) -> ir.Operation:
    return ir.Operation.create(f"torch.aten.{name}", kinds, list(map(_value, operands)))


def _aten(name: str, kind: ir.Type, *operands: Operand) -> ir.Value:
    return _create(name, [kind], operands).result


def _cast(value: ir.Value, dtype: str) -> ir.Value:
    if _dtype(value) == dtype:
        return value
    return _aten("to.dtype", _with_dtype(value, dtype), value, _CODES[dtype], False, False, None)


def _is_nan(value: ir.Value) -> ir.Value:
    return _aten("ne.Tensor", _with_dtype(value, "i1"), value, value)
