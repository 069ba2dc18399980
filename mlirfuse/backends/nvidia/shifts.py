"""Shifted, padded and reflected rows, loaded by whole vectors away from their edges.

A run that starts anywhere lies within two aligned vectors. Where the distance is static, LLVM
folds the choice of words, and the second load too if the distance is zero.
"""

from collections.abc import Sequence
from itertools import pairwise

from mlirfuse.backends.nvidia.evaluator import GpuEvaluator, load_in_pieces
from mlirfuse.codegen.intrinsics import call
from mlirfuse.codegen.points import Point, Tile
from mlirfuse.codegen.scalars import from_stored, stored_type, to_stored
from mlirfuse.codegen.shifts import computed_index, first_of_run, is_piecewise_linear
from mlirfuse.dtypes import size_of
from mlirfuse.ir.builders.control import branch
from mlirfuse.ir.builders.memory import address_of
from mlirfuse.ir.builders.values import Value, constant, from_lanes, select
from mlirfuse.ir.views.nodes import Load
from mlirfuse.units import WARP, WIDEST_ACCESS, WORD

# A warp that holds an edge takes both ways, so most of a row's warps must hold none.
FEWEST_VECTORS = 8 * WARP
FEWEST_LANES = 4  # two vectors in place of fewer elements would save no load
MOST_VECTORS = 8  # of a thread's tile, each of which takes twice its registers


def shifted_loads(evaluator: GpuEvaluator, tile: Tile, loads: Sequence[Load]) -> list[Load]:
    """Those that would otherwise take an instruction for each lane."""
    kernel, point = evaluator.kernel, tile.points[0]
    if kernel.reduced or point.axis is None or point.lanes < FEWEST_LANES:
        return []
    axis, extent = kernel.axes[point.axis], kernel.extents[point.axis].constant
    if extent is not None and extent < FEWEST_VECTORS * point.lanes:
        return []

    def is_shifted(node: Load) -> bool:
        if not WORD <= point.lanes * size_of(node.dtype) <= WIDEST_ACCESS:
            return False
        if index := computed_index(evaluator, point, node):
            return is_piecewise_linear(evaluator, point, index)
        if node.operands or not evaluator.runs_along(node, axis.number):
            return False
        guards = [guard for guard in node.guards if axis in guard.atoms]
        if any(guard.stride(axis) is None for guard in guards):
            return False
        is_cut = not all(evaluator.is_uniform(guard, point) for guard in guards)
        return is_cut or kernel.form_of(node).alignment * size_of(node.dtype) < WORD

    chosen = list(filter(is_shifted, loads))
    return chosen if len(chosen) * len(tile.points) <= MOST_VECTORS else []


def load_shifted(evaluator: GpuEvaluator, tile: Tile, loads: Sequence[Load]) -> None:
    """All vectors are in flight together. Then each one at an edge is loaded again, by lane."""
    if not loads:
        return
    axis, lanes = tile.points[0].axis, tile.points[0].lanes
    assert axis is not None
    pairs = [(point, node) for node in loads for point in tile.points]
    applies = evaluator.size(evaluator.kernel.extents[axis]) >= FEWEST_VECTORS * lanes
    for node in loads:
        start = address_of(evaluator.arguments.pointers[node.buffer])
        applies &= (start & lanes * size_of(node.dtype) - 1).eq(0)
        applies &= evaluator.size(node.buffer.size) >= 2 * lanes

    def attempts() -> list[Value]:
        return [part for point, node in pairs for part in _attempt(evaluator, point.inside(), node)]

    def failures() -> list[Value]:
        counts = (lanes * size_of(node.dtype) // WORD for _, node in pairs)
        return [part for n in counts for part in (constant(0, "i1"), constant(0, "i32", n))]

    parts = branch(applies, attempts, failures)
    for (point, node), is_right, words in zip(pairs, parts[::2], parts[1::2], strict=True):
        point.values[node] = _mended(evaluator, point, node, is_right, words)


def _mended(
    evaluator: GpuEvaluator, point: Point, node: Load, is_right: Value, words: Value
) -> Value:
    def by_lane() -> list[Value]:
        return [to_stored(evaluator.value(point.inside(), node)).bitcast("i32")]

    (mended,) = branch(is_right, lambda: [words], by_lane)
    return from_stored(mended.bitcast(stored_type(node.dtype)), node.dtype)


def _attempt(evaluator: GpuEvaluator, point: Point, node: Load) -> tuple[Value, Value]:
    """Whether the words are the load's value, and the words."""
    assert point.axis is not None
    lanes, inside, outside = point.lanes, constant(1, "i1"), constant(0, "i1")
    indices = []
    if index := computed_index(evaluator, point, node):
        start, inside = first_of_run(evaluator, point, index)
        indices = [start if n is index else evaluator.value(point, n) for n in node.operands]
    last = Point(point.indices | {point.axis: point.indices[point.axis] + (lanes - 1)})
    for guard in node.guards:
        at_first, at_last = (evaluator.position(guard, end) >= 0 for end in (point, last))
        inside, outside = inside & at_first & at_last, outside | ~(at_first | at_last)
    offset = evaluator.position(node.offset, point, indices)
    inside &= ((offset + (lanes - 1)) & -lanes) + lanes <= evaluator.size(node.buffer.size)
    inside = inside if point.whole is None else inside & point.whole
    # The others read at the buffer's start, and keep the low bits that LLVM may know.
    words = _realigned(evaluator, node, select(inside, offset, offset & lanes - 1), lanes)
    return inside | outside, select(outside, 0, words)


def _realigned(evaluator: GpuEvaluator, node: Load, offset: Value, lanes: int) -> Value:
    dtype, size = stored_type(node.dtype), size_of(node.dtype)
    addresses = (evaluator.address(node, end & -lanes) for end in (offset, offset + (lanes - 1)))
    flags = evaluator.load_flags(node)
    vectors = [load_in_pieces(a, dtype, lanes, lanes, *flags).bitcast("i32") for a in addresses]
    words = [vector[number] for vector in vectors for number in range(vector.lanes)]
    count, skipped = vectors[0].lanes, (offset & lanes - 1).to("i32") * size
    for step in (step for step in (2, 1) if step < count):
        moves = (skipped & step * WORD).ne(0)
        words = [select(moves, later, own) for own, later in zip(words, words[step:], strict=False)]
    if size < WORD:
        bits = (skipped & WORD - 1) * 8
        words = [call("fshr", "i32", 1, high, low, bits) for low, high in pairwise(words)]
    return from_lanes(words[:count])
