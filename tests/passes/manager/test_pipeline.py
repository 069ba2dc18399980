"""Pipelines, on passes and pipeline files that the tests supply."""

import contextlib
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_mlir import ir

from mlirfuse import passes
from mlirfuse.errors import LocatedError, OptionError
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager import pipeline, registry
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.passes.manager.syntax import PipelineError, parse_elements

STAMP = """
from dataclasses import dataclass
from torch_mlir import ir
from mlirfuse.passes.manager.base import Pass

@dataclass(frozen=True)
class Stamp(Pass):
    name = "fuse-test-stamp"
    target: str
    max_rows: int | None = None
    spoil: bool = False

    def run(self, module):
        module.operation.attributes["test.target"] = ir.StringAttr.get(self.target)
        if self.spoil:
            list(module.body.operations[0].body.blocks[0])[-1].erase()
"""

PIPELINES = {
    "inner": "// A comment, with a comma.\nfuse-test-stamp{max-rows=3},\nfunc.func(cse),\n",
    "outer": "canonicalize, inner",
    "loop": "cse,\n  loop",
}

DEAD_CODE = "func.func @f(%x: i32) {\n  %0 = arith.muli %x, %x : i32\n  return\n}"


@pytest.fixture
def supplied(tmp_path, monkeypatch):
    (tmp_path / "test_stamp.py").write_text(STAMP)
    for name, text in PIPELINES.items():
        (tmp_path / f"{name}.pipeline").write_text(text)
    files = {name: tmp_path / f"{name}.pipeline" for name in PIPELINES}
    monkeypatch.setattr(passes, "__path__", [*passes.__path__, str(tmp_path)])
    monkeypatch.setattr(pipeline, "pipeline_files", lambda: files)
    registry._modules.cache_clear()
    yield
    sys.modules.pop("mlirfuse.passes.test_stamp", None)
    for cached in (registry._modules, pipeline._read, Pipeline.named):
        cached.cache_clear()


@pytest.fixture
def module():
    with mlir_context():
        yield ir.Module.parse(DEAD_CODE)


def test_options_take_their_fields_types(supplied):
    (stamp,) = Pipeline.parse('fuse-test-stamp{target="a b//c" max-rows=-4 spoil}').steps
    assert (stamp.target, stamp.max_rows, stamp.spoil) == ("a b//c", -4, True)


def test_options_reach_the_passes_of_nested_pipelines(supplied):
    from_python = Pipeline.named("outer", target="sm_90:sms=132,smem=1", max_rows=8)
    assert from_python == Pipeline.parse("outer{target=sm_90:sms=132,smem=1 max-rows=8}")
    assert [step.name for step in from_python.steps] == ["canonicalize", "fuse-test-stamp", "cse"]
    assert (from_python.steps[1].target, from_python.steps[1].max_rows) == (
        "sm_90:sms=132,smem=1",
        8,
    )
    assert Pipeline.named("outer", target="cpu").steps[1].max_rows == 3


def test_our_passes_and_upstreams_both_run(supplied, module):
    Pipeline.parse("builtin.module(func.func(fuse-test-stamp{target=x}, cse))").run(module)
    assert module.operation.attributes["test.target"].value == "x"
    assert "arith.muli" not in str(module)


def test_the_observer_sees_the_module_after_each_pass(supplied, module):
    seen = []
    Pipeline.named("inner", target="x").run(
        module, lambda name, now, seconds: seen.append((name, "muli" in str(now), seconds > 0))
    )
    assert seen == [("fuse-test-stamp", True, True), ("cse", False, True)]


def test_a_pass_that_leaves_invalid_ir_is_caught(supplied, module):
    with pytest.raises(LocatedError, match="no terminator"):
        Pipeline.parse("fuse-test-stamp{target=x spoil=true}").run(module)


def test_an_upstream_failure_has_its_message_and_location(module):
    with pytest.raises(LocatedError, match="does not define a symbol table") as caught:
        Pipeline.parse("func.func(symbol-dce)").run(module)
    assert caught.value.location == 'loc("-":1:1)'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cse,\n  nope", "2:3: unknown pass or pipeline 'nope'"),
        ("fuse-base", "unknown pass or pipeline 'fuse-base'"),
        ("cse cse", "1:5: expected ',' or the end"),
        ("cse,,cse", "1:5: expected the name of a pass"),
        ("func.func(cse", "the ')' that closes 'func.func('"),
        ("cse{a=1", "expected '}', found the end"),
        ("cse{a='1}", "1:7: this quote is not closed"),
        ("cse{a=1}", "'cse' has no option 'a'"),
        ("canonicalize{max-iterations=many}", "invalid option value"),
        ("convert-gpu-to-nvvm", "write gpu.module(convert-gpu-to-nvvm)"),
        ("fuse-test-stamp", "needs the option 'target'"),
        ("fuse-test-stamp{target}", "'target' needs a value"),
        ("fuse-test-stamp{rows=1}", "no option 'rows': it has max-rows, spoil, target"),
        ("fuse-test-stamp{target=x max-rows=1.5}", "must be an integer"),
        ("fuse-test-stamp{target=x spoil=maybe}", "must be true or false"),
        ("gpu.module(fuse-test-stamp{target=x})", "runs on the whole module"),
        ("outer{target=x rows=1}", "'outer' has no option 'rows'"),
        ("loop", "loop.pipeline:2:3: the pipeline 'loop' includes itself"),
        ("any(" * 10_000, "nests more than 32 deep"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_pipeline_names_its_fault(supplied, text, message):
    with pytest.raises(PipelineError) as caught:
        Pipeline.parse(text)
    assert message in str(caught.value)


def test_an_unknown_name_lists_the_pipelines(supplied):
    with pytest.raises(OptionError, match="there are inner, outer, loop"):
        Pipeline.named("nope")


@pytest.mark.parametrize("name", registry.pipeline_files())
def test_every_shipped_pipeline_resolves(name):
    assert Pipeline.named(name, target="sm_90" if "gpu" in name else "cpu").steps


NAMES = ["cse", "canonicalize", "func.func", "any", "builtin.module", "lower-cpu", "x"]
PIECES = [*NAMES, "top-down", "disable-patterns", "//", "\0", "\udc80", *"(){}[],=\"' \n\\1é"]
SCRAMBLES = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
OPTIONS = st.builds("canonicalize{{disable-patterns={}}}".format, SCRAMBLES)
TREES = st.recursive(
    st.sampled_from(NAMES) | OPTIONS,
    lambda inner: st.builds(
        lambda anchor, elements: anchor + "( " + " , // note\n".join(elements) + " )",
        st.sampled_from(NAMES),
        st.lists(inner, max_size=3),
    ),
    max_leaves=6,
)


@settings(max_examples=500, deadline=None, derandomize=True)
@given(SCRAMBLES | TREES | st.text(max_size=20))
def test_any_text_is_refused_or_prints_back_to_itself(text):
    with contextlib.suppress(PipelineError):
        Pipeline.parse(text)
    try:
        printed = ",".join(map(str, parse_elements(text, "fuzz")))
    except PipelineError as error:
        assert 1 <= error.position.line <= text.count("\n") + 1
    else:
        assert ",".join(map(str, parse_elements(printed, "fuzz"))) == printed
