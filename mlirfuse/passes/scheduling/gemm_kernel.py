"""Builds the kernel of a matmul, with the pointwise kernel that reads its product moved inside."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.nodes import Access, Buffer, Load, Node, NodeTable, ReductionKind, Store
from mlirfuse.schedule.products.cpu import Strides
from mlirfuse.sizes import (
    ONE,
    Atom,
    Expr,
    axes_of,
    dense_strides,
    indices_of,
    offset_of,
    product,
    symbol,
    total,
    unflatten,
)


@dataclass(frozen=True)
class Matmul:
    """`alpha * (left @ right) + beta * addend`. With a `beta` of zero there is no addend."""

    dtype: str
    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class Epilogue:
    """A kernel over batch, row and column, in which `product` loads the element at that point."""

    kernel: Kernel
    product: Load


def plain_store(dtype: str) -> Epilogue:
    """The epilogue that only writes the product. Its symbols are the three extents."""
    shape = [symbol(number).expr for number in range(3)]
    position = offset_of(indices_of(shape), dense_strides(shape))
    source, result = Buffer(dtype, product(shape)), Buffer(dtype, product(shape))
    load = Load(dtype, (), position, (), source)
    store = Store(dtype, (load,), position, (), result)
    kernel = Kernel((Symbol(),) * 3, (), (source, result), tuple(axes_of(shape)), 3, (store,))
    return Epilogue(kernel, load)


def as_epilogue(
    kernel: Kernel, source: Buffer, shape: Sequence[Expr], symbols: Sequence[int], count: int
) -> Epilogue | None:
    """None unless the kernel is pointwise, and each point reads its own element of `source`.

    `shape` is the dense product's, over `count` symbols, of which the kernel's own are `symbols`.
    """
    loads = [node for node in kernel.nodes if isinstance(node, Load) and node.buffer is source]
    if kernel.reduced or kernel.partials or kernel.overwritten or len(loads) != 1:
        return None
    (load,) = loads
    order = _dense_order(load.offset, kernel.axes)
    values = {symbol(own): symbol(number).expr for own, number in enumerate(symbols)}
    extents = [axis.bound.substitute(values) for axis in order or ()]
    if order is None or load.guards or product(extents) != product(shape):
        return None
    buffers = {b: Buffer(b.dtype, b.size.substitute(values)) for b in kernel.buffers}
    position = offset_of(indices_of(shape), dense_strides(shape))
    values |= zip(order, unflatten(position, extents), strict=True)

    def moved(node: Node) -> Node:
        node = node.with_exprs(lambda value: value.substitute(values))
        return replace(node, buffer=buffers[node.buffer]) if isinstance(node, Access) else node

    own = Load(load.dtype, (), position, (), buffers[source])
    stores = NodeTable().rebuild_stores(kernel.stores, moved, {load: own})
    axes, described = tuple(axes_of(shape)), (Symbol(),) * count
    return Epilogue(
        Kernel(described, kernel.parameters, tuple(buffers.values()), axes, 3, stores), own
    )


def _dense_order(offset: Expr, axes: Sequence[Atom]) -> list[Atom] | None:
    """The axes from outer to inner, if `offset` counts through all their points without a gap."""
    order = [axis for axis in axes if axis.bound == 1]
    step, terms = ONE, [axis.expr * (offset.stride(axis) or 0) for axis in order]
    while len(order) < len(axes):
        axis = next((a for a in axes if a not in order and offset.stride(a) == step), None)
        if axis is None:
            return None
        order.insert(0, axis)
        terms.append(axis.expr * step)
        step *= axis.bound
    return order if total(terms) == offset else None


def gemm_kernel(
    matmul: Matmul, epilogue: Epilogue, is_unit: Sequence[bool]
) -> tuple[Kernel, Strides, Strides]:
    """The kernel, and the strides of its left and right operands.

    After the epilogue's symbols come the depth and then three strides each for the left operand,
    the right one and any addend. Those that `is_unit` marks are written as 1, and their symbols go
    unused. The operands' buffers come before the epilogue's.
    """
    after, table = epilogue.kernel, NodeTable()
    depth, *strides = (symbol(len(after.symbols) + n).expr for n in range(1 + len(is_unit)))
    strides = [ONE if unit else stride for stride, unit in zip(strides, is_unit, strict=True)]
    axes = axes_of([*(axis.bound for axis in after.axes), depth])
    batch, row, column, summed = axes
    buffers: list[Buffer] = []
    remaining = iter(strides)

    def operand(*own: Atom) -> Node:
        steps = list(itertools.islice(remaining, len(own)))
        buffers.append(Buffer(matmul.dtype, offset_of([a.bound - 1 for a in own], steps) + 1))
        offset = offset_of([axis.expr for axis in own], steps)
        load = table.add(Load(matmul.dtype, (), offset, (), buffers[-1]))
        return load if matmul.dtype == "f32" else table.op("arith.extf", load, dtype="f32")

    def scaled(node: Node, factor: float) -> Node:
        return node if factor == 1 else table.op("arith.mulf", node, table.constant(factor, "f32"))

    term = table.op("arith.mulf", operand(batch, row, summed), operand(batch, column, summed))
    (result,) = table.reduction(
        ReductionKind.REDUCE, table.combiner_of("arith.addf", 0, "f32"), [term]
    )
    result = scaled(result, matmul.alpha)
    if matmul.beta:
        result = table.op("arith.addf", result, scaled(operand(batch, row, column), matmul.beta))
    if matmul.dtype != "f32":
        result = table.op("arith.truncf", result, dtype=matmul.dtype)
    stores = table.rebuild_stores(after.stores, replaced={epilogue.product: result})
    buffers += [buffer for buffer in after.buffers if buffer is not epilogue.product.buffer]
    symbols = after.symbols + (Symbol(),) * (1 + len(strides))
    kernel = Kernel(symbols, after.parameters, tuple(buffers), tuple(axes), 3, stores)
    return kernel, Strides(*strides[:3]), Strides(*strides[3:6])
