"""Calls of LLVM's intrinsics, for the instructions that MLIR has no op for."""

from torch_mlir import ir
from torch_mlir.dialects import llvm

from mlirfuse.ir.builders.values import Value, mlir_type


def call(name: str, dtype: str, lanes: int, *operands: Value, **attributes: ir.Attribute) -> Value:
    raws = [operand.raw for operand in operands]
    op = llvm.CallIntrinsicOp(mlir_type(dtype, lanes), f"llvm.{name}", raws, [], [], **attributes)
    return Value(op.operation.result, dtype, lanes)


def call_for_effect(name: str, *operands: Value) -> None:
    llvm.CallIntrinsicOp(None, f"llvm.{name}", [operand.raw for operand in operands], [], [])
