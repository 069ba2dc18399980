"""The installed package works away from the checkout, with no compiler on the PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "mlirfuse": "mlirfuse",
    "dialects": "mlirfuse/dialects",
    "pipelines": "mlirfuse/pipelines",
}


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)) for path in found}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    sources = tmp_path_factory.mktemp("sources")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, sources / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "setup.py", *ROOT.glob("README.md")]:
        shutil.copy(path, sources)
    return sources


@pytest.fixture(scope="module")
def site(sources, tmp_path_factory):
    return install(sources, tmp_path_factory.mktemp("site"))


def install(sources, site):
    """Build a wheel, and install it in a folder of its own."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, sources]
    subprocess.run(pip, check=True)
    return site


def run_installed(site, *arguments, text=""):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = {"PATH": "", "PYTHONPATH": path, "MLIRFUSE_CACHE_DIR": str(site / "cache")}
    result = subprocess.run(
        [sys.executable, *arguments],
        input=text,
        env=environment,
        cwd=site,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_has_every_file(site):
    for source, installed in FOLDERS.items():
        assert files(ROOT / source) - files(site / installed) == set()


def test_the_installed_package_reads_its_own_resources(site):
    code = "from mlirfuse.resources import folder; print(folder('dialects'), folder('pipelines'))"
    folders = run_installed(site, "-c", code).split()
    assert folders == [str(site / "mlirfuse/dialects"), str(site / "mlirfuse/pipelines")]


def test_the_installed_driver_runs_a_named_pipeline(site):
    text = "func.func @f() { return }"
    out = run_installed(site, site / "bin/mlirfuse-opt", "--lower-cpu", text=text)
    assert "llvm.func @f()" in out


COMPILE = """
import torch
x = torch.randn(8, 64)
options = {"strict": True, "dump_dir": "dumps"}
got = torch.compile(lambda x: x.softmax(-1), backend="mlirfuse", options=options)(x)
torch.testing.assert_close(got, x.softmax(-1))
import mlirfuse
print(mlirfuse.__file__)
"""


def test_the_installed_backend_compiles_and_reports(site):
    assert run_installed(site, "-c", COMPILE).startswith(str(site))
    run_installed(site, site / "bin/mlirfuse-inspect", "dumps", "-o", "report.html")
    assert "fused_softmax" in (site / "report.html").read_text(encoding="utf-8")


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_every_file(sources, tmp_path):
    """Under the project's ignore rules, which could hide a file that the package needs."""
    repository = tmp_path / "repository"
    shutil.copytree(sources, repository, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *command], check=True)
    site = install(f"git+{repository.as_uri()}", tmp_path / "site")
    for source, installed in FOLDERS.items():
        assert files(sources / source) - files(site / installed) == set()
    text = "func.func @f() { return }"
    assert "llvm.func" in run_installed(site, site / "bin/mlirfuse-opt", "--lower-cpu", text=text)
