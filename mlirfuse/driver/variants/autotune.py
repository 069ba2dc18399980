"""Times a few plans near the default one, and remembers the fastest."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.variants.binaries import describe
from mlirfuse.driver.variants.trials import made_up, median_seconds, trial
from mlirfuse.schedule.choices import choose_variant
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.neighbours import neighbours
from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan
from mlirfuse.targets import Target

if TYPE_CHECKING:
    from mlirfuse.driver.variants.kernel import FusedKernel

log = logging.getLogger(__name__)

# A plan must beat the default by this factor, so that noise doesn't unseat it.
MARGIN = 1.02
_winners: weakref.WeakKeyDictionary[FusedKernel, dict[str, Plan]] = weakref.WeakKeyDictionary()


def tuned(
    kernel: FusedKernel, default: Variant, sizes: Sizes, symbols: Sequence[int], target: Target
) -> Variant:
    """Sizes of one magnitude share a winner, as far as it is legal for them."""
    if kernel.artifact.pinned or default.plan.product or kernel.indexes_by_data or not sizes.points:
        return default  # made-up indices could be out of range
    cache, magnitudes = DiskCache.default(), [extent.bit_length() for extent in sizes.extents]
    situation = repr((default.plan, default.size_class, magnitudes))
    key = cache.key("winner", kernel.source, situation, describe(target))
    winners = _winners.setdefault(kernel, {})
    if key not in winners:
        if (stored := cache.get(key)) is None:
            stored = format_plan(_fastest(kernel, default, sizes, symbols, target)).encode()
            cache.put(key, stored)
        winners[key] = parse_plan(stored.decode())
    if winners[key] == default.plan or objection(winners[key], sizes, target):
        return default
    variant = choose_variant(sizes, target, winners[key])
    variant = replace(variant, reason="the fastest of the plans that were timed")
    return kernel.bounded(variant, sizes, target)


def _fastest(
    kernel: FusedKernel, default: Variant, sizes: Sizes, symbols: Sequence[int], target: Target
) -> Plan:
    device, others = kernel.device, neighbours(default.plan, sizes, target)
    variants = [default, *(choose_variant(sizes, target, plan) for plan in others)]
    requests = [kernel.request(variant, sizes, symbols, target) for variant in variants]
    tensors = made_up(device, kernel.buffers, [request.sizes for request in requests])
    runs = [trial(device.launcher(request), len(kernel.scalars), tensors) for request in requests]
    seconds = median_seconds(device, runs)
    for variant, time in zip(variants, seconds, strict=True):
        plan = format_plan(variant.plan)
        log.debug("%s at %s: %.1f us for %s", kernel.name, sizes.extents, time * 1e6, plan)
    seconds[0] /= MARGIN
    return variants[seconds.index(min(seconds))].plan
