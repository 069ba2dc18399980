"""Modes and options."""

import warnings

import pytest
import torch

from mlirfuse import inductor_options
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


@pytest.fixture
def unwarned():
    inductor_options.warn_of_ignoring.cache_clear()


@pytest.mark.usefixtures("unwarned")
@pytest.mark.filterwarnings("error:mlirfuse ignores")
@pytest.mark.parametrize(
    ("mode", "inductors", "ours"),
    [
        (None, {"triton.cudagraphs": False}, {"cuda_graphs": False}),
        (None, {"triton.cudagraphs": True}, {"cuda_graphs": True}),
        ("max-autotune", {"triton.cudagraphs": False}, {"autotune": True, "cuda_graphs": False}),
        (None, {"max-autotune": True, "max_autotune_gemm": False}, {"autotune": True}),
        (None, {"autotune": False, "max_autotune": True}, {}),
        (None, {"fallback_random": True}, {"eager_random": True}),
        (None, dict.fromkeys(inductor_options.ALWAYS_ON, True), {}),
    ],
)
def test_inductors_options_set_ours(mode, inductors, ours):
    assert Options.of(mode, inductors) == Options.of(None, ours)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_is_the_options_that_inductor_gives_for_it(mode):
    assert Options.of(None, torch._inductor.list_mode_options(mode)) == Options.of(mode, None)


@pytest.mark.usefixtures("unwarned")
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"mode": "lite"}, "mode 'lite'"),
        ({"options": {"trace.enabled": True, "strict": True}}, "option 'trace.enabled'"),
        ({"options": {"epilogue_fusion": False}}, "option 'epilogue_fusion'"),
    ],
)
def test_a_setting_with_no_counterpart_warns_once(settings, named):
    def two_graphs(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    compiled = torch.compile(two_graphs, backend="mlirfuse", **settings)
    with warnings.catch_warnings(record=True) as caught, torch.profiler.profile() as profile:
        warnings.simplefilter("always")
        assert compiled(torch.ones(4)).tolist() == [4] * 4
    (message,) = (str(w.message) for w in caught if "mlirfuse" in str(w.message))
    assert f"ignores Inductor's {named}" in message
    assert {"fused_add_0", "fused_mul_0"} <= {event.name for event in profile.events()}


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
        (None, {"triton.cudagraph": True}, "did you mean 'triton.cudagraphs'"),
        (None, {"triton.cudagraphs": "no"}, "'triton.cudagraphs' is True or False, not 'no'"),
        (None, {3: True}, "unknown option 3: the options are strict"),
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
