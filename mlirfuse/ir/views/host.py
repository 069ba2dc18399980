"""A view of a host function: the buffers that it allocates and the kernels that it calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.dtypes import size_of
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.fields import read_fields
from mlirfuse.ir.functions import SHAPE, SIZE, STRIDES, Function, functions_in
from mlirfuse.sizes import Expr, product

HOST = "fuse.host"
REFUSALS = "fuse.refusals"
CONVENTION = "fuse.convention"
SAVED_BYTES = "fuse.saved_bytes"  # of a kernel: the traffic that fusion spared it


@dataclass(frozen=True)
class Convention:
    """How Python calls the function: with so many `sizes`, and then the arguments."""

    sizes: int = 0
    items: tuple[int, ...] = ()  # the scalar arguments that come as tensors
    integers: tuple[int, ...] = ()  # those that come as Python ints, of any size


@dataclass(frozen=True)
class Allocation:
    """New memory, or that of the argument `reuses`."""

    value: int
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    reuses: int | None


@dataclass(frozen=True)
class Call:
    """`symbols` are the host's symbols, and `values` the parameters and buffers, by number."""

    kernel: str
    symbols: tuple[int, ...]
    values: tuple[int, ...]


@dataclass(frozen=True)
class HostProgram:
    """Values are numbered: the arguments after the symbols, then the allocations."""

    symbol_count: int
    argument_count: int
    steps: tuple[Allocation | Call, ...]
    results: tuple[int, ...]
    refusals: tuple[str, ...]
    tensors: tuple[int, ...]  # the arguments that are no scalars
    convention: Convention

    @property
    def outline(self) -> object:
        """All that its machine code depends on."""
        steps = [s.values if isinstance(s, Call) else s.reuses for s in self.steps]
        return self.argument_count, steps, self.results, self.tensors, self.convention

    def peak_bytes(self, symbols: Sequence[int]) -> int:
        """The most that its own buffers hold at once. Each is freed after its last call."""
        last = {v: step for step in self.steps if isinstance(step, Call) for v in step.values}
        live: dict[int, int] = {}
        most = 0
        for step in self.steps:
            if isinstance(step, Call):
                live = {v: n for v, n in live.items() if v in self.results or last[v] is not step}
            elif step.reuses is None:
                live[step.value] = product(step.shape).evaluate(symbols) * size_of(step.dtype)
                most = max(most, sum(live.values()))
        return most


def host_of(module: ir.Module) -> Function:
    return next(function for function in functions_in(module) if HOST in function.op.attributes)


def read_host(function: Function) -> HostProgram:
    numbers = {value: number for number, (value, _) in enumerate(function.arguments)}
    argument_count = len(numbers)
    steps: list[Allocation | Call] = []
    for op in function.block.operations:
        if op.operation.name in ("memref.alloc", "memref.cast"):
            numbers[op.result] = len(numbers)
            shape, strides = (tuple(read_map(op.attributes[name])) for name in (SHAPE, STRIDES))
            dtype = str(op.result.type.element_type)
            reuses = numbers[op.operands[0]] if op.operation.name == "memref.cast" else None
            steps.append(Allocation(numbers[op.result], dtype, shape, strides, reuses))
        elif op.operation.name == "func.call":
            symbols = tuple(o.arg_number for o in op.operands if o not in numbers)
            values = tuple(numbers[o] for o in op.operands if o in numbers)
            steps.append(Call(op.attributes["callee"].value, symbols, values))
    results = tuple(numbers[value] for value, _ in function.results)
    refusals = tuple(function.strings(REFUSALS))
    tensors = tuple(n for n, (_, attributes) in enumerate(function.arguments) if SIZE in attributes)
    stated = function.op.attributes.get(CONVENTION, ())
    convention = read_fields(Convention, stated, function.op.location)
    counts = len(function.symbols), argument_count
    return HostProgram(*counts, tuple(steps), results, refusals, tensors, convention)
