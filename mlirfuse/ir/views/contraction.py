"""A view of a kernel that is a matrix product with pointwise work on its result.

It needs no ops of its own: its one reduction sums the products of two loads along the depth.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import Load, Node, Reduction, ReductionKind, Result, Scalar
from mlirfuse.sizes import Atom, Expr, Kind

OPERAND_TYPES = ("f32", "bf16")
SHORTEST_LINE = 8  # of a panel: two vectors of the narrowest registers


class NoContraction(Exception):  # noqa: N818 - an answer, not an error
    """Why the kernel is none."""


@dataclass(frozen=True)
class Contraction:
    """`rows` and `columns` are axes, outermost first, that one operand steps through evenly.

    The kernel's other parallel axes are the batch.
    """

    left: Load
    right: Load
    rows: tuple[Atom, ...]
    columns: tuple[Atom, ...]
    is_matmul: bool  # the program asked for a product, and not for these very roundings


def contraction_of(kernel: Kernel) -> Contraction:
    match [node for node in kernel.nodes if isinstance(node, (Reduction, Result))]:
        case [
            Reduction(kind=ReductionKind.REDUCE, operands=(Scalar(name="arith.mulf") as term,)),
            Result(dtype="f32") as total,
        ] if total.reduction.combiner.single_op == "arith.addf" and len(kernel.reduced) == 1:
            left, right = (_operand(operand, kernel.reduced[0]) for operand in term.operands)
        case _:
            raise NoContraction("its only reduction must be an f32 sum of products along one axis")
    if kernel.partials or len(kernel.row_stores) != len(kernel.stores):
        raise NoContraction("each store must happen once for an element of the product")
    if not kernel.overwritten.isdisjoint([left.buffer, right.buffer]):
        raise NoContraction("it must not write an operand")
    if left is right:
        raise NoContraction("its operands must differ")
    rows = _own_axes(kernel, left, right.offset.atoms)
    columns = _own_axes(kernel, right, {*left.offset.atoms, *rows}, is_right=True)
    return Contraction(left, right, rows, columns, term.contracts)


def operands_of(kernel: Kernel) -> tuple[Load, ...]:
    """The left and the right one, of a kernel that is known to be a product."""
    (term,) = (node.operands[0] for node in kernel.nodes if isinstance(node, Reduction))
    return tuple(_operand(operand, kernel.reduced[0]) for operand in term.operands)


def _operand(node: Node, depth: Atom) -> Load:
    if isinstance(node, Scalar) and node.name == "arith.extf":
        (node,) = node.operands
    if not isinstance(node, Load) or node.guards or node.operands or _stride(node, depth) is None:
        raise NoContraction("each operand must be a plain load with one stride along the depth")
    if node.dtype not in OPERAND_TYPES:
        raise NoContraction(f"each operand must be f32 or bf16, not {node.dtype}")
    return node


def _stride(load: Load, axis: Atom) -> Expr | None:
    stride = load.offset.stride(axis)
    return None if stride is None or stride.of_kind(Kind.AXIS) else stride


def _own_axes(
    kernel: Kernel, own: Load, taken: Container[Atom], *, is_right: bool = False
) -> tuple[Atom, ...]:
    """The longest run of axes that acts as one in `own`. One that it is expanded along will do."""
    parallel = kernel.axes[: kernel.parallel_rank]
    strides = {axis: _stride(own, axis) for axis in parallel if axis not in taken}

    def run_from(axis: Atom, stride: Expr) -> tuple[Atom, ...]:
        above = stride * axis.bound
        outer = next((a for a in strides if strides[a] == above != stride), None)
        return (*(run_from(outer, above) if outer else ()), axis)

    runs = [run_from(axis, step) for axis, step in strides.items() if step is not None]
    if not runs:
        raise NoContraction("each operand must have an axis of its own, with one stride along it")
    hints = [symbol.expected for symbol in kernel.symbols]
    sizes = {run: math.prod(axis.bound.evaluate(hints) for axis in run) for run in reversed(runs)}

    def is_panel(run: tuple[Atom, ...]) -> bool:
        """Whether each step of the depth has a dense line along it, of a vector or more."""
        is_dense = strides[run[-1]] == 1 and _stride(own, kernel.reduced[0]) == run[0].bound
        return is_right and is_dense and len(run) == 1 and sizes[run] >= SHORTEST_LINE

    return max(sizes, key=lambda run: (strides[run[-1]] != 0, is_panel(run), sizes[run]))
