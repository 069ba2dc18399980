"""Builds tensors from the value that they have at each point."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder
from mlirfuse.ir.views.nodes import Constant, Index, Node, NodeTable, Parameter, in_order
from mlirfuse.sizes import Expr, Kind, indices_of, indirect


@dataclass(frozen=True, eq=False)
class Element(Node):
    """`tensor` at `indices`, whose data atoms stand for `data`. Guards are as in `fuse.view`."""

    tensor: Tensor
    indices: Shape
    guards: Shape
    data: tuple[Node, ...]


@dataclass(frozen=True)
class Uniform:
    """A tensor with one value everywhere, which need not be built."""

    shape: Shape
    value: Node

    @property
    def dtype(self) -> str:
        return self.value.dtype


Source = Tensor | Uniform


class Points:
    """A value at a point is a node over elements, indices, constants and parameters."""

    def __init__(self, builder: TensorBuilder) -> None:
        self.builder, self.table = builder, NodeTable()
        self.parameters: dict[Node, ir.Value] = {}

    def index(self, value: Expr) -> Node:
        return self.table.add(Index("i64", (), value, ()))

    def read(self, source: Source, indices: Sequence[Expr], guards: Sequence[Expr] = ()) -> Node:
        if isinstance(source, Uniform):
            return source.value
        return self.table.add(Element(source.dtype, (), source, tuple(indices), tuple(guards), ()))

    def whole(self, source: Source) -> Node:
        return self.read(source, indices_of(source.shape))

    def gather(self, source: Source, indices: Sequence[Node]) -> Node:
        if isinstance(source, Uniform):
            return source.value
        data = tuple(dict.fromkeys(node for node in indices if not isinstance(node, Index)))
        place = (
            n.offset if isinstance(n, Index) else indirect(data.index(n)).expr for n in indices
        )
        return self.table.add(Element(source.dtype, (), source, tuple(place), (), data))

    def where(self, guards: Sequence[Expr], inside: Node, outside: Node) -> Node:
        """`inside` where no guard is negative."""
        for guard in guards:
            holds = self.table.compare("ge", self.index(guard), self.table.constant(0, "i64"))
            inside = self.table.op("arith.select", holds, inside, outside)
        return inside

    def converted(self, value: Node, dtype: str, name: str) -> Node:
        return value if value.dtype == dtype else self.table.op(name, value, dtype=dtype)

    def define(self, shape: Shape, value: Node) -> Source:
        varies = any(
            isinstance(leaf, Element) or any(e.of_kind(Kind.AXIS) for e in leaf.exprs)
            for leaf in in_order([value])
        )
        return self.tensor(shape, value) if varies else Uniform(shape, value)

    def tensor(self, shape: Shape, value: Node) -> Tensor:
        if isinstance(value, Constant):
            return self.builder.fill(value, shape)
        if isinstance(value, Index):
            return self.builder.index(shape, value.offset)
        if isinstance(value, Element):
            as_it_is = value.tensor.shape == shape and list(value.indices) == indices_of(shape)
            if as_it_is and not value.guards:
                return value.tensor
            data = [self.tensor(shape, node) for node in value.data]
            return self.builder.view(value.tensor, shape, value.indices, value.guards, data)
        leaves = [node for node in in_order([value]) if isinstance(node, (Element, Index))]
        inputs = [self.tensor(shape, leaf) for leaf in leaves]
        return self.builder.generic(shape, inputs, leaves, [value], self.parameters.__getitem__)[0]

    def parameter(self, value: ir.Value) -> Node:
        node = self.table.add(Parameter(str(value.type), (), len(self.parameters)))
        self.parameters[node] = value
        return node
