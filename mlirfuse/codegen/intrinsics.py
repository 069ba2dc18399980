"""Calls of LLVM's intrinsics, for the instructions that MLIR has no op for."""

from torch_mlir import ir

from mlirfuse.ir.builders.calls import without_bundles
from mlirfuse.ir.builders.values import Value, build


def _attributes(name: str, operands: int) -> dict[str, ir.Attribute]:
    return {"intrin": ir.StringAttr.get(f"llvm.{name}"), **without_bundles(operands)}


def call(name: str, dtype: str, lanes: int, *operands: Value, **more: ir.Attribute) -> Value:
    attributes = _attributes(name, len(operands)) | more
    return build("llvm.call_intrinsic", dtype, lanes, operands, **attributes)


def call_for_effect(name: str, *operands: Value) -> None:
    raws = [operand.raw for operand in operands]
    ir.Operation.create("llvm.call_intrinsic", [], raws, _attributes(name, len(raws)))
