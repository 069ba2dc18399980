"""Reads a kernel function into its view."""

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.functions import SIZE, Function, functions_in
from mlirfuse.ir.views.bodies import BodyReader, element_type, read_number
from mlirfuse.ir.views.kernel import AXES, PARALLEL_RANK, Kernel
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
)
from mlirfuse.sizes import Expr, axes_of, indirect


def kernels_in(module: ir.Module) -> list[Function]:
    return [function for function in functions_in(module) if AXES in function.op.attributes]


def read_kernel(function: Function) -> Kernel:
    return _KernelReader(function).read()


class _KernelReader:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.axes = tuple(axes_of(read_map(function.op.attributes[AXES])))
        self.parallel_rank: int = function.op.attributes[PARALLEL_RANK].value
        self.table = NodeTable()
        self.bodies = BodyReader(self.table)
        self.values: dict[ir.Value, Node] = {}
        self.buffers: dict[ir.Value, Buffer] = {}
        self.stores: list[Store] = []
        # The tensors between the levels of a split reduction.
        self.chunked: set[ir.Value] = set()
        self.first_levels: set[ir.Value] = set()

    def read(self) -> Kernel:
        parameters: list[str] = []
        for value, attributes in self.function.arguments:
            dtype = element_type(value)
            if SIZE in attributes:
                self.buffers[value] = Buffer(dtype, *read_map(attributes[SIZE]))
            else:
                self.bodies.scalars[value] = self.table.add(Parameter(dtype, (), len(parameters)))
                parameters.append(dtype)
        for op in self.function.block.operations:
            self._read(op)
        symbols, buffers = tuple(self.function.symbols), tuple(self.buffers.values())
        return Kernel(
            symbols, tuple(parameters), buffers, self.axes, self.parallel_rank, tuple(self.stores)
        )

    def _read(self, op: ir.OpView) -> None:
        results: list[Node]
        match name := op.operation.name:
            case "tensor.empty" | "affine.apply" | "func.return":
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
            case "linalg.reduce":
                results = self._reduce(op)
            case "fuse.chunks":
                self._expect_whole_rows(op)
                self.chunked.add(op.result)
                results = self._operands(op)
            case "fuse.scan" | "fuse.merge":
                kind = ReductionKind.SCAN if name == "fuse.scan" else ReductionKind.MERGE
                results = self.table.reduction(
                    kind, self.bodies.read_combiner(op), self._operands(op)
                )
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
            if results != leading or len(results) not in (self.parallel_rank, len(self.axes)):
                message = "a tensor in a kernel must have the kept axes or all axes, in order"
                raise LocatedError(message, op.location)
        return list(self.bodies.read_block(op, self._operands(op, 0, -len(op.results))))

    def _expect_whole_rows(self, op: ir.OpView) -> None:
        if list(op.attributes["dimensions"]) != list(range(self.parallel_rank, len(self.axes))):
            raise LocatedError("expected exactly the kernel's reduced axes", op.location)

    def _reduce(self, op: ir.OpView) -> list[Node]:
        count = len(op.results)
        inputs = self._operands(op, 0, count)
        if op.operands[0] in self.first_levels:
            return inputs  # the plan says where the levels run; the fold stands for both
        if op.operands[0] in self.chunked:
            self.first_levels.update(op.results)
        else:
            self._expect_whole_rows(op)
        identity = [start for start in self._operands(op, count) if isinstance(start, Constant)]
        if len(identity) != count:
            raise LocatedError("a reduction must start from its identity", op.location)
        return self.table.reduction(
            ReductionKind.REDUCE, self.bodies.read_combiner(op, identity), inputs
        )

    def _load(self, op: ir.OpView) -> Node:
        buffer, data = self.buffers[op.operands[0]], tuple(self._operands(op, 1))
        (offset,), guards = (self._exprs(op, name, op.result) for name in ("map", "guards"))
        return self.table.add(Load(buffer.dtype, data, offset, tuple(guards), buffer))

    def _store(self, op: ir.OpView) -> Store:
        tensor, buffer = op.operands[0], self.buffers[op.operands[1]]
        value, (offset,) = (self.values[tensor],), self._exprs(op, "map", tensor)
        if op.operation.name == "fuse.store":
            guards = tuple(self._exprs(op, "guards", tensor))
            return Store(buffer.dtype, value, offset, guards, buffer)
        (parts,), combiner = read_map(op.attributes["parts"]), self.bodies.read_combiner(op)
        elementwise = tensor.type.rank > self.parallel_rank
        return Partial(buffer.dtype, value, offset, (), buffer, parts, combiner, elementwise)
