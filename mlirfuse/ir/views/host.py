"""Reads the host function of a fused region."""

from torch_mlir import ir

from mlirfuse.host_program import Allocation, Call, Convention, HostProgram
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
