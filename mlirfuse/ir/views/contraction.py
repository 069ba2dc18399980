"""A view of a kernel that is a matmul with a pointwise epilogue.

It needs no ops of its own: the kept axes are batch, row and column, and the one reduction sums the
products of two loads along the depth. The plan in `fuse.gemm` hands it to the template.
"""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import LocatedError, OptionError
from mlirfuse.ir.functions import Function
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.ir.views.nodes import Buffer, Load, Node, Reduction, ReductionKind, Result, Scalar
from mlirfuse.schedule.products.cpu import GemmPlan, Strides, unmet_demand
from mlirfuse.sizes import ZERO, Atom, Expr, Kind

GEMM = "fuse.gemm"
OPERAND_TYPES = ("f32", "bf16")


@dataclass(frozen=True)
class Matrix:
    """An operand, whose first element lies at `start`."""

    buffer: Buffer
    start: Expr
    strides: Strides


@dataclass(frozen=True)
class Contraction:
    """`total` is the f32 sum, from which the kernel's stores go on."""

    kernel: Kernel
    plan: GemmPlan
    left: Matrix
    right: Matrix
    total: Node


def templates_in(module: ir.Module) -> list[Function]:
    return [function for function in kernels_in(module) if GEMM in function.op.attributes]


def read_contraction(function: Function) -> Contraction:
    """Raises `LocatedError` unless the kernel is a matmul whose layouts its plan can read."""
    try:
        plan = GemmPlan.parse(str(getattr(function.op.attributes[GEMM], "value", "")))
        return _matched(read_kernel(function), plan)
    except (OptionError, _MismatchError) as error:
        message = f"the matmul template cannot take this kernel: {error}"
        raise LocatedError(message, function.op.location) from None


class _MismatchError(Exception):
    pass


def _matched(kernel: Kernel, plan: GemmPlan) -> Contraction:
    if (kernel.parallel_rank, len(kernel.reduced)) != (3, 1):
        raise _MismatchError("it must keep batch, row and column, and reduce the depth")
    if kernel.partials or len(kernel.row_stores) != len(kernel.stores):
        raise _MismatchError("each store must happen once for an element of the product")
    batch, row, column, depth = kernel.axes
    match [node for node in kernel.nodes if isinstance(node, (Reduction, Result))]:
        case [
            Reduction(
                kind=ReductionKind.REDUCE, operands=(Scalar(name="arith.mulf") as term,)
            ) as reduction,
            Result(dtype="f32") as total,
        ] if reduction.combiner.single_op == "arith.addf":
            left = _matrix("left", term.operands[0], (batch, row, depth))
            right = _matrix("right", term.operands[1], (batch, column, depth))
        case _:
            raise _MismatchError("its only reduction must be an f32 sum of products")
    if kernel.overwritten:
        raise _MismatchError("it must not write a buffer that it reads")
    dtypes = left.buffer.dtype, right.buffer.dtype
    if reason := unmet_demand(plan, dtypes, left.strides, right.strides):
        raise _MismatchError(reason)
    return Contraction(kernel, plan, left, right, total)


def _matrix(side: str, node: Node, axes: tuple[Atom, Atom, Atom]) -> Matrix:
    if isinstance(node, Scalar) and node.name == "arith.extf":
        (node,) = node.operands
    if not isinstance(node, Load) or node.guards or node.operands:
        raise _MismatchError(f"the {side} operand must be a plain load")
    if node.dtype not in OPERAND_TYPES:
        raise _MismatchError(f"the {side} operand must be f32 or bf16, not {node.dtype}")
    start = node.offset.substitute(dict.fromkeys(axes, ZERO))
    strides = [stride for axis in axes if (stride := node.offset.stride(axis)) is not None]
    if len(strides) < len(axes) or any(part.of_kind(Kind.AXIS) for part in (start, *strides)):
        raise _MismatchError(f"the {side} operand must have one stride for each of its own axes")
    return Matrix(node.buffer, start, Strides(*strides))
