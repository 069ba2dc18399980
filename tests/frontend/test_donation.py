"""Results that take the memory of a matmul's product, and those that must not."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, check, numbers

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sliced]

OVERWRITING = {
    "pointwise": lambda y: F.gelu(y).view(4, 5, -1),
    "norm": lambda y: F.layer_norm(y, y.shape[-1:]),
    "two results": lambda y: (y * 2, y + 1),
    "written before its last sweep": lambda y: (y + 1, (y - y.amax(-1, keepdim=True)).amin(-1)),
    "columns": lambda y: y - y.amax(0),
    "scan": lambda y: y.cumsum(-1),
}
SPARING = {
    "is a result": lambda y: (y, y * 2),
    "is viewed by a result": lambda y: (y[1], y * 2),
    "is read later": lambda y: (y * 2) @ y.t(),
    "is aliased by an unknown operator": lambda y: (y.as_strided((3,), (7,)), y * 2),
    "is flipped": lambda y: y.flip(0) + y,
    "is read across": lambda y: y + y[0],
    "is transposed": lambda y: y.t().contiguous(),
    "is of another type": lambda y: y.int(),
}


def overwrites(tail, device, **options):
    fallbacks = {"aten.mm.default"}
    compiled = check(
        lambda a, b: tail(a @ b),
        *(numbers(20, 8), numbers(8, 197)),
        device=device,
        left_to_aten=fallbacks,
        keeps_stages=True,
        **options,
    )
    hosts = [s.text for r in compiled.graphs[0].regions for s in r.stages if s.name == "group"]
    return any("memref.cast" in host for host in hosts)


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("tail", OVERWRITING)
def test_a_dying_product_is_overwritten(tail, dynamic, device):
    assert overwrites(OVERWRITING[tail], device, dynamic=dynamic)


@pytest.mark.parametrize("tail", SPARING)
def test_a_product_is_spared_if_it(tail, device):
    assert not overwrites(SPARING[tail], device)


def test_an_argument_is_never_overwritten(device):
    x = numbers(20, 197)
    check(lambda x: x * 2, x, device=device)
    assert torch.equal(x, numbers(20, 197))
