"""What goes around a graph's program, as a value that the cache can store beside it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mlirfuse.driver.calls.checks import GradientCheck, UpdateCheck
from mlirfuse.driver.cuda_graphs import Replay
from mlirfuse.driver.graph import BoxedCall
from mlirfuse.runtime.encoding import Encoded
from mlirfuse.runtime.program import Program

if TYPE_CHECKING:
    from mlirfuse.driver.cuda_graph_trees import TreeReplay


@dataclass(frozen=True)
class Wrappers:
    replay: "Replay | TreeReplay | None"
    check: GradientCheck | UpdateCheck | None

    def around(self, program: Program) -> BoxedCall:
        run = program if self.replay is None else self.replay.around(program)
        return run if self.check is None else self.check.around(run)

    def stored(self) -> "Wrappers":
        """A copy that can be pickled, which torch's operators cannot."""
        if not isinstance(self.check, GradientCheck):
            return self
        return replace(self, check=replace(self.check, eager=Encoded.of(self.check.eager)))
