"""Finds the kernels that a CPU thread can run one after the other on a block of rows.

A chain starts at a matrix product, and takes each kernel that reads only its own rows of what the
chain has computed. The tensors between them then never leave a core's cache. So scores, logits and
distances are not stored, and attention needs memory that is linear in its length.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from mlirfuse.ir.affine import Symbol
from mlirfuse.ir.views.contraction import NoContraction, contraction_of
from mlirfuse.ir.views.nodes import Access, Buffer, Node, Partial, has_matmul, has_thin_product
from mlirfuse.passes.fusion.bands import narrowed
from mlirfuse.passes.fusion.blocks import Blocks, Chain
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import outline
from mlirfuse.passes.fusion.reuse import choose_reuses, with_reuses
from mlirfuse.schedule.chains import FEWEST_ROWS, pays
from mlirfuse.sizes import ONE, ZERO, Atom, Expr, product, symbol, unflatten


class Chaining:
    """`symbols` grows by five for each chain. `nests` are final, and in their order."""

    def __init__(
        self,
        nests: Sequence[Nest],
        symbols: list[Symbol],
        inputs: Collection[Buffer],
        results: Collection[Buffer],
    ) -> None:
        self.nests, self.symbols, self.inputs, self.results = nests, symbols, inputs, results

    def steps(self) -> list[Nest | Chain]:
        steps: list[Nest | Chain] = []
        pending = list(self.nests)
        while pending:
            nest, count = pending.pop(0), len(self.symbols)
            if found := self._chain_from(nest, pending):
                before, chain, pending = found
                steps += [*before, chain]
            else:
                steps.append(nest)
                del self.symbols[count:], nest.space.hints[count:]
        return steps

    def _chain_from(
        self, seed: Nest, later: Sequence[Nest]
    ) -> tuple[list[Nest], Chain, list[Nest]] | None:
        """With the later nests that must run before it, and the rest."""
        blocks = self._blocks_of(seed)
        if blocks is None or (first := self._stage(seed, seed.stores[0], blocks)) is None:
            return None
        stages, own, late = {seed: first}, set(_written([first])), set[Buffer]()
        for nest in later:
            shared = [load for load in nest.loads if load.buffer in own]
            is_free = late.isdisjoint(nest.reads) and not _written([nest]) & {*self.inputs}
            stage = self._stage(nest, shared[0], blocks) if shared and is_free else None
            if stage and all(
                _is_local(load.buffer, [*stages.values(), stage], blocks) for load in shared
            ):
                stages[nest] = stage
                own |= _written([nest])
            elif not is_free or not own.isdisjoint(nest.reads):
                late |= _written([nest])
        others = [nest for nest in self.nests if nest not in stages]
        read = {buffer for nest in stages for buffer in nest.reads}
        needed = {*self.results, *(buffer for nest in others for buffer in nest.reads)}
        private = [s.buffer for nest in stages for s in nest.stores if s.buffer in read - needed]
        batches, rows = (n.evaluate(seed.space.hints) for n in (blocks.batches, blocks.rows))
        if not private or not pays(batches, rows):
            return None
        rest = [nest for nest in later if nest not in stages]
        before = _ancestors(stages, [nest for nest in rest if late.isdisjoint(_written([nest]))])
        chain = _with_scratch(Chain(blocks, tuple(stages.values()), (), tuple(stages)), private)
        return before, narrowed(chain), [nest for nest in rest if nest not in before]

    def _blocks_of(self, seed: Nest) -> Blocks | None:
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
        hints = [0, 0, FEWEST_ROWS, 0, columns.evaluate(seed.space.hints)]
        symbols = [symbol(len(self.symbols) + number) for number in range(len(hints))]
        self.symbols += map(Symbol, hints)
        seed.space.hints += hints
        return Blocks(batches, rows, columns, rows, columns, *symbols)

    def _stage(self, nest: Nest, access: Access, blocks: Blocks) -> Nest | None:
        """The nest over one block. `access` shows which of its axes count the rows."""
        width = blocks.width_of(access.buffer)
        if width is None or nest.scatter or any(isinstance(s, Partial) for s in nest.stores):
            return None
        steps = {axis: access.offset.stride(axis) or ZERO for axis in nest.parallel}
        axes = [a for a, step in steps.items() if step != 0 and step.divided_exactly(width)]
        axes.sort(key=lambda axis: -steps[axis].evaluate(nest.space.hints))
        if product(axis.bound for axis in axes) != blocks.batches * blocks.rows:
            return None
        if any(store.offset.stride(axis) == 0 for store in nest.stores for axis in axes):
            return None
        row = nest.space.new_axis(blocks.count.expr)
        values = _indices(axes, blocks, blocks.first.expr + row.expr)
        stage = None if values is None else nest.substituted(values).coalesced()
        if stage is not None and _is_product(nest):
            try:
                contraction_of(outline(stage, self.symbols).kernel)
            except NoContraction:
                return None
        return stage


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
