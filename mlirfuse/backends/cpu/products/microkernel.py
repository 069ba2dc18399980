"""The innermost loop: a tile of the product in registers, summed along a block of the depth."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlirfuse.ir.builders.control import carrying_loop, when
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import Value, constant

Strip = Sequence[Value]  # the addresses of a tile's rows of the left operand, in f32


@dataclass(frozen=True)
class Microkernel:
    """A tile of `rows` by `vectors` of `lanes` f32 each."""

    rows: int
    vectors: int
    lanes: int
    fma: Callable[[Value, Value, Value], Value]  # rounds twice where the processor has none

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def run(
        self, strip: Strip, panel: Value, depth: Value, columns: Value, sums: Value, is_first: Value
    ) -> None:
        """Add strip times panel to the tile `sums`, or if it `is_first`, overwrite that."""
        needed = (columns + (self.lanes - 1)) // self.lanes
        for vectors in range(1, self.vectors + 1):  # the last panel may be narrow
            with when(needed.eq(vectors)):
                totals = self._multiply(strip, panel, depth, vectors)
                cells = itertools.product(range(self.rows), range(vectors))
                places = [advance(sums, r * self.columns + v * self.lanes, "f32") for r, v in cells]
                with when(is_first):
                    for total, place in zip(totals, places, strict=True):
                        store(total, place)
                with when(~is_first):
                    for total, place in zip(totals, places, strict=True):
                        store(total + load(place, "f32", self.lanes), place)

    def _multiply(self, strip: Strip, panel: Value, depth: Value, vectors: int) -> list[Value]:
        lanes = self.lanes

        def step(k: Value, totals: list[Value]) -> list[Value]:
            line = advance(panel, k * self.columns, "f32")
            right = [load(advance(line, v * lanes, "f32"), "f32", lanes) for v in range(vectors)]
            remaining, updated = iter(totals), []
            for row in strip:
                left = load(advance(row, k, "f32"), "f32").splat(lanes)
                updated += [self.fma(left, vector, next(remaining)) for vector in right]
            return updated

        zeros = [constant(0, "f32", lanes)] * (self.rows * vectors)
        return carrying_loop(0, depth, 1, zeros, step)
