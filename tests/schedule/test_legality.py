"""An illegal plan gets its reason, and the heuristics only give legal ones."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlirfuse.errors import OptionError
from mlirfuse.schedule.choices import choose_variant, general_variant
from mlirfuse.schedule.facts import plain_reduction
from mlirfuse.schedule.legality import objection
from mlirfuse.schedule.transforms import parse_plan
from mlirfuse.targets import parse_target

ROWS = "reorder(0, 1) merge(rows=1)"
BLOCK = f"{ROWS} bind(lanes=128)"


def row_sums(length=4096, **facts):
    return replace(plain_reduction([64, length], [1]).facts, **facts).at([])


@pytest.mark.parametrize(
    ("target", "plan", "kernel", "reason"),
    [
        ("cpu", "reorder(0)", {}, "has 2 axes"),
        ("cpu", "reorder(1, 0) merge(rows=1)", {}, "must be the reduced ones"),
        ("cpu", f"{ROWS} unroll(2, transposed)", {}, "a transposed tile needs"),
        ("cpu", f"{ROWS} vectorize(rows, 8)", {"partials": 1}, "a reduction across rows"),
        ("cpu", f"{ROWS} rfactor(online)", {}, "has an online form"),
        ("cpu", f"{ROWS} rfactor(online)", {"length": 0, "sweeps": 2}, "an empty row"),
        ("cpu", f"{ROWS} rfactor(parts)", {"scans": 1}, "a scan that shares its kernel"),
        ("cpu", f"{ROWS} rfactor(parts)", {"partials": 1}, "also reduced across"),
        ("cpu", f"{ROWS} vectorize(rows, 8) unroll(4, apart)", {}, "can lie apart"),
        ("cpu", BLOCK, {}, "bind is for GPUs"),
        ("cpu", f"{ROWS} compute_at(shared)", {}, "in cache or in memory"),
        ("cpu", f"{ROWS} vectorize(rows, 64) split(rows=1024)", {}, "overflow the stack"),
        ("cpu", f"{ROWS} rfactor(parts) compute_at(cache)", {}, "only whole contiguous rows"),
        ("sm_90", f"{ROWS} bind(lanes=8)", {}, "a block of 8 threads"),
        ("sm_90", f"{ROWS} split(rows=4) bind(lanes=512)", {}, "a block of 2048 threads"),
        ("sm_90", f"{ROWS} bind(lanes=1024, blocks=3)", {}, "do not fit a multiprocessor"),
        ("sm_80", f"{ROWS} bind(lanes=128, cluster=2)", {}, "sm_80 has no clusters"),
        ("sm_90", f"{ROWS} bind(lanes=128, cluster=2) rfactor(parts)", {}, "a cluster is for"),
        ("sm_90", f"{BLOCK} compute_at(cache)", {}, "for the CPU"),
        ("sm_90", f"{BLOCK} compute_at(registers)", {}, "cannot stay in registers"),
    ],
)
def test_reasons(target, plan, kernel, reason):
    sizes, target = row_sums(**kernel), parse_target(target)
    assert reason in objection(parse_plan(plan), sizes, target)
    with pytest.raises(OptionError, match=f"is illegal: .*{reason}"):
        choose_variant(sizes, target, parse_plan(plan))


def test_legality_follows_the_size():
    plan = parse_plan(f"{BLOCK} vectorize(swept, 4) unroll(8) compute_at(registers)")
    target = parse_target("sm_90")
    assert choose_variant(row_sums(128 * 4 * 8), target, plan).plan == plan
    assert objection(plan, row_sums(128 * 4 * 8 + 1), target) is not None


extents = st.integers(1, 11).flatmap(lambda bits: st.integers(2, 1 << bits))


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.tuples(extents, extents, extents),
    st.sets(st.integers(0, 2), min_size=1).map(sorted),
    st.sampled_from(["cpu:isa=avx2,cores=16", "sm_80", "sm_86", "sm_90", "sm_120"]).map(
        parse_target
    ),
)
def test_chosen_and_general_plans_are_legal(shape, dimensions, target):
    sizes = plain_reduction(shape, dimensions)
    chosen = choose_variant(sizes, target)
    assert "illegal" not in chosen.reason
    assert objection(chosen.plan, sizes, target) is None
    assert objection(general_variant(sizes, target, "").plan, sizes, target) is None
