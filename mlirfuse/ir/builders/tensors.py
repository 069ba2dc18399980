"""Builds linalg and fuse ops on tensors whose shapes are size expressions."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.ir.affine import map_attribute
from mlirfuse.ir.builders.values import constant, mlir_type, number_attribute
from mlirfuse.ir.functions import Function
from mlirfuse.ir.views.bodies import identity_attribute, write_block, write_combiner
from mlirfuse.ir.views.nodes import Combiner, Constant, Node
from mlirfuse.sizes import Expr, Kind, product

Shape = tuple[Expr, ...]


@dataclass(frozen=True)
class Tensor:
    raw: ir.Value
    shape: Shape
    dtype: str


def _dimensions(shape: Sequence[Expr]) -> list[int]:
    dynamic = ir.ShapedType.get_dynamic_size()
    return [dynamic if extent.constant is None else extent.constant for extent in shape]


def tensor_type(shape: Sequence[Expr], dtype: str) -> ir.Type:
    return ir.RankedTensorType.get(_dimensions(shape), mlir_type(dtype))


def buffer_type(size: Expr, dtype: str) -> ir.Type:
    return ir.MemRefType.get(_dimensions([size]), mlir_type(dtype))


def _segments(*sizes: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(list(sizes))


class TensorBuilder:
    """Builds at the current insertion point, which must only move forward in one function."""

    def __init__(self, function: Function) -> None:
        self._block = function.block
        self._symbols = list(function.block.arguments)[: len(function.symbols)]
        self._symbols += function.parameters.values()
        self._sizes: dict[Expr, ir.Value] = {}
        self._empties: dict[tuple[Shape, str], ir.Value] = {}

    def inside(self, extents: Mapping[Expr, ir.Value]) -> "TensorBuilder":
        """For a nested region, which knows the values of more `extents`."""
        inner = copy.copy(self)
        inner._sizes, inner._empties = {**self._sizes, **extents}, dict(self._empties)
        return inner

    def declare_symbols(self, count: int) -> None:
        """For a function that finds its symbols as it grows. They join the end of its arguments."""
        while len(self._symbols) < count:
            self._symbols.append(
                self._block.add_argument(mlir_type("index"), ir.Location.unknown())
            )

    def size(self, value: Expr) -> ir.Value:
        if value not in self._sizes:
            attribute = map_attribute([value])
            (result,) = attribute.value.results
            self.declare_symbols(attribute.value.n_symbols)
            if isinstance(result, ir.AffineSymbolExpr):
                return self._symbols[result.position]
            operands = self._symbols[: attribute.value.n_symbols]
            op = ir.Operation.create(
                "affine.apply", [mlir_type("index")], operands, {"map": attribute}
            )
            self._sizes[value] = op.result
        return self._sizes[value]

    def dynamic_sizes(self, shape: Sequence[Expr]) -> list[ir.Value]:
        return [self.size(extent) for extent in shape if extent.constant is None]

    def _empty(self, shape: Shape, dtype: str) -> ir.Value:
        if (shape, dtype) not in self._empties:
            kind, sizes = tensor_type(shape, dtype), self.dynamic_sizes(shape)
            self._empties[shape, dtype] = ir.Operation.create("tensor.empty", [kind], sizes).result
        return self._empties[shape, dtype]

    def fill(self, value: Constant, shape: Shape) -> Tensor:
        operands = [constant(value.value, value.dtype).raw, self._empty(shape, value.dtype)]
        attributes = {"operandSegmentSizes": _segments(1, 1)}
        kind = operands[1].type
        op = ir.Operation.create("linalg.fill", [kind], operands, attributes, regions=1)
        write_block(op, [value], [value], unused=[value.dtype])
        return Tensor(op.result, shape, value.dtype)

    def generic(
        self,
        shape: Shape,
        inputs: Sequence[Tensor],
        arguments: Sequence[Node],
        results: Sequence[Node],
        captured: Callable[[Node], ir.Value] | None = None,
    ) -> list[Tensor]:
        """An elementwise op. An input of lower rank has the leading dimensions of `shape`."""
        rank, dtypes = len(shape), [result.dtype for result in results]
        outputs = [self._empty(shape, dtype) for dtype in dtypes]
        identity = ir.AffineMap.get_identity(rank)
        ranks = [len(tensor.shape) for tensor in inputs] + [rank] * len(outputs)
        maps = [ir.AffineMap.get(rank, 0, list(identity.results)[:kept]) for kept in ranks]
        parallel = ir.Attribute.parse("#linalg.iterator_type<parallel>")
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(m) for m in maps]),
            "iterator_types": ir.ArrayAttr.get([parallel] * rank),
            "operandSegmentSizes": _segments(len(inputs), len(outputs)),
        }
        operands = [*(tensor.raw for tensor in inputs), *outputs]
        types = [output.type for output in outputs]
        op = ir.Operation.create("linalg.generic", types, operands, attributes, regions=1)
        write_block(op, arguments, results, captured, dtypes)
        return [Tensor(raw, shape, dtype) for raw, dtype in zip(op.results, dtypes, strict=True)]

    def reduce(
        self, inputs: Sequence[Tensor], dimensions: Sequence[int], combiner: Combiner
    ) -> list[Tensor]:
        shape = tuple(n for d, n in enumerate(inputs[0].shape) if d not in dimensions)
        starts = [self.fill(value, shape) for value in combiner.identity]
        op = ir.Operation.create(
            "linalg.reduce",
            [start.raw.type for start in starts],
            [tensor.raw for tensor in (*inputs, *starts)],
            {"dimensions": ir.DenseI64ArrayAttr.get(sorted(dimensions))},
            regions=1,
        )
        write_combiner(op, combiner)
        return _like(starts, op)

    def scan(self, inputs: Sequence[Tensor], dimension: int, combiner: Combiner) -> list[Tensor]:
        attributes = {"dimension": number_attribute(dimension, "i64")}
        return _like(inputs, self.combining("fuse.scan", inputs, combiner, attributes, inputs))

    def sort(self, keys: Tensor, dimension: int) -> Tensor:
        attributes = {"dimension": number_attribute(dimension, "i64")}
        return _made("fuse.sort", keys.shape, keys.dtype, [keys.raw], attributes)

    def merge(self, states: Sequence[Tensor], combiner: Combiner, parts: Shape) -> list[Tensor]:
        """`parts` is empty, or the number of pieces that are left for a reduction to combine."""
        results = [replace(state, shape=state.shape + parts) for state in states]
        attributes = {"parts": map_attribute(parts)} if parts else {}
        return _like(results, self.combining("fuse.merge", states, combiner, attributes, results))

    def combining(
        self,
        name: str,
        inputs: Sequence[Tensor],
        combiner: Combiner,
        attributes: dict[str, ir.Attribute],
        results: Sequence[Tensor] = (),
        buffer: ir.Value | None = None,
    ) -> ir.Operation:
        """A fuse op with a combiner. It gives tensors like `results`, or writes to `buffer`."""
        raws = [tensor.raw for tensor in inputs]
        types = [tensor_type(result.shape, result.dtype) for result in results]
        attributes = attributes | {"identity": identity_attribute(combiner)}
        operands = [*raws, buffer] if buffer else raws
        op = ir.Operation.create(name, types, operands, attributes, regions=1)
        write_combiner(op, combiner)
        return op

    def reduce_in_levels(
        self,
        inputs: Sequence[Tensor],
        dimensions: Sequence[int],
        combiner: Combiner,
        levels: Sequence[Expr],
    ) -> list[Tensor]:
        """Each level leaves so many partial results, and the last are combined."""
        rank = len(inputs[0].shape) - len(dimensions)
        for parts in levels:
            pairs = zip(inputs, combiner.identity, strict=True)
            chunks = [self._chunks(tensor, dimensions, parts, start) for tensor, start in pairs]
            inputs, dimensions = self.reduce(chunks, [rank + 1], combiner), [rank]
        return self.reduce(inputs, dimensions, combiner)

    def _chunks(
        self, source: Tensor, dimensions: Sequence[int], parts: Expr, identity: Constant
    ) -> Tensor:
        shape = chunked_shape(source.shape, dimensions, parts)
        attributes = {
            "dimensions": ir.DenseI64ArrayAttr.get(list(dimensions)),
            "parts": map_attribute([parts]),
            "identity": number_attribute(identity.value, identity.dtype),
        }
        return _made("fuse.chunks", shape, source.dtype, [source.raw], attributes)

    def view(
        self,
        source: Tensor,
        shape: Shape,
        indices: Sequence[Expr],
        guards: Sequence[Expr] = (),
        data: Sequence[Tensor] = (),
    ) -> Tensor:
        attributes = _addressing(shape, indices, guards, data) | {"shape": map_attribute(shape)}
        operands = [tensor.raw for tensor in (source, *data)]
        return _made("fuse.view", shape, source.dtype, operands, attributes)

    def load(
        self,
        buffer: ir.Value,
        shape: Shape,
        offset: Expr,
        guards: Sequence[Expr],
        data: Sequence[Tensor],
    ) -> Tensor:
        operands = [buffer, *(tensor.raw for tensor in data)]
        dtype = str(buffer.type.element_type)
        return _made(
            "fuse.load", shape, dtype, operands, _addressing(shape, [offset], guards, data)
        )

    def store(
        self, value: Tensor, buffer: ir.Value, offset: Expr, guards: Sequence[Expr]
    ) -> ir.Operation:
        attributes = _addressing(value.shape, [offset], guards, ())
        return ir.Operation.create("fuse.store", [], [value.raw, buffer], attributes)

    def scatter(
        self,
        operands: Sequence[Tensor],
        destination: Tensor,
        indices: Sequence[Expr],
        guards: Sequence[Expr],
        combiner: Combiner,
    ) -> Tensor:
        """`operands` are the values, and then the data of `indices`."""
        place = _addressing(operands[0].shape, indices, guards, operands[1:])
        inputs = [*operands, destination]
        op = self.combining("fuse.scatter", inputs, combiner, place, [destination])
        return replace(destination, raw=op.result)

    def update(
        self,
        operands: Sequence[Tensor],
        buffer: ir.Value,
        indices: Sequence[Expr],
        guards: Sequence[Expr],
        combiner: Combiner,
    ) -> ir.Operation:
        place = _addressing(operands[0].shape, indices, guards, operands[1:])
        return self.combining("fuse.update", operands, combiner, place, (), buffer)

    def index(self, shape: Shape, value: Expr) -> Tensor:
        return _made("fuse.index", shape, "i64", [], _positions(shape, value))

    def random(self, seed: Tensor, shape: Shape, offset: Expr) -> Tensor:
        return _made("fuse.random", shape, "f32", [seed.raw], _positions(shape, offset))


def chunked_shape(shape: Shape, dimensions: Sequence[int], parts: Expr) -> Shape:
    """The shape that `fuse.chunks` gives."""
    others = (extent for d, extent in enumerate(shape) if d not in dimensions)
    return *others, parts, (product(shape[d] for d in dimensions) + parts - 1) // parts


def _positions(shape: Shape, value: Expr) -> dict[str, ir.Attribute]:
    """In the shape of a tile, a dimension stands for the tile's extent along that axis."""
    rank = len(shape) if any(extent.of_kind(Kind.AXIS) for extent in shape) else 0
    return {"map": map_attribute([value], len(shape)), "shape": map_attribute(shape, rank)}


def _addressing(
    shape: Shape, indices: Sequence[Expr], guards: Sequence[Expr], data: Sequence[Tensor]
) -> dict[str, ir.Attribute]:
    maps = {"map": indices, "guards": guards}
    return {name: map_attribute(exprs, len(shape), len(data)) for name, exprs in maps.items()}


def _made(
    name: str,
    shape: Shape,
    dtype: str,
    operands: list[ir.Value],
    attributes: dict[str, ir.Attribute],
) -> Tensor:
    op = ir.Operation.create(name, [tensor_type(shape, dtype)], operands, attributes)
    return Tensor(op.result, shape, dtype)


def _like(models: Sequence[Tensor], op: ir.Operation) -> list[Tensor]:
    return [Tensor(raw, m.shape, m.dtype) for raw, m in zip(op.results, models, strict=True)]
