"""Splits reductions into a partial level and a combine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import OptionError
from mlirfuse.ir.bodies import BodyReader, element_type, read_number
from mlirfuse.ir.functions import Function, functions_in
from mlirfuse.ir.host import HOST
from mlirfuse.ir.kernel import AXES
from mlirfuse.ir.kernel_reader import read_kernel
from mlirfuse.ir.nodes import Combiner, NodeTable
from mlirfuse.ir.planned import read_variant, target_of
from mlirfuse.ir.program import Program
from mlirfuse.ir.tensors import Shape, Tensor, TensorBuilder
from mlirfuse.passes.base import Pass
from mlirfuse.passes.kernel_facts import facts_of
from mlirfuse.schedule.choices import choose_variant, parts_of
from mlirfuse.schedule.facts import plain_reduction
from mlirfuse.sizes import expr
from mlirfuse.targets import Target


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
        for function in functions_in(module):
            if AXES in function.op.attributes:
                wanted = list(self._in_kernel(function, target))
            else:
                wanted = (
                    []
                    if HOST in function.op.attributes
                    else list(self._on_tensors(function, target))
                )
            for op, shape, levels in wanted:
                if levels[0] > 1:
                    _split(function, op, shape, levels)

    def _in_kernel(
        self, function: Function, target: Target
    ) -> Iterator[tuple[ir.OpView, Shape, list[int]]]:
        variant = read_variant(function)
        if variant is None or not (variant.plan.split or variant.plan.cluster > 1):
            return
        kernel = read_kernel(function)
        if kernel.piecewise:
            return  # a merge already allows any pieces
        sizes = facts_of(kernel).at([symbol.expected for symbol in kernel.symbols])
        for op in _whole_reductions(function):
            yield op, tuple(atom.bound for atom in kernel.axes), [parts_of(variant, sizes, target)]

    def _on_tensors(
        self, function: Function, target: Target
    ) -> Iterator[tuple[ir.OpView, Shape, list[int]]]:
        program = Program(function)
        for op in _whole_reductions(function):
            shape = program.tensors[op.operands[0]].shape
            extents = [extent.evaluate(program.hints) for extent in shape]
            sizes = plain_reduction(extents, list(op.attributes["dimensions"]))
            levels = [self.parts or parts_of(choose_variant(sizes, target), sizes, target)]
            while levels[-1] > self.fan_in:
                levels.append(-(-levels[-1] // self.fan_in))
            yield op, shape, levels


def _whole_reductions(function: Function) -> list[ir.OpView]:
    """Those that are not a level of an earlier split."""

    def is_level(op: ir.OpView, depth: int = 0) -> bool:
        source = op.operands[0].owner
        if isinstance(source, ir.Block):
            return False
        name = source.operation.name
        return name == "fuse.chunks" or (
            name == "linalg.reduce" and not depth and is_level(source, 1)
        )

    ops = function.block.operations
    return [op for op in ops if op.operation.name == "linalg.reduce" and not is_level(op)]


def _combiner(op: ir.OpView) -> Combiner:
    table = NodeTable()
    starts = list(op.operands)[len(op.results) :]
    constants = (
        start.owner
        if start.owner.operation.name == "arith.constant"
        else start.owner.operands[0].owner
        for start in starts
    )
    identity = [read_number(constant.attributes["value"], table) for constant in constants]
    reader = BodyReader(table)
    for outer in op.parent.regions[0].blocks[0].operations:  # a combiner may capture constants
        if outer.operation.name == "arith.constant" and isinstance(
            outer.result.type, (ir.FloatType, ir.IntegerType)
        ):
            reader.read_op(outer)
    return reader.read_combiner(op, identity)


def _split(function: Function, op: ir.OpView, shape: Shape, levels: Sequence[int]) -> None:
    combiner, dimensions = _combiner(op), list(op.attributes["dimensions"])
    inputs = list(op.operands)[: len(op.results)]
    values = [Tensor(value, shape, element_type(value)) for value in inputs]
    kept = len(shape) - len(dimensions)
    with ir.InsertionPoint(op), op.location:
        builder = TensorBuilder(function)
        for parts in levels:
            pairs = zip(values, combiner.identity, strict=True)
            chunks = [
                builder.chunks(value, dimensions, expr(parts), start) for value, start in pairs
            ]
            values, dimensions = builder.reduce(chunks, [kept + 1], combiner), [kept]
        values = builder.reduce(values, dimensions, combiner)
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new.raw)
    op.erase()
