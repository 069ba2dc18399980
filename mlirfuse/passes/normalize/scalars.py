"""Reads foreign scalar ops as nodes. `index` becomes i64, and arithmetic on sizes stays exact."""

import functools
import operator
from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirfuse.dtypes import BITS
from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.builders.values import INTEGER_PREDICATES
from mlirfuse.ir.views.bodies import element_type, read_number, read_scalar
from mlirfuse.ir.views.nodes import CHECKED_INDEX, Argument, Constant, Index, Node, in_order
from mlirfuse.passes.normalize.points import Points, Source
from mlirfuse.sizes import ZERO, Expr, Kind, expr

_LARGEST_UNROLLED_POWER = 3  # as in eager
_SUMS = {"arith.addi": operator.add, "arith.subi": operator.sub}
_DIVISIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **dict.fromkeys(("arith.divui", "arith.divsi", "arith.floordivsi"), operator.floordiv),
    **dict.fromkeys(("arith.remui", "arith.remsi"), operator.mod),
    **dict.fromkeys(("arith.ceildivui", "arith.ceildivsi"), lambda a, b: (a + b - 1) // b),
}


class Scalars:
    """`values` and `tensors` say what each value of the foreign function has become."""

    def __init__(self, points: Points) -> None:
        self.points = points
        self.values: dict[ir.Value, Node] = {}
        self.tensors: dict[ir.Value, Source] = {}

    def size(self, value: ir.Value, user: ir.OpView) -> Expr:
        node = self.values[value]
        if not isinstance(node, Index):
            message = "needs sizes and indices that are sums, products and quotients of sizes"
            raise LocatedError(f"'{user.operation.name}' {message}", user.location)
        return node.offset

    def read_block(
        self, op: ir.OpView, arguments: Sequence[Node], place: Sequence[Expr]
    ) -> list[Node]:
        """What the block of `op` yields at the point `place` of its loops."""
        block = op.regions[0].blocks[0]
        self.values.update(zip(block.arguments, arguments, strict=False))
        *body, terminator = block.operations
        for inner in body:
            if inner.operation.name == "linalg.index":
                self.values[inner.result] = self.points.index(place[inner.attributes["dim"].value])
            else:
                self.read(inner)
        return [self.values[operand] for operand in terminator.operands]

    def read(self, op: ir.OpView) -> None:
        name = op.operation.name
        known = name.startswith(("arith.", "math.", CHECKED_INDEX)) or name in _NOT_ARITHMETIC
        if not known or len(op.results) != 1 or isinstance(op.result.type, ir.ShapedType):
            raise LocatedError(f"'{name}' is not supported", op.location)
        self.values[op.result] = _NOT_ARITHMETIC.get(name, Scalars._arithmetic)(self, op)

    def _constant(self, op: ir.OpView) -> Node:
        if isinstance(op.result.type, ir.IndexType):
            return self.points.index(expr(op.attributes["value"].value))
        element_type(op.result)
        return read_number(op.attributes["value"], self.points.table)

    def _dim(self, op: ir.OpView) -> Node:
        shape, dimension = (
            self.tensors[op.operands[0]].shape,
            self.size(op.operands[1], op).constant,
        )
        if dimension is None or not 0 <= dimension < len(shape):
            raise LocatedError("'tensor.dim' needs a constant dimension of its tensor", op.location)
        return self.points.index(shape[dimension])

    def _apply(self, op: ir.OpView) -> Node:
        operands = [self.size(operand, op) for operand in op.operands]
        rank = op.attributes["map"].value.n_dims
        (result,) = read_map(op.attributes["map"], operands[:rank], operands[rank:], foreign=True)
        return self.points.index(result)

    def _extract(self, op: ir.OpView) -> Node:
        indices = [self.values[index] for index in list(op.operands)[1:]]
        if any(isinstance(node, Argument) for node in in_order(indices)):
            raise LocatedError("an index cannot depend on a reduction's running value", op.location)
        return self.points.gather(self.tensors[op.operands[0]], indices)

    def _cast(self, op: ir.OpView) -> Node:
        value, dtype = self.values[op.operands[0]], _dtype(op.result)
        widening = "arith.extui" if op.operation.name.endswith("ui") else "arith.extsi"
        name = widening if BITS[dtype] > BITS[value.dtype] else "arith.trunci"
        return self.points.converted(value, dtype, name)

    def _whole_power(self, op: ir.OpView) -> Node:
        base, exponent = (self.values[operand] for operand in op.operands)
        table = self.points.table
        if not isinstance(exponent, Constant) or abs(exponent.value) > _LARGEST_UNROLLED_POWER:
            return table.op("math.powf", base, table.op("arith.sitofp", exponent, dtype=base.dtype))
        one = table.constant(1, base.dtype)
        factors = [base] * abs(int(exponent.value)) or [one]
        power = functools.reduce(functools.partial(table.op, "arith.mulf"), factors)
        return table.op("arith.divf", one, power) if exponent.value < 0 else power

    def _arithmetic(self, op: ir.OpView) -> Node:
        name = op.operation.name
        operands = tuple(self.values[operand] for operand in op.operands)
        match operands:
            case (Index(offset=a), Index(offset=b)) if (exact := _exactly(name, a, b)) is not None:
                return self.points.index(exact)
            # torch-mlir asks of each size whether it is -1, which stands for another.
            case (Index(offset=size), Constant(value=0)) if _is_less(op) and ZERO.at_most(size):
                return self.points.table.constant(0, "i1")
            case (Constant(value=holds), if_true, if_false) if name == "arith.select":
                return if_true if holds else if_false
        return self.points.table.add(read_scalar(op, _dtype(op.result), operands))


_NOT_ARITHMETIC = {
    "arith.constant": Scalars._constant,
    "arith.index_cast": Scalars._cast,
    "arith.index_castui": Scalars._cast,
    "math.fpowi": Scalars._whole_power,
    "affine.apply": Scalars._apply,
    "tensor.dim": Scalars._dim,
    "tensor.extract": Scalars._extract,
}


def _is_less(op: ir.OpView) -> bool:
    is_comparison = op.operation.name == "arith.cmpi"
    return is_comparison and op.attributes["predicate"].value == INTEGER_PREDICATES["lt"]


def _dtype(value: ir.Value) -> str:
    return "i64" if isinstance(value.type, ir.IndexType) else element_type(value)


def _exactly(name: str, a: Expr, b: Expr) -> Expr | None:
    """None unless the result is affine in the axes."""
    if name in _SUMS:
        result: Expr = _SUMS[name](a, b)
        return result
    if name == "arith.muli" and not (a.of_kind(Kind.AXIS) and b.of_kind(Kind.AXIS)):
        return a * b
    signless = ZERO.at_most(a) and ZERO.at_most(b) and b != 0
    return (
        _DIVISIONS[name](a, b)
        if name in _DIVISIONS and signless and not b.of_kind(Kind.AXIS)
        else None
    )
