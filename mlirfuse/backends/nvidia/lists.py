"""Lowers a `listed` launch: each block finds its call's arguments in a table."""

from collections.abc import Sequence

from mlirfuse.ir.builders.control import carrying_loop
from mlirfuse.ir.builders.memory import advance, load
from mlirfuse.ir.builders.values import Value, build, constant, select, smaller
from mlirfuse.launch import TABLE_WORDS


def entry_of(block: Value, table: Value, types: Sequence[str]) -> tuple[Value, list[Value]]:
    """The block's number within its call, and that call's arguments."""

    def word(position: Value, dtype: str) -> Value:
        if dtype != "ptr":
            return load(advance(table, position, "i64"), dtype)
        address = build("llvm.inttoptr", "ptr<1>", 1, [word(position, "i64")])
        return build("llvm.addrspacecast", "ptr", 1, [address])

    zero = constant(0, "i32")
    count, steps = word(zero, "i32"), (TABLE_WORDS // (len(types) + 1)).bit_length()

    def search(step: Value, state: list[Value]) -> list[Value]:
        further = smaller(state[0] + (constant(1 << steps - 1, "i32") >> step), count)
        end = word(further, "i32")
        return [
            select(end <= block, new, old) for new, old in zip((further, end), state, strict=True)
        ]

    entry, start = carrying_loop(0, steps, 1, [zero, zero], search, "i32")
    first = 1 + count + entry * len(types)
    return block - start, [word(first + number, dtype) for number, dtype in enumerate(types)]
