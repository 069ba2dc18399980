"""Pipelines that mix our passes with upstream's."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from mlirfuse.errors import OptionError
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.diagnostics import located_errors
from mlirfuse.passes.manager import syntax
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.manager.options import make_pass, options_of
from mlirfuse.passes.manager.registry import find_pass, pipeline_files
from mlirfuse.passes.manager.syntax import Element, Nest, PipelineError, Use
from mlirfuse.passes.manager.upstream import UpstreamPass, run_upstream

Step = Pass | UpstreamPass

# Called after each pass with its name, the module, and the seconds that it took.
Observer = Callable[[str, ir.Module, float], None]

# Our passes see the whole module, so they may only be nested where that means the same.
_WHOLE_MODULE_ANCHORS = ((), ("func.func",), ("any",))


@dataclass(frozen=True)
class Pipeline:
    """A flat list of passes. Nesting and named pipelines are resolved when it is made."""

    steps: tuple[Step, ...]

    @staticmethod
    def parse(text: str, source: str = "<pipeline>") -> "Pipeline":
        """Read a pipeline, with or without an outer `builtin.module(...)`.

        Raises `PipelineError`, at a position in `source`, on an unknown pass or a bad option.
        """
        elements = syntax.parse_elements(text, source)
        match elements:
            case [Nest("builtin.module" | "any", inner)]:
                elements = inner
        return Pipeline._checked(_resolve(elements, _Scope()))

    @staticmethod
    @lru_cache(maxsize=256)  # options may differ from one kernel to the next
    def named(name: str, **options: object) -> "Pipeline":
        """`pipelines/NAME.pipeline`. Each option goes to the passes with a field of its name."""
        if name not in pipeline_files():
            raise OptionError(f"unknown pipeline '{name}': there are {', '.join(pipeline_files())}")
        values = {key.replace("_", "-"): value for key, value in options.items()}
        return Pipeline._checked(_resolve(_read(name), _Scope(values, within=(name,))))

    @staticmethod
    def _checked(steps: Iterable[Step]) -> "Pipeline":
        pipeline = Pipeline(tuple(steps))
        with mlir_context():
            manager = PassManager("builtin.module")
            for step in pipeline.steps:
                if isinstance(step, UpstreamPass):
                    step.add_to(manager)
        return pipeline

    def __add__(self, other: "Pipeline") -> "Pipeline":
        return Pipeline(self.steps + other.steps)

    def run(self, module: ir.Module, observer: Observer | None = None) -> None:
        """Rewrite `module` in place, verifying it after each pass. Raises `CompileError`."""
        with module.context, ir.Location.unknown():
            if observer is None:
                _run_steps(self.steps, module)
                return
            for step in self.steps:
                start = time.perf_counter()
                _run_steps([step], module)
                observer(step.name, module, time.perf_counter() - start)


def _run_steps(steps: Iterable[Step], module: ir.Module) -> None:
    """Neighbouring upstream passes share one pass manager."""
    waiting: list[UpstreamPass] = []
    for step in steps:
        if isinstance(step, UpstreamPass):
            waiting.append(step)
            continue
        run_upstream(waiting, module)
        waiting.clear()
        with located_errors():
            step.run(module)
            module.operation.verify()
    run_upstream(waiting, module)


@dataclass(frozen=True)
class _Scope:
    """What surrounds an element: options handed down, nesting, and the named pipelines entered."""

    options: Mapping[str, object] = field(default_factory=dict)
    anchors: tuple[str, ...] = ()
    within: tuple[str, ...] = ()


@cache
def _read(name: str) -> tuple[Element, ...]:
    path = pipeline_files()[name]
    return syntax.parse_elements(path.read_text(encoding="utf-8-sig"), str(path))


def _resolve(elements: Iterable[Element], scope: _Scope) -> Iterator[Step]:
    for element in elements:
        if isinstance(element, Nest):
            inner = replace(scope, anchors=(*scope.anchors, element.anchor))
            yield from _resolve(element.elements, inner)
        elif element.name in pipeline_files():
            yield from _expand(element, scope)
        elif kind := find_pass(element.name):
            yield _our_pass(kind, element, scope)
        else:
            yield UpstreamPass(element, scope.anchors)


def _expand(use: Use, scope: _Scope) -> list[Step]:
    if use.name in scope.within:
        raise PipelineError(f"the pipeline '{use.name}' includes itself", use.position)
    inner = _Scope(_values(use, scope), scope.anchors, (*scope.within, use.name))
    steps = list(_resolve(_read(use.name), inner))
    _check_keys(use, [type(step) for step in steps if isinstance(step, Pass)])
    return steps


def _our_pass(kind: type[Pass], use: Use, scope: _Scope) -> Pass:
    if scope.anchors not in _WHOLE_MODULE_ANCHORS:
        reason = f"'{use.name}' runs on the whole module, not under {scope.anchors[-1]}"
        raise PipelineError(reason, use.position)
    _check_keys(use, [kind])
    try:
        return make_pass(kind, _values(use, scope))
    except OptionError as error:
        raise PipelineError(str(error), use.position) from None


def _values(use: Use, scope: _Scope) -> dict[str, object]:
    """Options that are handed down win over those written in a pipeline's file."""
    written = {key: True if text is None else syntax.unquoted(text) for key, text in use.options}
    return {**written, **scope.options}


def _check_keys(use: Use, kinds: Iterable[type[Pass]]) -> None:
    known = sorted({key for kind in kinds for key in options_of(kind)})
    for key, _ in use.options:
        if key not in known:
            choices = f"it has {', '.join(known)}" if known else "it has none"
            raise PipelineError(f"'{use.name}' has no option '{key}': {choices}", use.position)
