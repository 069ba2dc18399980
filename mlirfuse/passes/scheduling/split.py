"""Splits reductions into a partial level and a combine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.errors import OptionError
from mlirfuse.ir.builders.tensors import Tensor, TensorBuilder
from mlirfuse.ir.functions import Function, functions_in
from mlirfuse.ir.target import target_of
from mlirfuse.ir.views.bodies import element_type
from mlirfuse.ir.views.host import HOST
from mlirfuse.ir.views.kernel import AXES
from mlirfuse.ir.views.kernel_reader import read_kernel
from mlirfuse.ir.views.kernel_writer import rewrite_kernel
from mlirfuse.ir.views.nodes import Node, NodeTable, Reduction
from mlirfuse.ir.views.program import Program, TensorReduction
from mlirfuse.launch import SPLITS
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.normalize.normalize import normalize_foreign
from mlirfuse.passes.scheduling.planned import read_variant
from mlirfuse.schedule.choices import choose_variant, planned_numbers
from mlirfuse.schedule.facts import plain_reduction
from mlirfuse.sizes import expr
from mlirfuse.targets import Target
from mlirfuse.units import ceil_div


@dataclass(frozen=True)
class Split(Pass):
    """Rewrite each long `linalg.reduce` as a reduction of chunks and a combine (rfactor).

    Extents may be dynamic and need not divide. The number of splits is `parts`, or else what the
    planner gives for the number of outputs, the reduced extent and the `target`. A combine of more
    than `fan-in` splits is split again. In a planned kernel the plan decides, and merges and scans
    are split too. Their number is that of a cluster's blocks, or the `fuse.parameter` "splits",
    which the planner gives for the sizes of each launch.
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
            if AXES in function.op.attributes:
                _split_kernel(function)
            elif HOST not in function.op.attributes:
                self._split_tensors(function, target)

    def _split_tensors(self, function: Function, target: Target) -> None:
        program = Program(function)
        for op in list(_whole_reductions(function)):
            (reduction,) = program.tensors[op.results[0]].operands
            assert isinstance(reduction, TensorReduction)
            extents = [extent.evaluate(program.hints) for extent in reduction.shape]
            if 0 in extents or not reduction.dimensions:
                continue
            sizes = plain_reduction(extents, reduction.dimensions)
            planned = planned_numbers(choose_variant(sizes, target), sizes, target)
            levels = [self.parts or planned[SPLITS]]
            while levels[-1] > self.fan_in:
                levels.append(ceil_div(levels[-1], self.fan_in))
            if levels[0] > 1:
                _replace_by_levels(function, op, reduction, levels)


def _split_kernel(function: Function) -> None:
    variant = read_variant(function)
    if variant is None or not (variant.plan.split or variant.plan.cluster > 1):
        return
    names = {op.operation.name for op in function.block.operations}
    if names.isdisjoint(["linalg.reduce", "fuse.scan"]):
        return  # it is pointwise, or tiled already
    count = function.parameter(SPLITS) if variant.plan.split else expr(variant.plan.cluster)
    kernel = read_kernel(function)

    def split(node: Node) -> Node:
        """What a merge covers is computed piecewise anyway."""
        is_whole = (
            isinstance(node, Reduction) and not node.nested_axes and node not in kernel.piecewise
        )
        return replace(node, splits=count) if is_whole else node  # type: ignore[call-arg]

    stores = NodeTable().rebuild_stores(kernel.stores, split)
    rewrite_kernel(function, replace(kernel, stores=stores))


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


def _replace_by_levels(
    function: Function, op: ir.OpView, reduction: TensorReduction, levels: Sequence[int]
) -> None:
    inputs = list(op.operands)[: len(op.results)]
    tensors = [Tensor(value, reduction.shape, element_type(value)) for value in inputs]
    with ir.InsertionPoint(op), op.location:
        results = TensorBuilder(function).reduce_in_levels(
            tensors, reduction.dimensions, reduction.combiner, list(map(expr, levels))
        )
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new.raw)
    op.erase()
