"""Writes a kernel as a function of linalg ops.

A tensor has either the kept axes or all axes. Scalar ops that no reduction or gather separates
share one `linalg.generic` for each of those two ranks.
"""

from collections import defaultdict

from torch_mlir import ir

from mlirfuse.ir.affine import map_attribute
from mlirfuse.ir.builders.tensors import Tensor, TensorBuilder, buffer_type
from mlirfuse.ir.builders.values import mlir_type, number_attribute
from mlirfuse.ir.functions import SIZE, Attributes, Function
from mlirfuse.ir.views.kernel import AXES, PARALLEL_RANK, Kernel
from mlirfuse.ir.views.nodes import (
    Constant,
    Index,
    Load,
    Node,
    Parameter,
    Partial,
    Random,
    Reduction,
    ReductionKind,
    Result,
    Scalar,
    Store,
    in_order,
)

_SCALARS = (Scalar, Constant, Parameter)


def write_kernel(kernel: Kernel, name: str, attributes: Attributes) -> Function:
    """A new function at the insertion point."""
    arguments: list[tuple[ir.Type, Attributes]] = [(mlir_type(d), {}) for d in kernel.parameters]
    for buffer in kernel.buffers:
        arguments.append(
            (buffer_type(buffer.size, buffer.dtype), {SIZE: map_attribute([buffer.size])})
        )
    description = {
        AXES: map_attribute([axis.bound for axis in kernel.axes]),
        PARALLEL_RANK: number_attribute(kernel.parallel_rank, "i64"),
    }
    function = Function.create(name, kernel.symbols, arguments, {**attributes, **description})
    with ir.InsertionPoint(function.block):
        _KernelWriter(kernel, function).write()
    function.finish()
    return function


class _KernelWriter:
    def __init__(self, kernel: Kernel, function: Function) -> None:
        self.kernel = kernel
        self.builder = TensorBuilder(function)
        self.shape = tuple(axis.bound for axis in kernel.axes)
        self.arguments = [value for value, _ in function.arguments]
        self.buffers = dict(
            zip(kernel.buffers, self.arguments[len(kernel.parameters) :], strict=True)
        )
        self.tensors: dict[tuple[Node, int], Tensor] = {}
        self.reduction_results: dict[Node, list[Tensor]] = {}
        self.step: dict[Node, int] = {}
        for node in kernel.nodes:
            latest = max((self.step[operand] for operand in node.operands), default=0)
            waits = node.operands and not isinstance(node, (Scalar, Result))
            self.step[node] = latest + 1 if waits else latest

    def _rank(self, node: Node) -> int:
        return self.kernel.parallel_rank if self.kernel.is_per_row(node) else len(self.shape)

    def _place(self, node: Node) -> tuple[int, int]:
        return self.step[node], self._rank(node)

    def _operand_rank(self, user: Node, operand: Node) -> int:
        if isinstance(user, Reduction):
            return (
                self.kernel.parallel_rank if user.kind is ReductionKind.MERGE else len(self.shape)
            )
        return self._rank(operand if isinstance(user, Random) else user)

    def write(self) -> None:
        yields: dict[tuple[int, int], dict[Node, None]] = defaultdict(dict)
        tensor_ops = defaultdict(list)
        for user in self.kernel.nodes:
            if not isinstance(user, _SCALARS):
                tensor_ops[self.step[user]].append(user)
            for operand in () if isinstance(user, Result) else user.operands:
                if not isinstance(user, Scalar):
                    rank = self._operand_rank(user, operand)
                    if isinstance(operand, _SCALARS) or rank != self._rank(operand):
                        yields[self.step[operand], rank][operand] = None
                elif isinstance(operand, Scalar) and self._place(operand) != self._place(user):
                    yields[self._place(operand)][operand] = None
        for (_, rank), results in list(yields.items()):
            for node in results:
                if isinstance(node, Scalar) and rank != self._rank(node):
                    yields[self._place(node)][node] = None
        for step in range(max(self.step.values(), default=0) + 1):
            for node in tensor_ops[step]:
                self._write_op(node)
            for rank in sorted({self.kernel.parallel_rank, len(self.shape)}):
                if yields[step, rank]:
                    self._write_generic(list(yields[step, rank]), step, rank)

    def _write_generic(self, results: list[Node], step: int, rank: int) -> None:
        def is_inside(node: Node) -> bool:
            if isinstance(node, Scalar):
                return self._place(node) == (step, rank)
            return isinstance(node, _SCALARS)

        outside = {node for node in self.kernel.nodes if not is_inside(node)}
        used = [*results, *(o for node in in_order(results, outside) for o in node.operands)]
        arguments = [node for node in dict.fromkeys(used) if node in outside]
        inputs = [self.tensors[node, self._rank(node)] for node in arguments]
        made = self.builder.generic(self.shape[:rank], inputs, arguments, results, self._parameter)
        self.tensors.update(((node, rank), t) for node, t in zip(results, made, strict=True))

    def _parameter(self, node: Node) -> ir.Value:
        assert isinstance(node, Parameter)
        return self.arguments[node.position]

    def _write_op(self, node: Node) -> None:
        builder, rank = self.builder, self._rank(node)
        shape = self.shape[:rank]
        if isinstance(node, Result):
            self.tensors[node, rank] = self.reduction_results[node.reduction][node.position]
            return
        operands = [self.tensors[o, self._operand_rank(node, o)] for o in node.operands]
        match node:
            case Index():
                self.tensors[node, rank] = builder.index(shape, node.offset)
            case Random():
                self.tensors[node, rank] = builder.random(operands[0], shape, node.offset)
            case Load():
                buffer = self.buffers[node.buffer]
                self.tensors[node, rank] = builder.load(
                    buffer, shape, node.offset, node.guards, operands
                )
            case Reduction(kind=ReductionKind.REDUCE):
                reduced = range(self.kernel.parallel_rank, len(self.shape))
                self.reduction_results[node] = builder.reduce(operands, reduced, node.combiner)
            case Reduction(kind=ReductionKind.SCAN):
                self.reduction_results[node] = builder.scan(
                    operands, self.kernel.parallel_rank, node.combiner
                )
            case Reduction():
                self.reduction_results[node] = builder.merge(operands, node.combiner)
            case Partial():
                maps = {
                    "map": map_attribute([node.offset], rank, 1),
                    "parts": map_attribute([node.splits]),
                }
                builder.combining(
                    "fuse.partial", operands, node.combiner, maps, self.buffers[node.buffer]
                )
            case Store():
                builder.store(operands[0], self.buffers[node.buffer], node.offset, node.guards)
