"""Raw pointers: addressing, loads and stores."""

from torch_mlir import ir

from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.values import (
    Operand,
    Value,
    as_value,
    build,
    constant,
    mlir_type,
    number_attribute,
)

_DYNAMIC_INDEX = -(1 << 31)  # how llvm.getelementptr marks an index that is an operand


def advance(pointer: Value, offset: Operand, dtype: str) -> Value:
    """The address `offset` elements of `dtype` further on."""
    if type(offset) is int and offset == 0:
        return pointer
    return build(
        "llvm.getelementptr",
        pointer.dtype,
        1,
        [pointer, as_value(offset, "i64")],
        rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        elem_type=ir.TypeAttr.get(mlir_type(f"i{8 * size_of(dtype)}")),
    )


def null() -> Value:
    return build("llvm.mlir.zero", "ptr", 1, [])


def address_of(pointer: Value) -> Value:
    return build("llvm.ptrtoint", "i64", 1, [pointer])


def pointer_to(address: Value) -> Value:
    return build("llvm.inttoptr", "ptr", 1, [address])


def _access(dtype: str, alignment: int, flags: tuple[str, ...]) -> dict[str, ir.Attribute]:
    attributes = {flag: ir.UnitAttr.get() for flag in flags}
    return attributes | {
        "alignment": number_attribute(alignment or (8 if dtype == "ptr" else size_of(dtype)), "i64")
    }


def load(pointer: Value, dtype: str, lanes: int = 1, alignment: int = 0, *flags: str) -> Value:
    """`alignment` defaults to one element's. `flags` are llvm.load's, such as "invariant"."""
    return build("llvm.load", dtype, lanes, [pointer], **_access(dtype, alignment, flags))


def store(value: Value, pointer: Value, alignment: int = 0, *flags: str) -> None:
    attributes = _access(value.dtype, alignment, flags)
    ir.Operation.create("llvm.store", [], [value.raw, pointer.raw], attributes)


def masked_load(pointer: Value, dtype: str, mask: Value) -> Value:
    """Lanes that are off touch no memory and give zero."""
    operands = [pointer, mask, constant(0, dtype, mask.lanes)]
    alignment = number_attribute(size_of(dtype), "i32")
    return build("llvm.intr.masked.load", dtype, mask.lanes, operands, alignment=alignment)


def masked_store(value: Value, pointer: Value, mask: Value) -> None:
    attributes = {"alignment": number_attribute(size_of(value.dtype), "i32")}
    ir.Operation.create(
        "llvm.intr.masked.store", [], [value.raw, pointer.raw, mask.raw], attributes
    )


def prefetch(pointer: Value, level: int = 2) -> None:
    """Ask for a line in that level of the CPU's caches. No address faults."""
    settings = {"rw": 0, "hint": 4 - level, "cache": 1}
    attributes = {name: number_attribute(value, "i32") for name, value in settings.items()}
    ir.Operation.create("llvm.intr.prefetch", [], [pointer.raw], attributes)


def stack_array(dtype: str, count: Operand, alignment: int = 64) -> Value:
    """Stack space. Make it outside every loop."""
    return build(
        "llvm.alloca",
        "ptr",
        1,
        [as_value(count * size_of(dtype), "i64")],
        elem_type=ir.TypeAttr.get(mlir_type("i8")),
        alignment=number_attribute(alignment, "i64"),
    )
