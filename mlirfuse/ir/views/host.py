"""Reads the host function of a fused region."""

from collections.abc import Iterator

from torch_mlir import ir

from mlirfuse.host_program import Allocation, Call, Chain, Convention, HostProgram
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.fields import read_fields
from mlirfuse.ir.functions import SHAPE, SIZE, STRIDES, Function, functions_in

HOST = "fuse.host"
REFUSALS = "fuse.refusals"
CONVENTION = "fuse.convention"
SAVED_BYTES = "fuse.saved_bytes"  # of a kernel: the traffic that fusion spared it


def host_of(module: ir.Module) -> Function:
    return next(function for function in functions_in(module) if HOST in function.op.attributes)


def read_host(function: Function) -> HostProgram:
    numbers = {value: number for number, (value, _) in enumerate(function.arguments)}
    argument_count = len(numbers)
    steps = list(_steps(function.block, numbers))
    results = tuple(numbers[value] for value, _ in function.results)
    refusals = tuple(function.strings(REFUSALS))
    tensors = tuple(n for n, (_, attributes) in enumerate(function.arguments) if SIZE in attributes)
    stated = function.op.attributes.get(CONVENTION, ())
    convention = read_fields(Convention, stated, function.op.location)
    counts = len(function.symbols), argument_count
    return HostProgram(*counts, tuple(steps), results, refusals, tensors, convention)


def _steps(block: ir.Block, numbers: dict[ir.Value, int]) -> Iterator[Allocation | Call]:
    for op in block.operations:
        match op.operation.name:
            case "memref.alloc" | "memref.cast" as name:
                numbers[op.result] = len(numbers)
                shape, strides = (tuple(read_map(op.attributes[key])) for key in (SHAPE, STRIDES))
                dtype = str(op.result.type.element_type)
                reuses = numbers[op.operands[0]] if name == "memref.cast" else None
                yield Allocation(numbers[op.result], dtype, shape, strides, reuses)
            case "func.call":
                symbols = tuple(o.arg_number for o in op.operands if o not in numbers)
                values = tuple(numbers[o] for o in op.operands if o in numbers)
                yield Call(op.attributes["callee"].value, symbols, values)
            case "fuse.chain":
                yield _chain(op, numbers)


def _chain(op: ir.OpView, numbers: dict[ir.Value, int]) -> Chain:
    """Its own buffers are numbered on from the others, but only within it."""
    steps = list(_steps(op.regions[0].blocks[0], dict(numbers)))
    stages = tuple(step for step in steps if isinstance(step, Call))
    scratch = tuple(step for step in steps if isinstance(step, Allocation))
    values = tuple(dict.fromkeys(v for call in stages for v in call.values if v < len(numbers)))
    shape, band = (tuple(read_map(op.attributes[key])) for key in ("shape", "band"))
    name = "+".join(call.kernel for call in stages)
    symbols, parts = tuple(op.attributes["symbols"]), op.attributes["parts"].value
    return Chain(name, symbols, values, shape, band, scratch, stages, parts)
