"""Folds a value into memory that any thread may be updating."""

from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends.nvidia import hardware
from mlirfuse.dtypes import BITS
from mlirfuse.ir.builders.control import branch, retried, when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Value, build, constant, mlir_type, number_attribute

# The combiners that have an instruction, by their numbers in the LLVM dialect.
_INSTRUCTIONS = {"arith.addi": 1, "arith.maxsi": 7, "arith.minsi": 8, "arith.addf": 11}


def fold(
    pointer: Value, value: Value, op: str | None, combine: Callable[[Value, Value], Value]
) -> None:
    """Of 32 or 64 bits. `op` names `combine`, if that is a single op."""
    if (op, value.dtype, pointer.dtype) == ("arith.addi", "i64", hardware.SHARED):
        _add_by_words(pointer, value)
        return
    if op in _INSTRUCTIONS:
        _instruction(op, pointer, value)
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


def _instruction(op: str, pointer: Value, value: Value) -> Value:
    kind, attributes = number_attribute(_INSTRUCTIONS[op], "i64"), hardware.relaxed(value.dtype)
    return build("llvm.atomicrmw", value.dtype, 1, [pointer, value], bin_op=kind, **attributes)


def _add_by_words(pointer: Value, value: Value) -> None:
    """Shared memory adds only 32 bits at once. For more, ptxas would write a loop of retries."""
    low = value.to("i32")
    carries = (_instruction("arith.addi", pointer, low) + low).compare("ult", low)
    high = (value >> 32).to("i32") + carries.to("i32")
    with when(high.ne(0)):
        _instruction("arith.addi", advance(pointer, 1, "i32"), high)


def _swapped(pointer: Value, old: Value, new: Value) -> Value:
    """Whether `old` was still there to be replaced."""
    attributes = hardware.relaxed(old.dtype)
    attributes["success_ordering"] = attributes["failure_ordering"] = attributes.pop("ordering")
    pair = ir.Type.parse(f"!llvm.struct<({old.dtype}, i1)>")
    op = ir.Operation.create("llvm.cmpxchg", [pair], [pointer.raw, old.raw, new.raw], attributes)
    second = {"position": ir.DenseI64ArrayAttr.get([1])}
    flag = ir.Operation.create("llvm.extractvalue", [mlir_type("i1")], [op.result], second)
    return Value(flag.result, "i1")
