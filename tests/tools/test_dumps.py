"""Dumps, and mlirfuse-inspect on them."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch

import mlirfuse
from mlirfuse.dumps import MANIFEST, read_dumps
from mlirfuse.tools.explain.report import Report
from mlirfuse.tools.inspect import main as inspector
from mlirfuse.tools.opt import main as opt

TILE_LEVEL = ["split", "tile", "distribute", "vectorize", "promote", "launch"]


def scaled_softmax(x):
    return (x * 2).softmax(-1)


def dumped(folder, **settings):
    return mlirfuse.explain(
        scaled_softmax, torch.ones(8, 200), dump_dir=folder, strict=True, **settings
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    return folder, dumped(folder)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "dumps")


@pytest.fixture
def inspect(folder, capsys):
    return lambda *arguments: (inspector.run([str(folder), *arguments]), *capsys.readouterr())


def test_a_dump_reads_back_as_it_was(original):
    assert read_dumps(original[0]) == list(original[1].graphs.values())


def test_so_does_one_with_a_library_call_a_copy_and_a_break(tmp_path):
    def fn(x):
        y = (x @ x).t().contiguous()
        torch._dynamo.graph_break()
        return y

    graphs = list(mlirfuse.explain(fn, torch.ones(8, 8), dump_dir=tmp_path).graphs.values())
    assert read_dumps(tmp_path) == graphs
    assert [cost.kind for cost in Report(read_dumps(tmp_path)).costs] == ["call", "copy"]


def test_files_are_numbered_from_fx_to_assembly(folder):
    names = sorted(path.name for path in folder.rglob("[0-9]*.*"))
    assert (names[0], names[-1][3:]) == ("00-fx.py", "asm.s")
    assert len({name[:2] for name in names}) == len(names)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("target", "machine"), [("cpu", "cpu"), ("sm_90", "gpu")])
def test_every_mlir_stage_compiles_on_to_the_same_kernel(tmp_path, capfd, target, machine, dynamic):
    (kernel,) = dumped(tmp_path, target=target, dynamic=dynamic).kernels
    whole = ["--import", f"--{machine}"]
    remaining = {"graph": whole, "torch": whole, "emit": [f"--lower-{machine}"], "lower": []}
    paths = sorted(tmp_path.rglob("*.mlir"))
    assert {path.stem[3:] for path in paths} > set(TILE_LEVEL)
    for path in paths:
        flags = remaining.get(path.stem[3:], [f"--{machine}"])
        status, out, errors = opt.run([str(path), *flags, "--emit=asm"]), *capfd.readouterr()
        assert (status, errors) == (0, ""), path.name
        assert out == kernel.asm, path.name


@pytest.mark.parametrize(("stage", "function"), [("graph", "graph"), ("group", "region_0")])
def test_a_host_function_compiles_from_its_stage(folder, capfd, stage, function):
    (path,) = folder.rglob(f"*-{stage}.mlir")
    assert opt.run([str(path), "--host", "--emit=asm"]) == 0
    assert f"\n{function}:" in capfd.readouterr().out


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize(
    ("target", "flag", "stages"),
    [
        ("cpu", "--gpu", "linalg plan emit lower"),
        ("cpu", "--gpu=target=sm_90", "plan emit lower"),
        ("cpu", "--cpu=target=cpu:isa=portable", "plan emit lower"),
        ("sm_90", "--cpu", "linalg plan emit lower"),
        ("sm_90", "--lower-cpu", "emit"),
        ("sm_90", "--gpu=target=sm_80", "plan emit lower"),
    ],
)
def test_a_dump_for_another_machine_names_its_target(tmp_path, capfd, target, flag, stages):
    dumped(tmp_path, target=target)
    for stage in stages.split():
        (path,) = tmp_path.rglob(f"*-{stage}.mlir")
        status, out, errors = opt.run([str(path), flag, "--emit=asm"]), *capfd.readouterr()
        assert (status, out) == (1, "")
        assert f" '{target}:" in errors.splitlines()[0]


def test_the_environment_names_the_folder_and_a_cached_kernel_is_dumped(folder, monkeypatch):
    monkeypatch.setenv("MLIRFUSE_DUMP_DIR", str(folder))
    torch.compile(lambda x: scaled_softmax(x), backend="mlirfuse")(torch.ones(8, 200))
    assert sorted(path.name for path in folder.iterdir()) == ["000-inference", "001-inference"]
    first, second = Report(read_dumps(folder)).kernels
    assert first.asm == second.asm


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write dumps.*Not a directory") as caught:
        report = dumped(tmp_path / "file/dumps")
    assert len([warning for warning in caught if "dumps" in str(warning.message)]) == 1
    assert report.kernels
    assert not report.fallbacks


def test_summary_list_stage_and_difference(inspect, original):
    report = original[1]
    status, summary, errors = inspect()
    assert (status, errors) == (0, "")
    # Only what needs the running process is missing.
    untimed = [line for line in str(report).splitlines() if not line.startswith("    time")]
    assert summary.splitlines()[5:] == untimed[5:]
    assert summary.splitlines()[3].split()[3:] == untimed[3].split()[5:]
    assert [line.split()[-1] for line in inspect("--list")[1].splitlines()] == list(report.stages)
    assert inspect("--stage", "region_0/asm") == (0, report.kernels[0].asm, "")
    added = [
        line for line in inspect("--diff", "torch", "linalg")[1].splitlines() if line[0] == "+"
    ]
    assert any("linalg.generic" in line for line in added)
    assert inspect("--diff", "plan", "plan") == (0, "", "")


def test_each_pass_of_the_tile_level_is_shown(inspect, tmp_path):
    assert inspect("-o", str(page := tmp_path / "report.html")) == (0, "", "")
    for stage in TILE_LEVEL:
        assert ("fuse.parallel" in inspect("--stage", stage)[1]) == (stage != "split")
        assert f">{stage}<" in page.read_text()
    assert '+    "fuse.launch"' in inspect("--diff", "promote", "launch")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stage", "nothing"], "no stage 'nothing'"),
        (["--stage", "region_0"], "could be any of"),
        (["-o", "missing/report.html"], "cannot write"),
    ],
)
def test_bad_requests(inspect, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, errors = inspect(*arguments)
    assert (status, out) == (1, "")
    assert message in errors


def test_what_standard_output_cannot_encode_is_escaped(folder, monkeypatch):
    (path,) = folder.rglob("*-asm.s")
    path.write_text("/données/模型.py", encoding="utf-8")
    stdout = io.TextIOWrapper(io.BytesIO(), "latin-1")
    monkeypatch.setattr("sys.stdout", stdout)
    assert inspector.run([str(folder), "--stage", "asm"]) == 0
    assert stdout.buffer.getvalue() == b"/donn\xe9es/\\u6a21\\u578b.py"


def test_standard_output_that_is_full_or_closed(folder, monkeypatch, capsys):
    for tool, arguments in [(inspector, [str(folder)]), (opt, ["--list-passes"])]:
        with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
            for stdout, reason in [(full, "No space left"), (None, "standard output is closed")]:
                patch.setattr("sys.stdout", stdout)
                assert tool.run(arguments) == 1
                assert f"cannot write the output: {reason}" in capsys.readouterr().err


def with_stage_file(name):
    return lambda data: json.dumps(data | {"stages": [{"name": "fx", "file": name, "seconds": 0}]})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: json.dumps(data)[:-9], "is damaged"),
        (lambda data: "[]", "is damaged"),
        (lambda data: json.dumps(data | {"format": 2}), "has dump format 2"),
        (with_stage_file("gone.py"), "cannot read"),
        (with_stage_file("../beside.py"), "lies outside"),
    ],
)
def test_damaged_dumps(inspect, folder, damage, message):
    (manifest,) = folder.rglob(MANIFEST)
    manifest.write_text(damage(json.loads(manifest.read_text())))
    status, _, errors = inspect()
    assert status == 1
    assert message in errors


def test_a_folder_without_dumps(inspect, folder):
    shutil.rmtree(folder / "000-inference")
    assert "has no dumps" in inspect()[2]
    folder.rmdir()
    assert "is not a folder" in inspect()[2]
