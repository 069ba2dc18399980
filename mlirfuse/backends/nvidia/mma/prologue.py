"""Lowers the sweeps ahead of a thin product, which are the same for all of a block's rows.

A team of threads reduces each column, and leaves the product's operand in shared memory.
"""

from collections.abc import Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import load_in_pieces, store_in_pieces
from mlirfuse.backends.nvidia.mma.halves import words_of
from mlirfuse.backends.nvidia.mma.layout import MmaLayout
from mlirfuse.backends.nvidia.teams import Block, Team
from mlirfuse.codegen.accumulators import Accumulators
from mlirfuse.codegen.points import Tile
from mlirfuse.fragments import COLUMN, HALF
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.tiles.kernel import Slot, Sweep
from mlirfuse.sizes import ONE
from mlirfuse.tiling import Edges
from mlirfuse.units import WORD, power_of_two_above


class Prologue:
    """Making it issues its loads. A thread's share of the column is one tile."""

    def __init__(self, layout: MmaLayout, sweeps: Sequence[Sweep]) -> None:
        self.layout, self.evaluator, self.sweeps = layout, layout.evaluator, sweeps
        columns, loop = layout.extents[COLUMN].evaluate(()), layout.loop
        teams = power_of_two_above(columns)
        size, thread = layout.kernel.launch.threads // teams, hardware.thread_id()
        self.team = Team(1, size, thread % size, thread // size, teams)
        self.column = smaller(layout.thread // size, columns - 1)
        count = loop.step_count(layout.extents, ONE).evaluate(())
        scope = layout.batch.inside({COLUMN: self.column})
        self.steps = [layout.thread % size + first for first in range(0, count, size)]
        whole = count // size if loop.edges is Edges.WHOLE else 0
        points = [layout.point(scope, s, is_whole=n < whole) for n, s in enumerate(self.steps)]
        self.tile, roots = Tile(scope, points), [root for sweep in sweeps for root in sweep.roots]
        self.evaluator.hoist(scope, roots)
        for point in points:
            self.evaluator.hoist(point, roots)

    def run(self) -> None:
        block, scope = Block(self.layout.kernel.launch.scratch, repeats=False), self.tile.scope
        for sweep in self.sweeps:
            self.evaluator.hoist(scope, sweep.roots)
            if sweep.reductions:
                results = Accumulators(self.evaluator, sweep.reductions)
                own = results.of_tile(self.tile, to_scalar=True)
                results.bind(scope, block.reduce(self.team, results, own))
            for slot in sweep.puts:
                for step, point in zip(self.steps, self.tile.points, strict=True):
                    words = words_of(self.evaluator, point, slot.value)
                    with when(point.active):
                        place = _place(self.layout, slot, self.column, step)
                        store_in_pieces(words, place, words.lanes)
        hardware.barrier()


def computed_words(
    layout: MmaLayout, slot: Slot, column: Value, step: Value, *, is_whole: bool
) -> Value:
    """What the prologue has left for that step. Past the end, they are zero."""
    lanes = layout.loop.vector * HALF // WORD
    place = _place(layout, slot, column, step if is_whole else smaller(step, layout.steps - 1))
    words = load_in_pieces(place, "i32", lanes, lanes)
    return words if is_whole else select(step < layout.steps, words, 0)


def _place(layout: MmaLayout, slot: Slot, column: Value, step: Value) -> Value:
    within = column * slot.memory.pitch + step * (layout.loop.vector * HALF)
    return hardware.shared_memory(within + slot.memory.offset.evaluate(()))
