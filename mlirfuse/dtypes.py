"""Element types, named as MLIR prints them."""

FLOAT_BITS = {"f64": 64, "f32": 32, "f16": 16, "bf16": 16, "f8E4M3FN": 8, "f8E5M2": 8}
INTEGER_BITS = {"i64": 64, "i32": 32, "i16": 16, "i8": 8, "i1": 1}
BITS = FLOAT_BITS | INTEGER_BITS


def is_float(dtype: str) -> bool:
    return dtype in FLOAT_BITS


def is_narrow_float(dtype: str) -> bool:
    """Whether the type is for storage only, and computes in f32."""
    return FLOAT_BITS.get(dtype, 32) < 32


def size_of(dtype: str) -> int:
    """Bytes that one element takes in memory."""
    return max(1, BITS[dtype] // 8)


def integer_like(dtype: str) -> str:
    """The integer type with the same bits."""
    return f"i{BITS[dtype]}"
