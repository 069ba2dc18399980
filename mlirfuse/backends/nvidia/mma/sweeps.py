"""What a warp does with one tile of a sweep: nested products, reductions, and outer products.

A thread has a state for each of its rows. An outer product's value in it has a lane for each of the
thread's columns, and the others are this thread's share until the sweep ends.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from mlirfuse.backends.nvidia.mma.halves import words_of
from mlirfuse.backends.nvidia.mma.instructions import multiply_add
from mlirfuse.backends.nvidia.mma.layout import Row
from mlirfuse.backends.nvidia.mma.prologue import computed_words
from mlirfuse.backends.nvidia.mma.staging import Staging
from mlirfuse.backends.nvidia.mma.warpgroups import GroupProduct, multiply_together
from mlirfuse.backends.nvidia.teams import butterfly
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.fragments import COLUMN, FRAGMENT_COLUMNS, FRAGMENT_DEPTH, QUAD, ROW
from mlirfuse.ir.builders.control import when
from mlirfuse.ir.builders.values import Value, constant, from_lanes, smaller
from mlirfuse.ir.tiles.kernel import Slot, Space, Sweep
from mlirfuse.ir.views.matrices import Product
from mlirfuse.ir.views.nodes import (
    Argument,
    Combiner,
    Node,
    NodeTable,
    Reduction,
    ReductionKind,
    Result,
    Scalar,
    in_order,
    loads_chosen_by,
)

T = TypeVar("T")
Registers = dict[tuple[Slot, int, int], Value]  # what a slot holds for each row and chunk
Fragments = list[list[Value]]


class MmaSweep:
    """`pieces` are the reductions that a tile computes: the sweep's own, or those in its merges."""

    def __init__(
        self, sweep: Sweep, rows: Sequence[Row], staging: Staging, registers: Registers
    ) -> None:
        self.sweep, self.rows, self.staging, self.registers = sweep, rows, staging, registers
        self.layout, self.evaluator = staging.layout, staging.evaluator
        self.results, matrices = (
            Accumulators(self.evaluator, sweep.reductions),
            self.layout.matrices,
        )
        self.pieces: dict[Reduction, slice] = {}
        for piece in (piece for reduction in sweep.reductions for piece in _pieces_of(reduction)):
            first = sum(len(each.operands) for each in self.pieces)
            self.pieces[piece] = slice(first, first + len(piece.operands))
        self.outer = [product for product in matrices.outer if product.total in self.pieces]
        self.inner = [p for p in matrices.inner if p.total in sweep.inner_reductions]
        self.totals = {product.total for product in self.outer}
        self.computed = {s.value: s for s in sweep.gets if s.memory.space is Space.SHARED}
        self.vectors = [load for load in staging.vectors if load in sweep.nodes]
        self.lefts = {product: self._left_fragments(product.left) for product in self.inner}

    @property
    def wide(self) -> list[bool]:
        """Whether each value of a state has lanes for columns."""
        return [piece in self.totals for piece in self.pieces for _ in piece.operands]

    def start(self) -> list[State]:
        lanes = (2 * self.layout.tile.column_fragments if own else 1 for own in self.wide)
        return [list(map(Value.splat, self.results.identity(), lanes))] * len(self.rows)

    def finish(self, states: Sequence[State]) -> list[State]:
        """Each thread of a quad gets the whole of its rows' values."""
        finished = [list(state) for state in states]
        for state in finished:
            for piece, span in self.pieces.items():
                if piece not in self.totals:
                    state[span] = butterfly(
                        Accumulators(self.evaluator, [piece]), state[span], 1, QUAD
                    )
        return finished

    def fetch(self, number: Value, *, is_whole: bool) -> list[Tile]:
        """For each row, a point in each chunk, with what it gets and loads."""
        steps = [self.layout.step_at(number, chunk) for chunk in range(self.layout.tile.chunks)]
        scopes = [row.inside() for row in self.rows]
        tiles = [
            Tile(s, [self.layout.point(s, n, is_whole=is_whole) for n in steps]) for s in scopes
        ]
        held = [slot for slot in self.sweep.gets if slot.value not in self.computed]
        for row, chunk, point in _places(tiles):
            point.values |= {slot.value: self.registers[slot, row, chunk] for slot in held}
        for point, load in self._loads(tiles):
            self.evaluator.value(point, load)
        return tiles

    def _loads(self, tiles: Sequence[Tile]) -> Iterator[tuple[Point, Node]]:
        """What a thread reads for its rows' points, at addresses that wait for no reduction."""
        kernel = self.layout.kernel
        choices = [node for node in self.sweep.nodes if loads_chosen_by(node)]
        parts = {
            operand for node in choices if isinstance(node, Scalar) for operand in node.operands
        }
        for node in (node for node in choices if node not in parts):
            axes = {axis.number for axis in kernel.axes_of[node]}
            is_late = any(isinstance(other, Result) for other in in_order(node.operands))
            # Nothing moves across a warpgroup's products, so what all rows share comes early too.
            is_early = ROW in axes or (self.layout.tile.warpgroups and node not in kernel.staged)
            if is_early and COLUMN not in axes and not kernel.is_per_row(node) and not is_late:
                yield from ((point, node) for tile in tiles for point in tile.points)

    def compute(
        self,
        tiles: Sequence[Tile],
        number: Value,
        stage: Value,
        states: Sequence[State],
        *,
        is_whole: bool,
    ) -> list[State]:
        states = [list(state) for state in states]
        is_grouped = self.layout.tile.warpgroups
        if is_grouped and self.inner:
            self._bind_scores_together(tiles, stage)
        for product in () if is_grouped else self.inner:
            self._bind_scores(product, tiles, stage)
        for load, chunk in itertools.product(self.vectors, range(self.layout.tile.chunks)):
            value = self.staging.vector(load, stage, chunk)
            for tile in tiles:
                tile.points[chunk].values[load] = value
        for tile, state in zip(tiles, states, strict=True):
            self._reduce(tile, state)
        if is_grouped and self.outer:
            self._accumulate_together(tiles, stage, states)
        for product in () if is_grouped else self.outer:
            self._accumulate(product, tiles, number, stage, states, is_whole=is_whole)
        for row, chunk, point in _places(tiles):
            for slot in self.sweep.puts:
                self.registers[slot, row, chunk] = self.evaluator.value(point, slot.source)
            values = [self.evaluator.value(point, node.operands[0]) for node in self.sweep.stores]
            with when(self.rows[row].real if values else None):
                for node, value in zip(self.sweep.stores, values, strict=True):
                    self.evaluator.store(point, node, value)
        return states

    def _left_fragments(self, operand: Node) -> list[Fragments]:
        """Of a nested product, for each fragment of rows and then of the depth."""
        layout, depth = self.layout, self.layout.kernel.nested[0].number

        def word(row: Row, first: int) -> Value:
            point = layout.run(row, depth, layout.member * 2 + first, 2, layout.tile.depth)
            return words_of(self.evaluator, point, operand)

        def fragment(pair: Sequence[Row], first: int) -> list[Value]:
            return [word(row, first + half) for half in (0, FRAGMENT_DEPTH // 2) for row in pair]

        starts, pairs = range(0, layout.tile.depth, FRAGMENT_DEPTH), _pairs(self.rows)
        return [[fragment(pair, first) for first in starts] for pair in pairs]

    def _bind_scores(self, product: Product, tiles: Sequence[Tile], stage: Value) -> None:
        lefts, zero = self.lefts[product], constant(0, "f32")
        total = Accumulators(self.evaluator, [product.total])
        for chunk in range(self.layout.tile.chunks):
            sums = [[[zero] * 4 for _ in range(QUAD)] for _ in lefts]
            for depth, half in (
                (d, h) for d in range(self.layout.tile.depth_fragments) for h in (0, 1)
            ):
                words = self.staging.fragments(
                    product.right, stage, chunk, half, depth, transposed=False
                )
                for left, own in zip(lefts, sums, strict=True):
                    for number, right in enumerate(_pairs(words), 2 * half):
                        own[number] = multiply_add(
                            left[depth], right, own[number], product.left.dtype
                        )
            for row, tile in enumerate(tiles):
                scores = [v for fragment in sums[row // 2] for v in _pairs(fragment)[row % 2]]
                total.bind(tile.points[chunk], [from_lanes(scores)])

    def _bind_scores_together(self, tiles: Sequence[Tile], stage: Value) -> None:
        count = self.layout.tile.length // 2
        products = [
            GroupProduct(left, rights, product.left.dtype, count, sums_lines=False)
            for product in self.inner
            for rights in [self.staging.descriptors(product.right, stage, by_lines=False)]
            for left in self.lefts[product]
        ]
        results = iter(multiply_together(products))
        for product, pair in itertools.product(self.inner, _pairs(tiles)):
            total = Accumulators(self.evaluator, [product.total])
            for tile, scores in zip(pair, _by_row(next(results)), strict=True):
                for chunk, point in enumerate(tile.points):
                    own = scores[chunk * point.lanes : (chunk + 1) * point.lanes]
                    total.bind(point, [from_lanes(own)])

    def _accumulate_together(
        self, tiles: Sequence[Tile], stage: Value, states: Sequence[State]
    ) -> None:
        places, products = [], []
        for product in self.outer:
            position = self.pieces[product.total].start
            rights = self.staging.descriptors(product.right, stage, by_lines=True)
            for pair, own in zip(_pairs(tiles), _pairs(states), strict=True):
                runs = [[words_of(self.evaluator, p, product.left) for p in t.points] for t in pair]
                lefts = [
                    [row[2 * depth + half] for half in (0, 1) for row in words]
                    for words in zip(*runs, strict=True)
                    for depth in (0, 1)
                ]
                columns = range(self.layout.tile.column_fragments)
                sums = [s[position][2 * n + k] for n in columns for s in own for k in (0, 1)]
                products.append(
                    GroupProduct(lefts, rights, product.left.dtype, sums, sums_lines=True)
                )
                places.append((own, position))
        for (own, position), sums in zip(places, multiply_together(products), strict=True):
            for state, values in zip(own, _by_row(sums), strict=True):
                state[position] = from_lanes(values)

    def _reduce(self, tile: Tile, state: State) -> None:
        """All but the outer products. A merge's state moves to its new maxima first."""
        references: list[Reduction] = []
        for merge in (node for node in self.sweep.reductions if node.kind is ReductionKind.MERGE):
            pieces = _pieces_of(merge)
            span = slice(self.pieces[pieces[0]].start, self.pieces[pieces[-1]].stop)
            are_maxima = [piece.combiner.single_op == "arith.maximumf" for piece in pieces]
            moved = list(state[span])
            for number, piece in (pair for pair in enumerate(pieces) if are_maxima[pair[0]]):
                own = Accumulators(self.evaluator, [piece])
                found = butterfly(own, own.of_tile(tile, to_scalar=True), 1, QUAD)
                (moved[number],) = own.combine(moved[number : number + 1], found)
                own.bind(tile.scope, moved[number : number + 1])
                references.append(piece)
            state[span] = self.evaluator.ops.combine(
                _moving(merge.combiner, are_maxima), state[span], moved
            )
        for piece, span in self.pieces.items():
            if piece not in self.totals and piece not in references:
                own = Accumulators(self.evaluator, [piece])
                state[span] = own.combine(state[span], own.of_tile(tile, to_scalar=True))

    def _accumulate(
        self,
        product: Product,
        tiles: Sequence[Tile],
        number: Value,
        stage: Value,
        states: Sequence[State],
        *,
        is_whole: bool,
    ) -> None:
        shape, position = self.layout.tile, self.pieces[product.total].start
        columns = range(shape.column_fragments)
        sums = [
            [[state[position][2 * n + k] for state in pair for k in (0, 1)] for n in columns]
            for pair in _pairs(states)
        ]
        for chunk in range(shape.chunks):
            words = [words_of(self.evaluator, tile.points[chunk], product.left) for tile in tiles]
            rights = self._right_fragments(product.right, number, stage, chunk, is_whole=is_whole)
            for depth, column, right in rights:
                for pair, own in zip(_pairs(words), sums, strict=True):
                    left = [row[2 * depth + half] for half in (0, 1) for row in pair]
                    own[column] = multiply_add(left, right, own[column], product.left.dtype)
        for row, state in enumerate(states):
            state[position] = from_lanes(
                [v for own in sums[row // 2] for v in _pairs(own)[row % 2]]
            )

    def _right_fragments(
        self, operand: Node, number: Value, stage: Value, chunk: int, *, is_whole: bool
    ) -> Iterator[tuple[int, int, Sequence[Value]]]:
        """Each with its number along the chunk, and along the columns."""
        layout, shape = self.layout, self.layout.tile
        if operand in layout.kernel.staged:
            for half, pair in ((h, p) for h in (0, 1) for p in range(shape.column_fragments // 2)):
                words = self.staging.fragments(operand, stage, chunk, half, pair, transposed=True)
                yield from ((half, n, own) for n, own in enumerate(_pairs(words), 2 * pair))
            return
        last, step = self.evaluator.size(layout.extents[COLUMN]) - 1, layout.step_at(number, chunk)
        for column in range(shape.column_fragments):
            index = smaller(layout.first_column + layout.quad + column * FRAGMENT_COLUMNS, last)
            if slot := self.computed.get(operand):
                run = computed_words(layout, slot, index, step, is_whole=is_whole)
            else:
                point = layout.point(layout.batch.inside({COLUMN: index}), step, is_whole=is_whole)
                run = words_of(self.evaluator, point, operand)
            yield from ((n, column, [run[2 * n], run[2 * n + 1]]) for n in range(run.lanes // 2))


def _places(tiles: Sequence[Tile]) -> list[tuple[int, int, Point]]:
    """Each point, after the numbers of its row and its chunk."""
    return [(r, c, point) for r, tile in enumerate(tiles) for c, point in enumerate(tile.points)]


def _by_row(sums: Sequence[Value]) -> list[list[Value]]:
    """A warpgroup's sums come in pairs, of a thread's two rows in turn."""
    return [[value for pair in _pairs(sums)[row::2] for value in pair] for row in (0, 1)]


def _pairs(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[first : first + 2] for first in range(0, len(items), 2)]


def _pieces_of(reduction: Reduction) -> list[Reduction]:
    if reduction.kind is not ReductionKind.MERGE:
        return [reduction]
    return [operand.reduction for operand in reduction.operands if isinstance(operand, Result)]


def _moving(merge: Combiner, are_maxima: Sequence[bool]) -> Combiner:
    """The merge with a piece whose sums are all zero."""

    def is_zero(node: Node) -> bool:
        position = node.position - len(are_maxima) if isinstance(node, Argument) else -1
        return position >= 0 and not are_maxima[position]

    def simplified(node: Node) -> Node:
        if not isinstance(node, Scalar) or not any(map(is_zero, node.operands)):
            return node
        return (max if node.name == "arith.mulf" else min)(node.operands, key=is_zero)

    return replace(merge, results=tuple(NodeTable().rebuild(merge.results, simplified)))
