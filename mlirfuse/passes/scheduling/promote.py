"""Keeps tiles in fast memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirfuse.dtypes import is_narrow_float, size_of
from mlirfuse.fragments import COLUMN, STAGED_LANES, MmaTile
from mlirfuse.ir.target import target_of
from mlirfuse.ir.tiles.kernel import (
    Combine,
    Memory,
    ScanStart,
    Scope,
    Slot,
    Space,
    Sweep,
    TiledKernel,
)
from mlirfuse.ir.tiles.loops import LoopNest
from mlirfuse.ir.tiles.reader import read_tiled_kernel
from mlirfuse.ir.tiles.writer import write_tiled_kernel
from mlirfuse.ir.views.contraction import operands_of
from mlirfuse.ir.views.kernel_writer import rewrite_kernel
from mlirfuse.ir.views.matrices import tiled_matrices
from mlirfuse.ir.views.nodes import Load, Node, Reduction, Store, in_order
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.scheduling.kernel_facts import access_facts
from mlirfuse.passes.scheduling.planned import nests_to_schedule
from mlirfuse.schedule.gpu.shared_memory import can_be_cached, runs_across, transpose_pitch
from mlirfuse.schedule.plan import Plan, ProductPlan, Promotion
from mlirfuse.sizes import expr, product
from mlirfuse.targets import GpuTarget
from mlirfuse.tiling import Edges, Packing
from mlirfuse.units import WIDEST_ACCESS

# Each takes a row of a core's cache, and another stream of its prefetchers.
MOST_CACHED_VALUES = 4


@dataclass(frozen=True)
class Promote(Pass):
    """Keep what a later sweep needs in registers, shared memory or a CPU's cache.

    The first sweep puts it into a `fuse.alloc`, and later ones get it from there. Where one tile
    covers a split, the sweeps run `once`, and a split scan is chained in a single sweep. An operand
    in the opposite layout, or of a product, passes through a `fuse.stage`, and so does a scatter
    to private copies. Loops that lack the threads or vectors of their plan are left alone, as their
    tiles would not hold a row.
    """

    name = "fuse-promote"

    def run(self, module: ir.Module) -> None:
        on_gpu = isinstance(target_of(module), GpuTarget)
        for nest, variant in nests_to_schedule(module):
            plan = variant.plan
            wanted = (
                plan.product or plan.mma or plan.staged or plan.promotion is not Promotion.NOWHERE
            )
            if not wanted or (on_gpu and not _is_as_planned(nest, plan)) or _is_promoted(nest):
                continue
            is_one_sweep = len(nest.sweeps) == 1 and not nest.rows.shape.groups.atoms
            if is_one_sweep and plan.promotion is Promotion.REGISTERS and not plan.staged:
                nest.sweeps[0].update(once=True)
                continue
            kernel = read_tiled_kernel(nest.function)
            if plan.product is not None:
                kernel = _packed(kernel, plan.product)
            if plan.mma is not None:
                kernel = _with_operands_computed(_staged(kernel, plan.mma.stages))
            kernel = _transposed(kernel) if plan.staged else kernel
            match plan.promotion:
                case Promotion.REGISTERS:
                    kernel = _in_registers(kernel)
                case Promotion.SHARED if kernel.updates and not kernel.reduced:
                    kernel = _with_private_copies(kernel)
                case Promotion.SHARED:
                    kernel = _in_shared_memory(kernel)
                case Promotion.CACHE:
                    kernel = _in_cache(kernel)
            rewrite_kernel(nest.function, kernel, write_tiled_kernel)


def _is_as_planned(nest: LoopNest, plan: Plan) -> bool:
    rows, inner = nest.rows.shape, nest.inner
    shape = rows.threads, inner.threads, rows.vector * inner.vector, rows.splits != 1
    is_split = plan.split or plan.cluster > 1
    return shape == (plan.rows_per_tile, plan.threads_per_row, plan.vector, is_split)


def _is_promoted(nest: LoopNest) -> bool:
    slots = (op for op in nest.ops("fuse.alloc", "fuse.stage") if "sorted" not in op.attributes)
    return nest.inner.once or any(True for _ in slots)


def _packed(kernel: TiledKernel, plan: ProductPlan) -> TiledKernel:
    left, right = operands_of(kernel)
    copied = [(left, plan.left)] * (plan.left is not Packing.IN_PLACE) + [(right, plan.right)]
    return replace(kernel, staged={load: Memory(Space.CACHE, packing=how) for load, how in copied})


def _staged(kernel: TiledKernel, stages: int) -> TiledKernel:
    """A stage has the lines of one operand after another. Twins have the same.

    Vectors that all rows share follow, as nothing would hide the latency of loading them.
    """
    matrices, tile = tiled_matrices(kernel), MmaTile.of(kernel.rows, kernel.inner)
    twins = matrices.twins if tile.columns == tile.depth else {}
    staged, used = dict[Node, Memory](), 0
    for load, axis in matrices.staged.items():
        pitch = tile.pitch(tile.depth if axis in kernel.nested else tile.columns)
        is_whole = kernel.forms[load].alignment >= STAGED_LANES and load.offset.stride(axis) == 1
        packing = Packing.ALONG_WIDTH if is_whole else Packing.GATHER
        staged[load] = (
            staged[twins[load]]
            if load in twins
            else Memory(Space.SHARED, expr(used), pitch, packing)
        )
        used += 0 if load in twins else tile.length * pitch
    for load in (
        matrices.vectors(kernel) if stages > 1 and kernel.inner.edges is Edges.WHOLE else ()
    ):
        if kernel.forms[load].alignment * (size := size_of(load.dtype)) >= WIDEST_ACCESS:
            staged[load] = Memory(Space.SHARED, expr(used), size, Packing.ALONG_DEPTH)
            used += tile.length * size
    body = (replace(sweep, loop=replace(sweep.loop, stages=stages)) for sweep in kernel.body)
    return replace(kernel, staged=staged, body=tuple(body))


def _with_operands_computed(kernel: TiledKernel) -> TiledKernel:
    """What waits for a prologue gets a sweep of its own, so that a block computes it once."""
    if not (computed := tiled_matrices(kernel).computed):
        return kernel
    pitch = MmaTile.operand_pitch(product(axis.bound for axis in kernel.reduced).evaluate(()))
    slots = tuple(Slot(node, Memory(Space.SHARED, pitch=pitch)) for node in computed)
    *prologue, last = kernel.body
    body = *prologue, Sweep(last.loop, known=last.known, puts=slots), replace(last, gets=slots)
    return replace(kernel, body=body)


def _transposed(kernel: TiledKernel) -> TiledKernel:
    rows, inner, staged = kernel.rows, kernel.inner, {}
    for node in kernel.accesses:
        if runs_across(access_facts(kernel, node), rows, inner, kernel.axes):
            pitch = transpose_pitch(rows, inner, size_of(node.dtype))
            staged[node] = Memory(Space.SHARED, pitch=pitch, outgoing=isinstance(node, Store))
    return replace(kernel, staged=staged)  # type: ignore[arg-type]


def _in_registers(kernel: TiledKernel) -> TiledKernel:
    body = [replace(s, loop=replace(s.loop, once=True, backwards=False)) for s in kernel.body]
    if prefixes := len(body[-1].carries):
        body = [replace(sweep, carries=()) for sweep in body[prefixes:]]
        kernel = replace(kernel, scan_starts=dict.fromkeys(kernel.scans, ScanStart(chained=True)))

    beside = [*kernel.nested, kernel.axes[COLUMN]] if kernel.rows.register_tile else []

    def can_keep(node: Node) -> bool:
        is_value = not isinstance(node, (Reduction, Store))
        is_of_point = not kernel.is_per_row(node) and kernel.axes_of[node].isdisjoint(beside)
        return is_value and is_of_point and node not in kernel.piecewise

    def sharing(sweeps: Sequence[Sweep]) -> list[Sweep]:
        """All loads are issued in the first, before anything waits for one."""
        nodes = [node for sweep in sweeps[1:] for node in sweep.nodes]
        loads = [*kernel.early_loads(nodes), *(n for n in nodes if n in kernel.staged)]
        ordered = {slot.value for sweep in sweeps for slot in sweep.puts}
        early = [n for n in loads if can_keep(n) and ordered.isdisjoint(in_order([n]))]
        return _sharing(sweeps, Space.REGISTERS, can_keep, early)

    if Combine(Scope.GRID) not in body[0].combines or kernel.rows.fastest:
        return replace(kernel, body=tuple(sharing(body)))
    # To hide the wait for the other blocks, the first sweep runs a row ahead. Registers cannot hold
    # two rows, so the later sweeps load theirs again, from a cache.
    later = sharing([Sweep(body[0].loop), *body[1:]]) if body[1:] else []
    return replace(kernel, rows=replace(kernel.rows, lookahead=True), body=(body[0], *later))


def _in_shared_memory(kernel: TiledKernel) -> TiledKernel:
    def is_cached(node: Load) -> bool:
        shape = kernel.forms[node].alignment, kernel.fastest.vector, len(kernel.axes)
        is_repeated = sum(node in sweep.nodes for sweep in kernel.body) > 1
        return is_repeated and can_be_cached(access_facts(kernel, node), *shape)

    loads = [node for node in kernel.accesses if isinstance(node, Load) and is_cached(node)]
    if not loads:
        return kernel
    body = _sharing([Sweep(kernel.inner), *kernel.body], Space.SHARED, loads.__contains__, loads)
    return replace(kernel, body=tuple(body))


def _with_private_copies(kernel: TiledKernel) -> TiledKernel:
    combining = [update for update in kernel.updates if not update.combiner.overwrites]
    return replace(kernel, staged=dict.fromkeys(combining, Memory(Space.SHARED, outgoing=True)))


def _in_cache(kernel: TiledKernel) -> TiledKernel:
    # A half type's value is kept once it has been widened again, or else computed again.
    costly = [n for n in kernel.costly_repeats if n.dtype != "i1" and not is_narrow_float(n.dtype)]
    body = _sharing(kernel.body, Space.CACHE, costly[:MOST_CACHED_VALUES].__contains__)
    return replace(kernel, body=tuple(body))


def _sharing(
    body: Sequence[Sweep],
    space: Space,
    can_keep: Callable[[Node], bool],
    early: Sequence[Node] = (),
) -> list[Sweep]:
    """Each sweep gets what an earlier one has computed. The first also computes `early`."""
    first_in: dict[Node, int] = {}
    slots = {slot.value: slot for sweep in body for slot in sweep.puts}  # those of sorts
    gets = []
    for number, sweep in enumerate(body):
        fresh = in_order([*(() if number else early), *sweep.roots], sweep.known | first_in.keys())
        needed = dict.fromkeys(o for node in fresh for o in node.operands if o in first_in)
        gets.append(tuple(slots.setdefault(node, Slot(node, Memory(space))) for node in needed))
        first_in |= dict.fromkeys(filter(can_keep, fresh), number)
        first_in |= {slot.value: number for slot in sweep.puts}
    puts = [tuple(s for s in slots.values() if first_in[s.value] == n) for n in range(len(body))]
    return [replace(sweep, gets=gets[n], puts=puts[n]) for n, sweep in enumerate(body)]
