"""Fuses a function on tensors into kernels and a host function that calls them."""

import re
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.affine import map_attribute
from mlirfuse.ir.functions import (
    DONATED,
    SHAPE,
    SIZE,
    STRIDES,
    Attributes,
    Function,
    functions_in,
    strings_attribute,
)
from mlirfuse.ir.host import HOST, REFUSALS, SAVED_BYTES
from mlirfuse.ir.kernel import AXES, OPS
from mlirfuse.ir.kernel_writer import write_kernel
from mlirfuse.ir.locations import operators_at
from mlirfuse.ir.nodes import Buffer
from mlirfuse.ir.planned import target_of
from mlirfuse.ir.program import Input, Program
from mlirfuse.ir.tensors import TensorBuilder, buffer_type
from mlirfuse.ir.values import mlir_type, number_attribute
from mlirfuse.passes.base import Pass
from mlirfuse.passes.fusion.grouping import Grouping
from mlirfuse.passes.fusion.merging import CPU_LIMITS, GPU_LIMITS, Limits
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import Outlined, forwarded, outline
from mlirfuse.passes.fusion.reuse import choose_reuses, with_reuses
from mlirfuse.passes.fusion.tracing import Layout, Tracer
from mlirfuse.passes.normalize import normalize_foreign
from mlirfuse.sizes import ONE
from mlirfuse.targets import GpuTarget

_OPERATORS_IN_NAME = 4


@dataclass(frozen=True)
class Group(Pass):
    """Fuse each function on tensors into kernels, and fix the layout of every buffer.

    Views fold into the addresses of loads. Ops merge over a common set of axes while that saves
    bytes or launches. What is left of the function allocates buffers and calls the kernels, and its
    `fuse.refusals` say why neighbouring kernels stayed apart. A result may take the place of an
    argument that is marked `fuse.donated`. `target` is as for `fuse-plan`: a GPU gains by some
    merges that a CPU does not.
    """

    name = "fuse-group"
    target: str = ""

    def run(self, module: ir.Module) -> None:
        normalize_foreign(module)
        limits = GPU_LIMITS if isinstance(target_of(module, self.target), GpuTarget) else CPU_LIMITS
        taken = {function.name for function in functions_in(module)}
        for function in functions_in(module):
            if AXES not in function.op.attributes and HOST not in function.op.attributes:
                with ir.InsertionPoint(function.op), function.op.location:
                    _Fusion(function, taken, limits).write()
                function.op.erase()


class _Fusion:
    def __init__(self, function: Function, taken_names: set[str], limits: Limits) -> None:
        self.function, self.taken_names = function, taken_names
        self.program = Program(function)
        self.traced = Tracer(self.program)
        tensors = (tensor for tensor in self.program.arguments if isinstance(tensor, Input))
        self.inputs = {self.traced.homes[tensor].buffer for tensor in tensors}
        self.grouping = Grouping(self.program.symbols, self.inputs, limits)
        self.nests = self.grouping.run(self.traced.nests, self.traced.updates)

    def write(self) -> None:
        needed = self.inputs | {layout.buffer for layout in self.traced.results}
        live = {}
        for nest in reversed(self.nests):
            final = forwarded(nest, self.inputs, needed)
            if final.stores:
                live[nest] = final
                needed |= {load.buffer for load in final.loads}
        pairs = zip(self.program.arguments, self.function.arguments, strict=True)
        donated = (
            a for a, (_, attributes) in pairs if isinstance(a, Input) and DONATED in attributes
        )
        buffers = [self.traced.homes[argument].buffer for argument in donated]
        reuses = choose_reuses(list(reversed(live.values())), buffers, self.inputs)
        names, calls = {}, []
        for nest, final in reversed(live.items()):
            outlined, names[nest] = (
                outline(with_reuses(final, reuses), self.grouping.symbols),
                self._name(nest),
            )
            attributes = {
                OPS: strings_attribute(operators_at(nest.locations)),
                SAVED_BYTES: number_attribute(self._saved_bytes(nest, final), "i64"),
            }
            with ir.Location.fused(list(nest.locations)):
                write_kernel(outlined.kernel, names[nest], attributes)
            calls.append((names[nest], outlined))
        refusals = [
            f"{names[r.first]} and {names[r.second]}: {r.reason}"
            for r in self.grouping.refusals
            if r.first in names and r.second in names
        ]
        self._write_host(calls, refusals, reuses)

    def _name(self, nest: Nest) -> str:
        operators = [name.rpartition(".")[2] for name in operators_at(nest.locations)]
        words = [re.sub(r"\W|^_+|native_", "", word, flags=re.ASCII) for word in operators]
        stem = "_".join(["fused", *list(dict.fromkeys(words))[:_OPERATORS_IN_NAME]])
        numbered = (f"{stem}_{number}" for number in range(len(self.taken_names) + 1))
        name = next(name for name in numbered if name not in self.taken_names)
        self.taken_names.add(name)
        return name

    def _saved_bytes(self, nest: Nest, final: Nest) -> int:
        """Against one kernel for each of the nest's stored tensors, at the hinted sizes."""
        traffic = nest.space.traffic
        apart = sum(
            traffic(store)
            + sum(map(traffic, Nest(nest.space, (), frozenset(), (store,), ()).loads))
            for store in nest.stores
        )
        return max(0, apart - sum(map(traffic, (*final.loads, *final.stores))))

    def _write_host(
        self, calls: list[tuple[str, Outlined]], refusals: list[str], reuses: dict[Buffer, Buffer]
    ) -> None:
        homes = self.traced.homes
        signature: list[tuple[ir.Type, Attributes]] = []
        for argument in self.program.arguments:
            if isinstance(argument, Input):
                size = homes[argument].buffer.size
                signature.append((buffer_type(size, argument.dtype), {SIZE: map_attribute([size])}))
            else:
                signature.append((mlir_type(argument.dtype), {}))
        attributes = {HOST: ir.UnitAttr.get()}
        if refusals:
            attributes[REFUSALS] = strings_attribute(refusals)
        host = Function.create(self.function.name, self.grouping.symbols, signature, attributes)
        arguments = [value for value, _ in host.arguments]
        pairs = zip(self.program.arguments, arguments, strict=True)
        buffers = {homes[a].buffer: value for a, value in pairs if isinstance(a, Input)}
        results = {layout.buffer: layout for layout in self.traced.results}
        builder = TensorBuilder(host)
        with ir.InsertionPoint(host.block):
            for name, call in calls:
                for buffer in call.buffers:
                    if buffer not in buffers:
                        buffers[buffer] = _allocate(builder, buffer, results.get(buffer))
                operands = [host.block.arguments[number] for number in call.symbols]
                operands += [arguments[position] for position in call.parameters]
                operands += [buffers[buffer] for buffer in call.buffers]
                ir.Operation.create(
                    "func.call", [], operands, {"callee": ir.FlatSymbolRefAttr.get(name)}
                )
            for new in filter(reuses.__contains__, results):
                buffers[new] = _reuse(buffers[reuses[new]], results[new])
        host.finish([(buffers[buffer], {}) for buffer in results])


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
