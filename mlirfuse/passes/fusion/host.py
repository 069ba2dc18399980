"""Writes what is left of a fused function: it allocates buffers and calls the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.affine import Symbol, map_attribute
from mlirfuse.ir.builders.tensors import TensorBuilder, buffer_type
from mlirfuse.ir.builders.values import mlir_type, number_attribute
from mlirfuse.ir.functions import (
    SHAPE,
    SIZE,
    STRIDES,
    Attributes,
    Function,
    strings_attribute,
)
from mlirfuse.ir.views.host import HOST, REFUSALS
from mlirfuse.ir.views.nodes import Buffer
from mlirfuse.ir.views.program import Input, Program
from mlirfuse.passes.fusion.outlining import Outlined
from mlirfuse.passes.fusion.products.blocks import Chain
from mlirfuse.passes.fusion.tracing import Layout, Tracer
from mlirfuse.sizes import ONE


@dataclass(frozen=True)
class Calls:
    """Of one kernel, or of the stages of a `chain`."""

    kernels: Sequence[tuple[str, Outlined]]
    chain: Chain | None = None


def write_host(
    name: str,
    symbols: Sequence[Symbol],
    program: Program,
    traced: Tracer,
    steps: Sequence[Calls],
    refusals: list[str],
    reuses: dict[Buffer, Buffer],
) -> None:
    homes = traced.homes
    signature: list[tuple[ir.Type, Attributes]] = []
    for argument in program.arguments:
        if isinstance(argument, Input):
            size = homes[argument].buffer.size
            signature.append((buffer_type(size, argument.dtype), {SIZE: map_attribute([size])}))
        else:
            signature.append((mlir_type(argument.dtype), {}))
    attributes = {HOST: ir.UnitAttr.get()}
    if refusals:
        attributes[REFUSALS] = strings_attribute(refusals)
    host = Function.create(name, symbols, signature, attributes)
    arguments = [value for value, _ in host.arguments]
    pairs = zip(program.arguments, arguments, strict=True)
    buffers = {homes[a].buffer: value for a, value in pairs if isinstance(a, Input)}
    results = {layout.buffer: layout for layout in traced.results}
    builder = TensorBuilder(host)

    def call(name: str, kernel: Outlined) -> None:
        operands = [host.block.arguments[number] for number in kernel.symbols]
        operands += [arguments[position] for position in kernel.parameters]
        operands += [buffers[buffer] for buffer in kernel.buffers]
        ir.Operation.create("func.call", [], operands, {"callee": ir.FlatSymbolRefAttr.get(name)})

    with ir.InsertionPoint(host.block):
        for step in steps:
            scratch = step.chain.scratch if step.chain else ()
            for buffer in (buffer for _, kernel in step.kernels for buffer in kernel.buffers):
                if buffer not in buffers and buffer not in scratch:
                    buffers[buffer] = _allocate(builder, buffer, results.get(buffer))
            with ir.InsertionPoint(_chain_body(step.chain) if step.chain else host.block):
                buffers |= {b: _allocate(builder.inside({}), b, None) for b in scratch}
                for kernel in step.kernels:
                    call(*kernel)
        for new in filter(reuses.__contains__, results):
            buffers[new] = _reuse(buffers[reuses[new]], results[new])
    host.finish([(buffers[buffer], {}) for buffer in results])


def _chain_body(chain: Chain) -> ir.Block:
    blocks = chain.blocks
    attributes = {
        "shape": map_attribute([blocks.batches, blocks.rows, blocks.columns]),
        "band": map_attribute([blocks.before, blocks.after]),
        "symbols": ir.DenseI64ArrayAttr.get([symbol.number for symbol in blocks.symbols]),
        "parts": number_attribute(chain.parts, "i64"),
    }
    return (
        ir.Operation.create("fuse.chain", attributes=attributes, regions=1)
        .regions[0]
        .blocks.append()
    )


def _reuse(argument: ir.Value, result: Layout) -> ir.Value:
    attributes = {SHAPE: map_attribute(result.shape), STRIDES: map_attribute(result.strides)}
    return ir.Operation.create("memref.cast", [argument.type], [argument], attributes).result


def _allocate(builder: TensorBuilder, buffer: Buffer, result: Layout | None) -> ir.Value:
    """Results keep the shape and strides that the caller sees. An intermediate is flat."""
    layout = result or Layout(buffer, (buffer.size,), (ONE,))
    sizes = builder.dynamic_sizes([buffer.size])
    attributes = {
        SHAPE: map_attribute(layout.shape),
        STRIDES: map_attribute(layout.strides),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(sizes), 0]),
    }
    kind = buffer_type(buffer.size, buffer.dtype)
    return ir.Operation.create("memref.alloc", [kind], sizes, attributes).result
