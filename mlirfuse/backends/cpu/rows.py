"""What the CPU's two loop nests have in common: they sweep a tile of rows, and keep its states."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from mlirfuse.backends.cpu.evaluator import CpuEvaluator
from mlirfuse.codegen.accumulators import Accumulators, State, get, put
from mlirfuse.codegen.points import Point
from mlirfuse.ir.builders.memory import advance
from mlirfuse.ir.builders.values import Operand, Value
from mlirfuse.ir.tiles.kernel import Sweep


@dataclass(frozen=True)
class RowStates:
    """A state in memory for each row of a tile: one array for each of its values."""

    accumulators: Accumulators
    arrays: Sequence[Value]

    def read(self, row: Operand = 0, lanes: int = 1) -> State:
        pairs = zip(self.arrays, self.accumulators.dtypes, strict=True)
        return [get(advance(array, row, dtype), dtype, lanes) for array, dtype in pairs]

    def write(self, state: State, row: Operand = 0) -> None:
        for array, value in zip(self.arrays, state, strict=True):
            put(value, advance(array, row, value.dtype))


@dataclass(frozen=True)
class Work:
    """One `split` of a tile of rows, which belongs to a group of tiles.

    `known` are the results of earlier sweeps, and `carries` what the sweep's scans start from.
    """

    tile: Value
    group: Value
    known: Sequence[RowStates]
    split: Operand = 0
    carries: Sequence[RowStates] = ()

    def bind(self, point: Point, row: Operand = 0) -> None:
        for states in self.known:
            states.accumulators.bind(point, states.read(row, point.lanes))


class RowTiles(ABC):
    """Make it at the start of the function, where it may take stack space."""

    count: Value

    def __init__(self, evaluator: CpuEvaluator) -> None:
        self.evaluator, self.kernel, rows = evaluator, evaluator.kernel, evaluator.kernel.rows
        self.lanes, self.width = rows.vector, rows.vector * rows.unroll  # in rows
        self.splits = rows.splits.constant or evaluator.size(rows.splits)

    @abstractmethod
    def sweep(self, work: Work, sweep: Sweep, out: RowStates) -> None:
        """Fold into `out`, and write the sweep's stores."""

    @abstractmethod
    def finish(self, work: Work) -> None:
        """Run the stores that follow the sweeps."""
