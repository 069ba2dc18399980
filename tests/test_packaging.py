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
def site(tmp_path_factory):
    """Build a wheel from a copy of the sources, and install it in a folder of its own."""
    sources, site = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("site")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, sources / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "setup.py", *ROOT.glob("README.md")]:
        shutil.copy(path, sources)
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
