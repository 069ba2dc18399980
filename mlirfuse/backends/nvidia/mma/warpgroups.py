"""Hopper's `wgmma`: four warps multiply their fragments by a tile in shared memory.

Fragments and sums lie in each thread as they do for `mma.sync`. MLIR's op for it cannot take its
left operand from registers, so this is assembly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mlirfuse.backends.nvidia import hardware
from mlirfuse.codegen.intrinsics import members_of, struct_of
from mlirfuse.fragments import HALF, SWIZZLE_BYTES, SWIZZLE_LINES, SWIZZLE_WIDTH
from mlirfuse.ir.builders.values import Value, build
from mlirfuse.units import WIDEST_ACCESS

_LINE_BYTES = SWIZZLE_WIDTH * HALF
_PIECES = _LINE_BYTES // WIDEST_ACCESS
_SWIZZLE_128 = 1 << 62
_ADDRESS_BITS = 18


@dataclass(frozen=True)
class GroupProduct:
    """`sums` has four values for each 8 columns. Without them, so many start from zero."""

    lefts: Sequence[Sequence[Value]]  # a fragment for each step of 16
    rights: Sequence[Value]  # a descriptor for each step
    dtype: str
    sums: Sequence[Value] | int
    sums_lines: bool  # the steps go from line to line, and not along the lines


def swizzled(line: Value, piece: Value, lines: int) -> Value:
    """The byte at which that piece of 16 lies. All lines' first 64 elements come first."""
    within = (piece % _PIECES ^ line % SWIZZLE_LINES) * WIDEST_ACCESS
    return (piece // _PIECES * lines + line) * _LINE_BYTES + within


def descriptor(operand: Value, lines: int) -> Value:
    """Of a swizzled operand's first step."""
    address = build("llvm.ptrtoint", "i32", 1, [operand]) & (1 << _ADDRESS_BITS) - 1
    strides = lines * _LINE_BYTES // WIDEST_ACCESS << 16 | SWIZZLE_BYTES // WIDEST_ACCESS << 32
    return (address // WIDEST_ACCESS).to("i64", signed=False) + (strides | _SWIZZLE_128)


def step_at(first: Value, line: int, element: int, lines: int) -> Value:
    """The descriptor of the step that starts at that line and element."""
    offset = (
        element // SWIZZLE_WIDTH * lines + line
    ) * _LINE_BYTES + element % SWIZZLE_WIDTH * HALF
    return first + offset // WIDEST_ACCESS


def multiply_together(products: Sequence[GroupProduct]) -> list[list[Value]]:
    """Their sums. One piece of assembly also waits, so nothing can touch a register in flight."""
    counts = [p.sums if isinstance(p.sums, int) else len(p.sums) for p in products]
    starts = [sum(counts[:number]) for number in range(len(counts))]
    constraints, operands = ["=&f"] * sum(counts), list[Value]()

    def passed(values: Sequence[Value], kind: str) -> str:
        names = [f"${len(constraints) + number}" for number in range(len(values))]
        constraints.extend([kind] * len(values))
        operands.extend(values)
        return ", ".join(names)

    lines = ["wgmma.fence.sync.aligned;"]
    for product, start, count in zip(products, starts, counts, strict=True):
        results = range(start, start + count)
        if not isinstance(product.sums, int):
            constraints.extend(map(str, results))  # each is tied to its result
            operands.extend(product.sums)
        shape, sums = f"m64n{2 * count}k16", ", ".join(f"${number}" for number in results)
        for step, (left, right) in enumerate(zip(product.lefts, product.rights, strict=True)):
            adds = int(step > 0 or not isinstance(product.sums, int))
            lines.append(
                f"wgmma.mma_async.sync.aligned.{shape}.f32.{product.dtype}.{product.dtype} "
                f"{{{sums}}}, {{{passed(left, 'r')}}}, {passed([right], 'l')}, "
                f"{adds}, 1, 1, {int(product.sums_lines)};"
            )
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"]
    kind, clobbers = struct_of("f32", sum(counts)), ["~{memory}"]
    op = hardware.assembly("\n".join(lines), ",".join(constraints + clobbers), operands, kind)
    values = members_of(op.result, "f32", sum(counts))
    return [values[start : start + count] for start, count in zip(starts, counts, strict=True)]
