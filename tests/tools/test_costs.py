"""The table by cost that opens a report."""

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled

import mlirfuse


def costs(fn, *arguments, **settings):
    return mlirfuse.explain(fn, *arguments, strict=True, **settings).costs


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_library_call_has_its_shapes_line_bytes_and_time(dynamic):
    def fn(x, w):
        return F.linear(x, w).relu()

    report = mlirfuse.explain(fn, torch.ones(8, 16), torch.ones(32, 16), dynamic=dynamic)
    call, kernel = sorted(report.costs, key=lambda cost: cost.kind)
    assert (call.name, call.shapes, call.calls) == ("aten.mm", "f32[8, 16], f32[16, 32].T", 1)
    assert call.lines == kernel.lines == ((__file__, fn.__code__.co_firstlineno + 1),)
    assert call.bytes_moved == 4 * (8 * 16 + 16 * 32 + 8 * 32)
    assert report.fallbacks[0].operations == 2 * 8 * 16 * 32
    assert min(call.seconds, call.floor, kernel.seconds, kernel.floor) > 0
    assert [cost.seconds for cost in report.costs] == sorted([call.seconds, kernel.seconds])[::-1]
    assert call.share == pytest.approx(call.seconds / (call.seconds + kernel.seconds))
    assert str(report).splitlines()[2].split()[:3] == ["share", "time", "floor"]


def test_a_call_that_cannot_run_at_the_hinted_sizes_is_still_listed():
    def fn(x, w):
        return x.unflatten(1, (2, -1))[:, 1] @ w

    x = torch.ones(8, 48)
    torch._dynamo.maybe_mark_dynamic(x, 1)
    report = mlirfuse.explain(fn, x, torch.ones(24, 5), hints={"x": {1: 4096}})
    assert [(call.op, call.shapes) for call in report.fallbacks] == [
        ("aten.mm.default", "f32[8, 2048], f32[24, 5]")
    ]


def test_without_the_device_arithmetic_and_bytes_decide():
    def fn(x, y):
        return x @ x, y + 1, x + 1

    table = costs(fn, torch.ones(512, 512), torch.ones(1 << 20), target="sm_90")
    assert table[0].name == "aten.mm"
    assert table[0].bytes_moved < table[1].bytes_moved
    assert {(cost.seconds, cost.floor) for cost in table} == {(None, None)}


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda x: x.t().contiguous(), "copy"),
        (lambda x: torch.cat([x, x[:1]]), "copy"),
        (lambda x: x.slice_scatter(x[:1], 0, 3, 4), "copy"),
        (lambda x: torch.cat([x] * 9, 1), "copy"),
        (lambda x: torch.where(x > 0, x, 0), "kernel"),
        (torch.zeros_like, "kernel"),
    ],
)
def test_a_copy_is_never_at_its_floor(fn, kind):
    (cost,) = costs(fn, torch.ones(8, 16))
    assert (cost.kind, cost.floor == 0) == (kind, kind == "copy")


def test_a_copy_of_a_whole_cache_outweighs_its_update():
    def step(cache, position, new):
        return cache.index_copy(0, position, new)

    def step_in_place(cache, position, new):
        cache.index_copy_(0, position, new)

    arguments = torch.ones(4096, 64), torch.tensor([5]), torch.ones(1, 64)
    dearest = costs(step, *arguments)[0]
    assert (dearest.kind, dearest.bytes_moved) == ("copy", 2 * arguments[0].nbytes)
    assert sum(cost.bytes_moved for cost in costs(step_in_place, *arguments)) < 4096


def test_autotuning_makes_up_no_indices_either():
    def step(cache, position, new):
        return cache.index_copy_(0, position, new).sum()

    compiled, cache = Compiled(step, autotune=True), torch.zeros(64, 4096)
    assert compiled(cache, torch.tensor([5]), torch.ones(1, 4096)) == cache[5].sum() == 4096
    assert not compiled.fallbacks


def test_a_graph_that_runs_again_counts_again():
    def layer(x):
        x = (x @ x).sin()
        torch._dynamo.graph_break()
        return x

    def model(x):
        for _ in range(5):
            x = layer(x)
        return x

    assert [cost.calls for cost in costs(model, torch.ones(4, 4))] == [5, 5]


def test_a_kernel_that_a_list_shares_has_a_row_for_each_length():
    tensors = [torch.ones(length) for length in (5000, 5000, 7000)]
    table = costs(lambda tensors: torch._foreach_sqrt(tensors), tensors)
    rows = {(cost.shapes, cost.calls, cost.bytes_moved) for cost in table}
    assert rows == {("5000", 2, 80_000), ("7000", 1, 56_000)}


def test_a_chain_counts_each_block_of_rows():
    x, w = torch.ones(2048, 64), torch.ones(64, 512)
    table = costs(lambda x, w: (x @ w).amax(1), x, w, target="cpu:cache=65536")
    assert {cost.kind for cost in table} == {"kernel"}
    assert min(cost.calls for cost in table) > 1
    assert min(cost.seconds for cost in table) > 0
    assert sum(cost.bytes_moved for cost in table) >= 2 * 4 * 2048 * 512


def test_timing_runs_no_custom_operator_draws_no_number_and_survives_a_refusal():
    runs = []

    @torch.library.custom_op("costs_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        runs.append(x)
        return x.clone()

    noted.register_fake(torch.empty_like)

    def fn(x, counts):
        return noted(x), torch.poisson(x), torch.repeat_interleave(counts, output_size=3)

    state = torch.get_rng_state()
    table = costs(fn, torch.ones(4), torch.tensor([1, 2]))
    assert {cost.name: cost.seconds is not None for cost in table} == {
        "costs_test.noted": False,
        "aten.poisson": True,
        "aten.repeat_interleave.Tensor": False,
    }
    assert len(runs) == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_a_size_that_data_decides_is_unknown():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (cost,) = costs(torch.nonzero, torch.ones(4))
    assert (cost.shapes, cost.bytes_moved, cost.seconds) == ("f32[4]", 0, None)
