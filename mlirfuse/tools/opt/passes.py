"""The passes that mlirfuse-opt's command line asks for, run one at a time and watched."""

import inspect
import itertools
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_mlir import ir

from mlirfuse.errors import LocatedError, MlirfuseError, OptionError
from mlirfuse.ir.target import stated_target
from mlirfuse.passes.manager.options import options_of
from mlirfuse.passes.manager.pipeline import Pipeline, Step
from mlirfuse.passes.manager.registry import all_passes, pipeline_files
from mlirfuse.passes.manager.syntax import PipelineError
from mlirfuse.passes.manager.upstream import AnchorError, UnknownPassError, UpstreamPass
from mlirfuse.targets import CpuTarget, GpuTarget
from mlirfuse.tools.opt.output import module_text

_STDERR = 2
_LOWERINGS = {
    "lower-cpu": (CpuTarget, "a CPU: name one before planning, as in --cpu=target=cpu"),
    "lower-gpu": (GpuTarget, "a GPU: name one before planning, as in --gpu=target=sm_90"),
}


def requested_pipeline(settings: Namespace) -> Pipeline:
    with _native_stderr_dropped():
        pipeline = Pipeline.parse(settings.pass_pipeline or "", "--pass-pipeline")
        pipeline = sum(map(_flag_pipeline, settings.pass_flags), pipeline)
    names = {step.name for step in pipeline.steps}
    for name in settings.mlir_print_ir_before + settings.mlir_print_ir_after:
        if name not in names:
            raise OptionError(f"cannot print the IR around '{name}': no such pass is to run")
    return pipeline


def _flag_pipeline(flag: str) -> Pipeline:
    """`--name=options` as a pipeline, nested where the pass needs that, as mlir-opt does."""
    name, _, options = flag.lstrip("-").partition("=")
    text = f"{name}{{{options}}}"
    try:
        try:
            return Pipeline.parse(text, flag)
        except AnchorError as error:
            return Pipeline.parse(f"{error.anchor}({text})", flag)
    except PipelineError as error:
        if error.position.source != flag:
            raise  # the fault lies in a pipeline's file
        if isinstance(error, UnknownPassError):
            message = f"unknown option or pass '{flag}': see --help and --list-passes"
            raise OptionError(message) from None
        raise OptionError(f"{flag}: {error.reason}") from None


@contextmanager
def _native_stderr_dropped() -> Iterator[None]:
    """LLVM writes a bad option value straight to stderr, besides the failure that we report."""
    saved = os.dup(_STDERR)
    with Path(os.devnull).open("wb") as sink:
        os.dup2(sink.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)


def _check_target(step: Step, module: ir.Module) -> None:
    """The lowering for one kind of machine would pass over the other kind's code in silence."""
    if not isinstance(step, UpstreamPass):
        return
    for pipeline, (kind, advice) in _LOWERINGS.items():
        if step.use.position.source == str(pipeline_files()[pipeline]):
            target = stated_target(module)
            if target is not None and not isinstance(target, kind):
                message = f"the module's target is '{target}', but {pipeline} needs {advice}"
                raise LocatedError(message, module.operation.location)


class PassRunner:
    """Runs a pipeline, printing the IR where asked and adding up the time of each pass."""

    def __init__(self, pipeline: Pipeline, settings: Namespace) -> None:
        self._steps = pipeline.steps
        self._settings = settings
        self._seconds = [0.0] * len(pipeline.steps)

    def run(self, module: ir.Module) -> None:
        settings = self._settings
        for index, step in enumerate(self._steps):
            if settings.mlir_print_ir_before_all or step.name in settings.mlir_print_ir_before:
                self._dump(f"Before {step.name}", module)
            watches_change = settings.mlir_print_ir_after_change
            before = module_text(module, settings) if watches_change else None
            self._seconds[index] += self._run_step(step, module)
            if self._prints_after(step) and module_text(module, settings) != before:
                self._dump(f"After {step.name}", module)

    def timing_report(self) -> str:
        total = sum(self._seconds)
        rows = [*zip(self._seconds, (s.name for s in self._steps), strict=True), (total, "Total")]
        rule = "===" + "-" * 73 + "==="
        lines = [rule, "... Execution time report ...".center(len(rule)).rstrip(), rule]
        lines += ["  ----Wall Time----  ----Name----"]
        lines += [f"  {s:8.4f} ({s / (total or 1):6.1%})  {name}" for s, name in rows]
        return "\n".join(lines)

    def _run_step(self, step: Step, module: ir.Module) -> float:
        _check_target(step, module)
        start = time.perf_counter()
        try:
            Pipeline((step,)).run(module)
        except Exception as error:
            if self._settings.mlir_print_ir_after_failure:
                self._dump(f"After {step.name} Failed", module)
            if not isinstance(error, MlirfuseError):
                error.add_note(f"in the pass {step.name}")
            raise
        return time.perf_counter() - start

    def _prints_after(self, step: Step) -> bool:
        settings = self._settings
        if settings.mlir_print_ir_after_all or step.name in settings.mlir_print_ir_after:
            return True
        return settings.mlir_print_ir_after_change and not settings.mlir_print_ir_after

    def _dump(self, title: str, module: ir.Module) -> None:
        print(f"// -----// IR Dump {title} //----- //", file=sys.stderr)
        print(module_text(module, self._settings), file=sys.stderr)


def pass_listing() -> str:
    lines = ["Passes:"]
    for kind in all_passes():
        summary = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
        lines.append(f"  --{kind.name:22} {summary}")
        for option in options_of(kind).values():
            default = "required" if option.is_required else f"default: {option.default!r}"
            lines.append(f"      {option.key}=<{option.kind.__name__}> ({default})")
    lines.append("Pipelines:")
    for name, path in pipeline_files().items():
        text = path.read_text(encoding="utf-8-sig").splitlines()
        heading = itertools.takewhile(lambda line: line.startswith("// "), text)
        summary = " ".join(line.removeprefix("// ") for line in heading).partition(". ")[0]
        lines.append(f"  --{name:22} {summary.rstrip('.')}.")
    lines.append("The passes of MLIR and of torch-mlir are available under their own names.")
    return "\n".join(lines)
