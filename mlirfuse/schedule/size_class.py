"""What a compiled variant assumes of its sizes and addresses, besides its plan."""

import math
from dataclasses import dataclass, field, replace

from mlirfuse.fragments import STAGED_LANES
from mlirfuse.schedule.facts import AccessPattern, Sizes
from mlirfuse.schedule.plan import Plan
from mlirfuse.tiling import SMALL_STRIDES, WRAPPED_STEPS, Edges
from mlirfuse.units import WIDEST_ACCESS


@dataclass(frozen=True)
class SizeClass:
    """`alignments` has, for each access, a count of elements that divides each vector's address."""

    index_bits: int
    edges: Edges
    anchor: int
    alignments: tuple[int, ...]

    def __str__(self) -> str:
        words = [self.index_bits, self.edges.value, self.anchor, *self.alignments]
        return " ".join(map(str, words))

    @staticmethod
    def parse(text: str) -> "SizeClass":
        bits, edges, anchor, *alignments = text.split()
        return SizeClass(int(bits), Edges(edges), int(anchor), tuple(map(int, alignments)))


@dataclass(frozen=True)
class Variant:
    """All that code generation knows of the sizes. Equal variants share their code."""

    plan: Plan
    size_class: SizeClass
    reason: str = field(compare=False)


def alignment(
    pattern: AccessPattern, axis: int, vector: int, anchor: AccessPattern | None = None
) -> int:
    """Of vectors along `axis` that start at multiples of `vector` in `anchor`'s addresses."""
    if pattern.strides[axis] != 1 or not pattern.base_aligned:
        return 1
    own = [pattern.start, *(stride or 0 for stride in pattern.strides)]
    if anchor is not None:
        theirs = [anchor.start, *(stride or 0 for stride in anchor.strides)]
        own = [a - b for a, b in zip(own, theirs, strict=True)]
    del own[1 + axis]
    return math.gcd(vector, pattern.jump, anchor.jump if anchor else 0, *own)


def anchor_of(sizes: Sizes, axis: int) -> AccessPattern | None:
    """The access whose alignment matters most: the largest that is contiguous along `axis`."""
    patterns = [w for w in sizes.streams if w.strides[axis] == 1 and w.facts.buffer is not None]
    plain = [pattern for pattern in patterns if not pattern.facts.conditional]
    return max(plain, key=lambda w: (sizes.traffic(w), w.facts.writes), default=None)


def interleaved_alignment(pattern: AccessPattern, axis: int, vector: int) -> int:
    """Of the run of memory that holds a vector with a small stride, from a multiple of that."""
    step = pattern.strides[axis]
    if step not in SMALL_STRIDES or step * pattern.facts.itemsize > WIDEST_ACCESS:
        return 1
    assert step is not None
    dense = (*pattern.strides[:axis], 1, *pattern.strides[axis + 1 :])
    fixed = sum(factor for monomial, factor in pattern.facts.offset.terms if not monomial)
    run = replace(pattern, strides=dense, start=pattern.start - fixed % step)
    found = alignment(run, axis, min(vector * step, WIDEST_ACCESS))
    is_read = pattern.facts.buffer is not None and not pattern.facts.writes
    return found if found >= step and is_read else 1


def may_shift(plan: Plan, sizes: Sizes) -> bool:
    """Shifted vectors meet other columns in each row, so column partials need peeling for them."""
    if plan.across or plan.staged or sizes.facts.scans or sizes.facts.sorts:
        return False
    if sizes.extents[plan.inner[-1]] <= WRAPPED_STEPS * plan.vector + 1:
        return False  # idle threads need a whole vector to load
    return plan.peeled or not sizes.facts.column_partials


def gpu_size_class(plan: Plan, sizes: Sizes) -> SizeClass:
    axis = plan.vector_axis
    if axis is None:
        return SizeClass(sizes.index_bits, Edges.WHOLE, 0, (1,) * len(sizes.patterns))
    edges = Edges.TAIL if sizes.extents[axis] % plan.vector else Edges.WHOLE
    if plan.mma is not None:
        alignments = (_in_fragments(pattern, plan, sizes) for pattern in sizes.patterns)
        return SizeClass(sizes.index_bits, edges, 0, tuple(alignments))
    anchor = anchor_of(sizes, axis)
    if anchor and anchor.base_aligned and may_shift(plan, sizes):
        edges = Edges.SHIFTED if alignment(anchor, axis, plan.vector) < plan.vector else edges
    anchor = anchor if edges is Edges.SHIFTED else None

    def of(pattern: AccessPattern) -> int:
        if plan.transposed and pattern.strides[axis] != 1:
            return alignment(pattern, plan.inner[-1], plan.unroll)
        if pattern.strides[axis] == -1 and anchor is None and pattern.facts.buffer is not None:
            # Its vectors are read from their last lane on, which is a whole vector below start + 1.
            forwards = (*pattern.strides[:axis], 1, *pattern.strides[axis + 1 :])
            pattern = replace(pattern, strides=forwards, start=pattern.start + 1)
        if pattern.strides[axis] in SMALL_STRIDES and anchor is None and plan.vector > 1:
            return interleaved_alignment(pattern, axis, plan.vector)
        return alignment(pattern, axis, plan.vector, anchor)

    position = sizes.patterns.index(anchor) if anchor else 0
    return SizeClass(sizes.index_bits, edges, position, tuple(map(of, sizes.patterns)))


def _in_fragments(pattern: AccessPattern, plan: Plan, sizes: Sizes) -> int:
    """Along whichever axis it lies. Other than along the sweep, that also divides the extent."""
    swept = plan.inner[-1]
    if pattern.strides[swept] in SMALL_STRIDES and 1 not in pattern.strides:
        return interleaved_alignment(pattern, swept, plan.vector)
    if pattern.strides.count(1) != 1 or any(step in SMALL_STRIDES for step in pattern.strides):
        return 1  # a vector at a small stride would take the alignment for its own
    if (axis := pattern.strides.index(1)) == swept:
        return alignment(pattern, axis, plan.vector)
    return alignment(pattern, axis, math.gcd(STAGED_LANES, sizes.extents[axis]))


def cpu_size_class(plan: Plan, sizes: Sizes) -> SizeClass:
    """The CPU masks tails and needs no alignment. Only random numbers, which come in fours, do."""
    axis, alignments = plan.vector_axis, [1] * len(sizes.patterns)
    for number, pattern in enumerate(sizes.patterns):
        if pattern.facts.buffer is None and axis is not None:
            alignments[number] = alignment(pattern, axis, plan.vector)
    return SizeClass(sizes.index_bits, Edges.TAIL, 0, tuple(alignments))


def any_size(accesses: int) -> SizeClass:
    """The class that assumes nothing."""
    return SizeClass(64, Edges.TAIL, 0, (1,) * accesses)
