"""Runs a kernel on torch's own OpenMP threads.

The entry takes an array of 8-byte words, and gives a status that is not zero after a bad index.
The first is the number of threads to use, and the kernel's arguments follow.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.builders.calls import Functions, leave
from mlirfuse.ir.builders.control import branch, loop, when
from mlirfuse.ir.builders.memory import advance, load, stack_array, store
from mlirfuse.ir.builders.values import Operand, Value, build, constant


def share(count: Value, number: Operand, among: Operand) -> tuple[Value, Value]:
    """Start and stop of share `number` of `count` things."""
    return count * number // among, (count * number + count) // among


@dataclass(frozen=True)
class Worker:
    """One thread's view of a launch."""

    functions: Functions
    words: Value
    status: Value
    thread: Value
    threads: Value

    def arguments(self, dtypes: Sequence[str]) -> list[Value]:
        return [load(advance(self.words, n, "i64"), dtype) for n, dtype in enumerate(dtypes, 1)]

    @contextmanager
    def share_of(self, count: Value) -> Iterator[Value]:
        """A loop over this thread's share of so many things."""
        with loop(*share(count, self.thread, self.threads)) as number:
            yield number

    def barrier(self) -> None:
        with when(self.threads > 1):
            self.functions.call("GOMP_barrier", "")


@contextmanager
def parallel_function(module: ir.Module, name: str, *, pooled: bool) -> Iterator[Worker]:
    """Add the entry `name`, and build inside the function that each of its threads runs."""
    functions, queries = Functions(module.body), ("omp_get_thread_num", "omp_get_num_threads")

    def wanted(words: Value) -> Value:
        return load(words, "i64") if pooled else constant(1, "i64")

    with functions.define(f"{name}_worker", "", "ptr") as (shared,):
        words = load(shared, "ptr")
        # Alone, we may be inside someone else's team, whose numbering is not ours.
        thread, threads = branch(
            wanted(words) > 1,
            lambda: [functions.call(query, "i32").to("i64") for query in queries],
            lambda: [constant(0, "i64"), constant(1, "i64")],
        )
        yield Worker(functions, words, advance(shared, 1, "i64"), thread, threads)
        leave()

    with functions.define(name, "i64", "ptr") as (words,):
        store(words, shared := stack_array("i64", 2))
        store(constant(0, "i64"), status := advance(shared, 1, "i64"))
        threads = wanted(words)
        with when(threads > 1):
            callee = ir.FlatSymbolRefAttr.get(f"{name}_worker")
            work = build("llvm.mlir.addressof", "ptr", 1, [], global_name=callee)
            functions.call("GOMP_parallel", "", work, shared, threads.to("i32"), constant(0, "i32"))
        with when(threads <= 1):
            functions.call(f"{name}_worker", "", shared)
        leave(load(status, "i64"))
