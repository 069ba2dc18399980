"""Times a few plans near the default one, and remembers the fastest."""

import logging
import weakref
from collections.abc import Sequence

from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.variants.binaries import describe
from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.driver.variants.trials import made_up, median_seconds, trial
from mlirfuse.schedule.choices import choose_variant
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.neighbours import neighbours
from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import Variant
from mlirfuse.schedule.transforms import format_plan, parse_plan

log = logging.getLogger(__name__)

# A plan must beat the default by this factor, so that noise doesn't unseat it.
MARGIN = 1.02
_winners: weakref.WeakKeyDictionary[FusedKernel, dict[str, Plan]] = weakref.WeakKeyDictionary()


def tuned(kernel: FusedKernel, default: Variant, sizes: Sizes, symbols: Sequence[int]) -> Variant:
    """Sizes of one magnitude share a winner, as far as it is legal for them."""
    target = kernel.device.target
    if kernel.pinned is not None or kernel.checks_indices or not sizes.points:
        return default  # made-up indices could be out of range
    cache, magnitudes = DiskCache.default(), [extent.bit_length() for extent in sizes.extents]
    key = cache.key(
        "winner",
        kernel.source,
        repr((default.plan, default.size_class, magnitudes)),
        describe(target),
    )
    winners = _winners.setdefault(kernel, {})
    if key not in winners:
        if (stored := cache.get(key)) is None:
            stored = format_plan(_fastest(kernel, default, sizes, symbols)).encode()
            cache.put(key, stored)
        winners[key] = parse_plan(stored.decode())
    if winners[key] == default.plan or objection(winners[key], sizes, target):
        return default
    variant = choose_variant(sizes, target, winners[key])
    return kernel.bounded(
        Variant(variant.plan, variant.size_class, "the fastest of the plans that were timed"), sizes
    )


def _fastest(kernel: FusedKernel, default: Variant, sizes: Sizes, symbols: Sequence[int]) -> Plan:
    device = kernel.device
    variants = [
        default,
        *(
            choose_variant(sizes, device.target, p)
            for p in neighbours(default.plan, sizes, device.target)
        ),
    ]
    filled = [kernel.with_parts(variant, sizes, symbols) for variant in variants]
    launches = [
        kernel.launcher_of(device.binary(kernel.name, kernel.source, variant), variant, sizes, own)
        for variant, own in zip(variants, filled, strict=True)
    ]
    tensors = made_up(device, kernel.buffers, filled)
    seconds = median_seconds(device, [trial(run, len(kernel.scalars), tensors) for run in launches])
    for variant, time in zip(variants, seconds, strict=True):
        log.debug(
            "%s at %s: %.1f us for %s",
            kernel.name,
            sizes.extents,
            time * 1e6,
            format_plan(variant.plan),
        )
    seconds[0] /= MARGIN
    return variants[seconds.index(min(seconds))].plan
