"""Writes a kernel's nodes as linalg ops.

A tensor has the parallel axes, or also the reduced ones, or also the nested ones. Scalar ops that
no reduction or gather separates share one `linalg.generic` for each of those ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from mlirfuse.ir.affine import map_attribute
from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder, buffer_type
from mlirfuse.ir.builders.values import mlir_type, number_attribute
from mlirfuse.ir.functions import SIZE, Attributes, Function
from mlirfuse.ir.views.kernel import AXES, NESTED_RANK, PARALLEL_RANK, Kernel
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
    Update,
    in_order,
)

_SCALARS = (Scalar, Constant, Parameter)


@contextmanager
def kernel_function(kernel: Kernel, name: str, attributes: Attributes) -> Iterator[Function]:
    """A new function at the insertion point, to build inside."""
    arguments: list[tuple[ir.Type, Attributes]] = [(mlir_type(d), {}) for d in kernel.parameters]
    for buffer in kernel.buffers:
        kind = buffer_type(buffer.size, buffer.dtype)
        arguments.append((kind, {SIZE: map_attribute([buffer.size])}))
    description = {
        AXES: map_attribute(kernel.extents),
        PARALLEL_RANK: number_attribute(kernel.parallel_rank, "i64"),
    }
    if kernel.nested_rank:
        description[NESTED_RANK] = number_attribute(kernel.nested_rank, "i64")
    function = Function.create(name, kernel.symbols, arguments, {**attributes, **description})
    for parameter in kernel.planned:
        function.parameter(parameter)
    with ir.InsertionPoint(function.block):
        yield function
    function.finish()


def write_kernel(kernel: Kernel, name: str, attributes: Attributes) -> None:
    with kernel_function(kernel, name, attributes) as function:
        NodeWriter(kernel, function, TensorBuilder(function), kernel.extents).write(kernel.stores)


def rewrite_kernel(
    function: Function, kernel: Kernel, write: Callable[..., None] = write_kernel
) -> None:
    """Put `kernel` in the function's place, with its name and attributes."""
    attributes = function.op.attributes
    ours = {name: attributes[name] for name in attributes if name.startswith("fuse.")}
    with ir.InsertionPoint(function.op), function.op.location:
        write(kernel, function.name, ours)
    function.op.erase()


class NodeWriter:
    """Writes one block. `known` are the tensors that exist, and `ops` those that it made."""

    def __init__(
        self,
        kernel: Kernel,
        function: Function,
        builder: TensorBuilder,
        shape: Shape,
        known: Mapping[Node, Tensor] | None = None,
    ) -> None:
        self.kernel, self.builder, self.shape, self.known = kernel, builder, shape, known or {}
        self.swept_rank = len(shape) - kernel.nested_rank
        self.arguments = [value for value, _ in function.arguments]
        buffers = self.arguments[len(kernel.parameters) :]
        self.buffers = dict(zip(kernel.buffers, buffers, strict=True))
        self.tensors = {(node, self._rank(node)): tensor for node, tensor in self.known.items()}
        self.reduced: dict[Node, list[Tensor]] = {}
        self.ops: dict[Node, ir.Operation] = {}
        self._step = dict.fromkeys(self.known, 0)

    def _rank(self, node: Node) -> int:
        if self.kernel.is_per_row(node):
            return self.kernel.parallel_rank
        is_nested = not self.kernel.axes_of[node].isdisjoint(self.kernel.nested)
        return len(self.shape) if is_nested else self.swept_rank

    def _place(self, node: Node) -> tuple[int, int]:
        return self._step[node], self._rank(node)

    def _operand_rank(self, user: Node, operand: Node) -> int:
        if isinstance(user, Reduction):
            if user.kind is ReductionKind.MERGE:
                return self.kernel.parallel_rank
            return len(self.shape) if user.nested_axes else self.swept_rank
        return self._rank(operand if isinstance(user, Random) else user)

    def _is_scalar(self, node: Node) -> bool:
        return isinstance(node, _SCALARS) and node not in self.known

    def write(self, roots: Iterable[Node], values: Sequence[Node] = ()) -> list[Tensor]:
        """Write all that the roots need, once. Gives a tensor for each of `values`."""
        nodes = in_order([*roots, *values], self.known)
        yields: dict[tuple[int, int], dict[Node, None]] = defaultdict(dict)
        tensor_ops = defaultdict(list)
        for user in nodes:
            latest = max((self._step[operand] for operand in user.operands), default=0)
            waits = user.operands and not isinstance(user, (Scalar, Result))
            self._step[user] = latest + 1 if waits else latest
            if not self._is_scalar(user):
                tensor_ops[self._step[user]].append(user)
            for operand in () if isinstance(user, Result) else user.operands:
                if not isinstance(user, Scalar):
                    rank = self._operand_rank(user, operand)
                    if self._is_scalar(operand) or rank != self._rank(operand):
                        yields[self._step[operand], rank][operand] = None
                elif self._is_op(operand) and self._place(operand) != self._place(user):
                    yields[self._place(operand)][operand] = None
        for node in filter(self._is_scalar, values):
            yields[self._place(node)][node] = None
        for (_, rank), results in list(yields.items()):
            for node in filter(self._is_op, results):
                if rank != self._rank(node):
                    yields[self._place(node)][node] = None
        for step in range(max(self._step.values(), default=0) + 1):
            for node in tensor_ops[step]:
                self._write_op(node)
            for rank in sorted({self.kernel.parallel_rank, self.swept_rank, len(self.shape)}):
                if yields[step, rank]:
                    self._write_generic(list(yields[step, rank]), step, rank)
        return [self.tensors[node, self._rank(node)] for node in values]

    def _is_op(self, node: Node) -> bool:
        return isinstance(node, Scalar) and node not in self.known

    def _write_generic(self, results: list[Node], step: int, rank: int) -> None:
        def is_inside(node: Node) -> bool:
            return self._place(node) == (step, rank) if self._is_op(node) else self._is_scalar(node)

        outside = {node for node in self._step if not is_inside(node)}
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
            self.tensors[node, rank] = self.reduced[node.reduction][node.position]
            return
        operands = [self.tensors[o, self._operand_rank(node, o)] for o in node.operands]
        match node:
            case Index():
                tensor = builder.index(shape, node.offset)
            case Random():
                tensor = builder.random(operands[0], shape, node.offset)
            case Load():
                buffer = self.buffers[node.buffer]
                tensor = builder.load(buffer, shape, node.offset, node.guards, operands)
            case Reduction():
                self.reduced[node] = self._reduction(node, operands)
                self.ops[node] = self.reduced[node][0].raw.owner
                return
            case Update():
                place = [node.offset], node.guards
                buffer = self.buffers[node.buffer]
                self.ops[node] = builder.update(operands, buffer, *place, node.combiner)
                return
            case Store():
                self.ops[node] = self._store(node, operands[0])
                return
        self.tensors[node, rank], self.ops[node] = tensor, tensor.raw.owner

    def _reduction(self, node: Reduction, operands: list[Tensor]) -> list[Tensor]:
        builder, rank = self.builder, self.kernel.parallel_rank
        splits = () if node.splits is None else (node.splits,)
        if node.kind is ReductionKind.REDUCE:
            reduced = node.nested_axes or range(rank, self.swept_rank)
            return builder.reduce_in_levels(operands, reduced, node.combiner, splits)
        if node.kind is ReductionKind.MERGE:
            merged = builder.merge(operands, node.combiner, splits)
            return builder.reduce(merged, [rank], node.combiner) if splits else merged
        if node.kind is ReductionKind.SORT:
            return [builder.sort(operands[0], rank)]
        scanned = builder.scan(operands, rank, node.combiner)
        if splits:
            scanned[0].raw.owner.attributes["parts"] = map_attribute(splits)
        return scanned

    def _store(self, node: Store, value: Tensor) -> ir.Operation:
        buffer = self.buffers[node.buffer]
        if not isinstance(node, Partial):
            return self.builder.store(value, buffer, node.offset, node.guards)
        maps = {
            "map": map_attribute([node.offset], len(value.shape), 1),
            "parts": map_attribute([node.splits]),
        }
        return self.builder.combining("fuse.partial", [value], node.combiner, maps, (), buffer)
