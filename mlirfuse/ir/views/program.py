"""A view of a function on tensors, before fusion: what defines each tensor, and its shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.dtypes import BITS, is_float, is_narrow_float
from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.builders.tensors import Shape, chunked_shape
from mlirfuse.ir.functions import DESTINATION, SHAPE, STRIDES, Function
from mlirfuse.ir.views.bodies import BodyReader, element_type, read_number
from mlirfuse.ir.views.nodes import Combiner, Constant, Node, NodeTable, Parameter, ReductionKind
from mlirfuse.sizes import Expr, dense_strides, expr, indices_of, indirect, symbol


@dataclass(frozen=True, eq=False)
class Definition:
    """A tensor. Expressions in its fields are over the axes of its own shape."""

    shape: Shape
    dtype: str
    operands: tuple[Definition, ...]
    location: ir.Location


@dataclass(frozen=True, eq=False)
class Input(Definition):
    strides: Shape


@dataclass(frozen=True, eq=False)
class Elementwise(Definition):
    """`body` of the operands, each read at its own `indices`."""

    indices: tuple[Shape, ...]
    body: Node


@dataclass(frozen=True, eq=False)
class View(Definition):
    """The first operand at `indices`. The others give the values of the data atoms."""

    indices: Shape
    guards: Shape


@dataclass(frozen=True, eq=False)
class Positions(Definition):
    """Index arithmetic, or with a seed as its operand, the random numbers at those positions."""

    offset: Expr


@dataclass(frozen=True, eq=False)
class TensorReduction(Definition):
    """A reduction, a scan or a sort. Its tensors are taken with `ReductionResult`."""

    kind: ReductionKind
    dimensions: tuple[int, ...]
    combiner: Combiner


@dataclass(frozen=True, eq=False)
class ReductionResult(Definition):
    position: int


@dataclass(frozen=True, eq=False)
class Scatter(Definition):
    """The last operand, with the first folded into it at `indices`.

    Those between give the values of the data atoms. Expressions are over the first one's axes.
    """

    indices: Shape
    guards: Shape
    combiner: Combiner

    @property
    def destination(self) -> Definition:
        return self.operands[-1]


@dataclass(frozen=True, eq=False)
class Chunks(Definition):
    dimensions: tuple[int, ...]
    identity: Constant


@dataclass(frozen=True)
class Output:
    """A result: a new buffer with these strides, or the new contents of an input."""

    value: Definition
    strides: Shape
    destination: Input | None


class Program:
    """Reads a function in the form that the importer and `fuse-normalize` give."""

    def __init__(self, function: Function) -> None:
        self.symbols = function.symbols
        self.hints = [s.expected for s in self.symbols]
        self.table = NodeTable()
        self.tensors: dict[ir.Value, Definition] = {}
        self.arguments: list[Input | Parameter] = []
        self._bodies = BodyReader(self.table)
        self._sizes = {
            function.block.arguments[i]: symbol(i).expr for i in range(len(self.symbols))
        }
        for value, attributes in function.arguments:
            self._read_argument(value, attributes.get(SHAPE), attributes.get(STRIDES))
        for op in list(function.block.operations)[:-1]:
            self._read(op)
        self.outputs = [
            self._output(value, attributes.get(STRIDES), attributes.get(DESTINATION))
            for value, attributes in function.results
        ]

    def _read_argument(
        self, value: ir.Value, shape: ir.Attribute | None, strides: ir.Attribute | None
    ) -> None:
        if not isinstance(value.type, ir.RankedTensorType):
            parameter = self.table.add(Parameter(element_type(value), (), len(self.arguments)))
            self._bodies.scalars[value] = parameter
            self.arguments.append(parameter)
            return
        sizes = self._static_shape(value) if shape is None else tuple(read_map(shape))
        steps = tuple(dense_strides(sizes) if strides is None else read_map(strides))
        self.tensors[value] = tensor = Input(sizes, element_type(value), (), value.location, steps)
        self.arguments.append(tensor)

    def _output(
        self, value: ir.Value, strides: ir.Attribute | None, destination: ir.Attribute | None
    ) -> Output:
        tensor = self._tensor(value)
        if destination is None:
            steps = dense_strides(tensor.shape) if strides is None else read_map(strides)
            return Output(tensor, tuple(steps), None)
        target = self.arguments[destination.value]
        assert isinstance(target, Input)
        return Output(tensor, target.strides, target)

    def _static_shape(self, value: ir.Value) -> Shape:
        if not value.type.has_static_shape:
            raise LocatedError(
                "a dynamic size has no symbol; run fuse-normalize first", value.location
            )
        return tuple(map(expr, value.type.shape))

    def _tensor(self, value: ir.Value) -> Definition:
        if value not in self.tensors:
            raise LocatedError("expected a tensor that linalg or fuse ops define", value.location)
        return self.tensors[value]

    def _read(self, op: ir.OpView) -> None:
        name = op.operation.name
        reader = getattr(self, "_read_" + name.replace(".", "_"), None)
        if reader is not None:
            reader(op)
        elif name.startswith(("arith.", "math.")) and not isinstance(op.result.type, ir.ShapedType):
            self._bodies.read_op(op)
        else:
            raise LocatedError(f"'{name}' is not supported; run fuse-normalize first", op.location)

    def _define_uniform(self, op: ir.OpView, shape: Shape, value: Node) -> None:
        self.tensors[op.result] = Elementwise(shape, value.dtype, (), op.location, (), value)

    def _read_arith_constant(self, op: ir.OpView) -> None:
        value = op.attributes["value"]
        if isinstance(op.result.type, ir.IndexType):
            self._sizes[op.result] = expr(value.value)
        elif not isinstance(op.result.type, ir.ShapedType):
            self._bodies.read_op(op)
        elif isinstance(value, ir.DenseElementsAttr) and value.is_splat:
            self._define_uniform(op, self._static_shape(op.result), read_number(value, self.table))
        else:
            raise LocatedError(
                "a constant tensor must be a splat; pass it as an argument", op.location
            )

    def _read_affine_apply(self, op: ir.OpView) -> None:
        operands = [self._sizes[operand] for operand in op.operands]
        rank = op.attributes["map"].value.n_dims
        (self._sizes[op.result],) = read_map(op.attributes["map"], operands[:rank], operands[rank:])

    def _read_tensor_dim(self, op: ir.OpView) -> None:
        dimension = self._sizes[op.operands[1]].evaluate(self.hints)
        self._sizes[op.result] = self._tensor(op.operands[0]).shape[dimension]

    def _read_tensor_empty(self, op: ir.OpView) -> None:
        dynamic = (self._sizes[operand] for operand in op.operands)
        shape = tuple(next(dynamic) if n < 0 else expr(n) for n in op.result.type.shape)
        self._define_uniform(op, shape, self.table.constant(0, element_type(op.result)))

    def _read_linalg_fill(self, op: ir.OpView) -> None:
        value, target = op.operands
        self._define_uniform(op, self._tensor(target).shape, self._bodies.scalars[value])

    def _read_linalg_generic(self, op: ir.OpView) -> None:
        tensors = [self._tensor(operand) for operand in op.operands]
        count, maps = len(tensors) - len(op.results), list(op.attributes["indexing_maps"])
        shape = tensors[-1].shape
        if any(m.value != ir.AffineMap.get_identity(m.value.n_dims) for m in maps[count:]):
            message = "only elementwise generics are supported here; run fuse-normalize first"
            raise LocatedError(message, op.location)
        operands = tuple(tensors[:count])
        indices = tuple(tuple(read_map(m, indices_of(shape))) for m in maps[:count])
        arguments = [self.table.argument(i, tensor.dtype) for i, tensor in enumerate(operands)]
        for result, body in zip(op.results, self._bodies.read_block(op, arguments), strict=True):
            self.tensors[result] = Elementwise(
                shape, body.dtype, operands, op.location, indices, body
            )

    def _read_linalg_reduce(self, op: ir.OpView) -> None:
        tensors, count = [self._tensor(operand) for operand in op.operands], len(op.results)
        starts = [start.body for start in tensors[count:] if isinstance(start, Elementwise)]
        identity = [start for start in starts if isinstance(start, Constant)]
        if len(identity) != count:
            message = "a reduction must start from its identity; run fuse-normalize first"
            raise LocatedError(message, op.location)
        combiner = self._bodies.read_combiner(op, identity)
        dimensions = tuple(op.attributes["dimensions"])
        self._define_reduction(
            op, tensors[:count], tensors[-1].shape, ReductionKind.REDUCE, dimensions, combiner
        )

    def _read_fuse_scan(self, op: ir.OpView) -> None:
        tensors = [self._tensor(operand) for operand in op.operands]
        dimensions, combiner = (op.attributes["dimension"].value,), self._bodies.read_combiner(op)
        self._define_reduction(
            op, tensors, tensors[0].shape, ReductionKind.SCAN, dimensions, combiner
        )

    def _read_fuse_sort(self, op: ir.OpView) -> None:
        keys, dimensions = self._tensor(op.operands[0]), (op.attributes["dimension"].value,)
        if not is_float(keys.dtype) or is_narrow_float(keys.dtype):
            raise LocatedError("fuse.sort takes f32 or f64", op.location)
        order = self.table.ascending(keys.dtype)
        self._define_reduction(op, [keys], keys.shape, ReductionKind.SORT, dimensions, order)

    def _define_reduction(
        self,
        op: ir.OpView,
        inputs: Sequence[Definition],
        shape: Shape,
        kind: ReductionKind,
        dimensions: tuple[int, ...],
        combiner: Combiner,
    ) -> None:
        reduction = TensorReduction(
            inputs[0].shape, "", tuple(inputs), op.location, kind, dimensions, combiner
        )
        for position, result in enumerate(op.results):
            dtype = element_type(result)
            self.tensors[result] = ReductionResult(
                shape, dtype, (reduction,), op.location, position
            )

    def _read_fuse_chunks(self, op: ir.OpView) -> None:
        source, dimensions = self._tensor(op.operands[0]), tuple(op.attributes["dimensions"])
        shape = chunked_shape(source.shape, dimensions, *read_map(op.attributes["parts"]))
        identity = read_number(op.attributes["identity"], self.table)
        self.tensors[op.result] = Chunks(
            shape, source.dtype, (source,), op.location, dimensions, identity
        )

    def _read_fuse_view(self, op: ir.OpView) -> None:
        operands = tuple(self._tensor(operand) for operand in op.operands)
        shape = tuple(read_map(op.attributes["shape"]))
        place = indices_of(shape) + [indirect(i).expr for i in range(len(operands) - 1)]
        indices, guards = (tuple(read_map(op.attributes[n], place)) for n in ("map", "guards"))
        dtype = operands[0].dtype
        self.tensors[op.result] = View(shape, dtype, operands, op.location, indices, guards)

    def _read_fuse_scatter(self, op: ir.OpView) -> None:
        values, *data, destination = operands = tuple(map(self._tensor, op.operands))
        place = indices_of(values.shape) + [indirect(i).expr for i in range(len(data))]
        indices, guards = (tuple(read_map(op.attributes[n], place)) for n in ("map", "guards"))
        combiner = self._bodies.read_combiner(op)
        if not combiner.overwrites and BITS[destination.dtype] < 32:
            raise LocatedError("a scatter accumulates in 32 or 64 bits", op.location)
        self.tensors[op.result] = Scatter(
            destination.shape, destination.dtype, operands, op.location, indices, guards, combiner
        )

    def _read_linalg_transpose(self, op: ir.OpView) -> None:
        source, order = self._tensor(op.operands[0]), list(op.attributes["permutation"])
        shape = tuple(source.shape[dimension] for dimension in order)
        indices = tuple(index for _, index in sorted(zip(order, indices_of(shape), strict=True)))
        self.tensors[op.results[0]] = View(shape, source.dtype, (source,), op.location, indices, ())

    def _read_fuse_index(self, op: ir.OpView) -> None:
        seed = tuple(self._tensor(operand) for operand in op.operands)
        shape = tuple(read_map(op.attributes["shape"]))
        (offset,) = read_map(op.attributes["map"], indices_of(shape))
        self.tensors[op.result] = Positions(
            shape, element_type(op.result), seed, op.location, offset
        )

    _read_fuse_random = _read_fuse_index
