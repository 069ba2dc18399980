"""Targets and their text form."""

from dataclasses import replace

import pytest

from mlirfuse.backends.cpu.math import CpuMath
from mlirfuse.errors import OptionError
from mlirfuse.targets import CpuTarget, host_cpu, parse_target


@pytest.mark.parametrize(
    "text", ["cpu", "cpu:isa=avx2,cores=7", "sm_80", "sm_120:sms=3", "sm_90:saturate_e4m3=0"]
)
def test_text_round_trip(text):
    target = parse_target(text)
    assert parse_target(str(target)) == target


def test_settings_change_only_what_they_name():
    small, typical = parse_target("sm_90:sms=4"), parse_target("sm_90")
    assert (small.sms, small.shared, small.threads) == (4, typical.shared, typical.threads)
    assert parse_target("cpu:cores=64").cache == host_cpu().cache


@pytest.mark.parametrize(
    ("names", "shared_kib", "threads", "blocks", "cluster"),
    [
        ("sm_80", 164, 2048, 32, 1),
        ("sm_86 sm_88", 100, 1536, 16, 1),
        ("sm_87", 164, 1536, 16, 1),
        ("sm_89", 100, 1536, 24, 1),
        ("sm_90 sm_100 sm_103", 228, 2048, 32, 8),
        ("sm_101 sm_110", 228, 1536, 24, 8),
        ("sm_120 sm_121", 100, 1536, 24, 8),
    ],
)
def test_limits_are_nvidias(names, shared_kib, threads, blocks, cluster):
    for gpu in map(parse_target, names.split()):
        limits = (gpu.shared >> 10, gpu.threads, gpu.resident_blocks, gpu.largest_cluster)
        assert limits == (shared_kib, threads, blocks, cluster)


def test_an_unknown_gpu_is_like_the_nearest_older_one_with_the_fewest_blocks():
    unknown = parse_target("sm_95")
    assert unknown == replace(parse_target("sm_90"), arch=95)
    assert unknown.resident_blocks == 16


def test_x86_levels_need_an_x86_host(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert parse_target.__wrapped__("cpu:isa=portable").isa == "portable"
    with pytest.raises(OptionError, match="isa=avx2 needs an x86_64 host, and this is aarch64"):
        parse_target.__wrapped__("cpu:isa=avx2")


@pytest.mark.parametrize(("isa", "width"), [("portable", 16), ("avx2", 32), ("avx512", 64)])
def test_vector_width(isa, width):
    assert parse_target(f"cpu:isa={isa}").vector_bytes == width


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("tpu", "unknown target 'tpu'"),
        ("sm_75", "from 'sm_80' on"),
        ("sm_90:cores=4", "no setting 'cores': it has sms"),
        ("sm_90:sms=0", "sms must be a number from 1 to"),
        ("sm_90:sms=99999999999999999999", "sms must be a number from 1 to"),
        ("sm_90:saturate_e4m3=2", "from 0 to 1"),
        ("cpu:cores=-1", "cores must be a number from 1 to"),
        pytest.param("cpu:cache=" + "9" * 5000, "cache must be a number", id="endless"),
        ("cpu:isa=mmx", "isa must be host"),
    ],
)
def test_bad_text(text, reason):
    with pytest.raises(OptionError, match=reason):
        parse_target(text)


def test_every_arm_processor_has_fma(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    features = CpuTarget("portable", cores=1, cache=1 << 20).features
    assert CpuMath(None, features).has_fma and not CpuMath(None, frozenset()).has_fma
