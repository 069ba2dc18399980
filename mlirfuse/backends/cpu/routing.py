"""Gives each row of a scatter to the thread that owns its destination.

Every thread reads all the indices, and keeps its own rows in their order. So an element's values
meet as they would in a plain loop, with any number of threads, and nothing needs a lock or a sort.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.backends.cpu.prefetch import ROWS_AHEAD, prefetch_row
from mlirfuse.backends.cpu.segments import start_of_row
from mlirfuse.codegen.accumulators import State
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import carrying_loop, loop
from mlirfuse.ir.builders.memory import advance, load, stack_array, store
from mlirfuse.ir.builders.values import Value, smaller

# A thread picks its rows from this many at a time, without a branch that it would mispredict.
BATCH = 1024
# Owners take turns by a hash of stretches this long, which spreads skewed indices over the threads
# and keeps short rows from sharing many cache lines.
STRETCH_BYTES = 512
_GOLDEN_RATIO = 0x9E3779B1  # times 2**32, for Fibonacci hashing


@contextmanager
def routed_rows(evaluator: CpuEvaluator, count: Value) -> Iterator[Value]:
    """A loop over this thread's rows. Enter it outside every loop, as it takes stack space."""
    worker, picked = evaluator.worker, stack_array("i64", BATCH)

    def pick(row: Value, state: State) -> State:
        (found,) = state
        store(row, advance(picked, found, "i64"))
        return [found + _owner(evaluator, row).eq(worker.thread).to("i64")]

    with loop(0, count, BATCH) as first:
        stop = smaller(first + BATCH, count)
        (found,) = carrying_loop(first, stop, 1, [evaluator.index(0)], pick)
        with loop(0, found) as number:
            later = smaller(number + ROWS_AHEAD, found - 1)
            prefetch_row(evaluator, load(advance(picked, later, "i64"), "i64"), skips_rows=True)
            yield load(advance(picked, number, "i64"), "i64")


def _owner(evaluator: CpuEvaluator, row: Value) -> Value:
    (update,) = evaluator.kernel.updates
    offset = evaluator.offset_at(update, start_of_row(evaluator, row))
    stretch = offset >> (STRETCH_BYTES // size_of(update.dtype)).bit_length() - 1
    return (stretch * _GOLDEN_RATIO & 0xFFFFFFFF) * evaluator.worker.threads >> 32
