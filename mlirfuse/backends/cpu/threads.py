"""Runs a kernel on torch's own OpenMP threads.

The entry takes an array of 8-byte words, and gives a status that is not zero after a bad index.
The first is the number of threads to use, and the kernel's arguments follow.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import llvm

from mlirfuse.ir.builders.control import branch, loop, when
from mlirfuse.ir.builders.memory import advance, load, stack_array, store
from mlirfuse.ir.builders.values import Operand, Value, build, constant, mlir_type
from mlirfuse.launch import OPENMP_FUNCTIONS


def share(count: Value, number: Operand, among: Operand) -> tuple[Value, Value]:
    """Start and stop of share `number` of `count` things."""
    return count * number // among, (count * number + count) // among


@dataclass(frozen=True)
class Worker:
    """One thread's view of a launch."""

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
            _call("GOMP_barrier", "", [])


def _function(
    module: ir.Module, name: str, result: str, arguments: Sequence[str]
) -> llvm.LLVMFuncOp:
    returned = mlir_type(result) if result else ir.Type.parse("!llvm.void")
    signature = llvm.FunctionType.get(returned, [mlir_type(dtype) for dtype in arguments])
    with ir.InsertionPoint(module.body):
        return llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))


def _call(name: str, result: str, arguments: Sequence[Value]) -> ir.OpView:
    returned = mlir_type(result) if result else None
    return llvm.CallOp(returned, [argument.raw for argument in arguments], [], [], callee=name)


@contextmanager
def _body(function: llvm.LLVMFuncOp) -> Iterator[Value]:
    block = function.regions[0].blocks.append(mlir_type("ptr"))
    with ir.InsertionPoint(block):
        yield Value(block.arguments[0], "ptr")


@contextmanager
def parallel_function(module: ir.Module, name: str, *, pooled: bool) -> Iterator[Worker]:
    """Add the entry `name`, and build inside the function that each of its threads runs."""

    def wanted(words: Value) -> Value:
        return load(words, "i64") if pooled else constant(1, "i64")

    for symbol, signature in OPENMP_FUNCTIONS.items():
        if symbol not in ir.SymbolTable(module.operation):
            _function(module, symbol, *signature)
    worker = _function(module, f"{name}_worker", "", ["ptr"])
    worker.attributes["no_inline"] = ir.UnitAttr.get()
    with _body(worker) as shared:
        words = load(shared, "ptr")
        queries = "omp_get_thread_num", "omp_get_num_threads"
        # Alone, we may be inside someone else's team, whose numbering is not ours.
        thread, threads = branch(
            wanted(words) > 1,
            lambda: [Value(_call(query, "i32", []).result, "i32") for query in queries],
            lambda: [constant(0, "i32"), constant(1, "i32")],
        )
        yield Worker(words, advance(shared, 1, "i64"), thread.to("i64"), threads.to("i64"))
        ir.Operation.create("llvm.return")

    with _body(_function(module, name, "i64", ["ptr"])) as words:
        shared = stack_array("i64", 2)
        store(words, shared)
        store(constant(0, "i64"), status := advance(shared, 1, "i64"))
        threads = wanted(words)
        with when(threads > 1):
            callee = ir.FlatSymbolRefAttr.get(f"{name}_worker")
            work = build("llvm.mlir.addressof", "ptr", 1, [], global_name=callee)
            _call("GOMP_parallel", "", [work, shared, threads.to("i32"), constant(0, "i32")])
        with when(threads <= 1):
            _call(f"{name}_worker", "", [shared])
        ir.Operation.create("llvm.return", [], [load(status, "i64").raw])
