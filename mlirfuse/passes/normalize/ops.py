"""A rule for each foreign op on tensors. Upstream has already made generics of the named ones."""

import math
from collections.abc import Iterable, Sequence

from torch_mlir import ir

# The `linalg` module has this too, but takes long to import.
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from mlirfuse.dtypes import is_narrow_float
from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.builders.tensors import Shape, Tensor
from mlirfuse.ir.builders.values import INTEGER_PREDICATES, constant
from mlirfuse.ir.views.bodies import element_type, read_number
from mlirfuse.ir.views.nodes import Constant, Index, Node, Scalar
from mlirfuse.passes.normalize.equalities import Equalities
from mlirfuse.passes.normalize.points import Points, Source, Uniform
from mlirfuse.passes.normalize.reductions import Loop, Reduction
from mlirfuse.passes.normalize.scalars import Scalars
from mlirfuse.sizes import (
    ZERO,
    Expr,
    dense_strides,
    expr,
    indices_of,
    offset_of,
    product,
    total,
    unflatten,
)


class OpRewriter:
    """Builds the normal form of each op at the insertion point."""

    def __init__(self, points: Points, equalities: Equalities) -> None:
        self.points, self.table, self.equalities = points, points.table, equalities
        self.scalars = Scalars(points)
        self.tensors = self.scalars.tensors

    def rewrite(self, op: ir.OpView) -> None:
        rule = getattr(self, "_" + op.operation.name.replace(".", "_"), self.scalars.read)
        for result in op.results:
            if isinstance(result.type, ir.UnrankedTensorType):
                raise LocatedError("a tensor must have a rank", op.location)
        with op.location:
            rule(op)

    def _define(self, result: ir.Value, shape: Sequence[Expr], value: Node) -> None:
        for extent, static in zip(shape, result.type.shape, strict=True):
            if static >= 0:
                self.equalities.require(extent, expr(static), result.location)
        self.tensors[result] = self.points.define(tuple(shape), value)

    def _mixed(
        self, op: ir.OpView, static: Iterable[int], dynamic: Iterable[ir.Value]
    ) -> list[Expr]:
        """Upstream's list of numbers in which a marker stands for the next operand."""
        marker, operands = ir.ShapedType.get_dynamic_size(), iter(dynamic)
        return [self.scalars.size(next(operands), op) if n == marker else expr(n) for n in static]

    def _cf_assert(self, op: ir.OpView) -> None:
        match self.scalars.values[op.operands[0]]:
            case Scalar(name="arith.cmpi", operands=(Index() as a, Index() as b), predicate=code):
                if code == INTEGER_PREDICATES["eq"]:
                    return self.equalities.require(a.offset, b.offset, op.location)
                if code == INTEGER_PREDICATES["ge"] and b.offset.at_most(a.offset):
                    return None
        raise LocatedError("a kernel cannot assert anything but that sizes are equal", op.location)

    # Tensors with one value.

    def _arith_constant(self, op: ir.OpView) -> None:
        if not isinstance(op.result.type, ir.RankedTensorType):
            return self.scalars.read(op)
        value = op.attributes["value"]
        if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
            message = "a constant tensor must be a splat; pass it as an argument"
            raise LocatedError(message, op.location)
        element_type(op.result)
        shape = self._mixed(op, op.result.type.shape, [])
        return self._define(op.result, shape, read_number(value, self.table))

    def _tensor_empty(self, op: ir.OpView) -> None:
        shape = self._mixed(op, op.result.type.shape, op.operands)
        self._define(op.result, shape, self.table.constant(0, element_type(op.result)))

    def _tensor_splat(self, op: ir.OpView) -> None:
        value, *sizes = op.operands
        self._define(
            op.result, self._mixed(op, op.result.type.shape, sizes), self.scalars.values[value]
        )

    # Views.

    def _tensor_cast(self, op: ir.OpView) -> None:
        source = self.tensors[op.operands[0]]
        self._define(op.result, source.shape, self.points.whole(source))

    def _tensor_collapse_shape(self, op: ir.OpView) -> None:
        source = self.tensors[op.operands[0]]
        groups = [[source.shape[d] for d in group] for group in _groups(op)]
        shape = [product(group) for group in groups]
        pairs = zip(indices_of(shape), groups, strict=True)
        indices = [index for position, group in pairs for index in unflatten(position, group)]
        self._define(
            op.result, shape, self.points.read(source, indices or indices_of(source.shape))
        )

    def _tensor_expand_shape(self, op: ir.OpView) -> None:
        source = self.tensors[op.operands[0]]
        shape = self._mixed(op, op.attributes["static_output_shape"], list(op.operands)[1:])
        place, indices = indices_of(shape), []
        for group, extent in zip(_groups(op), source.shape, strict=True):
            extents = [shape[d] for d in group]
            self.equalities.require(extent, product(extents), op.location)
            indices.append(offset_of([place[d] for d in group], dense_strides(extents)))
        self._define(op.result, shape, self.points.read(source, indices))

    def _window(
        self, op: ir.OpView, small: ir.Value
    ) -> tuple[list[Expr], list[Expr], list[Expr], list[int]]:
        """A slice's offsets, sizes and strides, and the dimensions that `small` has not dropped."""
        offsets, sizes, strides = (
            self._mixed(op, op.attributes[f"static_{name}"], _segment(op, name))
            for name in ("offsets", "sizes", "strides")
        )
        kept: list[int] = []
        wanted = small.type.shape
        for dimension, size in enumerate(op.attributes["static_sizes"]):
            if len(kept) < len(wanted) and size == wanted[len(kept)]:
                kept.append(dimension)
        return offsets, sizes, strides, kept

    def _tensor_extract_slice(self, op: ir.OpView) -> None:
        indices, sizes, strides, kept = self._window(op, op.result)
        shape = [sizes[d] for d in kept]
        for d, index in zip(kept, indices_of(shape), strict=True):
            indices[d] += index * strides[d]
        self._define(op.result, shape, self.points.read(self.tensors[op.operands[0]], indices))

    def _placed(
        self,
        source: Source,
        place: Sequence[Expr],
        extents: Sequence[Expr],
        kept: Iterable[int],
        outside: Node,
    ) -> Node:
        """`source` where `place` lies within `extents`."""
        edges = (edge for i, n in zip(place, extents, strict=True) for edge in (i, n - 1 - i))
        guards = [edge for edge in edges if not ZERO.at_most(edge)]
        inside = self.points.read(source, [place[d] for d in kept], guards)
        return self.points.where(guards, inside, outside)

    def _tensor_insert_slice(self, op: ir.OpView) -> None:
        source, target = self.tensors[op.operands[0]], self.tensors[op.operands[1]]
        offsets, sizes, strides, kept = self._window(op, op.operands[0])
        if any(stride != 1 for stride in strides):
            raise LocatedError("'tensor.insert_slice' needs strides of 1", op.location)
        for d, extent in zip(kept, source.shape, strict=True):
            self.equalities.require(extent, sizes[d], op.location)
        place = [i - offset for i, offset in zip(indices_of(target.shape), offsets, strict=True)]
        value = self._placed(source, place, sizes, kept, self.points.whole(target))
        self._define(op.result, target.shape, value)

    def _tensor_pad(self, op: ir.OpView) -> None:
        source = self.tensors[op.operands[0]]
        low, high = (
            self._mixed(op, op.attributes[f"static_{n}"], _segment(op, n)) for n in ("low", "high")
        )
        shape = [total(parts) for parts in zip(low, source.shape, high, strict=True)]
        here = indices_of(shape)
        (padding,) = self.scalars.read_block(op, [self.points.index(i) for i in here], here)
        place = [index - before for index, before in zip(here, low, strict=True)]
        self._define(
            op.result, shape, self._placed(source, place, source.shape, range(len(shape)), padding)
        )

    def _tensor_concat(self, op: ir.OpView) -> None:
        sources, along = [self.tensors[o] for o in op.operands], op.attributes["dim"].value
        shape = list(sources[0].shape)
        shape[along] = total(source.shape[along] for source in sources)
        place = indices_of(shape)
        value: Node = self.table.constant(0, sources[0].dtype)
        for source in sources:
            extents = [source.shape[d] if d == along else n for d, n in enumerate(shape)]
            for own, wanted in zip(source.shape, extents, strict=True):
                self.equalities.require(own, wanted, op.location)
            placed = self._placed(source, place, extents, range(len(shape)), value)
            value, place[along] = placed, place[along] - source.shape[along]
        self._define(op.result, shape, value)

    # The importer's own ops, around torch-mlir's. Elsewhere, a `linalg.reduce` is a generic by now.

    def _keep(self, op: ir.OpView) -> None:
        sources = [self.tensors[operand] for operand in op.operands]
        operands = [self.points.tensor(s.shape, self.points.whole(s)).raw for s in sources]
        copy = op.operation.clone()
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        stated = "shape" in op.attributes
        shape = tuple(read_map(op.attributes["shape"])) if stated else sources[-1].shape
        for old, new in zip(op.results, copy.results, strict=True):
            self.tensors[old] = Tensor(new, shape, element_type(new))
        for inner in copy.regions[0].blocks[0] if len(copy.regions) else ():
            for position, operand in enumerate(inner.operands):
                if isinstance(number := self.scalars.values.get(operand), Constant):
                    with ir.InsertionPoint(inner):  # a combiner's constant, which had moved out
                        inner.operands[position] = constant(number.value, number.dtype).raw

    _fuse_view = _fuse_index = _fuse_random = _fuse_scan = _keep
    _fuse_sort = _fuse_scatter = _linalg_reduce = _keep

    # Structured ops.

    def _linalg_softmax(self, op: ir.OpView) -> None:
        source, along = self.tensors[op.operands[0]], op.attributes["dimension"].value
        shape, table, points = source.shape, self.table, self.points
        for own, wanted in zip(self.tensors[op.operands[1]].shape, shape, strict=True):
            self.equalities.require(own, wanted, op.location)
        dtype = "f32" if is_narrow_float(source.dtype) else source.dtype
        row = [index for d, index in enumerate(indices_of(shape)) if d != along]

        def reduced(name: str, identity: float, value: Node) -> Node:
            combiner = table.combiner_of(name, identity, dtype)
            (result,) = points.builder.reduce([points.tensor(shape, value)], [along], combiner)
            return points.read(result, row)

        x = points.converted(points.whole(source), dtype, "arith.extf")
        shifted = table.op("arith.subf", x, reduced("arith.maximumf", -math.inf, x))
        weight = points.whole(points.tensor(shape, table.op("math.exp", shifted)))
        share = table.op("arith.divf", weight, reduced("arith.addf", 0, weight))
        self._define(op.results[0], shape, points.converted(share, source.dtype, "arith.truncf"))

    def _linalg_map(self, op: ir.OpView) -> None:
        identity = ir.AffineMapAttr.get(ir.AffineMap.get_identity(op.results[0].type.rank))
        self._structured(op, [identity] * len(op.operands))

    def _linalg_generic(self, op: ir.OpView) -> None:
        self._structured(op, list(get_indexing_maps(op.operation)))

    _linalg_fill = _linalg_transpose = _linalg_dot = _linalg_generic

    def _structured(self, op: ir.OpView, maps: list[ir.AffineMapAttr]) -> None:
        operands = [self.tensors.get(o) or Uniform((), self.scalars.values[o]) for o in op.operands]
        shape, count = self._loop_extents(op, operands, maps), len(operands) - len(op.results)
        written = [
            _written_loops(op, m, out)
            for m, out in zip(maps[count:], operands[count:], strict=True)
        ]
        kept = sorted(d for d in written[0] if d is not None)
        if any(sorted(d for d in loops if d is not None) != kept for loops in written):
            raise LocatedError("the results of one op must reduce the same loops", op.location)
        reduced = tuple(d for d in range(len(shape)) if d not in kept)
        kept_shape = tuple(shape[d] for d in kept)
        place, row = indices_of(shape), dict(zip(kept, indices_of(kept_shape), strict=True))
        # Where no loop is reduced, a running value is simply the element of `outs`.
        arguments = [
            self.points.read(o, read_map(m, place, foreign=True))
            for o, m in zip(operands, maps, strict=True)
        ]
        if all(shape[d] == 1 for d in reduced):
            finals: Sequence[Node] | None = self.scalars.read_block(op, arguments, place)
            kept, kept_shape = list(range(len(shape))), shape
        else:
            running = [self.table.argument(k, out.dtype) for k, out in enumerate(operands[count:])]
            updates = self.scalars.read_block(op, arguments[:count] + running, place)
            starts = (
                self.points.read(out, [ZERO if d is None else row[d] for d in loops])
                for out, loops in zip(operands[count:], written, strict=True)
            )
            loop = Loop(shape, reduced, tuple(updates), tuple(starts))
            finals = Reduction(self.points, loop).final_values()
        if finals is None:
            message = "the body is not pointwise work and an associative, commutative combiner"
            raise LocatedError(f"{message}, so the reduction cannot be reordered", op.location)
        for result, final, loops in zip(op.results, finals, written, strict=True):
            own = [expr(1) if d is None else shape[d] for d in loops]
            at = dict(zip(loops, indices_of(own), strict=True))
            computed = self.points.define(kept_shape, final)
            self._define(result, own, self.points.read(computed, [at.get(d, ZERO) for d in kept]))

    def _loop_extents(
        self, op: ir.OpView, operands: Sequence[Source], maps: list[ir.AffineMapAttr]
    ) -> Shape:
        extents: dict[int, Expr] = {}
        for operand, indexing in zip(operands, maps, strict=True):
            for extent, index in zip(operand.shape, indexing.value.results, strict=True):
                if isinstance(index, ir.AffineDimExpr):
                    self.equalities.require(
                        extents.setdefault(index.position, extent), extent, op.location
                    )
        return tuple(extents[loop] for loop in range(len(extents)))


def _segment(op: ir.OpView, name: str) -> list[ir.Value]:
    """The operands of this name. They are the last groups of a slice or a pad."""
    names = ("low", "high") if name in ("low", "high") else ("offsets", "sizes", "strides")
    counts, group = list(op.attributes["operandSegmentSizes"]), names.index(name) - len(names)
    start = sum(counts[:group])
    return list(op.operands)[start : start + counts[group]]


def _groups(op: ir.OpView) -> list[list[int]]:
    return [[d.value for d in group] for group in op.attributes["reassociation"]]


def _written_loops(op: ir.OpView, indexing: ir.AffineMapAttr, out: Source) -> list[int | None]:
    """The loop along each dimension of a result, or None where its one element has no loop."""
    indices = list(indexing.value.results)
    loops = [i.position if isinstance(i, ir.AffineDimExpr) else None for i in indices]
    for index, loop, extent in zip(indices, loops, out.shape, strict=True):
        lone = isinstance(index, ir.AffineConstantExpr) and extent == 1
        if not lone and (loop is None or loops.count(loop) > 1):
            message = f"the map {indexing.value} leaves elements of a result out, or scatters"
            raise LocatedError(message, op.location)
    return loops
