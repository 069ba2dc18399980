"""What compiling a graph gives: plain values, which the runtime runs without the compiler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mlirfuse.host_program import HostProgram
from mlirfuse.runtime.device import Binary
from mlirfuse.runtime.eager_graph import EagerGraph
from mlirfuse.schedule.facts import KernelFacts
from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import Variant
from mlirfuse.sizes import Expr, evaluated

Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # a shape, strides and a dtype
Line = tuple[str, int]  # of the user's program; the file is empty if it is not known


def region_at(line: Line) -> str:
    return f"the region at {line[0]}:{line[1]}" if line[0] else "a region"


@dataclass(frozen=True)
class Expected:
    """A tensor argument as it was traced."""

    dtype: torch.dtype
    shape: Sequence[Expr]
    strides: Sequence[Expr]

    def has_its_kind(self, layout: Layout, symbols: Sequence[int]) -> bool:
        return (layout[0], layout[2]) == (evaluated(self.shape, symbols), self.dtype)

    def fits(self, layout: Layout, symbols: Sequence[int]) -> bool:
        """Strides may differ where no step is taken."""
        if not self.has_its_kind(layout, symbols):
            return False
        found = zip(layout[0], layout[1], evaluated(self.strides, symbols), strict=True)
        return 0 in layout[0] or all(extent == 1 or a == b for extent, a, b in found)


@dataclass(frozen=True)
class Signature:
    """What a region expects of its arguments, and gives."""

    symbols: Callable[..., Sequence[int]]  # the module's symbols, from the sizes that lead a call
    tensors: Mapping[int, Expected]
    result_dtypes: Sequence[torch.dtype]
    extents: Sequence[Expr] = ()  # of all its tensors, also those that are never stored
    updates_arguments: bool = False

    def has_an_empty_tensor(self, sizes: Sequence[int]) -> bool:
        """Spare threads and bad indices read a real element instead, so there has to be one."""
        return 0 in evaluated(self.extents, self.symbols(*sizes))


@dataclass(frozen=True)
class HostCode:
    """The object code of a host function, and that of the routines which it calls."""

    function: bytes
    routines: bytes


@dataclass(frozen=True)
class KernelArtifact:
    """`binaries` has the variants that have been compiled so far, from the MLIR in `source`.

    An exported kernel also has the `extents` that each of them was chosen for, and may have a
    `general` one, for all other sizes.
    """

    name: str
    facts: KernelFacts
    scalars: tuple[str, ...]
    buffer_count: int
    pinned: Plan | None
    binaries: dict[Variant, Binary] = field(default_factory=dict)
    source: str = ""
    extents: Mapping[Variant, Sequence[Sequence[int]]] = field(default_factory=dict)
    general: Variant | None = None


@dataclass(frozen=True)
class SizeRange:
    """The values of one of the sizes that lead a region's call."""

    hint: int | None
    lowest: int
    highest: int | None


@dataclass(frozen=True)
class RegionArtifact:
    name: str
    place: torch.device
    code: HostCode
    program: HostProgram
    signature: Signature
    kernels: Sequence[KernelArtifact]
    eager: EagerGraph | None = None
    sizes: Sequence[SizeRange] = ()
    line: Line = "", 0
    is_listed: bool = False  # it takes the arguments of many calls, and gives the results of each


@dataclass(frozen=True)
class BodyArtifact:
    """A graph that another calls. Unless it `is_boxed`, it takes its arguments one by one."""

    graph: "GraphArtifact"
    is_boxed: bool
    gives_one: bool = False  # a value, and not a tuple


@dataclass(frozen=True)
class GraphArtifact:
    """What its `constants` name is a region, a body, one of the `objects`, or else an operator."""

    code: HostCode
    constants: tuple[Any, ...]
    regions: Mapping[str, RegionArtifact]
    objects: Mapping[str, Any]
    bodies: Mapping[str, BodyArtifact] = field(default_factory=dict)
    launches: int = 0  # of kernels and libraries
    has_failures: bool = False  # a region did not compile, and its operators are ATen calls

    def graphs(self) -> Iterator["GraphArtifact"]:
        """This one and all its bodies."""
        yield self
        for body in self.bodies.values():
            yield from body.graph.graphs()

    def with_regions(self, change: Callable[[RegionArtifact], RegionArtifact]) -> "GraphArtifact":
        """Also in its bodies."""
        bodies = {n: replace(b, graph=b.graph.with_regions(change)) for n, b in self.bodies.items()}
        regions = {name: change(region) for name, region in self.regions.items()}
        return replace(self, regions=regions, bodies=bodies)
