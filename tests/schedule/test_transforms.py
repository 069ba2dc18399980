"""Each loop transform alone, and the text of a plan."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlirfuse.errors import OptionError
from mlirfuse.schedule.plan import MmaPlan, Plan, ProductPlan, Promotion
from mlirfuse.schedule.transforms import TRANSFORMS, format_plan, parse_plan
from mlirfuse.tiling import Packing

START = "reorder(0, 1, 2) merge(rows=1)"
EFFECTS = {
    "reorder(2, 0, 1)": {"outer": (2,), "inner": (0, 1)},
    "merge(rows=2)": {"outer": (0, 1), "inner": (2,)},
    "merge(rows=0)": {"outer": (), "inner": (0, 1, 2)},
    "split(rows=8)": {"rows_per_tile": 8},
    "jam(3)": {"jam": (3,)},
    "vectorize(swept, 8)": {"vector": 8},
    "vectorize(rows, 4)": {"vector": 4, "across": True},
    "unroll(3)": {"unroll": 3},
    "unroll(4, transposed)": {"unroll": 4, "transposed": True},
    "unroll(3, staged)": {"unroll": 3, "staged": True},
    "rfactor(phases)": {"peeled": True},
    "bind(lanes=64, cluster=2, blocks=3)": {"threads_per_row": 64, "cluster": 2, "blocks": 3},
    "rfactor(parts)": {"split": True},
    "rfactor(online, levels=2)": {"online": True, "levels": 2},
    "mma(rows=2, columns=4, depth=3, stages=2)": {"mma": MmaPlan(2, 4, 3, 2)},
    "launch(early)": {"early": True},
    "compute_at(shared)": {"promotion": Promotion.SHARED},
}


@pytest.mark.parametrize("step", EFFECTS)
def test_a_transform_changes_only_its_own_decision(step):
    assert parse_plan(f"{START} {step}") == replace(Plan((0,), (1, 2)), **EFFECTS[step])


def test_gemm_replaces_every_other_decision():
    step = "gemm(tile=6x2x8, left=in-place, right=gather)"
    plan = parse_plan(f"{START} {step}")
    assert plan == Plan(product=ProductPlan(6, 2, 8, Packing.IN_PLACE, Packing.GATHER))
    assert format_plan(plan) == step


def test_every_transform_is_covered():
    assert {step.partition("(")[0] for step in EFFECTS} == set(TRANSFORMS) - {"gemm"}


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("reorder(0, 0)", "not an order of the axes"),
        ("merge(rows=4)", "cannot merge 4 of 3 axes"),
        ("split(rows=0)", "a number from 1 to"),
        ("vectorize(columns, 4)", "'rows' and 'swept'"),
        ("vectorize(swept, 6)", "a power of two"),
        ("vectorize(swept)", "lanes"),
        ("unroll(3, transposed)", "a power of two"),
        ("unroll(many)", "a number from 1 to"),
        ("bind(warps=4)", "warps"),
        ("rfactor(twice)", "'parts', 'online' and 'phases'"),
        ("compute_at(disk)", "the places are"),
        ("gemm(tile=8x3, left=gather, right=gather)", "such as 8x3x16"),
        ("tile(4)", "expected one of reorder"),
        ("unroll(4", "expected one of reorder"),
    ],
)
def test_a_bad_step_is_named(step, reason):
    with pytest.raises(OptionError, match=reason) as refusal:
        parse_plan(f"{START} {step}")
    assert step in str(refusal.value)


@st.composite
def plans(draw):
    def power(largest):
        return 1 << draw(st.integers(0, largest))

    axes = tuple(draw(st.permutations(range(draw(st.integers(0, 4))))))
    rows = draw(st.integers(0, len(axes)))
    flags = {name: draw(st.booleans()) for name in ("across", "transposed", "split", "online")}
    return Plan(
        axes[:rows],
        axes[rows:],
        vector=power(6),
        unroll=power(5) if flags["transposed"] else draw(st.integers(1, 32)),
        rows_per_tile=power(10),
        threads_per_row=power(10),
        cluster=power(3),
        blocks=draw(st.integers(1, 32)),
        levels=draw(st.integers(1, 4)),
        promotion=draw(st.sampled_from(Promotion)),
        **flags,
    )


@settings(deadline=None, derandomize=True, database=None)
@given(plans())
def test_text_round_trip(plan):
    assert parse_plan(format_plan(plan)) == plan
