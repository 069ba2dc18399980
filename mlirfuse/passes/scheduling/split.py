"""Splits reductions into a partial level and a combine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import OptionError
from mlirfuse.ir.builders.tensors import Shape, Tensor, TensorBuilder
from mlirfuse.ir.functions import Function, functions_in
from mlirfuse.ir.planned import read_variant, target_of
from mlirfuse.ir.views.bodies import BodyReader, element_type, read_number
from mlirfuse.ir.views.host import HOST
from mlirfuse.ir.views.kernel import AXES
from mlirfuse.ir.views.kernel_reader import read_kernel
from mlirfuse.ir.views.nodes import Combiner, NodeTable
from mlirfuse.ir.views.program import Program, TensorReduction
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.normalize.normalize import normalize_foreign
from mlirfuse.passes.scheduling.kernel_facts import facts_of
from mlirfuse.schedule.choices import choose_variant, splits_of
from mlirfuse.schedule.facts import plain_reduction
from mlirfuse.schedule.plan import ceil_div
from mlirfuse.sizes import expr
from mlirfuse.targets import Target


@dataclass(frozen=True)
class _Splittable:
    """A `linalg.reduce` of tensors of `shape`, and the number of parts that each level leaves."""

    op: ir.OpView
    shape: Shape
    combiner: Combiner
    levels: Sequence[int]


@dataclass(frozen=True)
class Split(Pass):
    """Rewrite each long `linalg.reduce` as a reduction of chunks and a combine (rfactor).

    Extents may be dynamic and need not divide. The number of parts is `parts`, or else what the
    planner gives for the number of outputs, the reduced extent and the `target`. A combine of more
    than `fan-in` parts is split again. In a planned kernel the plan decides, and the number is that
    for the hinted sizes: each launch evaluates its own, since any number gives the same result.
    """

    name = "fuse-split"
    target: str = ""
    parts: int = 0
    fan_in: int = 4096

    def run(self, module: ir.Module) -> None:
        if self.parts < 0 or self.fan_in < 2:
            raise OptionError("fuse-split needs parts of at least 0 and a fan-in of at least 2")
        target = target_of(module, self.target)
        normalize_foreign(module)
        for function in functions_in(module):
            if HOST in function.op.attributes:
                continue
            find = _in_kernel if AXES in function.op.attributes else self._on_tensors
            for reduction in list(find(function, target)):
                if reduction.levels[0] > 1:
                    _split(function, reduction)

    def _on_tensors(self, function: Function, target: Target) -> Iterator[_Splittable]:
        program = Program(function)
        for op in _whole_reductions(function):
            (reduction,) = program.tensors[op.results[0]].operands
            assert isinstance(reduction, TensorReduction)
            extents = [extent.evaluate(program.hints) for extent in reduction.shape]
            if 0 in extents or not reduction.dimensions:
                continue
            sizes = plain_reduction(extents, reduction.dimensions)
            levels = [self.parts or splits_of(choose_variant(sizes, target), sizes, target)]
            while levels[-1] > self.fan_in:
                levels.append(ceil_div(levels[-1], self.fan_in))
            yield _Splittable(op, reduction.shape, reduction.combiner, levels)


def _in_kernel(function: Function, target: Target) -> Iterator[_Splittable]:
    variant = read_variant(function)
    if variant is None or not (variant.plan.split or variant.plan.cluster > 1):
        return
    kernel = read_kernel(function)
    if kernel.piecewise:
        return  # a merge already allows any pieces
    sizes = facts_of(kernel).at([symbol.expected for symbol in kernel.symbols])
    shape, parts = tuple(atom.bound for atom in kernel.axes), splits_of(variant, sizes, target)
    for op in _whole_reductions(function):
        yield _Splittable(op, shape, _combiner_in_kernel(function, op), [parts])


def _producer(value: ir.Value, name: str) -> ir.OpView | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) or owner.operation.name != name else owner


def _whole_reductions(function: Function) -> Iterator[ir.OpView]:
    """Those that are not a level of an earlier split."""
    for op in function.block.operations:
        if op.operation.name == "linalg.reduce":
            level = _producer(op.operands[0], "linalg.reduce") or op
            if not any(_producer(each.operands[0], "fuse.chunks") for each in (op, level)):
                yield op


def _combiner_in_kernel(function: Function, op: ir.OpView) -> Combiner:
    """Canonicalisation may have folded the fills, and moved the body's constants out."""
    reader = BodyReader(NodeTable())
    for outer in function.block.operations:
        is_constant = outer.operation.name == "arith.constant"
        if is_constant and isinstance(outer.result.type, (ir.FloatType, ir.IntegerType)):
            reader.read_op(outer)
    identity = []
    for start in list(op.operands)[len(op.results) :]:
        fill = _producer(start, "linalg.fill")
        constant = (start if fill is None else fill.operands[0]).owner
        identity.append(read_number(constant.attributes["value"], reader.table))
    return reader.read_combiner(op, identity)


def _split(function: Function, reduction: _Splittable) -> None:
    op, shape, combiner = reduction.op, reduction.shape, reduction.combiner
    inputs, dimensions = list(op.operands)[: len(op.results)], list(op.attributes["dimensions"])
    values = [Tensor(value, shape, element_type(value)) for value in inputs]
    kept = len(shape) - len(dimensions)
    with ir.InsertionPoint(op), op.location:
        builder = TensorBuilder(function)
        for parts in reduction.levels:
            pairs = zip(values, combiner.identity, strict=True)
            chunks = [
                builder.chunks(value, dimensions, expr(parts), start) for value, start in pairs
            ]
            values, dimensions = builder.reduce(chunks, [kept + 1], combiner), [kept]
        values = builder.reduce(values, dimensions, combiner)
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new.raw)
    op.erase()
