"""Works out a GPU launch: its grid, its parameters and its workspace."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from mlirfuse.errors import CompileError
from mlirfuse.launch import SPLITS
from mlirfuse.runtime.device import Binary, Device, Launcher, Request
from mlirfuse.targets import GpuTarget


@dataclass(frozen=True)
class SizedLaunch:
    """What a launch has at the sizes of a request. `fixed` are its leading arguments."""

    blocks: int
    shared_bytes: int
    workspace_bytes: int
    counters: int
    cooperative: bool
    fixed: bytes

    @staticmethod
    def of(request: Request) -> "SizedLaunch":
        launch, sizes = request.binary.launch, request.sizes
        return SizedLaunch(
            blocks=launch.blocks.evaluate(sizes),
            shared_bytes=launch.shared_bytes.evaluate(sizes),
            workspace_bytes=launch.workspace_bytes.evaluate(sizes),
            counters=launch.counters.evaluate(sizes),
            cooperative=launch.cooperative and request.planned[SPLITS] > 1,
            fixed=launch.fixed_arguments(sizes),
        )


class GpuDevice(Device):
    target: GpuTarget
    needs_alignment = True

    @abstractmethod
    def launcher_for(self, request: Request, sized: SizedLaunch) -> Launcher: ...

    def launch_listed(self, binary: Binary, sized: SizedLaunch) -> None:
        """Its `fixed` bytes are the whole table of arguments."""
        raise CompileError(f"there is no {self.target.arch_name} device to run on")

    def launcher(self, request: Request) -> Launcher:
        sized = SizedLaunch.of(request)
        return self.launcher_for(request, sized) if sized.blocks else lambda *_: None


class AbsentGpu(GpuDevice):
    """Compiles for a GPU that is not here. The regions then run eagerly, on CPU tensors."""

    runs_kernels = False

    def __init__(self, target: GpuTarget) -> None:
        self.target = target

    def launcher_for(self, request: Request, sized: SizedLaunch) -> Launcher:
        return lambda *_: self._refuse()

    def time(self, run: Callable[[], object]) -> float:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise CompileError(f"there is no {self.target.arch_name} device to run on")
