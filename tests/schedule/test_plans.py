"""One small case for every kind of plan, pinned so that it doesn't depend on the heuristics."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, check, device_named, numbers, on

import mlirfuse
from mlirfuse.driver.variants import autotune
from mlirfuse.errors import CompileError, OptionError
from mlirfuse.schedule.transforms import parse_plan

GPUS = [device for device in DEVICES if device != "cpu"]
LINE, ROWS = "reorder(0) merge(rows=0)", "reorder(0, 1) merge(rows=1)"
INTERLEAVED = "reorder(0, 1, 2) merge(rows=1)"
REGISTERS, SHARED = "compute_at(registers)", "compute_at(shared)"
ALONG, ACROSS = f"{ROWS} vectorize(swept, 4)", f"{ROWS} vectorize(rows, 4)"


def centred(x, axes=-1):
    y = x - x.amax(axes, keepdim=True)
    return y * y.amin(axes, keepdim=True), y.sum(axes)


def centred_columns(x):
    return centred(x, 0)


def centred_channels(x):
    return centred(x, (0, 2))


def summed(x):
    return x.sum(-1), *x.max(-1)


def summed_columns(x):
    return summed(x.t())


def scanned(x):
    return (x * 2).cumsum(-1) + x


def scanned_columns(x):
    return x.cumsum(0), *x.cummax(0)


def plus_transpose(x):
    return x + x.view(x.shape[::-1]).t()


def centred_sum(x):
    return centred(plus_transpose(x))


def reduced_across_rows(x):
    y = x - x.amax(-1, keepdim=True)
    return y, y.sum(0), y.amin()


def doubled(x):
    return x[1:] * 2


GPU_PLANS = {
    "pointwise": (
        doubled,
        [3002],
        f"{LINE} vectorize(swept, 4) unroll(2) bind(lanes=64) rfactor(parts) {REGISTERS}",
    ),
    "lane": (centred, [70, 4], f"{ALONG} split(rows=32) {REGISTERS}"),
    "sub_warp": (centred, [37, 24], f"{ALONG} split(rows=16) unroll(2) bind(lanes=4) {REGISTERS}"),
    "odd_width": (centred, [9, 197], f"{ALONG} split(rows=2) unroll(2) bind(lanes=32) {REGISTERS}"),
    "odd_width_streamed": (centred, [3, 1501], f"{ALONG} unroll(2) bind(lanes=64)"),
    "registers": (centred, [3, 1000], f"{ALONG} unroll(2) bind(lanes=128) {REGISTERS}"),
    "shared": (centred, [3, 3000], f"{ALONG} unroll(2) bind(lanes=128) {SHARED}"),
    "shared_odd": (centred, [3, 3001], f"{ALONG} unroll(2) bind(lanes=128) {SHARED}"),
    "cluster_registers": (
        centred,
        [3, 1900],
        f"{ALONG} unroll(2) bind(lanes=64, cluster=4) {REGISTERS}",
    ),
    "cluster_shared": (centred, [3, 3001], f"{ALONG} bind(lanes=64, cluster=2) {SHARED}"),
    "grid_waiting": (centred, [3, 5000], f"{ALONG} bind(lanes=64) rfactor(parts)"),
    "grid_shared": (centred, [3, 5000], f"{ALONG} bind(lanes=64) rfactor(parts) {SHARED}"),
    "last_block": (summed, [3, 5003], f"{ALONG} bind(lanes=64) rfactor(parts)"),
    "scan_by_tiles": (scanned, [3, 1501], f"{ALONG} unroll(2) bind(lanes=64)"),
    "look_back": (scanned, [2, 9001], f"{ALONG} bind(lanes=32) rfactor(parts) {REGISTERS}"),
    "look_back_columns": (
        scanned_columns,
        [301, 20],
        f"{ACROSS} split(rows=8) unroll(2) bind(lanes=8) rfactor(parts) {REGISTERS}",
    ),
    "columns_registers": (
        centred_columns,
        [30, 44],
        f"{ACROSS} split(rows=8) unroll(4) bind(lanes=8) {REGISTERS}",
    ),
    "columns_last_block": (
        summed_columns,
        [501, 44],
        f"{ACROSS} split(rows=8) unroll(2) bind(lanes=8) rfactor(parts)",
    ),
    "columns_waiting": (
        centred_columns,
        [501, 44],
        f"{ACROSS} split(rows=8) unroll(2) bind(lanes=8) rfactor(parts)",
    ),
    "interleaved": (
        centred_channels,
        [5, 3, 49],
        f"{INTERLEAVED} vectorize(swept, 4) bind(lanes=64)",
    ),
    "transposed": (
        plus_transpose,
        [36, 44],
        f"reorder(1, 0) merge(rows=1) vectorize(rows, 4) split(rows=8) "
        f"unroll(4, transposed) bind(lanes=8) rfactor(parts) {REGISTERS}",
    ),
    "staged": (
        plus_transpose,
        [37, 45],
        f"{ALONG} split(rows=16) unroll(2, staged) bind(lanes=4) rfactor(parts) {REGISTERS}",
    ),
    "staged_rows": (
        centred_sum,
        [37, 45],
        f"{ALONG} split(rows=16) unroll(2, staged) bind(lanes=4)",
    ),
    "staged_columns": (
        centred,
        [301, 7],
        f"{ACROSS} split(rows=32) unroll(7, staged) {REGISTERS}",
    ),
}
COLUMN_PARTIALS = {
    "registers": f"{ALONG} split(rows=4) unroll(3) bind(lanes=32) {REGISTERS}",
    "cluster": f"{ALONG} unroll(2) bind(lanes=32, cluster=2) {REGISTERS}",
    "memory": f"{ALONG} bind(lanes=32)",
    "row_ahead": f"{ALONG} bind(lanes=32, blocks=4) rfactor(parts) {REGISTERS}",
    "peeled": f"{ALONG} split(rows=8) unroll(5) bind(lanes=16) rfactor(phases) {REGISTERS}",
    "peeled_blocks": f"{ALONG} bind(lanes=128, blocks=3) rfactor(phases) {REGISTERS}",
    "peeled_splits": f"{ALONG} bind(lanes=32, blocks=4) rfactor(parts, phases) {REGISTERS}",
}
CPU_PLANS = {
    "cache": (centred, [5, 197], f"{ROWS} vectorize(swept, 8) unroll(2) compute_at(cache)"),
    "splits": (centred, [2, 70001], f"{ROWS} vectorize(swept, 8) rfactor(parts, levels=3)"),
    "apart": (summed, [3, 9001], f"{ROWS} vectorize(swept, 8) unroll(3, apart)"),
    "apart_splits": (
        centred,
        [2, 70001],
        f"{ROWS} vectorize(swept, 8) unroll(4, apart) rfactor(parts)",
    ),
    "columns": (centred_columns, [301, 44], f"{ROWS} vectorize(rows, 8) split(rows=2) unroll(4)"),
    "short_rows": (centred, [70, 3], f"{ROWS} vectorize(rows, 8) unroll(2, transposed)"),
    "scan_splits": (scanned, [2, 70001], f"{ROWS} vectorize(swept, 8) rfactor(parts)"),
}


def assert_exact(compiled, fn, x):
    for _ in range(2):  # the second launch meets the counters that the first one left
        torch.testing.assert_close(compiled(x), fn(x), rtol=0, atol=0)


def check_pinned(device, fn, shape, plan):
    compiled = Compiled(fn, device, plans={"*": plan})
    assert_exact(compiled, fn, on(device, numbers(*shape)))
    assert list(map(parse_plan, compiled.plans)) == [parse_plan(plan)]


def skip_without_clusters(device, plan):
    if parse_plan(plan).cluster > device_named(device).target.largest_cluster:
        pytest.skip("this GPU has no clusters")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("kind", GPU_PLANS)
def test_gpu_plan(kind, device):
    skip_without_clusters(device, GPU_PLANS[kind][2])
    check_pinned(device, *GPU_PLANS[kind])


@pytest.mark.parametrize("kind", CPU_PLANS)
def test_cpu_plan(kind):
    check_pinned("cpu", *CPU_PLANS[kind])


@pytest.mark.sliced(most=4)
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("kind", COLUMN_PARTIALS)
@pytest.mark.parametrize("width", [300, 299])
def test_column_partials(width, kind, device):
    skip_without_clusters(device, COLUMN_PARTIALS[kind])
    compiled = Compiled(reduced_across_rows, device, plans={"fused_amax_*": COLUMN_PARTIALS[kind]})
    assert_exact(compiled, reduced_across_rows, on(device, numbers(601, width)))
    assert parse_plan(compiled.plans[0]) == parse_plan(COLUMN_PARTIALS[kind])
    assert all(math.prod(last.extents) < 601 * width for last in compiled.kernels[1:])


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_shifted_rows_of_every_short_width(lanes, device):
    plan = f"{ALONG} split(rows={32 // lanes}) unroll(3) bind(lanes={lanes})"
    compiled = Compiled(centred, device, dynamic=True, plans={"*": plan})
    for width in range(2, 40):
        x = on(device, numbers(41, width))
        torch.testing.assert_close(compiled(x), centred(x), rtol=0, atol=0)
    assert {parse_plan(text) for text in compiled.plans} == {parse_plan(plan)}


@pytest.mark.parametrize("device", DEVICES)
def test_column_partials_that_lie_across_the_vectors(device):
    def fn(x):
        y = x - x.amax((1, 2), keepdim=True)
        return y, y.sum(0)

    plan = "reorder(0, 2, 1) merge(rows=1) vectorize(swept, 4)" + " bind(lanes=32)" * (
        device != "cpu"
    )
    compiled = Compiled(fn, device, plans={"fused_amax_*": plan})
    assert_exact(compiled, fn, on(device, numbers(40, 9, 8)[:, :, :5]))
    assert parse_plan(compiled.plans[0]) == parse_plan(plan)


@pytest.mark.parametrize("device", GPUS)
def test_pieces_meet_inside_a_vector_of_an_odd_row(device):
    def fn(x):
        return (x + F.pad(x[:, 256:] * 2, (256, 0)) + torch.cat([x[:, -512:], x[:, 512:]], 1)).sum(
            1
        )

    check_pinned(device, fn, [4, 1501], f"{ALONG} bind(lanes=32)")


@pytest.mark.parametrize("device", GPUS)
def test_random_numbers_do_not_depend_on_the_plan(device):
    def drawn(plan):
        compiled = Compiled(
            lambda x: torch.rand(44, 36, device=x.device).t() + x, device, plans={"*": plan}
        )
        x = on(device, numbers(36, 44))
        torch.manual_seed(0)
        return compiled(x)

    plain, tile = (
        drawn(f"{ROWS} bind(lanes=32)"),
        "split(rows=8) unroll(4, transposed) bind(lanes=8)",
    )
    for order in ("reorder(0, 1)", "reorder(1, 0)"):
        assert torch.equal(drawn(f"{order} merge(rows=1) vectorize(rows, 4) {tile}"), plain)


@pytest.mark.parametrize("device", GPUS)
def test_a_shifted_row_draws_the_same_random_numbers(device):
    def drawn(plan):
        def fn(x):
            return (x[:, 4:] * torch.rand(2, 253, device=x.device)).float().amax(1)

        x = torch.zeros(2, 257, dtype=torch.bfloat16).index_fill_(1, torch.tensor(4), 1)
        torch.manual_seed(0)
        return Compiled(fn, device, plans={"*": plan})(on(device, x))

    shifted = drawn(f"{ROWS} vectorize(swept, 8) bind(lanes=32)")
    assert torch.equal(shifted, drawn(f"{ROWS} bind(lanes=32)"))


@pytest.mark.parametrize("device", GPUS)
def test_an_operand_that_only_the_online_form_reads_twice_is_cached_too(device):
    def fn(x, y):
        weights = (x - x.amax(1, keepdim=True)).exp() * y
        return weights, x - weights.sum(1, keepdim=True).log()

    plans = {"*": f"{ALONG} unroll(2) bind(lanes=64) rfactor(online) {SHARED}"}
    check(fn, numbers(2, 5000), numbers(2, 5000).abs(), device=device, kernels=1, plans=plans)


def test_sm_80_serves_a_long_row_without_a_cluster():
    x = numbers(4, 60000)
    older = check(lambda x: x.softmax(-1), x, device="sm_80:sms=4,shared=98304", kernels=1)
    assert parse_plan(older.plans[0]).cluster == 1


@pytest.mark.parametrize(
    ("device", "plan", "reason"),
    [
        ("sm_80:sms=4", f"{ALONG} bind(lanes=64, cluster=2)", "sm_80 has no clusters"),
        ("emulator", f"{ALONG} bind(lanes=32) {REGISTERS}", "cannot stay in registers"),
        ("emulator", f"{ALONG} bind(lanes=8)", "a block of 8 threads"),
        ("cpu", f"{ALONG} bind(lanes=32)", "bind is for GPUs"),
        ("cpu", "reorder(1, 0) merge(rows=1)", "must be the reduced ones"),
    ],
)
def test_an_illegal_plan_is_refused_with_the_reason(device, plan, reason):
    with pytest.raises((OptionError, CompileError), match=reason):
        Compiled(centred, device, plans={"*": plan})(numbers(3, 1000))


def test_a_staged_operand_takes_shared_memory_in_each_sweep():
    def fn(x, y):
        return centred(x + y.t())

    plan = "reorder(0, 1) merge(rows=1) split(rows=32) vectorize(swept, 4) unroll({}, staged)"
    plan += " bind(lanes=8) compute_at(memory)"
    arguments = numbers(64, 2048), numbers(2048, 64)
    check(fn, *arguments, device="emulator", plans={"*": plan.format(2)})
    with pytest.raises((OptionError, CompileError), match="more shared memory"):
        Compiled(fn, "emulator", plans={"*": plan.format(12)})(*arguments)


def entropy(x):
    return -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)


def kl_divergence(x):
    p, q = F.log_softmax(x, -1), F.log_softmax(x.flip(0) * 0.5, -1)
    return (p.exp() * (p - q)).sum(-1)


def variance(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1)


def log_sum_exp(x):
    return x.logsumexp(-1)


def softmax(x):
    return x.softmax(-1)


def awkward_rows(width):
    x = numbers(20, width) / 4
    x[0, : width // 2] = x[1, width // 2 :] = x[2] = x[3, 7] = -math.inf
    x[4, 0] = x[5, -1] = math.inf
    x[6, width // 3] = math.nan
    x[7, : width // 2] = -1e4
    x[8] += torch.linspace(-60, 60, width)
    x[9] += 1000
    return x


@pytest.mark.sliced
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fn", [log_sum_exp, softmax, variance, entropy, kl_divergence])
def test_online_form_keeps_infinities_and_nan(fn, device):
    plan = f"{ALONG} unroll(2) rfactor(online)" + " bind(lanes=32)" * (device != "cpu")
    x, compiled = on(device, awkward_rows(1500)), Compiled(fn, device, plans={"*": plan})
    exact = fn(x.double()).float()
    torch.testing.assert_close(compiled(x), exact, rtol=2e-5, atol=1e-7, equal_nan=True)
    assert [parse_plan(text).online for text in compiled.plans] == [True]


@pytest.mark.parametrize("device", DEVICES)
def test_a_weighted_variance_keeps_an_infinite_weight(device):
    def fn(x, weights):
        return ((x - x.mean(-1, keepdim=True)).square() * weights).sum(-1)

    weights = numbers(2, 70001).abs()
    weights[0, 7] = math.inf
    compiled = check(fn, numbers(2, 70001), weights, device=device, kernels=1)
    assert not parse_plan(compiled.plans[0]).online


def _from_mean(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.sliced(most=4)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "summand",
    [
        lambda x, infinite: _from_mean(x).square() * infinite,
        lambda x, infinite: _from_mean(x) * (infinite - 1),
        lambda x, infinite: _from_mean(x).square() / (1 / infinite),
        lambda x, infinite: _from_mean(x).square() * math.inf,
        lambda x, infinite: _from_mean(x).square() / (-x.abs()).amax(-1, keepdim=True),
        lambda x, infinite: (x - (x.mean(-1, keepdim=True) + infinite)).square(),
        lambda x, infinite: (x * 99 - (x * 99).amax(-1, keepdim=True)).exp() * infinite,
        lambda x, infinite: (_from_mean(x * 2.0**70) * 2.0**-70).square(),
    ],
)
def test_a_factor_that_may_be_infinite_or_keeps_the_range_stays_in_the_sum(summand, device):
    x, infinite = numbers(2, 1 << 20 if device == "cpu" else 70001), torch.tensor([[1], [math.inf]])
    compiled = check(lambda *given: summand(*given).sum(-1), x, infinite, device=device)
    assert not any(parse_plan(plan).online for plan in compiled.plans)


@pytest.mark.parametrize("device", ["cpu", *GPUS[1:]])
def test_max_autotune_remembers_its_winner(device, monkeypatch, tmp_path):
    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path))
    timings, kind = [], type(device_named(device))
    time = kind.time
    monkeypatch.setattr(kind, "time", lambda self, run: timings.append(run) or time(self, run))
    x = numbers(8, 300)
    check(softmax, x, device=device)
    assert not timings, "the default mode times nothing"
    first = check(softmax, x, device=device, mode="max-autotune-no-cudagraphs")
    assert len(set(timings)) > 1
    timings.clear()
    autotune._winners.clear()  # as in another process
    second = check(softmax, x, device=device, mode="max-autotune-no-cudagraphs")
    assert not timings
    assert second.plans == first.plans


@pytest.mark.parametrize("device", ["cpu", "cpu:isa=portable", "emulator"])
def test_narrow_vectors_do_not_lengthen_a_chain_of_roundings(device):
    # Equal terms round the same way at each step, so a chain's errors add up.
    x = torch.linspace(4, 8, 24)[:, None].repeat(1, 4096)
    check(lambda x: x.sum(1), x, device=device, kernels=1)


def test_a_cpu_stores_past_the_caches_only_what_overflows_them():
    def plan(rows):
        x = torch.zeros(rows, 1024)
        return (
            mlirfuse.explain(lambda x: x * 2, x, target="cpu:cores=2,cache=524288").kernels[0].plan
        )

    assert ("streaming" in plan(3072), "streaming" in plan(4096)) == (False, True)
