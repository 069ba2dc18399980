"""Reads a kernel function into its view."""

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.functions import SIZE, Function, functions_in
from mlirfuse.ir.views.bodies import BodyReader, element_type, read_number
from mlirfuse.ir.views.kernel import AXES, NESTED_RANK, PARALLEL_RANK, Kernel
from mlirfuse.ir.views.nodes import (
    Buffer,
    Constant,
    Index,
    Load,
    Node,
    NodeTable,
    Parameter,
    Partial,
    Random,
    ReductionKind,
    Store,
    Update,
)
from mlirfuse.sizes import Expr, axes_of, indirect


def kernels_in(module: ir.Module) -> list[Function]:
    return [function for function in functions_in(module) if AXES in function.op.attributes]


def read_kernel(function: Function) -> Kernel:
    return KernelReader(function).read()


class KernelReader:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.axes = tuple(axes_of(read_map(function.op.attributes[AXES])))
        self.parallel_rank: int = function.op.attributes[PARALLEL_RANK].value
        attributes, rank = function.op.attributes, len(self.axes)
        nested_rank = attributes[NESTED_RANK].value if NESTED_RANK in attributes else 0
        self.nested_axes = tuple(range(rank - nested_rank, rank))
        self.table = NodeTable()
        self.bodies = BodyReader(self.table)
        self.values: dict[ir.Value, Node] = {}
        self.buffers: dict[ir.Value, Buffer] = {}
        self.stores: list[Store] = []
        # The tensors between the levels of a split reduction, and how many splits there are.
        self.chunked: dict[ir.Value, Expr] = {}
        self.partial: set[ir.Value] = set()

    def read(self) -> Kernel:
        parameters: list[str] = []
        for value, attributes in self.function.arguments:
            dtype = element_type(value)
            if SIZE in attributes:
                self.buffers[value] = Buffer(dtype, *read_map(attributes[SIZE]))
            else:
                self.bodies.scalars[value] = self.table.add(Parameter(dtype, (), len(parameters)))
                parameters.append(dtype)
        self.read_block(self.function.block)
        return Kernel(
            symbols=tuple(self.function.symbols),
            parameters=tuple(parameters),
            buffers=tuple(self.buffers.values()),
            axes=self.axes,
            parallel_rank=self.parallel_rank,
            stores=tuple(self.stores),
            planned=tuple(self.function.parameters),
            nested_rank=len(self.nested_axes),
        )

    def read_block(self, block: ir.Block) -> None:
        for op in block.operations:
            self.read_op(op)

    def read_op(self, op: ir.OpView) -> None:
        results: list[Node]
        match name := op.operation.name:
            case "tensor.empty" | "affine.apply" | "fuse.parameter" | "func.return":
                return
            case "arith.constant" if isinstance(op.result.type, ir.IndexType):
                return
            case "arith.constant":
                results = [read_number(op.attributes["value"], self.table)]
                self.bodies.scalars[op.result] = results[0]
            case "linalg.fill":
                results = [self.bodies.scalars[op.operands[0]]]
            case "linalg.generic":
                results = self._generic(op)
            case "linalg.reduce" if self._is_nested(op):
                results = self.reduction_of(op, nested_axes=self.nested_axes)
            case "linalg.reduce":
                results = self.read_reduce(op)
            case "fuse.chunks":
                self._expect_whole_rows(op)
                (self.chunked[op.result],) = read_map(op.attributes["parts"])
                results = self._operands(op)
            case "fuse.scan" | "fuse.merge":
                kind = ReductionKind.SCAN if name == "fuse.scan" else ReductionKind.MERGE
                combiner, operands = self.bodies.read_combiner(op), self._operands(op)
                splits = read_map(op.attributes["parts"])[0] if "parts" in op.attributes else None
                results = self.table.reduction(kind, combiner, operands, splits=splits)
                self.partial.update(op.results if splits and name == "fuse.merge" else ())
            case "fuse.sort":
                results = [self.table.sort(*self._operands(op))]
            case "fuse.index" | "fuse.random":
                node_type = Index if name == "fuse.index" else Random
                offset = self._exprs(op, "map", op.result)[0]
                node = node_type(element_type(op.result), tuple(self._operands(op)), offset, ())
                results = [self.table.add(node)]
            case "fuse.load":
                results = [self._load(op)]
            case "fuse.store" | "fuse.partial":
                self.stores.append(self._store(op))
                return
            case "fuse.update":
                self.stores.append(self._update(op))
                return
            case _:
                raise LocatedError(f"'{name}' is not supported in a kernel", op.location)
        self.values.update(zip(op.results, results, strict=True))

    def _operands(self, op: ir.OpView, start: int = 0, stop: int | None = None) -> list[Node]:
        return [self.values[operand] for operand in list(op.operands)[start:stop]]

    def _exprs(self, op: ir.OpView, name: str, tensor: ir.Value) -> list[Expr]:
        rank = tensor.type.rank
        data = [indirect(i) for i in range(op.attributes[name].value.n_dims - rank)]
        return read_map(op.attributes[name], [atom.expr for atom in (*self.axes[:rank], *data)])

    def _generic(self, op: ir.OpView) -> list[Node]:
        for attribute in op.attributes["indexing_maps"]:
            results = list(attribute.value.results)
            leading = [ir.AffineDimExpr.get(d) for d in range(len(results))]
            if results != leading or len(results) < self.parallel_rank:
                message = "a tensor in a kernel must have the parallel axes or all axes, in order"
                raise LocatedError(message, op.location)
        return list(self.bodies.read_block(op, self._operands(op, 0, -len(op.results))))

    def _expect_whole_rows(self, op: ir.OpView) -> None:
        reduced = range(self.parallel_rank, len(self.axes) - len(self.nested_axes))
        if list(op.attributes["dimensions"]) != list(reduced):
            raise LocatedError("expected exactly the kernel's reduced axes", op.location)

    def _is_nested(self, op: ir.OpView) -> bool:
        """The dimensions of a split's levels are not the kernel's axes."""
        is_level = op.operands[0] in self.chunked or op.operands[0] in self.partial
        return not is_level and tuple(op.attributes["dimensions"]) == self.nested_axes != ()

    def read_reduce(self, op: ir.OpView) -> list[Node]:
        if op.operands[0] in self.partial:
            return self._operands(op, 0, len(op.results))  # the combine is part of their node
        if (splits := self.chunked.get(op.operands[0])) is None:
            self._expect_whole_rows(op)
        else:
            self.partial.update(op.results)
        return self.reduction_of(op, splits=splits)

    def reduction_of(self, op: ir.OpView, **fields: object) -> list[Node]:
        count = len(op.results)
        identity = [start for start in self._operands(op, count) if isinstance(start, Constant)]
        if len(identity) != count:
            raise LocatedError("a reduction must start from its identity", op.location)
        combiner, inputs = self.bodies.read_combiner(op, identity), self._operands(op, 0, count)
        return self.table.reduction(ReductionKind.REDUCE, combiner, inputs, **fields)

    def _load(self, op: ir.OpView) -> Node:
        buffer, data = self.buffers[op.operands[0]], tuple(self._operands(op, 1))
        (offset,), guards = (self._exprs(op, name, op.result) for name in ("map", "guards"))
        return self.table.add(Load(buffer.dtype, data, offset, tuple(guards), buffer))

    def _update(self, op: ir.OpView) -> Update:
        buffer, operands = self.buffers[op.operands[-1]], tuple(self._operands(op, 0, -1))
        (offset,), guards = (self._exprs(op, name, op.operands[0]) for name in ("map", "guards"))
        combiner = self.bodies.read_combiner(op)
        return Update(buffer.dtype, operands, offset, tuple(guards), buffer, combiner)

    def _store(self, op: ir.OpView) -> Store:
        tensor, buffer = op.operands[0], self.buffers[op.operands[1]]
        value, (offset,) = (self.values[tensor],), self._exprs(op, "map", tensor)
        if op.operation.name == "fuse.store":
            guards = tuple(self._exprs(op, "guards", tensor))
            return Store(buffer.dtype, value, offset, guards, buffer)
        (parts,), combiner = read_map(op.attributes["parts"]), self.bodies.read_combiner(op)
        elementwise = tensor.type.rank > self.parallel_rank
        return Partial(buffer.dtype, value, offset, (), buffer, parts, combiner, elementwise)
