"""Modes and options."""

import pytest

from mlirfuse.errors import OptionError
from mlirfuse.options import Options


@pytest.mark.parametrize(
    ("mode", "autotune", "cuda_graphs"),
    [
        (None, False, None),
        ("reduce-overhead", False, True),
        ("max-autotune", True, True),
        ("max-autotune-no-cudagraphs", True, False),
    ],
)
def test_modes(mode, autotune, cuda_graphs):
    options = Options.of(mode, None)
    assert (options.autotune, options.cuda_graphs) == (autotune, cuda_graphs)


def test_an_option_overrides_the_mode():
    options = Options.of("max-autotune", {"cuda_graphs": False})
    assert (options.autotune, options.cuda_graphs) == (True, False)


def test_an_option_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("MLIRFUSE_DUMP_DIR", "from-environment")
    assert Options.of(None, {}).dump_dir == "from-environment"
    assert Options.of(None, {"dump_dir": "given"}).dump_dir == "given"
    monkeypatch.setenv("MLIRFUSE_DUMP_DIR", "")
    assert Options.of(None, {}).dump_dir is None


@pytest.mark.parametrize(
    ("mode", "given", "reason"),
    [
        ("fast", {}, "unknown mode 'fast': the modes are default"),
        (None, {"stict": True}, "did you mean 'strict'"),
        (None, {"triton.cudagraphs": True}, "the options are strict"),
        (None, {"strict": "yes"}, "'strict' cannot be 'yes'"),
        (None, {"plans": "unroll(4)"}, "'plans' cannot be"),
        (None, {"plans": {"*": 3}}, "a kernel's name to a plan's text"),
        (None, {"hints": {"x": 4096}}, "hints give a positive size for an axis"),
        (None, {"hints": {"x": {0: 0}}}, "hints give a positive size for an axis"),
        (None, {"hints": {"x": {0: 1.5}}}, "hints give a positive size for an axis"),
        (None, {"hints": {"x": {"rows": 8}}}, "hints give a positive size for an axis"),
    ],
)
def test_bad_settings(mode, given, reason):
    with pytest.raises(OptionError, match=reason):
        Options.of(mode, given)
