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
