"""What the two CPU loop nests have in common: they sweep a tile of rows, and keep totals."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.accumulators import Accumulators, State, get, put
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.memory import advance, stack_array
from mlirfuse.ir.builders.values import Operand, Value
from mlirfuse.ir.views.kernel import Sweep
from mlirfuse.ir.views.nodes import Node, in_order


@dataclass(frozen=True)
class Totals:
    """A state in memory for each row of a tile: one array for each of its values."""

    accumulators: Accumulators
    arrays: Sequence[Value]

    @staticmethod
    def on_stack(accumulators: Accumulators, width: int) -> "Totals":
        return Totals(accumulators, [stack_array(dtype, width) for dtype in accumulators.dtypes])

    def read(self, row: Operand = 0, lanes: int = 1) -> State:
        pairs = zip(self.arrays, self.accumulators.dtypes, strict=True)
        return [get(advance(array, row, dtype), dtype, lanes) for array, dtype in pairs]

    def write(self, state: State, row: Operand = 0) -> None:
        for array, value in zip(self.arrays, state, strict=True):
            put(value, advance(array, row, value.dtype))


@dataclass(frozen=True)
class Work:
    """Part `part` of `parts` of a tile of rows, which belongs to a group of tiles."""

    tile: Value
    group: Value
    part: Operand = 0
    parts: Operand = 1


class Walker(ABC):
    """Make it at the start of the function, where it may take stack space."""

    cached_bytes = 0  # that each element of a row keeps between sweeps

    def __init__(self, evaluator: CpuEvaluator) -> None:
        self.evaluator, self.kernel, self.plan = evaluator, evaluator.kernel, evaluator.plan

    @property
    def width(self) -> int:
        """Rows in a tile."""
        return self.plan.rows_per_tile * self.lanes

    @property
    def lanes(self) -> int:
        """Rows in a vector."""
        return self.plan.vector if self.plan.across else 1

    @abstractmethod
    def tile_count(self) -> Value: ...

    @abstractmethod
    def sweep(
        self,
        work: Work,
        sweep: Sweep,
        known: Sequence[Totals],
        out: Totals,
        carried: Mapping[Node, Totals],
    ) -> None:
        """Fold into `out` and write the sweep's stores. Scans start from `carried`, if given."""

    @abstractmethod
    def finish(self, work: Work, known: Sequence[Totals]) -> None:
        """Write what there is one of for each row."""

    def scans_in(self, sweep: Sweep, known: Sequence[Totals]) -> list[Accumulators]:
        nodes = in_order(sweep.roots, {f for t in known for f in t.accumulators.reductions})
        scans = (
            scan for scan in self.kernel.scans if scan in nodes and scan not in sweep.reductions
        )
        return [Accumulators(self.evaluator, [scan]) for scan in scans]

    def bind(self, point: Point, known: Sequence[Totals], row: Operand = 0) -> None:
        for totals in known:
            totals.accumulators.bind(point, totals.read(row, self.lanes))
