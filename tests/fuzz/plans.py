"""Replaces the planner's choices with random legal plans."""

import contextlib
from dataclasses import replace
from unittest import mock

from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.runtime.region import CompiledRegion
from mlirfuse.schedule.choices import choose_variant, general_variant
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.plan import Promotion
from mlirfuse.schedule.transforms import format_plan
from mlirfuse.targets import GpuTarget

ATTEMPTS = 30
# Beyond these, a plan only takes long to compile or to emulate.
MOST_ELEMENTS_IN_TILE = 64
MOST_THREADS_IN_GRID = 1 << 17

ANYWHERE = {
    "across": (False, True),
    "vector": (1, 2, 4, 8, 16),
    "unroll": (1, 2, 3, 4, 5, 8),
    "transposed": (False, True),
    "rows_per_tile": (1, 2, 4, 8, 32),
    "split": (False, True),
    "online": (False, True),
}
ON_CPU = {
    **ANYWHERE,
    "apart": (False, True),
    "streaming": (False, True),
    "levels": (1, 2, 3, 4),
    "promotion": (Promotion.NOWHERE, Promotion.CACHE),
}
ON_GPU = {
    **ANYWHERE,
    "staged": (False, True),
    "peeled": (False, True),
    "threads_per_row": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "cluster": (1, 1, 2, 4, 8),
    "blocks": (1, 2, 4),
    "promotion": (Promotion.NOWHERE, Promotion.REGISTERS, Promotion.SHARED),
}


def random_plan(random, plan, sizes, target):
    """A random walk through legal plans, from `plan`."""
    if plan.product is not None:
        return plan
    on_gpu = isinstance(target, GpuTarget)
    choices = ON_GPU if on_gpu else ON_CPU
    for _ in range(random.choice([3, 10, ATTEMPTS])):
        names = random.sample(list(choices), random.choice([1, 2, 3]))
        other = replace(plan, **{name: random.choice(choices[name]) for name in names})
        if not on_gpu and random.random() < 0.1:
            other = replace(other, jam=tuple(random.choice([1, 1, 2, 3]) for _ in sizes.parallel))
        if random.random() < 0.15:
            rows, inner = (random.sample(axes, len(axes)) for axes in (other.outer, other.inner))
            cut = len(rows) if sizes.reduced else random.randint(0, len(rows + inner))
            other = replace(other, outer=(*rows, *inner)[:cut], inner=(*rows, *inner)[cut:])
        cheap = other.vector * other.unroll <= MOST_ELEMENTS_IN_TILE and not (
            on_gpu
            and sizes.count(other.outer) * other.threads_per_row * other.cluster
            > MOST_THREADS_IN_GRID
        )
        spellable = other.transposed + other.staged + other.apart <= 1 and not (
            other.transposed and other.unroll & (other.unroll - 1)
        )
        if cheap and spellable and objection(other, sizes, target) is None:
            plan = other
    return plan


@contextlib.contextmanager
def replanning(random, log):
    """Every call plans afresh: at random, or as usual if `random` is None. `log` gets the plans."""
    choose, bind = FusedKernel.choose, CompiledRegion.bind

    def choose_at_random(kernel, *arguments):
        (variant, sizes), target = choose(kernel, *arguments), arguments[-1]
        if random and random.random() < 0.08:
            variant = general_variant(sizes, target, "at random")
        elif random and (plan := random_plan(random, variant.plan, sizes, target)) != variant.plan:
            variant = choose_variant(sizes, target, plan)
        log.append(
            f"{kernel.name} {sizes.extents} {format_plan(variant.plan)} [{variant.size_class}]"
        )
        return variant, sizes

    def bind_once(region, key):
        try:
            return bind(region, key)
        finally:
            region._bindings.clear()

    with (
        mock.patch.object(FusedKernel, "choose", choose_at_random),
        mock.patch.object(CompiledRegion, "bind", bind_once),
    ):
        yield
