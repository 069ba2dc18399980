"""The warp-wide instructions of tensor cores. A *word* is an i32 that holds two halves."""

from collections.abc import Sequence

from mlirfuse.codegen.intrinsics import call_for_several
from mlirfuse.ir.builders.values import Value

_MULTIPLY = {"bf16": "bf16", "f16": "f32.f32"}  # LLVM names the two by different rules


def multiply_add(
    left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value], dtype: str
) -> list[Value]:
    """Add 16 × 16 halves times 16 × 8 to 16 × 8 f32.

    Thread `t` of quad `g` gives 4 words of the left: rows `g` and `g + 8` at depth `2t`, and then
    at `2t + 8`. Its 2 words of the right are column `g` at those depths. Its sums are columns `2t`
    and `2t + 1` of its first row, and then of its second.
    """
    words = [word if dtype == "bf16" else word.bitcast(dtype) for word in (*left, *right)]
    return call_for_several(
        f"nvvm.mma.m16n8k16.row.col.{_MULTIPLY[dtype]}", "f32", 4, *words, *sums
    )


def load_matrices(line: Value, *, transposed: bool) -> list[Value]:
    """A word of each of four 8 × 8 matrices in shared memory. Lane `l` names line `l` of the 32.

    Thread `t` of quad `g` gets elements `2t` and `2t + 1` of line `g`, or else of column `g`.
    """
    name = f"nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16"
    return call_for_several(name, "i32", 4, line)
