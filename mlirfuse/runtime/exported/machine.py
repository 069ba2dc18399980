"""What an exported file needs of the machine that runs it."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from mlirfuse.errors import CompileError, LoadError
from mlirfuse.runtime.cpu_device import CpuDevice
from mlirfuse.runtime.cpu_loader import has_sleef
from mlirfuse.runtime.device import Device
from mlirfuse.runtime.devices import device_for
from mlirfuse.targets import CpuTarget, GpuTarget, Target, host_cpu


def this_platform() -> str:
    return f"{platform.system()} on {platform.machine()}"


@dataclass(frozen=True)
class Machine:
    """`features` are those of the processor that its kernels may use."""

    platform: str
    targets: Mapping[torch.device, Target]
    features: frozenset[str] = frozenset()

    def devices(self) -> dict[torch.device, Device]:
        """Raises `LoadError` if this machine cannot run the code."""
        if self.platform != this_platform():
            raise LoadError(f"its code is for {self.platform}, and this is {this_platform()}")
        return {
            place: self._cpu(target) if isinstance(target, CpuTarget) else _gpu(place, target)
            for place, target in self.targets.items()
        }

    def _cpu(self, target: CpuTarget) -> Device:
        advice = 'Export it on this machine, or with target="cpu:isa=portable"'
        if missing := self.features - host_cpu().features:
            raise LoadError(f"this processor lacks {', '.join(sorted(missing))}. {advice}")
        if target.sleef and "avx2" in self.features and not has_sleef():
            raise LoadError(f"this build of torch lacks SLEEF's vector functions. {advice}")
        return CpuDevice(replace(host_cpu(), isa=target.isa))


def _gpu(place: torch.device, target: GpuTarget) -> Device:
    needs = f"it needs a GPU from {target.arch_name} on as {place}"
    if (count := torch.cuda.device_count()) <= (place.index or 0):
        raise LoadError(f"{needs}, and torch finds {f'only {count}' if count else 'none'}")
    major, minor = torch.cuda.get_device_capability(place)
    if 10 * major + minor < target.arch:
        raise LoadError(f"{needs}, and that is sm_{major}{minor}")
    try:
        return device_for(place)
    except CompileError as error:
        raise LoadError(str(error)) from error
