"""Scalar bodies: the blocks of linalg ops and combiners, to nodes and back."""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirfuse.dtypes import BITS, is_float
from mlirfuse.errors import LocatedError
from mlirfuse.ir.builders.values import constant, mlir_type, number_attribute
from mlirfuse.ir.views.nodes import (
    CHECKED_INDEX,
    Combiner,
    Constant,
    Node,
    NodeTable,
    Scalar,
    in_order,
)

_APPROXIMATE, _CONTRACT = "#arith.fastmath<afn>", "#arith.fastmath<contract>"


def element_type(value: ir.Value) -> str:
    kind = value.type
    dtype = str(kind.element_type if isinstance(kind, ir.ShapedType) else kind)
    if dtype not in BITS:
        raise LocatedError(f"elements of type {dtype} are not supported", value.location)
    return dtype


def read_number(attribute: ir.Attribute, table: NodeTable) -> Constant:
    if isinstance(attribute, ir.DenseElementsAttr):
        attribute = attribute.get_splat_value()
    dtype = "i1" if isinstance(attribute, ir.BoolAttr) else str(attribute.type)
    return table.constant(attribute.value, dtype)


def read_scalar(op: ir.OpView, dtype: str, operands: tuple[Node, ...]) -> Scalar:
    attributes = op.attributes
    predicate = attributes["predicate"].value if "predicate" in attributes else None
    flags = str(attributes["fastmath"]) if "fastmath" in attributes else ""
    name = op.operation.name
    return Scalar(dtype, operands, name, predicate, "afn" in flags, flags == _CONTRACT)


class BodyReader:
    """Reads scalar ops. `scalars` holds the values that a body may capture from outside."""

    def __init__(self, table: NodeTable) -> None:
        self.table = table
        self.scalars: dict[ir.Value, Node] = {}

    def read_op(self, op: ir.OpView) -> None:
        name, attributes = op.operation.name, op.attributes
        known = name.startswith(("arith.", "math.")) or name == CHECKED_INDEX
        if not known or len(op.results) != 1:
            raise LocatedError(f"'{name}' is not supported in a scalar body", op.location)
        dtype = element_type(op.result)
        if name == "arith.constant":
            self.scalars[op.result] = read_number(attributes["value"], self.table)
            return
        self.scalars[op.result] = self.table.add(read_scalar(op, dtype, self._operands(op)))

    def _operands(self, op: ir.OpView) -> tuple[Node, ...]:
        try:
            return tuple(self.scalars[operand] for operand in op.operands)
        except KeyError:
            message = f"'{op.operation.name}' reads a value that a scalar body cannot use"
            raise LocatedError(f"{message}; run fuse-normalize first", op.location) from None

    def read_block(self, op: ir.OpView, arguments: Sequence[Node]) -> tuple[Node, ...]:
        """What the block of `op` yields, with `arguments` for its first arguments."""
        block = op.regions[0].blocks[0]
        self.scalars.update(zip(block.arguments, arguments, strict=False))
        *body, terminator = block.operations
        for inner in body:
            self.read_op(inner)
        return self._operands(terminator)

    def read_combiner(self, op: ir.OpView, identity: Sequence[Constant] = ()) -> Combiner:
        identity = identity or [read_number(a, self.table) for a in op.attributes["identity"]]
        arguments = [self.table.argument(i, c.dtype) for i, c in enumerate([*identity, *identity])]
        return Combiner(tuple(identity), self.read_block(op, arguments))


def write_scalar(node: Scalar, operands: Sequence[ir.Value]) -> ir.Value:
    attributes = {}
    if node.predicate is not None:
        attributes["predicate"] = number_attribute(node.predicate, "i64")
    if (node.approximate or node.contracts) and is_float(node.dtype):
        attributes["fastmath"] = ir.Attribute.parse(_CONTRACT if node.contracts else _APPROXIMATE)
    return ir.Operation.create(node.name, [mlir_type(node.dtype)], operands, attributes).result


def write_block(
    op: ir.Operation,
    arguments: Sequence[Node],
    results: Sequence[Node],
    captured: Callable[[Node], ir.Value] | None = None,
    unused: Sequence[str] = (),
) -> None:
    """Give `op` a body that computes `results`. `unused` are the types of further arguments."""
    dtypes = [*(argument.dtype for argument in arguments), *unused]
    block = op.regions[0].blocks.append(*map(mlir_type, dtypes))
    values = dict(zip(arguments, block.arguments, strict=False))
    with ir.InsertionPoint(block):
        for node in in_order(results, values):
            if isinstance(node, Scalar):
                values[node] = write_scalar(node, [values[operand] for operand in node.operands])
            elif isinstance(node, Constant):
                values[node] = constant(node.value, node.dtype).raw
            else:
                assert captured is not None
                values[node] = captured(node)
        terminator = "linalg.yield" if op.name.startswith("linalg.") else "fuse.yield"
        ir.Operation.create(terminator, [], [values[result] for result in results])


def write_combiner(op: ir.Operation, combiner: Combiner) -> None:
    table = NodeTable()
    arguments = [table.argument(i, c.dtype) for i, c in enumerate(combiner.identity * 2)]
    write_block(op, arguments, table.inline(combiner.results, arguments))


def identity_attribute(combiner: Combiner) -> ir.Attribute:
    return ir.ArrayAttr.get([number_attribute(c.value, c.dtype) for c in combiner.identity])
