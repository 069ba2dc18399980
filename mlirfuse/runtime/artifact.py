"""What compiling a graph gives: plain values, which the runtime runs without the compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mlirfuse.host_program import HostProgram
from mlirfuse.runtime.device import Binary
from mlirfuse.schedule.facts import KernelFacts
from mlirfuse.schedule.plan import Plan
from mlirfuse.schedule.size_class import Variant
from mlirfuse.sizes import Expr, evaluated

Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # a shape, strides and a dtype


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
    """`binaries` has the variants that have been compiled so far."""

    name: str
    facts: KernelFacts
    scalars: tuple[str, ...]
    buffer_count: int
    pinned: Plan | None
    binaries: dict[Variant, Binary] = field(default_factory=dict)


@dataclass(frozen=True)
class RegionArtifact:
    name: str
    place: torch.device
    code: HostCode
    program: HostProgram
    signature: Signature
    kernels: Sequence[KernelArtifact]


@dataclass(frozen=True)
class GraphArtifact:
    """What its `constants` name is a region, one of the `objects`, or else an operator."""

    code: HostCode
    constants: tuple[Any, ...]
    regions: Mapping[str, RegionArtifact]
    objects: Mapping[str, Any]
