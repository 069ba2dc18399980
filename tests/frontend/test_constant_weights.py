"""Weights are packed once, and again after any write."""

import gc

import pytest
import torch
from harness import Compiled, assert_as_accurate
from operators.exactly import normal

from mlirfuse import packed_weights
from mlirfuse.options import Options


@pytest.fixture
def packings(monkeypatch):
    """A list that grows with each packing."""
    done, watch = [], packed_weights._watch
    monkeypatch.setattr(packed_weights, "_watch", lambda weights: done.append(1) or watch(weights))
    return done


def layer_and_input(columns=96):
    torch.manual_seed(0)
    return torch.nn.Linear(401, columns).requires_grad_(False), normal(2, 23, 401)


def assert_is_current(compiled, layer, x):
    exact = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    eager = torch.nn.functional.linear(x, layer.weight.clone(), layer.bias)
    assert_as_accurate(compiled(x), eager, exact)


def test_every_write_is_noticed(packings):
    layer, x = layer_and_input()
    compiled, earlier_view = Compiled(layer, pack_weights=True), layer.weight.data[5]
    negate = Compiled(lambda weight: weight.neg_())
    writes = [
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.data.add_(1 / 64),
        lambda: earlier_view.zero_(),
        lambda: layer.load_state_dict(layer.state_dict() | {"weight": normal(96, 401) / 20}),
        lambda: setattr(layer.weight, "data", normal(96, 401, seed=1) / 20),
        lambda: negate(layer.weight.data),
        lambda: torch.from_dlpack(layer.weight.data).mul_(3),
    ]
    for count, write in enumerate(writes, 1):
        write()
        for _ in range(2):
            assert_is_current(compiled, layer, x)
        assert len(packings) == count
    (plan,) = compiled.plans
    assert "right=in-place" in plan


def test_weights_that_numpy_sees_are_packed_at_every_call():
    layer, x = layer_and_input()
    array, compiled = layer.weight.numpy(), Compiled(layer, pack_weights=True)
    for _ in range(2):
        array *= 2
        with pytest.warns(UserWarning, match="packs weights at every call"):
            assert_is_current(compiled, layer, x)
    assert "right=in-place" in compiled.plans[0]


def test_one_pack_serves_any_rows_and_dies_with_its_weights(packings):
    layer, x = layer_and_input()
    compiled = Compiled(layer, "cpu:isa=portable", dynamic=True, pack_weights=True)
    for each in (x, x[:, :2].clone(), normal(3, 500, 401)):
        assert_is_current(compiled, layer, each)
    assert len(packings) == len(compiled.graphs) == 1 and "right=in-place" in compiled.plans[0]
    gc.collect()
    before = len(packed_weights._packs)
    layer.weight.data = layer.weight.clone()
    assert len(packed_weights._packs) == before - 1


def test_inductors_freezing_asks_for_it():
    assert Options.of(None, {"freezing": True}).pack_weights
