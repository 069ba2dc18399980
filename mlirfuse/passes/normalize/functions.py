"""Replaces a foreign function by its normal form, with a symbol for each free size."""

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from mlirfuse.dtypes import is_float
from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import SYMBOL, Symbol, map_attribute, read_map
from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder, tensor_type
from mlirfuse.ir.builders.values import mlir_type
from mlirfuse.ir.functions import DESTINATION, FOREIGN, SHAPE, STRIDES, Attributes, Function
from mlirfuse.ir.views.bodies import element_type
from mlirfuse.passes.normalize.equalities import Equalities
from mlirfuse.passes.normalize.ops import OpRewriter
from mlirfuse.passes.normalize.points import Points
from mlirfuse.sizes import dense_strides, expr, symbol

# These are not in the pipeline's file, since they would also undo the normal form's own named ops.
_TO_GENERICS = "func.func(convert-elementwise-to-linalg, linalg-generalize-named-ops)"


def rewrite_function(function: Function) -> None:
    """If rewriting the ops shows that some sizes are equal, it is done again with that."""
    if len(function.op.regions[0].blocks) > 1:
        raise LocatedError("a function must have one block", function.op.location)
    _check_ops_are_on_tensors(function)
    _check_symbols(function)
    _check_layouts(function)
    if FOREIGN not in function.op.attributes:
        PassManager.parse(_TO_GENERICS).run(function.op)
    sizes = [value for value, _ in function.arguments if isinstance(value.type, ir.IndexType)]
    declared = function.symbols + [Symbol()] * len(sizes)
    equalities = Equalities(len(declared))
    shapes = {
        value: _shape(value, attributes, equalities)
        for value, attributes in function.arguments
        if isinstance(value.type, ir.RankedTensorType)
    }

    def symbols(count: int) -> list[Symbol]:
        return declared + [Symbol()] * (count - len(declared))

    draft = _written(function, symbols(equalities.count), shapes, equalities)
    if (count := len(equalities.free)) < equalities.count:
        draft.op.erase()
        shapes = {value: equalities.resolved(shape) for value, shape in shapes.items()}
        _written(function, symbols(count), shapes, Equalities(count))
    function.op.erase()


def _check_ops_are_on_tensors(function: Function) -> None:
    for op in function.block.operations:
        if any(isinstance(operand.type, ir.MemRefType) for operand in op.operands):
            raise LocatedError("expected ops on tensors, not on memrefs", op.location)


def _check_symbols(function: Function) -> None:
    leading = True
    for value, attributes in zip(
        function.block.arguments, function.argument_attributes, strict=True
    ):
        given = attributes.get(SYMBOL)
        leading &= given is not None and isinstance(value.type, ir.IndexType)
        if given is None:
            continue
        if not leading:
            raise LocatedError(f"{SYMBOL} is for the leading index arguments", value.location)
        if not isinstance(given, ir.DictAttr) or not all(
            entry.name in vars(Symbol())
            and isinstance(entry.attr, ir.IntegerAttr)
            and entry.attr.value >= 0
            for entry in given
        ):
            raise LocatedError(f"{SYMBOL} takes the sizes hint, min and max", value.location)


def _check_layouts(function: Function) -> None:
    symbols = sum(isinstance(value.type, ir.IndexType) for value in function.block.arguments)
    for value, attributes in (*function.arguments, *function.results):
        rank = value.type.rank if isinstance(value.type, ir.RankedTensorType) else 0
        for name in attributes.keys() & {SHAPE, STRIDES}:
            given = attributes[name]
            if (
                not isinstance(given, ir.AffineMapAttr)
                or (given.value.n_dims, len(given.value.results)) != (0, rank)
                or given.value.n_symbols > symbols
            ):
                message = f"{name} must be a map from the symbols to a number for each dimension"
                raise LocatedError(message, value.location)


def _shape(value: ir.Value, attributes: Attributes, equalities: Equalities) -> Shape:
    if SHAPE in attributes:
        return tuple(read_map(attributes[SHAPE]))
    return tuple(equalities.new_symbol() if n < 0 else expr(n) for n in value.type.shape)


def _written(
    old: Function, symbols: Sequence[Symbol], shapes: dict[ir.Value, Shape], equalities: Equalities
) -> Function:
    """The new function, ahead of the old one."""
    indices = [value for value in old.block.arguments if isinstance(value.type, ir.IndexType)]
    arguments = [(value, attributes) for value, attributes in old.arguments if value not in indices]
    signature: list[tuple[ir.Type, Attributes]] = []
    for value, attributes in arguments:
        if value in shapes:
            kind = tensor_type(shapes[value], element_type(value))
            signature.append((kind, {**attributes, SHAPE: map_attribute(shapes[value])}))
        elif isinstance(value.type, ir.ShapedType):
            raise LocatedError(
                f"expected a ranked tensor or a scalar, not {value.type}", value.location
            )
        else:  # kernels take their scalars in 64 bits
            signature.append((mlir_type("f64" if is_float(element_type(value)) else "i64"), {}))
    with ir.InsertionPoint(old.op), old.op.location:
        new = Function.create(old.name, symbols, signature)
        try:
            with ir.InsertionPoint(new.block):
                rewriter = OpRewriter(Points(TensorBuilder(new)), equalities)
                for number, value in enumerate(indices):
                    rewriter.scalars.values[value] = rewriter.points.index(symbol(number).expr)
                for (value, _), (raw, _) in zip(arguments, new.arguments, strict=True):
                    _bind(rewriter, value, raw, shapes.get(value))
                for op in list(old.block.operations)[:-1]:
                    rewriter.rewrite(op)
                results = [_result(rewriter, *result) for result in old.results]
        except LocatedError:
            new.op.erase()
            raise
        new.finish(results)
    return new


def _bind(rewriter: OpRewriter, value: ir.Value, raw: ir.Value, shape: Shape | None) -> None:
    dtype, points = element_type(value), rewriter.points
    if shape is None:
        narrowing = "arith.truncf" if is_float(dtype) else "arith.trunci"
        rewriter.scalars.values[value] = points.converted(points.parameter(raw), dtype, narrowing)
    else:
        rewriter.tensors[value] = Tensor(raw, shape, dtype)


def _result(
    rewriter: OpRewriter, value: ir.Value, attributes: Attributes
) -> tuple[ir.Value, Attributes]:
    """A scalar result becomes a tensor of rank 0."""
    points, source = rewriter.points, rewriter.tensors.get(value)
    if source is None:
        tensor = points.tensor((), rewriter.scalars.values[value])
    else:
        tensor = points.tensor(source.shape, points.whole(source))
    if DESTINATION not in attributes:
        attributes = {STRIDES: map_attribute(dense_strides(tensor.shape)), **attributes}
    return tensor.raw, attributes
