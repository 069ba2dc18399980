"""Where a launch has only some of the multiprocessors, no block may wait for all the others."""

from dataclasses import replace

import pytest
import torch
from harness import Compiled, check, device_named, numbers


def normalised(x):
    return (x / 4).softmax(-1)


def in_both_directions(x):
    y = x - x.amax(-1, keepdim=True)
    return y, y.sum(0)


@pytest.mark.parametrize("fn", [normalised, in_both_directions])
def test_each_part_gets_a_plan_that_it_can_run(fn, monkeypatch):
    gpu, compiled, x = device_named("emulator"), Compiled(fn, "emulator"), numbers(2, 1 << 15)
    launched, launcher_for = [], type(gpu).launcher_for

    def watched(self, request, sized):
        run = launcher_for(self, request, sized)
        blocks_meet = sized.cooperative or request.binary.launch.cluster > 1
        return lambda *arguments: launched.append(blocks_meet) or run(*arguments)

    monkeypatch.setattr(type(gpu), "launcher_for", watched)
    part = replace(gpu.target, sms=2, cluster=1, cooperative=0)
    for target in (gpu.target, part, gpu.target, part):
        launched.clear()
        monkeypatch.setattr(type(gpu), "available", lambda _, target=target: target)
        check(fn, x, compiled=compiled)
        assert any(launched) == (target is gpu.target)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("fn", [normalised, in_both_directions, lambda x: x.cumsum(-1)])
@pytest.mark.parametrize("shape", [(2, 1 << 20), (40, 1 << 17)])
def test_a_green_context_stays_current(fn, shape):
    from cuda.bindings import driver

    compiled, x = Compiled(fn, "cuda"), numbers(*shape).cuda()
    check(fn, x, compiled=compiled)
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(green.Stream()):
        assert device_named("cuda").available().sms == 16
        check(fn, x, compiled=compiled)
    torch.cuda.synchronize()
    green.set_context()
    try:
        before = int(driver.cuCtxGetCurrent()[1])
        check(fn, x, compiled=compiled)
        assert int(driver.cuCtxGetCurrent()[1]) == before
    finally:
        green.pop_context()
    check(fn, x, compiled=compiled)
