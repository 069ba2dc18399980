"""Writes a tiled kernel as a function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder, tensor_type
from mlirfuse.ir.builders.values import mlir_type, number_attribute
from mlirfuse.ir.fields import attributes_of, update_fields
from mlirfuse.ir.functions import Attributes, Function
from mlirfuse.ir.tiles.kernel import Slot, Sweep, TiledKernel
from mlirfuse.ir.views.kernel_writer import NodeWriter, kernel_function
from mlirfuse.ir.views.nodes import Load, Node, Result
from mlirfuse.tiling import Loop


def write_tiled_kernel(kernel: TiledKernel, name: str, attributes: Attributes) -> None:
    with kernel_function(kernel, name, attributes) as function:
        _TileWriter(kernel, function).write()


def _create(
    name: str, results: Sequence[ir.Type], operands: Sequence[ir.Value], record: object = None
) -> ir.Operation:
    attributes = {} if record is None else attributes_of(record)
    return ir.Operation.create(name, results, operands, attributes, regions=type(record) is Loop)


class _TileWriter:
    def __init__(self, kernel: TiledKernel, function: Function) -> None:
        self.kernel, self.function = kernel, function
        self.builder, self.shape = TensorBuilder(function), kernel.extents
        self.state_type = mlir_type("!fuse.state")
        self.results: dict[Node, Tensor] = {}
        self.slots: dict[Slot, ir.Value] = {}
        self.states: list[ir.Value] = []

    @contextmanager
    def _body(self, op: ir.Operation, loop: Loop) -> Iterator[None]:
        """Inside the loop, each of its axes stands for the tile's extent along it."""
        block = op.regions[0].blocks.append(*[mlir_type("index")] * len(loop.axes))
        tile = {number: self.kernel.axes[number].expr for number in loop.axes}
        outside = self.builder, self.shape
        self.builder = self.builder.inside(dict(zip(tile.values(), block.arguments, strict=True)))
        self.shape = tuple(tile.get(number, extent) for number, extent in enumerate(self.shape))
        with ir.InsertionPoint(block):
            yield
        self.builder, self.shape = outside

    def write(self) -> None:
        kernel, slot_type = self.kernel, mlir_type("!fuse.slot")
        with self._body(_create("fuse.parallel", [], [], kernel.rows), kernel.rows):
            for slot in (slot for sweep in kernel.body for slot in sweep.puts):
                self.slots[slot] = _create("fuse.alloc", [slot_type], [], slot.memory).result
            for sweep in kernel.body:
                self._sweep(sweep)
            self._nodes(kernel.final, (), self.results)

    def _sweep(self, sweep: Sweep) -> None:
        carries = [self.states[number] for number in sweep.carries]
        op = _create("fuse.sweep", [self.state_type], carries, sweep.loop)
        with self._body(op, sweep.loop):
            tile = self.shape[: len(self.shape) - self.kernel.nested_rank]
            known = self.results | {
                slot.value: self._tensor("fuse.get", self.slots[slot], tile, slot.value)
                for slot in sweep.gets
            }
            writer = self._nodes([*sweep.reductions, *sweep.stores], sweep.puts, known)
            for tensor in (t for node in sweep.reductions for t in writer.reduced[node]):
                _create("fuse.accumulate", [], [tensor.raw])
        state = op.result
        for combine in sweep.combines:
            state = _create("fuse.combine", [self.state_type], [state], combine).result
        self.states.append(state)
        values = [(node, n) for node in sweep.reductions for n in range(len(node.operands))]
        for node in self.kernel.nodes:
            if isinstance(node, Result) and (node.reduction, node.position) in values:
                position = number_attribute(values.index((node.reduction, node.position)), "i64")
                rows = self.shape[: self.kernel.parallel_rank]
                self.results[node] = self._tensor(
                    "fuse.result", state, rows, node, position=position
                )

    def _tensor(
        self, name: str, operand: ir.Value, shape: Shape, node: Node, **attributes: ir.Attribute
    ) -> Tensor:
        op = ir.Operation.create(name, [tensor_type(shape, node.dtype)], [operand], attributes)
        return Tensor(op.result, shape, node.dtype)

    def _nodes(
        self, roots: Sequence[Node], puts: Sequence[Slot], known: dict[Node, Tensor]
    ) -> NodeWriter:
        kernel = self.kernel
        writer = NodeWriter(kernel, self.function, self.builder, self.shape, known)
        tensors = writer.write(roots, [slot.source for slot in puts])
        for slot, tensor in zip(puts, tensors, strict=True):
            _create("fuse.put", [], [tensor.raw, self.slots[slot]])
        for node, op in writer.ops.items():
            if record := kernel.forms.get(node) or kernel.scan_starts.get(node):
                update_fields(op, record)
            if node in kernel.staged:
                self._stage(node, op)
        return writer

    def _stage(self, node: Node, op: ir.Operation) -> None:
        is_load = isinstance(node, Load)
        tile = op.result if is_load else op.operands[0]
        with ir.InsertionPoint.after(op) if is_load else ir.InsertionPoint(op):
            staged = _create("fuse.stage", [tile.type], [tile], self.kernel.staged[node])
        if is_load:
            tile.replace_all_uses_except(staged.result, staged)
        else:
            op.operands[0] = staged.result
