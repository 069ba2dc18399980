"""The one function that runs any chain of kernels, from the table in `mlirfuse.host_abi`."""

from torch_mlir import ir

from mlirfuse.backends.cpu.threads import parallel_function
from mlirfuse.codegen.accumulators import State
from mlirfuse.host_abi import BAND_ALIGNMENT, RUN_CHAIN, ChainBase, ChainHeader
from mlirfuse.ir.builders.control import carrying_loop, loop, when
from mlirfuse.ir.builders.memory import advance, load, pointer_to, stack_array, store
from mlirfuse.ir.builders.values import Operand, Value, constant, larger, select, smaller


def _word(array: Value, position: Operand) -> Value:
    return load(advance(array, position, "i64"), "i64")


def define_chain_runner(module: ir.Module) -> None:
    with parallel_function(module, RUN_CHAIN, pooled=True) as worker:
        fields = worker.arguments(["i64"] * len(ChainHeader._fields))
        header = ChainHeader(*fields)
        table = advance(worker.words, 1 + len(fields), "i64")
        given = advance(table, header.table_words, "i64")
        bases = stack_array("i64", header.arguments + len(ChainBase))
        words = stack_array("i64", header.table_words)
        with loop(0, header.arguments) as number:
            store(_word(given, number), advance(bases, number + len(ChainBase), "i64"))
        scratch = _word(given, header.arguments) + worker.thread * header.thread_bytes

        def stage(_: Value, state: State) -> State:
            entry, count = (_word(table, state[0] + n) for n in (0, 1))
            with loop(0, count) as number:
                base, addend = (_word(table, state[0] + 2 * number + n) for n in (2, 3))
                store(_word(bases, base) + addend, advance(words, number, "i64"))
            with when(worker.functions.call(pointer_to(entry), "i64", words).ne(0)):
                store(constant(1, "i64"), worker.status)
            return [state[0] + 2 * count + 2]

        # Without totals to add to, each block is a part of its own.
        ordered = _word(table, header.table_words - 1)
        parts = select(ordered > 0, ordered, (header.rows + header.block - 1) // header.block)
        # Threads take turns, since a mask may make the later blocks of a batch longer.
        with (
            loop(worker.thread, header.batches * parts, worker.threads) as number,
            loop(number % parts * header.block, header.rows, parts * header.block) as first,
        ):
            count = smaller(header.block, header.rows - first)
            # Even a block that is wholly masked has a column, from which its rows get their NaN.
            column = larger(smaller(first - header.before, header.columns - 1), 0) & -BAND_ALIGNMENT
            stop = smaller(first + count + header.after, header.columns)
            values = {
                ChainBase.ZERO: constant(0, "i64"),
                ChainBase.SCRATCH: scratch,
                ChainBase.BATCH: select(ordered > 0, number, number // parts),
                ChainBase.FIRST: first,
                ChainBase.COUNT: count,
                ChainBase.COLUMN: column,
                ChainBase.LENGTH: larger(stop - column, 1),
            }
            for base, value in values.items():
                store(value, advance(bases, int(base), "i64"))
            carrying_loop(0, header.stages, 1, [constant(0, "i64")], stage)
