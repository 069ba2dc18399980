"""Sorts a row of floats in a core's cache, by a bitonic network over wide vectors.

Every comparator puts the smaller key first. So a row of any length acts as if infinities filled
it up to a power of two, and the comparators that would reach those are left out.
"""

import math

from torch_mlir import ir

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.vectors import flipped, iota
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import Value, apply, select, smaller
from mlirfuse.sizes import Expr
from mlirfuse.units import power_of_two_above

# In a vector. The stages between its registers need no shuffle, and no trip through the cache.
REGISTERS = 4


def sort_row(evaluator: CpuEvaluator, row: Value, dtype: str, extent: Expr) -> None:
    """The row's memory must reach to a whole vector."""
    lanes = REGISTERS * evaluator.target.vector_bytes // size_of(dtype)
    lanes = min(lanes, max(2, power_of_two_above(extent.constant or lanes)))
    length = evaluator.size(extent)
    count = (length + (lanes - 1)) // lanes

    def read(number: Value) -> Value:
        return load(advance(row, number * lanes, dtype), dtype, lanes)

    def write(vector: Value, number: Value) -> None:
        store(vector, advance(row, number * lanes, dtype))

    def stage(distance: Value, *, mirrored: bool) -> None:
        """In each block of twice the `distance`, the first half meets the second."""
        with loop(0, count - distance, 2 * distance) as block:
            missing = 2 * distance - smaller(count - block, 2 * distance)
            start, stop = (missing, distance) if mirrored else (0, distance - missing)
            with loop(start, stop) as step:
                other = block + (2 * distance - 1 - step if mirrored else distance + step)
                second = read(other)
                low, high = _ordered(read(block + step), flipped(second) if mirrored else second)
                write(low, block + step)
                write(flipped(high) if mirrored else high, other)

    with loop(0, count) as number:
        is_real = iota(lanes, "i32") < (length - number * lanes).to("i32")
        write(_sorted(select(is_real, read(number), math.inf)), number)
    with when(count > 1), loop(0, 64 - apply("math.ctlz", count - 1)) as level:
        longest = evaluator.index(1) << level
        stage(longest, mirrored=True)
        with loop(0, level) as halvings:
            stage(longest >> halvings + 1, mirrored=False)
        with loop(0, count) as number:
            write(_merged(read(number), lanes // 2), number)


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    """Each is one instruction, as there is no NaN to care for."""
    flags = ir.Attribute.parse("#arith.fastmath<nnan,nsz>")
    low, high = (apply(f"arith.{kind}numf", a, b, fastmath=flags) for kind in ("min", "max"))
    return low, high


def _exchanged(vector: Value, bits: int) -> Value:
    """Each lane meets the one whose number differs in these bits."""
    lanes = range(vector.lanes)
    low, high = _ordered(vector, vector.shuffle([lane ^ bits for lane in lanes]))
    return low.shuffle([lane + vector.lanes * (lane ^ bits < lane) for lane in lanes], high)


def _merged(vector: Value, distance: int) -> Value:
    """Sorts each bitonic run of twice the distance."""
    return _merged(_exchanged(vector, distance), distance // 2) if distance else vector


def _sorted(vector: Value) -> Value:
    for level in range(1, vector.lanes.bit_length()):
        vector = _merged(_exchanged(vector, (1 << level) - 1), (1 << level) // 4)
    return vector
