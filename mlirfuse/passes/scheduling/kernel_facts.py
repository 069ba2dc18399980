"""Sums a kernel up for the planner."""

from collections.abc import Iterable

from mlirfuse.dtypes import size_of
from mlirfuse.ir.views.contraction import NoContraction, contraction_of
from mlirfuse.ir.views.kernel import Kernel
from mlirfuse.ir.views.matrices import NoMatrices, matrices_of
from mlirfuse.ir.views.nodes import (
    COSTLY_OPS,
    Access,
    Index,
    Load,
    Partial,
    Random,
    Reduction,
    ReductionKind,
    Scalar,
    Store,
    has_thin_product,
    in_order,
)
from mlirfuse.passes.online.derivation import online_form
from mlirfuse.schedule.facts import AccessFacts, KernelFacts, MatrixFacts, ProductFacts, Strides
from mlirfuse.sizes import ZERO, Kind, product


def _uses(kernel: Kernel) -> list[int]:
    """By how many sweeps each access is used."""
    computed = [set(kernel.computed_in(sweep)) for sweep in kernel.sweeps]
    return [sum(node in nodes for nodes in computed) for node in kernel.accesses]


def access_facts(
    kernel: Kernel, node: Access | Random, sweeps: int = 1, online_sweeps: int = 1
) -> AccessFacts:
    return AccessFacts(
        buffer=kernel.buffers.index(node.buffer) if isinstance(node, Access) else None,
        itemsize=size_of(node.dtype),
        offset=node.offset,
        writes=isinstance(node, Store),
        gathered=frozenset(atom.number for atom in kernel.gathered_axes(node)),
        conditional=bool(node.guards or node.offset.of_kind(Kind.INDIRECT)),
        sweeps=sweeps,
        online_sweeps=online_sweeps,
        span=node.buffer.size if isinstance(node, Access) else ZERO,
    )


def _computes_indices(kernel: Kernel) -> bool:
    indices = (index for node in kernel.nodes if isinstance(node, Load) for index in node.indices)
    return any(
        kernel.axes_of[index] == {*kernel.axes[-1:]}
        and not any(isinstance(node, Load) for node in in_order([index]))
        for index in indices
    )


def _gathers_rows(kernel: Kernel, node: Access) -> bool:
    others = set(kernel.axes) - kernel.gathered_axes(node)
    return any(node.offset.stride(axis) == 1 for axis in others)


def _product_facts(kernel: Kernel) -> tuple[ProductFacts | None, str]:
    try:
        found = contraction_of(kernel)
    except NoContraction as reason:
        return None, str(reason)
    left, right = (
        Strides(*(load.offset.stride(axis) or ZERO for axis in (own[-1], *kernel.reduced)))
        for load, own in ((found.left, found.rows), (found.right, found.columns))
    )
    rows, columns = (tuple(axis.number for axis in own) for own in (found.rows, found.columns))
    width = product(axis.bound for axis in found.columns)
    is_panel = found.right.dtype == "f32" and right.width == 1 and right.depth == width
    panel = (width.constant or 0) * is_panel
    return ProductFacts(rows, columns, left, right, found.left.dtype, found.is_matmul, panel), ""


def _matrix_facts(kernel: Kernel, online: Kernel) -> tuple[MatrixFacts | None, str]:
    try:
        found = matrices_of(kernel)
        online = kernel if found.prologue else online
        merged = matrices_of(online)
    except NoMatrices as reason:
        return None, str(reason)
    totals = {product.total for product in merged.outer}
    prologue = sum(len(reduction.operands) for reduction in found.prologue)
    plain = (n for n in online.nodes if isinstance(n, Reduction) and n.kind is ReductionKind.REDUCE)
    statistics = sum(len(n.operands) for n in plain if n not in totals and not n.nested_axes)
    rows, columns = (tuple(axis.number for axis in own) for own in (found.rows, found.columns))
    staged_outer = sum(axis in found.columns for axis in found.staged.values())
    counts = len(found.inner), len(totals), staged_outer, len(found.twins), statistics - prologue
    vector_bytes = sum(size_of(load.dtype) for load in found.vectors(kernel))
    return MatrixFacts(rows, columns, *counts, len(found.computed), prologue, vector_bytes), ""


def _state_bytes(reductions: Iterable[Reduction]) -> int:
    return sum(max(4, size_of(v.dtype)) for each in reductions for v in each.combiner.identity)


def facts_of(kernel: Kernel) -> KernelFacts:
    online, (product, why_no_product) = online_form(kernel) or kernel, _product_facts(kernel)
    uses = zip(kernel.accesses, _uses(kernel), _uses(online), strict=True)
    groups = [kernel.scans, *(sweep.reductions for sweep in (*kernel.sweeps, *online.sweeps))]
    reductions = [reduction for sweep in kernel.sweeps for reduction in sweep.reductions]
    positions = [e for n in kernel.nodes if not isinstance(n, Partial) for e in n.exprs]
    elements = [node for node in kernel.nodes if not kernel.reduced or not kernel.is_per_row(node)]
    innermost = (n for n in elements if kernel.axes_of[n].issuperset(kernel.axes[-1:]))
    of_rows = (n for n in kernel.accesses if isinstance(n, Access) and _gathers_rows(kernel, n))
    numbers = set(in_order(index for node in of_rows for index in node.indices))  # one for a row
    wide = any(
        n.dtype == "f64" or (n.dtype == "i64" and isinstance(n, Load) and n not in numbers)
        for n in innermost
    )
    combining = in_order([node for scan in kernel.scans for node in scan.combiner.results])
    matrices, why_no_matrices = _matrix_facts(kernel, online)
    return KernelFacts(
        axes=kernel.axes,
        parallel_rank=kernel.parallel_rank,
        accesses=tuple(access_facts(kernel, *use) for use in uses),
        index_values=(*positions, *(buffer.size for buffer in kernel.buffers)),
        sweeps=len(kernel.sweeps),
        online_sweeps=len(online.sweeps),
        reductions=sum(len(sweep.reductions) for sweep in kernel.sweeps),
        state_bytes=max(map(_state_bytes, groups)),
        picks_indices=any(isinstance(n, Index) for f in reductions for n in f.operands[1:]),
        computes_indices=_computes_indices(kernel),
        scans=len(kernel.scans),
        sorts=len(kernel.sorts),
        costly_scans=any(isinstance(n, Scalar) and n.name in COSTLY_OPS for n in combining),
        nested_scans=any(n in kernel.scans for s in kernel.scans for n in in_order(s.operands)),
        column_partials=sum(partial.keeps_columns for partial in kernel.partials),
        partials=len(kernel.partials),
        costly_ops=sum(isinstance(n, Scalar) and n.name in COSTLY_OPS for n in elements),
        costly_repeats=len(kernel.costly_repeats),
        ops=sum(isinstance(node, (Scalar, Index)) for node in elements),
        widest=8 if wide else 4,
        colliding=tuple(sorted(kernel.colliding_axes)),
        accumulates=any(not update.combiner.overwrites for update in kernel.updates),
        adds_floats=any(
            (u.dtype, u.combiner.single_op) == ("f32", "arith.addf") for u in kernel.updates
        ),
        is_thin=has_thin_product(kernel.nodes),
        product=product,
        why_no_product=why_no_product,
        nested_rank=kernel.nested_rank,
        matrices=matrices,
        why_no_matrices=why_no_matrices,
    )
