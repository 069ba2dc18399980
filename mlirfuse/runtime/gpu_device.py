"""Works out a GPU launch: its grid, its parameters and its workspace."""

import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from mlirfuse.driver.variants.binaries import Binary
from mlirfuse.errors import CompileError
from mlirfuse.runtime.device import Device, Launch, Request
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu.grid import (
    grid_of,
    reciprocal_of,
    scratch_of,
    totals_per_group,
    waits_for_grid,
)
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget


@dataclass(frozen=True)
class GpuLaunch:
    """`slots` has 8 bytes for each parameter. `changing` packs those of one call, at `offset`."""

    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    cooperative: bool
    workspace_bytes: int
    clears_workspace: bool
    counters: int
    slots: bytes
    changing: struct.Struct  # the scalars, the buffers, the workspace and the counters
    offset: int


class GpuDevice(Device):
    target: GpuTarget
    needs_alignment = True

    @abstractmethod
    def launcher_for(self, binary: Binary, launch: GpuLaunch) -> Launch: ...

    def parts_across_rows(self, variant: Variant, sizes: Sizes, *, keeps_columns: bool) -> int:
        grid = grid_of(variant.plan, variant.size_class, sizes, self.target)
        totals = grid.row_groups * totals_per_group(variant.plan, variant.size_class)
        return totals if keeps_columns else grid.blocks

    def launcher(self, binary: Binary, request: Request) -> Launch:
        plan, facts = request.variant.plan, request.sizes.facts
        grid = grid_of(plan, request.variant.size_class, request.sizes, self.target)
        if not grid.blocks:
            return lambda *_: None
        changing = struct.Struct(f"<{request.scalars}{request.buffers + 2}Q")
        before = struct.pack(f"<{len(request.symbols)}q", *request.symbols)
        reciprocals = [reciprocal_of(min(n, 1 << 31)) for n in (grid.splits, *grid.counts)]
        after = struct.pack(f"<{1 + len(reciprocals)}q", grid.splits, *reciprocals)
        launch = GpuLaunch(
            blocks=grid.blocks,
            threads=plan.threads,
            shared_bytes=scratch_of(plan, facts).total + grid.tile_bytes,
            cluster=plan.cluster,
            cooperative=waits_for_grid(plan, facts) and grid.splits > 1,
            workspace_bytes=binary.footprint.workspace_bytes * grid.row_tiles * grid.splits,
            clears_workspace=waits_for_grid(plan, facts) or (plan.split and bool(facts.scans)),
            counters=binary.footprint.counters * grid.row_tiles,
            slots=before + bytes(changing.size) + after,
            changing=changing,
            offset=len(before),
        )
        return self.launcher_for(binary, launch)


class AbsentGpu(GpuDevice):
    """Compiles for a GPU that is not here. The regions then run eagerly, on CPU tensors."""

    runs_kernels = False

    def __init__(self, target: GpuTarget) -> None:
        self.target = target

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return torch._C._dynamo.guards._empty_strided_cpu

    def launcher_for(self, binary: Binary, launch: GpuLaunch) -> Launch:
        return lambda *_: self._refuse()

    def time(self, run: Callable[[], object]) -> float:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise CompileError(f"there is no {self.target.arch_name} device to run on")
