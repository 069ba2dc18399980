"""Merges two nests, if that is legal and no slower than running them apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mlirfuse.ir.views.matrices import terms_of
from mlirfuse.ir.views.nodes import (
    Buffer,
    Load,
    Partial,
    Reduction,
    ReductionKind,
    Result,
    Scalar,
    Store,
    Update,
    has_matmul,
    has_thin_product,
    in_order,
)
from mlirfuse.passes.fusion.alignment import align
from mlirfuse.passes.fusion.cones import Cost
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.schedule.products.gpu import DEEPEST
from mlirfuse.sizes import Expr, Kind, dense_strides, indirect, offset_of, product

# LLVM's time grows faster than a kernel's length, and a longer kernel spills anyway.
MOST_OPS = 512
# More streams than a core's prefetchers follow, and far within a GPU's 4 KB of parameters.
MOST_BUFFERS = 64
MOST_SIBLING_PRODUCTS = 3  # more would leave each too few registers for its rows
MOST_OUTER_PRODUCTS = 2  # beside a nested one
# A scan that shares its kernel with other sweeps cannot be split, so each row must be short
# enough for one block or one thread.
LONGEST_UNSPLIT_SCAN = 1 << 16


@dataclass(frozen=True)
class Limits:
    """What a target allows. The numbers are the longest rows for which a merge pays."""

    with_totals: int  # beyond it, the columns' totals cost more traffic than a second pass
    turned: int  # whose operands may lie in opposite layouts
    survives_errors: bool  # the program goes on after a bad index, with its inputs as they are
    chains: bool  # a thread can run several kernels on a block of rows in its cache
    # Repeating an op of each cost over so many elements takes longer than one more launch.
    long_broadcasts: Mapping[Cost, int]
    stencil: int  # a nest of fewer points needs all its parallelism, and a copy's launch would show
    shuffles_loads: bool = False  # so a vector may span a short axis and the next one
    tensor_cores: bool = False  # so a short product is nested in what reads it
    # A launch takes as long as megabytes of weights, so thin products take in what they can.
    stacks: bool = False
    scans_scatter: bool = False  # a scatter may take its values in any order, as a scan gives them


# A GPU keeps the totals in the registers of many blocks, and turns 16 rows in shared memory.
GPU_LIMITS = Limits(
    with_totals=1 << 20,
    turned=1 << 10,
    survives_errors=False,
    chains=False,
    long_broadcasts={Cost.ROOT: 1 << 22, Cost.FUNCTION: 1 << 22, Cost.SLOW: 1 << 20},
    stencil=1 << 20,
    tensor_cores=True,
    stacks=True,
    scans_scatter=True,
)
CPU_LIMITS = Limits(
    with_totals=1 << 16,
    turned=0,
    survives_errors=True,
    chains=True,
    long_broadcasts={Cost.ROOT: 1 << 22, Cost.FUNCTION: 1 << 15, Cost.SLOW: 1 << 13},
    stencil=1 << 15,
    shuffles_loads=True,
)


class Refusal(Exception):  # noqa: N818 - an answer, not an error
    """Why two nests stay apart."""


def merge(first: Nest, second: Nest, inputs: set[Buffer], limits: Limits) -> Nest:
    """One nest that does the work of both. `inputs` are buffers whose loads mean the old value."""

    def rank(nest: Nest) -> tuple[int, bool]:
        return nest.points, bool(nest.reduced)

    host, guest = (first, second) if rank(first) >= rank(second) else (second, first)
    if host.scatter or (guest.scatter and not (limits.scans_scatter and _feeds(host, guest))):
        raise Refusal("any thread of a scatter may write any element")
    host, guest = _aligned(host, guest)
    if host.nested and guest.nested:
        return checked(_with_nested_products(host, guest, inputs), inputs)
    covers_all = set(guest.axes) == set(host.axes)
    per_row = bool(host.reduced) and not guest.reduced and set(guest.axes) == set(host.parallel)
    if not covers_all and not per_row:
        raise Refusal("one would be repeated along axes that only the other has")
    is_indexed = any(isinstance(store, Update) and store.distinct for store in guest.stores)
    if host.reduced and not per_row and is_indexed:
        raise Refusal("a sweep cannot store by an index from memory")
    if guest.nested or (host.nested and not host.reduced):
        raise Refusal("a nested product needs a sweep on tensor cores")
    if (
        host.reduced
        and covers_all
        and has_matmul([*host.nodes, *guest.nodes])
        and not _are_siblings(host, guest, limits)
    ):
        raise Refusal("only work on its result can join a matrix product")
    if guest.reduced and guest.reduced != host.reduced:
        raise Refusal("they reduce along different axes")
    if covers_all and host.reduced and _crosses(host, guest, limits):
        raise Refusal("they run along different axes in memory, and strided access would be slower")
    joined = _joined(host, guest)
    updates = any(store.buffer in inputs for store in joined.stores)
    if limits.survives_errors and updates and joined.checks_indices:
        raise Refusal("an input must not be overwritten until all indices and divisors are checked")
    return checked(joined, inputs)


def merge_across_rows(
    host: Nest,
    guest: Nest,
    inputs: set[Buffer],
    limits: Limits,
    splits_of: Callable[[Nest, bool], Expr],
) -> tuple[Nest, Nest]:
    """Run the first level of the guest's reduction in the host, whose rows are its split.

    Gives the grown host, and the nest that combines the parts.
    """
    if has_matmul([*host.nodes, *guest.nodes]):
        raise Refusal("only work on its result can join a matrix product")
    if host.scatter:
        raise Refusal("any thread of a scatter may write any element")
    host, guest = _aligned(host, guest)
    store, space = guest.stores[0], host.space
    result = store.operands[0]
    if not isinstance(result, Result) or len(result.reduction.operands) > 1:
        raise Refusal("only a reduction to one value can run across another's rows")
    columns = [atom for atom in host.axes if atom in guest.parallel]
    elementwise = set(guest.axes) == set(host.axes)
    whole_rows = not columns or (elementwise and set(columns) == host.reduced)
    if not (whole_rows and (elementwise or set(guest.axes) == set(host.parallel))):
        raise Refusal("they reduce along different axes")
    if host.reduction_kinds != {ReductionKind.REDUCE} or host.fastest_axis not in host.reduced:
        raise Refusal("only contiguous rows without a scan can be reduced in both directions")
    if space.count(columns) > limits.with_totals:
        raise Refusal("the totals of rows this long would not stay on the chip")

    splits, extents = splits_of(host, bool(columns)), [atom.bound for atom in columns]
    buffer, combiner = Buffer(store.dtype, splits * product(extents)), result.reduction.combiner
    column = offset_of([atom.expr for atom in columns], dense_strides(extents))
    offset = indirect(0).expr * product(extents) + column
    partial = Partial(
        store.dtype, result.reduction.operands, offset, (), buffer, splits, combiner, elementwise
    )
    first_level = replace(guest, reduced=frozenset(), stores=(space.table.add(partial),))

    split = space.new_axis(splits)
    load = Load(store.dtype, (), offset.substitute({indirect(0): split.expr}), (), buffer)
    total = space.table.reduction(ReductionKind.REDUCE, combiner, [space.table.add(load)])
    stores = (replace(store, operands=tuple(total)),)
    last_level = Nest(space, (*columns, split), frozenset([split]), stores, guest.locations[:1])
    own_axes = {atom: space.new_axis(atom.bound).expr for atom in columns}
    return checked(_joined(host, first_level), inputs), last_level.substituted(own_axes)


def why_too_large(*nests: Nest) -> str | None:
    """For one kernel that holds them all."""
    if sum(isinstance(node, Scalar) for nest in nests for node in nest.nodes) > MOST_OPS:
        return f"the kernel would have more than {MOST_OPS} ops"
    if sum(len(nest.accesses) for nest in nests) > MOST_BUFFERS:
        return f"the kernel would use more than {MOST_BUFFERS} buffers"
    return None


def _with_nested_products(host: Nest, guest: Nest, inputs: set[Buffer]) -> Nest:
    """The guest is repeated along a product's columns for free: a warp holds them all."""
    if not host.reduced or guest.reduced != host.reduced:
        raise Refusal("they reduce along different axes")
    repeats = set(host.axes) - set(guest.axes)
    scores = (n for n in host.loads if not host.nested.isdisjoint(n.offset.atoms))
    if any(repeats & n.offset.atoms for n in scores) or host.space.count(repeats) > DEEPEST:
        raise Refusal("one would be repeated along axes that only the other has")
    joined = _joined(host, guest)
    sums = [
        n for n in joined.nodes if isinstance(n, Reduction) and not n.nested_axes and terms_of(n)
    ]
    if len(sums) > MOST_OUTER_PRODUCTS or len(joined.nested) > 1:
        raise Refusal("their products would not fit a warp's registers")
    if any(store.buffer in inputs for store in joined.stores):
        raise Refusal("several blocks may still need the old value of what one of them updates")
    return joined


def _feeds(scan: Nest, scatter: Nest) -> bool:
    """Whether it scatters a scan's running values, to a destination that the scan never sees."""
    is_apart = scatter.starts_as is not None and scatter.starts_as not in scan.accesses
    reads_it = any(store.buffer in scatter.reads for store in scan.stores)
    is_whole = scatter.points == scan.points and ReductionKind.SCAN in scan.reduction_kinds
    return is_apart and reads_it and is_whole


def _are_siblings(host: Nest, guest: Nest, limits: Limits) -> bool:
    """Thin products may share a sweep, unless their rows could grow to need the matmul template.

    Where they could be stacked, that gives more blocks, so one has to need the other's result.
    """
    nests = host, guest
    needs = (s.buffer in b.reads for a, b in (nests, nests[::-1]) for s in a.stores)
    if limits.stacks and not any(needs):
        return False
    stay_thin = limits.stacks or all(a.bound.constant for nest in nests for a in nest.parallel)
    sums = {node for nest in nests for node in nest.nodes if isinstance(node, Reduction)}
    written = {store.buffer for nest in nests for store in nest.stores}
    terms = in_order(node for each in sums for node in each.operands)
    waits = any(isinstance(node, Load) and node.buffer in written for node in terms)
    are_thin = all(has_thin_product(nest.nodes) for nest in nests)
    return are_thin and stay_thin and not waits and len(sums) <= MOST_SIBLING_PRODUCTS


def _aligned(host: Nest, guest: Nest) -> tuple[Nest, Nest]:
    aligned = align(host, guest)
    if aligned is None:
        raise Refusal("their axes do not line up")
    return aligned


def _crosses(host: Nest, guest: Nest, limits: Limits) -> bool:
    """Whether the guest's own traffic lies across the host's, in a way that no tile can turn."""
    fastest, space = host.fastest_axis, host.space
    own = [
        a for buffer, found in guest.accesses.items() if buffer not in host.accesses for a in found
    ]
    large = [a for a in own if space.count(a.offset.of_kind(Kind.AXIS)) == guest.points]
    if fastest is None:
        return False
    crossing = [access for access in large if access.offset.stride(fastest) != 1]
    axes = {atom for atom in guest.axes for a in crossing if a.offset.stride(atom) == 1}
    turns = (
        len(axes) == len(host.reduced) == len(host.reduced & {fastest, *axes}) == 1
        and space.count(host.reduced) <= limits.turned
        and not (host.is_ordered or guest.is_ordered)
        and not any(access.guards for access in crossing)
    )
    return bool(axes) and not turns


def _joined(host: Nest, guest: Nest) -> Nest:
    stores, locations = host.stores + guest.stores, host.locations + guest.locations
    return replace(host, stores=stores, locations=locations, starts_as=guest.starts_as)


def checked(nest: Nest, inputs: set[Buffer]) -> Nest:
    """The nest, unless its threads would depend on each other or it is too large."""
    for store in nest.stores:
        loads = [access for access in nest.accesses[store.buffer] if isinstance(access, Load)]
        is_elsewhere = isinstance(store, (Partial, Update))
        if any(is_elsewhere or load.offset != store.offset for load in loads):
            raise Refusal("one needs elements that other threads of the other compute")
        if loads and store.buffer in inputs and _races_with_row(nest, store):
            raise Refusal("a row's old value is still being read when its new one is written")
    if reason := why_too_large(nest):
        raise Refusal(reason)
    if nest.is_ordered:
        _check_order(nest)
    return nest


def _races_with_row(nest: Nest, update: Store) -> bool:
    """Whether a per-row update's old value reaches the row's elements, which many threads own."""
    if not nest.reduced or not nest.reduced.isdisjoint(update.offset.atoms):
        return False
    tainted = {update.buffer}
    for _ in nest.stores:  # once for each buffer that the value may pass through
        for store in nest.stores:
            nodes = in_order([store])
            if any(isinstance(node, Load) and node.buffer in tainted for node in nodes):
                reductions = isinstance(store, Partial) or any(
                    isinstance(n, Reduction) for n in nodes
                )
                if reductions or not nest.reduced.isdisjoint(store.offset.atoms):
                    return True
                tainted.add(store.buffer)
    return False


def _check_order(nest: Nest) -> None:
    if len(nest.reduced) != 1:
        raise Refusal("a scan or a sort needs its axis in one piece")
    if any(isinstance(store, Partial) for store in nest.stores):
        raise Refusal("a scan or a sort cannot share a kernel with a reduction across rows")
    if (
        nest.reduction_kinds == {ReductionKind.SCAN, ReductionKind.REDUCE}
        and nest.space.count(nest.reduced) > LONGEST_UNSPLIT_SCAN
    ):
        raise Refusal("a long scan is only split across the machine when it has a kernel to itself")
