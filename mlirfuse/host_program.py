"""A region's host function as a value: the buffers that it allocates, and the kernels it calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlirfuse.dtypes import size_of
from mlirfuse.sizes import Expr, product


@dataclass(frozen=True)
class Convention:
    """How Python calls the function: with so many `sizes`, and then the arguments."""

    sizes: int = 0
    items: tuple[int, ...] = ()  # the scalar arguments that come as tensors
    integers: tuple[int, ...] = ()  # those that come as Python ints, of any size


@dataclass(frozen=True)
class Allocation:
    """New memory, or that of the argument `reuses`."""

    value: int
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    reuses: int | None


@dataclass(frozen=True)
class Call:
    """`symbols` are the host's symbols, and `values` the parameters and buffers, by number."""

    kernel: str
    symbols: tuple[int, ...]
    values: tuple[int, ...]


@dataclass(frozen=True)
class Chain(Call):
    """One launch in which each CPU thread runs the `stages` on one block of rows after another.

    `symbols`, `shape`, `band` and `parts` are as for `fuse.chain`.
    """

    shape: tuple[Expr, ...]
    band: tuple[Expr, ...]
    scratch: tuple[Allocation, ...]
    stages: tuple[Call, ...]
    parts: int = 0


@dataclass(frozen=True)
class HostProgram:
    """Values are numbered: the arguments after the symbols, then the allocations."""

    symbol_count: int
    argument_count: int
    steps: tuple[Allocation | Call, ...]
    results: tuple[int, ...]
    refusals: tuple[str, ...]
    tensors: tuple[int, ...]  # the arguments that are no scalars
    convention: Convention

    @property
    def outline(self) -> object:
        """All that its machine code depends on."""
        steps = [s.values if isinstance(s, Call) else s.reuses for s in self.steps]
        return self.argument_count, steps, self.results, self.tensors, self.convention

    def peak_bytes(self, symbols: Sequence[int]) -> int:
        """The most that its own buffers hold at once. Each is freed after its last call.

        Symbols beyond those given count partial results, which the planner keeps small.
        """
        symbols = [*symbols, *[1] * (self.symbol_count - len(symbols))]
        last = {v: step for step in self.steps if isinstance(step, Call) for v in step.values}
        live: dict[int, int] = {}
        most = 0
        for step in self.steps:
            if isinstance(step, Call):
                live = {v: n for v, n in live.items() if v in self.results or last[v] is not step}
            elif step.reuses is None:
                live[step.value] = product(step.shape).evaluate(symbols) * size_of(step.dtype)
                most = max(most, sum(live.values()))
        return most
