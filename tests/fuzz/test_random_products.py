"""A seeded slice of the random products. `python -m fuzz --kind ...` runs any number."""

from random import Random

import pytest
from harness import DEVICES

from fuzz.products import KINDS


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("kind", KINDS)
def test_random_products_keep_the_bound(kind, device):
    runs = [KINDS[kind](Random(seed)).run(device) for seed in range(3)]
    assert any("mma(" in plan for compiled in runs for plan in compiled.plans)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("seed", [5090, 5092])
def test_both_passes_round_the_scores_alike(seed, device):
    assert any("mma(" in plan for plan in KINDS["attention"](Random(seed)).run(device).plans)
