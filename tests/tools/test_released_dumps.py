"""Dumps that version 0.1.0 wrote, before the tile level, still open and compile.

The archive has a GPU's split online softmax, and a CPU's reduction across rows and its matmul.
"""

import tarfile
from pathlib import Path

import pytest

from mlirfuse.tools.inspect import main as inspector
from mlirfuse.tools.opt import main as opt


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("dumps-0.1.0.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def llvm_of(capfd):
    def run(path, *flags):
        status, out, errors = opt.run([str(path), *flags, "--emit=llvm"]), *capfd.readouterr()
        assert (status, errors) == (0, ""), path
        return out

    return run


@pytest.mark.parametrize(
    ("machine", "plan"), [("gpu", "rfactor(parts, online)"), ("cpu", "gemm(tile=4x2x4")]
)
def test_they_open(dumps, machine, plan, capsys, tmp_path):
    assert inspector.run([str(dumps / machine)]) == 0
    assert plan in capsys.readouterr().out
    assert inspector.run([str(dumps / machine), "-o", str(tmp_path / "report.html")]) == 0
    assert plan in (tmp_path / "report.html").read_text()


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("machine", ["cpu", "gpu"])
def test_every_mlir_stage_compiles_on(dumps, machine, llvm_of):
    lower = [f"--lower-{machine}"]
    remaining = {"torch": ["--import", f"--{machine}"], "emit": lower, "emit-gemm": lower}
    paths = sorted((dumps / machine).rglob("*.mlir"))
    assert len(paths) >= 8
    for path in paths:
        flags = [] if "lower" in path.stem else remaining.get(path.stem[3:], [f"--{machine}"])
        assert "define " in llvm_of(path, *flags), path


def test_the_split_stage_compiles_as_its_plan_does(dumps, llvm_of):
    (plan,), (split,) = ((dumps / "gpu").rglob(f"*-{name}.mlir") for name in ("plan", "split"))
    assert llvm_of(split, "--gpu") == llvm_of(plan, "--gpu")


def test_a_matmul_goes_on_under_its_own_pass_names(dumps, llvm_of):
    (path,) = dumps.rglob("*-verify-gemm.mlir")
    code = llvm_of(path, "--cpu")
    assert llvm_of(path, "--gemm", "--lower-cpu") == code
    assert llvm_of(path, "--fuse-verify-gemm", "--fuse-emit-gemm", "--lower-cpu") == code
