"""Lowers `fuse.stage`: the block copies a tile of each shared operand, some tiles ahead.

An operand has a line for each element of the sweep. Within a chunk, the lines are in the order
that gives each thread a vector of neighbours. Padding is zero, so that it adds nothing.
"""

from collections.abc import Callable, Iterator, Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import load_in_pieces, store_in_pieces
from mlirfuse.backends.nvidia.mma import warpgroups
from mlirfuse.backends.nvidia.mma.instructions import load_matrices
from mlirfuse.backends.nvidia.mma.layout import MmaLayout
from mlirfuse.codegen.points import Point, both
from mlirfuse.codegen.scalars import from_stored, stored_type
from mlirfuse.fragments import COLUMN, FRAGMENT_DEPTH, HALF, QUAD, STAGED_LANES
from mlirfuse.ir.builders.control import branch, carrying_loop, when
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Value, select, smaller
from mlirfuse.ir.views.nodes import Load, Node
from mlirfuse.tiling import Edges, Packing
from mlirfuse.units import WIDEST_ACCESS, ceil_div, power_of_two_above

_CHUNK = QUAD * STAGED_LANES

State = list[Value]


class Staging:
    def __init__(self, layout: MmaLayout) -> None:
        self.layout, self.evaluator, self.memory = layout, layout.evaluator, layout.kernel.staged
        self.axes = {load: axis.number for load, axis in layout.matrices.staged.items()}
        ends = (m.offset.evaluate(()) + layout.tile.length * m.pitch for m in self.memory.values())
        self.stage_bytes = layout.tile.stage_bytes(max(ends, default=0))
        self.vectors = [n for n in self.memory if isinstance(n, Load) and n not in self.axes]

    def stage(self, number: Value | int) -> Value:
        return hardware.shared_memory(number * self.stage_bytes + self.layout.tile.first_stage)

    def each_tile(
        self,
        operands: Sequence[Node],
        bounds: tuple[Value, Value],
        state: State,
        body: Callable[[Value, Value, State], State],
    ) -> State:
        """Carry a state through the tiles. `body` takes the tile's number and its stage."""
        (first, end), stages = bounds, self.layout.loop.stages
        loads = [load for load in (*self.axes, *self.vectors) if load in operands]

        def fetch(number: Value) -> None:
            with when(number < end):
                self.copy(loads, number, self.stage((number - first) % stages))
            hardware.commit_copies()

        def step(number: Value, state: State) -> State:
            if loads and stages == 1:
                hardware.barrier()
                fetch(number)
            if loads:
                hardware.wait_for_groups(max(0, stages - 2))
                self.publish()  # and now no warp reads the tile before this one
            if loads and stages > 1:
                fetch(number + (stages - 1))
            return body(number, self.stage((number - first) % stages), state)

        for ahead in range(stages - 1) if loads else ():
            fetch(first + ahead)
        state = carrying_loop(first, end, 1, state, step, self.evaluator.index_type)
        if loads:
            hardware.barrier()
        return state

    def publish(self) -> None:
        """The block's copies that have landed become visible to its tensor cores."""
        if self.layout.tile.warpgroups:
            hardware.publish_to_warpgroups()
        hardware.barrier()

    def copy(self, loads: Sequence[Load], number: Value, stage: Value) -> None:
        """Start to copy that tile. Twins are copied once."""
        distinct = {self.memory[load].offset: load for load in reversed(loads)}

        def copy_all(*, is_whole: bool) -> State:
            for load in distinct.values():
                copy = self._copy if load in self.axes else self._copy_vector
                copy(load, number, stage, is_whole=is_whole)
            return []

        if isinstance(is_whole := self.layout.is_whole(number), bool):
            copy_all(is_whole=is_whole)
        else:
            branch(is_whole, lambda: copy_all(is_whole=True), lambda: copy_all(is_whole=False))

    def _copy(self, load: Load, number: Value, stage: Value, *, is_whole: bool) -> None:
        layout, memory, axis = self.layout, self.memory[load], self.axes[load]
        width = layout.tile.columns if axis == COLUMN else layout.tile.depth
        for line, piece, is_inside in self._pieces(load, width // STAGED_LANES):
            with when(is_inside):
                element = self._element(number, line, is_whole=is_whole)
                first = piece * STAGED_LANES + (layout.first_column if axis == COLUMN else 0)
                point = layout.run(element, axis, first, STAGED_LANES, width)
                if layout.tile.warpgroups:
                    offset = warpgroups.swizzled(line, piece, layout.tile.length)
                else:
                    offset = line * memory.pitch + piece * WIDEST_ACCESS
                place = advance(stage, offset + memory.offset.evaluate(()), "i8")
                if memory.packing is Packing.ALONG_WIDTH:
                    is_real, start = (
                        both(point.active, point.whole),
                        self.evaluator.offset_at(load, point),
                    )
                    start = start if point.whole is None else select(point.whole, start, 0)
                    hardware.copy_async_or_clear(
                        place, self.evaluator.address(load, start), is_real
                    )
                else:
                    value = self.evaluator.value(point, load).splat(STAGED_LANES).bitcast("i16")
                    is_real = both(point.active, point.mask)
                    value = value if is_real is None else select(is_real, value, 0)
                    store_in_pieces(value, place, STAGED_LANES)

    def _copy_vector(self, load: Load, number: Value, stage: Value, *, is_whole: bool) -> None:
        layout, memory, (axis,) = self.layout, self.memory[load], self.layout.loop.axes
        lanes, threads = WIDEST_ACCESS // memory.pitch, layout.kernel.launch.threads
        for turn in range(0, layout.tile.length // lanes, threads):
            within = (layout.thread + turn) * lanes
            with when(within < layout.tile.length):
                first = number * layout.tile.length + within
                is_real = None if is_whole else first < self.evaluator.size(layout.extents[axis])
                point = layout.batch.inside(
                    {axis: first if is_real is None else select(is_real, first, 0)}
                )
                place = advance(stage, within * memory.pitch + memory.offset.evaluate(()), "i8")
                hardware.copy_async_or_clear(place, self.evaluator.address_at(load, point), is_real)

    def vector(self, load: Load, stage: Value, chunk: int) -> Value:
        """This thread's elements of that chunk."""
        memory, lanes, dtype = self.memory[load], self.layout.loop.vector, stored_type(load.dtype)
        first = self.layout.step_at(self.evaluator.index(0), chunk) * lanes
        place = advance(stage, first * memory.pitch + memory.offset.evaluate(()), "i8")
        return from_stored(load_in_pieces(place, dtype, lanes, lanes).bitcast(dtype), load.dtype)

    def _pieces(self, load: Load, count: int) -> Iterator[tuple[Value, Value, Value | None]]:
        """This thread's lines, its 16 bytes of each, and whether the tile has those."""
        layout, padded = self.layout, power_of_two_above(count)
        threads, length = layout.kernel.launch.threads, layout.tile.length
        lies_along_lines = load.offset.stride(layout.kernel.axes[self.axes[load]]) == 1
        total = length * (padded if lies_along_lines else count)
        for turn in range(ceil_div(total, threads)):
            own = layout.thread + turn * threads
            is_inside = None if (turn + 1) * threads <= total else own < total
            if lies_along_lines:
                line, piece = (
                    layout.thread // padded + turn * threads // padded,
                    layout.thread % padded,
                )
                yield line, piece, both(is_inside, None if padded == count else piece < count)
            else:
                yield own % length, own // length, is_inside

    def _element(self, number: Value, line: Value, *, is_whole: bool) -> Point:
        """The element of the sweep that a line holds. Past the end, it is not active."""
        layout, last = self.layout, self.layout.loop.axes[-1]
        step = (
            number * layout.loop.steps_per_tile + line // _CHUNK * QUAD + line % STAGED_LANES // 2
        )
        point = layout.batch.inside(
            layout.indices(step if is_whole else smaller(step, layout.steps - 1))
        )
        point.indices[last] += line % _CHUNK // STAGED_LANES * 2 + line % 2
        if not is_whole:
            point.active = step < layout.steps
        if not is_whole and layout.loop.edges is not Edges.WHOLE:
            index, extent = point.indices[last], self.evaluator.size(layout.extents[last])
            point.active, point.indices[last] = (
                both(point.active, index < extent),
                smaller(index, extent - 1),
            )
        return point

    def fragments(
        self, load: Node, stage: Value, chunk: int, half: int, number: int, *, transposed: bool
    ) -> list[Value]:
        """Two fragments' words, from half a chunk of lines, and 16 elements of each."""
        layout, memory, lane = self.layout, self.memory[load], self.layout.lane
        if transposed:
            line, piece = lane % 16, lane // 16
        else:
            line, piece = lane // 16 * 8 + lane % 8, lane // 8 % 2
        line += layout.sweep_warp * (layout.tile.chunks * _CHUNK)
        own = advance(stage, line * memory.pitch + piece * WIDEST_ACCESS, "i8")
        fixed = (
            chunk * _CHUNK + half * FRAGMENT_DEPTH
        ) * memory.pitch + number * FRAGMENT_DEPTH * HALF
        place = advance(own, memory.offset.evaluate(()) + fixed, "i8")
        return load_matrices(place, transposed=transposed)

    def descriptors(self, load: Node, stage: Value, *, by_lines: bool) -> list[Value]:
        """For `wgmma`, one for each 16 lines, or else for each 16 elements of all lines."""
        tile, start = self.layout.tile, advance(stage, self.memory[load].offset.evaluate(()), "i8")
        first = warpgroups.descriptor(start, tile.length)
        steps = range(0, tile.length if by_lines else tile.depth, FRAGMENT_DEPTH)
        places = ((step, 0) if by_lines else (0, step) for step in steps)
        return [warpgroups.step_at(first, *place, tile.length) for place in places]
