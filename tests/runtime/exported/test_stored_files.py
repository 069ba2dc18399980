"""Files that users have stored keep running, and a bad one is refused before any of it runs."""

import dataclasses
import json
import os
import platform
import runpy
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from export_harness import kernels_of, run_on_kernels

import mlirfuse
from mlirfuse.runtime import encoding
from mlirfuse.runtime.exported import container, machine
from mlirfuse.schedule.cpu import planner
from mlirfuse.schedule.plan import Choice, Plan
from mlirfuse.targets import parse_target

HERE = Path(__file__).parent
SAMPLE = HERE / f"version-{container.VERSION}.mlirfuse"
Sample = runpy.run_path(str(HERE / "sample.py"))["Sample"]

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples hold x86-64 code"),
    pytest.mark.filterwarnings("error::mlirfuse.FallbackWarning"),
]


def assert_runs_as_the_model(loaded, counts=(3, 6, 1001, 8192)):
    model = Sample().requires_grad_(False)
    for count in counts:
        ids, scale = torch.arange(count) % 10, torch.tensor(0.25 * (-1) ** count)
        expected = model(ids, scale=scale)
        torch.testing.assert_close(run_on_kernels(loaded, ids, scale=scale), expected)
    assert loaded.state_dict()["calls"] == len(counts)


@pytest.fixture(autouse=True)
def _eager_branches(monkeypatch):
    monkeypatch.setattr(torch, "cond", lambda test, yes, no, given: (yes if test else no)(*given))


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_file_of_each_version_runs(version):
    assert_runs_as_the_model(mlirfuse.load(HERE / f"version-{version}.mlirfuse"))


def test_it_runs_with_neither_mlir_nor_dynamo_nor_pickle_nor_compiling():
    script = f"""
import pickle, sys, torch
from llvmlite import binding
pickle.loads = pickle.load = pickle.Unpickler = binding.parse_assembly = None
import mlirfuse
scores = mlirfuse.load({str(SAMPLE)!r})(torch.arange(9), scale=torch.tensor(1.0))["scores"]
heavy = "torch_mlir", "torch._dynamo", "torch._inductor", "sympy", "mlirfuse.driver"
print(round(scores.probabilities.sum().item()), [name for name in heavy if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "9 []\n", done.stderr


def test_a_planner_with_other_heuristics_gets_variants_that_the_file_holds(monkeypatch):
    choose, chosen = planner.choose, []

    def otherwise(sizes, target):
        chosen.append(dataclasses.replace(choose(sizes, target).plan, unroll=7))
        return Choice(chosen[-1], "as a later release might")

    monkeypatch.setattr(planner, "choose", otherwise)
    assert_runs_as_the_model(loaded := mlirfuse.load(SAMPLE))
    held = {variant.plan for kernel in kernels_of(loaded) for variant in kernel.binaries}
    assert chosen
    assert held.isdisjoint(chosen)


def test_a_field_that_a_file_lacks_takes_its_default_and_an_unknown_one_is_refused():
    (*table, plan, root), _ = encoding.encode(Plan((0,), vector=8, levels=3))
    assert plan[0] == "Plan"
    place = plan.index("levels")
    older = [*plan[:place], *plan[place + 2 :]]
    assert encoding.decode([*table, older, root], []) == Plan((0,), vector=8)
    with pytest.raises(mlirfuse.LoadError, match=r"Plan\.warps.*upgrade"):
        encoding.decode([*table, [*plan, "warps", 4], root], [])


@pytest.mark.parametrize("entry", [["Popen", "args", "true"], ["name", "torch:no_such_thing"]])
def test_only_known_classes_and_names_are_read(entry):
    with pytest.raises(mlirfuse.LoadError, match=r"Popen|no_such_thing"):
        encoding.decode([entry, ["tuple", [0]]], [])


def refusal(folder, content):
    (path := folder / "bad.mlirfuse").write_bytes(content)
    with pytest.raises(mlirfuse.LoadError, match=r"cannot load .*bad\.mlirfuse") as error:
        mlirfuse.load(path)
    return str(error.value)


def test_a_changed_byte_anywhere_is_noticed(tmp_path):
    content = SAMPLE.read_bytes()
    for place in [*range(8, 80), *range(80, len(content), len(content) // 60), len(content) - 1]:
        changed = bytearray(content)
        changed[place] ^= 0x10
        assert "it is damaged" in refusal(tmp_path, changed)
    assert "3 bytes follow its last section" in refusal(tmp_path, content + b"end")


@pytest.mark.parametrize("length", [1, 12, 40, 70, 5000, -1])
def test_a_cut_file(tmp_path, length):
    assert "it is cut short" in refusal(tmp_path, SAMPLE.read_bytes()[:length])


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a checkpoint of torch's"])
def test_another_kind_of_file(tmp_path, content):
    assert "not a file that mlirfuse.export wrote" in refusal(tmp_path, content)


def sealed(data):
    return data + struct.pack("<I", zlib.crc32(data))


def preamble(version=1, count=1, index=b""):
    """As docs/export.md gives it."""
    rest = struct.pack("<II", count, zlib.crc32(index)).ljust(44, b"\0")
    return sealed(b"MLIRFUSE" + struct.pack("<I", version)) + sealed(rest) + index


def test_a_newer_version(tmp_path):
    newer = preamble(version=container.VERSION + 1)
    assert f"version {container.VERSION + 1}, and this mlirfuse reads" in refusal(tmp_path, newer)


def test_the_limits(tmp_path, monkeypatch):
    assert "262145 sections, and the limit is 262144" in refusal(tmp_path, preamble(count=262145))
    index = struct.pack("<QI", 1 << 40, 0).ljust(64, b"\0")
    assert "the limit is 268435456" in refusal(tmp_path, preamble(index=index))
    monkeypatch.setattr(container, "MOST_SECTIONS", 2)
    with pytest.raises(mlirfuse.ExportError, match="3 sections, and the limit is 2"):
        container.write_file(tmp_path / "large", {"code": (b"one", b"two")})


def test_the_header_is_json_where_the_manual_says():
    content = SAMPLE.read_bytes()
    (count,), (length,) = (
        struct.unpack_from("<I", content, 16),
        struct.unpack_from("<Q", content, 64),
    )
    start = 64 + -(-12 * count // 64) * 64
    assert list(json.loads(content[start : start + length])) == [
        "written_by",
        "machine",
        "model",
        "eager",
    ]


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"platform": "Linux on aarch64"}, "is for Linux on aarch64, and this is Linux on x86_64"),
        ({"features": frozenset({"sse2", "neon"})}, "this processor lacks neon"),
        ({"targets": {torch.device("cuda", 1): parse_target("sm_80")}}, "torch finds only 1"),
        ({"targets": {torch.device("cuda", 0): parse_target("sm_90")}}, "and that is sm_86"),
    ],
)
def test_a_machine_that_cannot_run_it(tmp_path, monkeypatch, needs, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    wanted = dataclasses.replace(container.MappedFile(SAMPLE).part("machine"), **needs)
    assert isinstance(wanted, machine.Machine)
    container.write_file(tmp_path / "other", {"machine": wanted})
    assert message in refusal(tmp_path, (tmp_path / "other").read_bytes())


def test_weights_are_mapped_and_updates_spare_the_file(tmp_path):
    (path := tmp_path / "copy").write_bytes(content := SAMPLE.read_bytes())
    loaded = mlirfuse.load(path)
    assert_runs_as_the_model(loaded, counts=[5])
    maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = [[int(n, 16) for n in words[0].split("-")] for words in maps if words[-1] == str(path)]
    assert any(low <= loaded.state_dict()["table"].data_ptr() < high for low, high in spans)
    assert path.read_bytes() == content


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model"):
        container.write_file(path, {"code": b"new"})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([torch.arange(4.0)], {}, "ids must have the dtype torch.int64, not torch.float32"),
        ([torch.arange(4, device="meta")], {}, "ids must be on cpu, not on meta"),
        ([torch.arange(4).view(2, 2)], {}, r"the shape \[ids.shape\[0\]\], not \[2, 2\]"),
        ([torch.arange(2)], {}, r"exported for ids.shape\[0\] >= 3, but ids.shape\[0\] is 2"),
        ([torch.arange(1 << 17)], {}, "<= 8192"),
        ([torch.arange(4).to_sparse()], {}, "ids must be a plain tensor"),
        ([[1, 2, 3]], {}, "ids must be a tensor, not list"),
        ([4], {}, "ids must be a tensor, not int"),
        ([], {}, "args must have 1 items, not 0"),
        ([torch.arange(4)], {"scale": torch.ones(1)}, r"scale must have the shape \[\], not \[1\]"),
        ([torch.arange(4)], {"bias": 1}, r"the keys \['scale'\], not \['scale', 'bias'\]"),
    ],
)
def test_wrong_inputs_are_refused_before_a_kernel_runs(args, kwargs, message):
    assert_runs_as_the_model(loaded := mlirfuse.load(SAMPLE), counts=[4])
    with pytest.raises(mlirfuse.InputError, match=message):
        loaded(*args, **{"scale": torch.tensor(1.0)} | kwargs)
    assert loaded.state_dict()["calls"] == 1


def test_a_bad_index_raises_eagers_error():
    with pytest.raises(IndexError, match="index 10 is out of bounds"):
        mlirfuse.load(SAMPLE)(torch.arange(11), scale=torch.tensor(1.0))
