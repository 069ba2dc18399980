"""Folds a value into global memory that any thread may be updating."""

from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends.nvidia import hardware
from mlirfuse.dtypes import BITS
from mlirfuse.ir.builders.control import branch, retried
from mlirfuse.ir.builders.values import Value, build, constant, mlir_type, number_attribute

# The combiners that have an instruction, by their numbers in the LLVM dialect.
_INSTRUCTIONS = {"arith.addi": 1, "arith.maxsi": 7, "arith.minsi": 8, "arith.addf": 11}


def fold(
    pointer: Value, value: Value, op: str | None, combine: Callable[[Value, Value], Value]
) -> None:
    """Of 32 or 64 bits. `op` names `combine`, if that is a single op."""
    if op in _INSTRUCTIONS:
        kind = number_attribute(_INSTRUCTIONS[op], "i64")
        attributes = hardware.relaxed(value.dtype)
        build("llvm.atomicrmw", value.dtype, 1, [pointer, value], bin_op=kind, **attributes)
        return
    bits = f"i{BITS[value.dtype]}"

    def attempt() -> tuple[Value, Value]:
        old = hardware.load_relaxed(pointer, bits)
        new = combine(old.bitcast(value.dtype), value).bitcast(bits)
        # A maximum soon stops changing, and then costs no more than a load.
        (lost,) = branch(
            new.ne(old), lambda: [~_swapped(pointer, old, new)], lambda: [constant(0, "i1")]
        )
        return lost, new

    retried(attempt, bits)


def _swapped(pointer: Value, old: Value, new: Value) -> Value:
    """Whether `old` was still there to be replaced."""
    attributes = hardware.relaxed(old.dtype)
    attributes["success_ordering"] = attributes["failure_ordering"] = attributes.pop("ordering")
    pair = ir.Type.parse(f"!llvm.struct<({old.dtype}, i1)>")
    op = ir.Operation.create("llvm.cmpxchg", [pair], [pointer.raw, old.raw, new.raw], attributes)
    second = {"position": ir.DenseI64ArrayAttr.get([1])}
    flag = ir.Operation.create("llvm.extractvalue", [mlir_type("i1")], [op.result], second)
    return Value(flag.result, "i1")
