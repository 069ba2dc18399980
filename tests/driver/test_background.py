"""A new size is served at once under `background_compile`, and by few variants without it."""

import os
import random

import pytest
import torch
from harness import Compiled, check, numbers

from mlirfuse.driver.variants import background, kernel
from mlirfuse.schedule.choices import choose_variant, stand_in
from mlirfuse.schedule.facts import plain_reduction
from mlirfuse.targets import parse_target


def row_sum(x):
    return x.sum(1)


@pytest.fixture
def requests(monkeypatch):
    """The plan of each request, and whether this process compiled anything for it."""
    seen, request, compile_here = [], kernel.FusedKernel.request, kernel.cached_binary

    def watched(self, variant, *rest):
        seen.append(variant.plan)
        return request(self, variant, *rest)

    def compiling(*arguments):
        seen.append("compiled")
        return compile_here(*arguments)

    monkeypatch.setattr(kernel.FusedKernel, "request", watched)
    monkeypatch.setattr(kernel, "cached_binary", compiling)
    return seen


def test_a_known_variant_serves_until_the_sizes_own_is_there(requests):
    compiled = check(row_sum, numbers(5, 20), dynamic=True, background_compile=True)
    first = requests[-1]
    requests.clear()
    check(row_sum, numbers(7, 300), compiled=compiled)
    assert requests == [first]
    background._jobs(os.getpid()).join()
    check(row_sum, numbers(7, 300), compiled=compiled)
    _, own = requests
    assert own.vector * own.unroll > first.vector * first.unroll


def test_the_call_compiles_what_the_background_could_not(requests, monkeypatch):
    monkeypatch.setattr(kernel, "compile_later", lambda *job: jobs.append(job))
    jobs, compiled = [], check(row_sum, numbers(5, 20), dynamic=True, background_compile=True)
    for width in (300, 301):
        check(row_sum, numbers(7, width), compiled=compiled)
    ((_, listener),) = jobs
    listener(None)
    requests.clear()
    check(row_sum, numbers(7, 300), compiled=compiled)
    assert requests[0] == "compiled"


def test_deterministic_calls_wait(requests):
    torch.use_deterministic_algorithms(True)
    try:
        compiled = check(row_sum, numbers(5, 20), dynamic=True, background_compile=True)
        check(row_sum, numbers(7, 300), compiled=compiled)
    finally:
        torch.use_deterministic_algorithms(False)
    assert requests.count("compiled") == 2


def test_a_variant_that_would_sum_less_accurately_is_no_stand_in():
    target = parse_target("cpu:cores=1")
    short, longer, longest = (plain_reduction([4, n], [1]) for n in (20, 300, 1 << 24))
    known = [choose_variant(short, target)]
    assert stand_in(choose_variant(longer, target), known, longer, target) == known[0]
    assert stand_in(choose_variant(longest, target), known, longest, target) is None


def test_columns_of_any_size_share_a_few_plans(monkeypatch):
    kernels, chooser = [], random.Random(0)
    monkeypatch.setattr(kernel.FusedKernel, "_announce", lambda self, *_: kernels.append(self))
    Compiled(lambda x: x.softmax(0), dynamic=True)(numbers(5, 20))
    target = parse_target("cpu:cores=2,cache=1048576")
    shapes = ([int(2 ** chooser.uniform(1, 12)) for _ in range(2)] for _ in range(200))
    plans = {kernels[0].choose(shape, (), target)[0].plan for shape in shapes}
    assert len({(p.rows_per_tile * p.vector, p.unroll * p.vector, p.levels) for p in plans}) <= 8
