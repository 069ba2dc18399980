"""Chooses the GPU plan of a scatter that combines: atomics in global memory, or private copies."""

from collections.abc import Iterator
from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu.threads import BUSY_THREADS_PER_SM, LARGE_BLOCK, streaming_unroll
from mlirfuse.schedule.plan import Choice, Plan, Promotion
from mlirfuse.schedule.size_class import alignment
from mlirfuse.targets import GpuTarget

ATOMICS_IN_FLIGHT = 4  # of a thread
# Clearing a copy and folding it into the destination pay if each element gets this many values.
VALUES_PER_ELEMENT = 2
FEWEST_VALUES_FOR_COPIES = 1 << 16  # fewer are done in a few microseconds, even at one address


def choices(pointwise: Plan, sizes: Sizes, target: GpuTarget) -> Iterator[Choice]:
    """An atomic mostly takes one element, so a warp's are only neighbours without vectors."""
    update, axis = next(p for p in sizes.patterns if p.facts.writes), pointwise.vector_axis
    is_run = axis is not None and update.strides[axis] == 1
    if sizes.points >= max(FEWEST_VALUES_FOR_COPIES, target.sms * update.span * VALUES_PER_ELEMENT):
        plan = replace(pointwise, vector=1 if is_run else pointwise.vector)
        unroll = min(streaming_unroll(plan, sizes), ATOMICS_IN_FLIGHT)
        plan = replace(plan, unroll=unroll, threads_per_row=LARGE_BLOCK, promotion=Promotion.SHARED)
        plan = replace(plan, blocks=BUSY_THREADS_PER_SM // LARGE_BLOCK)
        yield Choice(plan, "the destination is small and busy, so each block has a private copy")
    lanes = target.atomic_lanes if sizes.facts.adds_floats and is_run else 1
    if axis is not None and pointwise.vector >= lanes == alignment(update, axis, lanes) > 1:
        yield Choice(pointwise, "a scatter by atomics of whole vectors")
    unroll = min(pointwise.unroll * pointwise.vector, ATOMICS_IN_FLIGHT)
    yield Choice(replace(pointwise, vector=1, unroll=unroll), "a scatter by atomics")
