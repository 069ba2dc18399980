"""Calls of LLVM's intrinsics, for the instructions that MLIR has no op for."""

from torch_mlir import ir

from mlirfuse.ir.builders.calls import without_bundles
from mlirfuse.ir.builders.values import Value, build, mlir_type


def _attributes(name: str, operands: int) -> dict[str, ir.Attribute]:
    return {"intrin": ir.StringAttr.get(f"llvm.{name}"), **without_bundles(operands)}


def call(name: str, dtype: str, lanes: int, *operands: Value, **more: ir.Attribute) -> Value:
    attributes = _attributes(name, len(operands)) | more
    return build("llvm.call_intrinsic", dtype, lanes, operands, **attributes)


def call_for_several(name: str, dtype: str, count: int, *operands: Value) -> list[Value]:
    """Of an intrinsic that gives a struct of so many scalars."""
    kind, raws = mlir_type(struct_of(dtype, count)), [operand.raw for operand in operands]
    op = ir.Operation.create("llvm.call_intrinsic", [kind], raws, _attributes(name, len(raws)))
    return members_of(op.result, dtype, count)


def struct_of(dtype: str, count: int) -> str:
    return f"!llvm.struct<({', '.join([dtype] * count)})>"


def members_of(struct: ir.Value, dtype: str, count: int) -> list[Value]:
    whole, places = Value(struct, "struct"), (ir.DenseI64ArrayAttr.get([n]) for n in range(count))
    return [build("llvm.extractvalue", dtype, 1, [whole], position=place) for place in places]


def call_for_effect(name: str, *operands: Value) -> None:
    raws = [operand.raw for operand in operands]
    ir.Operation.create("llvm.call_intrinsic", [], raws, _attributes(name, len(raws)))
