"""Targets and their text form."""

import pytest

from mlirfuse.errors import OptionError
from mlirfuse.targets import host_cpu, parse_target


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


def test_an_unknown_gpu_is_like_the_nearest_older_one():
    assert parse_target("sm_87").shared == parse_target("sm_86").shared
    assert parse_target("sm_87").arch_name == "sm_87"


def test_clusters_begin_with_sm_90():
    assert [parse_target(name).largest_cluster for name in ("sm_89", "sm_90")] == [1, 8]


@pytest.mark.parametrize(("isa", "width"), [("portable", 16), ("avx2", 32), ("avx512", 64)])
def test_vector_width(isa, width):
    assert parse_target(f"cpu:isa={isa}").vector_bytes == width


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("tpu", "unknown target 'tpu'"),
        ("sm_75", "from 'sm_80' on"),
        ("sm_90:cores=4", "no setting 'cores': it has sms"),
        ("sm_90:sms=0", "must be a positive number"),
        ("cpu:cores=-1", "must be a positive number"),
        ("cpu:isa=mmx", "isa must be host"),
    ],
)
def test_bad_text(text, reason):
    with pytest.raises(OptionError, match=reason):
        parse_target(text)
