"""What all graphs of one `torch.compile` call share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import sympy
import torch

from mlirfuse.errors import CompileError
from mlirfuse.options import Options
from mlirfuse.records import GraphRecord
from mlirfuse.runtime import devices
from mlirfuse.runtime.device import Device
from mlirfuse.targets import CpuTarget, GpuTarget


@dataclass(frozen=True)
class Session:
    """`new_record` takes a graph's kind, such as "forward", and gives a place for notes on it."""

    options: Options
    device_for: Callable[[torch.device], Device] = lambda place: devices.device_for(place)
    new_record: Callable[[str], GraphRecord] | None = None
    keeps_stages: bool = True  # whether records also get each kernel's text after each pass
    profiles: bool = False  # whether records also count calls, and can time ATen's
    is_export: bool = False  # no call will be able to compile a variant
    user_hints: Mapping[sympy.Symbol, int] = field(default_factory=dict)

    def is_for_gpu(self, place: torch.device) -> bool:
        """Whether the kernels for tensors there are a GPU's."""
        try:
            return isinstance(self.device_for(place).target, GpuTarget)
        except CompileError:
            return False  # each region reports it

    def nests_products(self, place: torch.device) -> bool:
        """Whether a short product there may run inside the kernels that read it."""
        return self.options.gemm_template is not False and self.is_for_gpu(place)

    def chains_products(self, place: torch.device) -> bool:
        """Whether it may run in a chain with them."""
        is_for_cpu = place.type == "cpu" and not self.is_for_gpu(place)
        return self.options.gemm_template is not False and is_for_cpu

    def packing_target(self) -> CpuTarget | None:
        """The CPU that weights are to be packed for. An exported file's lie in a mapped file."""
        if not self.options.pack_weights or self.options.gemm_template is False or self.is_export:
            return None
        try:
            target = self.device_for(torch.device("cpu")).target
        except CompileError:
            return None  # each region reports it
        return target if isinstance(target, CpuTarget) else None
