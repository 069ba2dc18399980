# ruff: noqa: F821 (lit fixes this file's name, and supplies `config`)
"""Runs each .mlir file here as a FileCheck test: `lit tests`."""

import os
import shlex
import sys
import sysconfig
from pathlib import Path

import lit.formats

here = Path(__file__).resolve().parent

config.name = "mlirfuse"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parent / "build" / "lit")

# The tools come from the environment that runs lit, whether or not it is activated.
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
config.substitutions += [
    (r"(?<![\w./-])FileCheck\b", "filecheck"),
    ("%python", shlex.quote(sys.executable)),
]
