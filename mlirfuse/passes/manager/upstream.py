"""Upstream's passes, named by text and run through MLIR's pass manager."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

import mlirfuse.ir.torch_dialect  # noqa: F401 (registers torch-mlir's passes)
from mlirfuse.ir.diagnostics import located_errors
from mlirfuse.passes.manager.syntax import PipelineError, Use


class UnknownPassError(PipelineError):
    """No pass and no pipeline has this name."""


class AnchorError(PipelineError):
    """The pass only runs nested under an operation called `anchor`."""

    def __init__(self, use: Use, anchor: str) -> None:
        reason = f"'{use.name}' runs on {anchor}: write {anchor}({use.name})"
        super().__init__(reason, use.position)
        self.anchor = anchor


@dataclass(frozen=True)
class UpstreamPass:
    """An upstream pass, nested under the operations `anchors`, outermost first."""

    use: Use
    anchors: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.use.name

    def __str__(self) -> str:
        return "".join(f"{a}(" for a in self.anchors) + str(self.use) + ")" * len(self.anchors)

    def add_to(self, manager: PassManager) -> None:
        """Raises `PipelineError` if MLIR refuses the name, the nesting or an option."""
        try:
            manager.add(str(self))
        except (ValueError, TypeError) as error:  # TypeError: text that is not UTF-8
            raise self._explain(str(error)) from None

    def _explain(self, refusal: str) -> PipelineError:
        position = self.use.position
        if "does not refer to a registered pass" in refusal:
            return UnknownPassError(f"unknown pass or pipeline '{self.name}'", position)
        if restricted := re.search(r"restricted to '([^']+)'", refusal):
            return AnchorError(self.use, restricted[1])
        if unknown := re.search(r"no such option (\S+)", refusal):
            return PipelineError(f"'{self.name}' has no option '{unknown[1]}'", position)
        return PipelineError(f"invalid option value in '{self.use}'", position)


def run_upstream(passes: Sequence[UpstreamPass], module: ir.Module) -> None:
    if not passes:
        return
    manager = PassManager("builtin.module", module.context)
    for upstream in passes:
        upstream.add_to(manager)
    with located_errors():
        manager.run(module.operation)
