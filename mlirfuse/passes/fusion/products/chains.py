"""Finds the kernels that a CPU thread can run one after the other on a block of rows.

A chain starts at a matrix product, and takes each kernel that reads only its own rows of what the
chain has computed. The tensors between them then never leave a core's cache. So scores, logits and
distances are not stored, and attention needs memory that is linear in its length.

A product whose depth is the rows, such as the keys' gradient, joins too. Each block adds to a
total, so one thread takes those blocks in order. Few batches are cut into parts with a total each.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.contraction import NoContraction, contraction_of
from mlirfuse.ir.views.nodes import (
    COSTLY_OPS,
    Access,
    Buffer,
    Node,
    Partial,
    Scalar,
    has_matmul,
    has_thin_product,
)
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import outline
from mlirfuse.passes.fusion.products.bands import narrowed
from mlirfuse.passes.fusion.products.blocks import Blocks, Chain
from mlirfuse.passes.fusion.products.epilogues import Detached
from mlirfuse.passes.fusion.reuse import choose_reuses, with_reuses
from mlirfuse.schedule.chains import FEWEST_ROWS, parts_per_batch, pays
from mlirfuse.sizes import ONE, ZERO, Atom, Expr, product, symbol, unflatten

MOST_WIDE_PRODUCTS = 3  # that start independently: each holds a block of its own in every thread


class Chaining:
    """`symbols` grows by five for each chain. `nests` are final, and in their order."""

    def __init__(
        self,
        nests: Sequence[Nest],
        symbols: list[Symbol],
        inputs: Collection[Buffer],
        results: Collection[Buffer],
        cores: int,
    ) -> None:
        self.cores = cores
        self.nests, self.symbols, self.inputs, self.results = nests, symbols, inputs, results

    def steps(self) -> list[Nest | Chain]:
        steps: list[Nest | Chain] = []
        pending = list(self.nests)
        while pending:
            nest, count = pending.pop(0), len(self.symbols)
            seed, *epilogue = self._without_costly_epilogue(nest)
            if found := self._chain_from(seed, [*epilogue, *pending], len(epilogue)):
                before, chain, pending = found
                steps += [*before, chain]
            else:
                steps.append(nest)
                del self.symbols[count:], nest.space.hints[count:]
        return steps

    def _without_costly_epilogue(self, nest: Nest) -> list[Nest]:
        """Along whole rows, a function such as exp takes half as long as on a register tile."""
        is_costly = any(isinstance(n, Scalar) and n.name in COSTLY_OPS for n in nest.nodes)
        if not is_costly or not self._is_contraction(nest):
            return [nest]
        detached = Detached.of(nest.coalesced())
        has_rows = len(detached.epilogue.coalesced().axes) > 1  # or no band could narrow it
        return [detached.product, detached.epilogue] if has_rows else [nest]

    def _chain_from(
        self, seed: Nest, later: Sequence[Nest], added: int
    ) -> tuple[list[Nest], Chain, list[Nest]] | None:
        """With the nests that must run before it, and the rest.

        It must spare more tensors than were `added` for its sake.
        """
        blocks = self._blocks_of(seed, later)
        if blocks is None or (first := self._stage(seed, seed.stores[0], blocks)) is None:
            return None
        batches, rows = (n.evaluate(seed.space.hints) for n in (blocks.batches, blocks.rows))
        parts = parts_per_batch(batches, rows, self.cores)
        stages, own, late = {seed: first}, set(_written([first])), set[Buffer]()
        related, rest, totals = _related(seed, later, blocks), list[Nest](), list[Detached]()
        for nest in later:
            found = self._joined(nest, stages.values(), own, late, blocks, parts, nest in related)
            if found is None:
                rest.append(nest)
                if not self._is_free(nest, late) or not own.isdisjoint(nest.reads):
                    late |= _written([nest])
                continue
            stages[nest], detached = found
            if detached is None:
                own |= _written([nest])
                continue
            rest.append(detached.epilogue)
            late |= _written([nest])
            totals += [detached] * (detached.buffer in stages[nest].reads)
        read = {buffer for stage in stages.values() for buffer in stage.reads}
        needed = {*self.results, *(buffer for nest in rest for buffer in nest.reads)}
        private = [s.buffer for nest in stages.values() for s in nest.stores]
        private = [buffer for buffer in private if buffer in read - needed]
        if len(private) <= added or not pays(batches, rows):
            return None
        early = [nest for nest in rest if late.isdisjoint(_written([nest]))]
        before = _ancestors(stages.values(), early)
        rest = [nest for nest in rest if nest not in before]
        sums = tuple(total.buffer for total in totals)
        chain = Chain(blocks, tuple(stages.values()), (), tuple(stages), sums, parts * bool(sums))
        chain = _by_parts(narrowed(_with_scratch(chain, private)))
        return [*before, *(total.zeros() for total in totals)], chain, rest

    def _is_free(self, nest: Nest, late: set[Buffer]) -> bool:
        return late.isdisjoint(nest.reads) and not _written([nest]) & {*self.inputs}

    def _joined(
        self,
        nest: Nest,
        stages: Collection[Nest],
        own: set[Buffer],
        late: set[Buffer],
        blocks: Blocks,
        parts: int,
        is_related: bool,
    ) -> tuple[Nest, Detached | None] | None:
        """The nest as a further stage. A product may leave its epilogue outside."""
        detached = None
        shared = [load for load in nest.loads if load.buffer in own]
        if not shared and not is_related:
            return None
        access: Access = shared[0] if shared else nest.stores[0]
        whole, batch = nest, self._batch_axes(nest, access, blocks) if shared else None
        if batch is not None:
            detached = Detached.of(nest, batch, parts)
            whole = detached.adding_to(blocks.batch.expr)
        elif shared and not self._is_free(nest, late) and self._is_contraction(nest):
            detached = Detached.of(nest)
            whole = detached.product
        shared = [load for load in whole.loads if load.buffer in own]
        if not self._is_free(whole, late) or (detached and access not in shared):
            return None
        if (stage := self._stage(whole, access, blocks, adds=batch is not None)) is None:
            return None
        are_local = (_is_local(load.buffer, [*stages, stage], blocks) for load in shared)
        return (stage, detached) if all(are_local) else None

    def _batch_axes(self, nest: Nest, operand: Access, blocks: Blocks) -> list[Atom] | None:
        """If it is a product whose depth is each batch's rows."""
        axes = _row_axes(nest, operand, blocks)
        is_across = bool(axes) and axes[-1] in nest.reduced and axes[-1].bound == blocks.rows
        return axes[:-1] if is_across and self._is_contraction(nest) else None

    def _is_contraction(self, nest: Nest) -> bool:
        if not _is_product(nest) or nest.scatter:
            return False
        try:
            contraction_of(outline(nest, self.symbols).kernel)
        except NoContraction:
            return False
        return True

    def _blocks_of(self, seed: Nest, later: Sequence[Nest]) -> Blocks | None:
        if not _is_product(seed) or _written([seed]) & {*self.inputs}:
            return None
        try:
            found = contraction_of(kernel := outline(seed, self.symbols).kernel)
        except NoContraction:
            return None
        axes = dict(zip(kernel.axes, seed.coalesced().axes, strict=True))
        own = {*found.rows, *found.columns}
        batches = product(
            axes[a].bound for a in kernel.axes[: kernel.parallel_rank] if a not in own
        )
        rows, columns = (product(axes[a].bound for a in run) for run in (found.rows, found.columns))
        for depth in _depths_across(later, batches * rows * columns, columns):
            if (heads := rows.divided_exactly(depth)) is not None:  # that share their keys
                batches, rows = batches * heads, depth
        hints = [0, 0, FEWEST_ROWS, 0, columns.evaluate(seed.space.hints)]
        symbols = [symbol(len(self.symbols) + number) for number in range(len(hints))]
        self.symbols += map(Symbol, hints)
        seed.space.hints += hints
        return Blocks(batches, rows, columns, rows, columns, *symbols)

    def _stage(
        self, nest: Nest, access: Access, blocks: Blocks, *, adds: bool = False
    ) -> Nest | None:
        """The nest over one block. `access` shows which of its axes count the rows."""
        if nest.scatter or any(isinstance(store, Partial) for store in nest.stores):
            return None
        axes = _row_axes(nest, access, blocks)
        if product(axis.bound for axis in axes) != blocks.batches * blocks.rows:
            return None
        if not adds:
            if not nest.reduced.isdisjoint(axes):
                return None
            if any(store.offset.stride(axis) == 0 for store in nest.stores for axis in axes):
                return None
        row = nest.space.new_axis(blocks.count.expr)
        values = _indices(axes, blocks, blocks.first.expr + row.expr)
        stage = None if values is None else nest.substituted(values).coalesced()
        return None if stage and _is_product(nest) and not self._is_contraction(stage) else stage


def _row_axes(nest: Nest, access: Access, blocks: Blocks) -> list[Atom]:
    """Those along which the access moves by whole rows, outermost first."""
    if (width := blocks.width_of(access.buffer)) is None:
        return []
    steps = {axis: access.offset.stride(axis) or ZERO for axis in nest.axes}
    axes = [axis for axis, step in steps.items() if step != 0 and step.divided_exactly(width)]
    return sorted(axes, key=lambda axis: -steps[axis].evaluate(nest.space.hints))


def _depths_across(nests: Sequence[Nest], size: Expr, width: Expr) -> list[Expr]:
    """Of the products that sum along the columns of a tensor with that size and width."""
    return [
        axis.bound
        for nest in filter(_is_product, nests)
        for axis in nest.reduced
        if any(
            load.buffer.size == size and load.offset.stride(axis) == width for load in nest.loads
        )
    ]


def _related(seed: Nest, later: Sequence[Nest], blocks: Blocks) -> set[Nest]:
    """The writers of tensors as wide as the seed's that meet it, as the scores' gradient does."""
    size = blocks.batches * blocks.rows * blocks.columns
    wide = {nest: {b for b in nest.accesses if b.size == size} for nest in (seed, *later)}
    found, buffers = {seed}, wide[seed] & _written([seed])
    while new := [n for n in later if n not in found and not buffers.isdisjoint(wide[n])]:
        found.update(new)
        buffers.update(*(wide[nest] for nest in new))
    writers = {nest for nest in found if nest.stores[0].buffer.size == size}
    return writers if sum(map(_is_product, writers)) <= MOST_WIDE_PRODUCTS else set()


def _by_parts(chain: Chain) -> Chain:
    """The batch's symbol comes to count the parts of all batches."""
    if chain.parts <= 1:
        return chain
    batch = {chain.blocks.batch: chain.blocks.batch.expr // chain.parts}

    def moved(node: Node) -> Node:
        is_total = isinstance(node, Access) and node.buffer in chain.totals
        return node if is_total else node.with_exprs(lambda value: value.substitute(batch))

    table = chain.stages[0].space.table
    stages = (replace(s, stores=table.rebuild_stores(s.stores, moved)) for s in chain.stages)
    return replace(chain, stages=tuple(stages))


def _is_product(nest: Nest) -> bool:
    return has_matmul(nest.nodes) and not has_thin_product(nest.nodes)


def _written(nests: Iterable[Nest]) -> set[Buffer]:
    return {store.buffer for nest in nests for store in nest.stores}


def _ancestors(stages: Collection[Nest], others: Sequence[Nest]) -> list[Nest]:
    needed, found = {buffer for nest in stages for buffer in nest.reads}, list[Nest]()
    for nest in reversed(others):
        if needed & _written([nest]):
            found.insert(0, nest)
            needed.update(nest.reads)
    return found


def _indices(axes: Sequence[Atom], blocks: Blocks, row: Expr) -> dict[Atom, Expr] | None:
    """The inner axes count a batch's rows, and the outer ones the batches. One may do both."""
    of_rows, of_batches, left = list[Expr](), list[Expr](), blocks.rows
    for axis in reversed(axes):
        inner = axis.bound if left.divided_exactly(axis.bound) else left
        outer, rest = axis.bound.divided_exactly(inner), left.divided_exactly(inner)
        if outer is None or rest is None:
            return None
        of_rows, of_batches, left = [inner, *of_rows], [outer, *of_batches], rest
    parts = zip(
        axes,
        unflatten(blocks.batch.expr, of_batches),
        of_rows,
        unflatten(row, of_rows),
        strict=True,
    )
    return {axis: batch * extent + index for axis, batch, extent, index in parts}


def _local_offset(access: Access, blocks: Blocks) -> Expr | None:
    """From the start of the block's rows, if each row touches only itself."""
    width = blocks.width_of(access.buffer)
    if width is None or access.indices:
        return None
    offset = access.offset - blocks.start * width
    stays = ZERO.at_most(offset) and offset.at_most(blocks.count.expr * width - 1)
    return offset if stays and offset.atoms.isdisjoint([blocks.batch, blocks.first]) else None


def _is_local(buffer: Buffer, stages: Iterable[Nest], blocks: Blocks) -> bool:
    accesses = (access for stage in stages for access in stage.accesses.get(buffer, ()))
    return all(_local_offset(access, blocks) is not None for access in accesses)


def _with_scratch(chain: Chain, private: Sequence[Buffer]) -> Chain:
    """Each private buffer shrinks to a block, and takes the place of another where it can."""
    blocks = chain.blocks
    small = {b: Buffer(b.dtype, blocks.count.expr * (blocks.width_of(b) or ONE)) for b in private}

    def moved(node: Node) -> Node:
        if not isinstance(node, Access) or node.buffer not in small:
            return node
        return replace(node, buffer=small[node.buffer], offset=_local_offset(node, blocks) or ZERO)

    table = chain.stages[0].space.table
    stages = [replace(s, stores=table.rebuild_stores(s.stores, moved)) for s in chain.stages]
    scratch = list(small.values())
    for number in range(len(stages)):
        others = _written(stages) - set(scratch)
        reuses = choose_reuses(stages, (b for b in scratch if b in stages[number].reads), others)
        stages = [with_reuses(stage, reuses) for stage in stages]
        scratch = [buffer for buffer in scratch if buffer not in reuses]
    return replace(chain, stages=tuple(stages), scratch=tuple(scratch))
