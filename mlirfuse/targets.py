"""The machines that kernels are compiled for, and their text form, such as `sm_90:sms=132`."""

import functools
import os
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TypeVar

from mlirfuse.errors import OptionError


@dataclass(frozen=True)
class GpuTarget:
    """`shared` is a multiprocessor's shared memory in bytes, and `threads` its resident threads."""

    arch: int
    sms: int
    shared: int
    threads: int
    saturate_e4m3: int = 1

    @property
    def arch_name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def largest_cluster(self) -> int:
        return 8 if self.arch >= 90 else 1  # the portable limit

    def __str__(self) -> str:
        return f"{self.arch_name}:{_settings(self)}"


@dataclass(frozen=True)
class CpuTarget:
    """`isa` is "host" or one of `CPU_LEVELS`, and `cache` a core's private cache in bytes.

    Plans depend on `cores` and never on the number of threads in use, so results don't either.
    """

    isa: str
    cores: int
    cache: int
    saturate_e4m3: int = 1

    @property
    def cpu(self) -> str:
        return host_processor()[0] if self.isa == "host" else CPU_LEVELS[self.isa][0]

    @property
    def llvm_features(self) -> str:
        return host_processor()[1] if self.isa == "host" else CPU_LEVELS[self.isa][1]

    @functools.cached_property
    def features(self) -> frozenset[str]:
        return frozenset(f[1:] for f in self.llvm_features.split(",") if f.startswith("+"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    def __str__(self) -> str:
        return f"cpu:isa={self.isa},{_settings(self)}"


Target = CpuTarget | GpuTarget

CPU_LEVELS = {
    "portable": ("generic", ""),
    "avx2": ("x86-64-v3", "+avx2,+fma,+f16c"),
    "avx512": ("x86-64-v4", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"),
}

# For planning without the device: the A100, the A10 or RTX 3090, the L40 and the H100.
_TYPICAL_GPUS = {
    80: GpuTarget(80, sms=108, shared=164 << 10, threads=2048),
    86: GpuTarget(86, sms=82, shared=100 << 10, threads=1536),
    89: GpuTarget(89, sms=142, shared=100 << 10, threads=1536),
    90: GpuTarget(90, sms=132, shared=228 << 10, threads=2048),
}
OLDEST_GPU = min(_TYPICAL_GPUS)
_TYPICAL_CACHE = 512 << 10


@functools.cache
def host_processor() -> tuple[str, str]:
    """This processor's name and features, as LLVM spells them."""
    from llvmlite import binding  # slow to import, and only CPU kernels need it

    binding.initialize_native_target()
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@functools.cache
def host_cpu() -> CpuTarget:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        cache = int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        cache = _TYPICAL_CACHE
    return CpuTarget("host", os.cpu_count() or 1, cache)


def _settings(target: Target) -> str:
    changed = (f for f in fields(target)[1:] if getattr(target, f.name) != f.default)
    return ",".join(f"{field.name}={getattr(target, field.name)}" for field in changed)


@functools.lru_cache(maxsize=64)
def parse_target(text: str) -> Target:
    name, _, settings = text.partition(":")
    if name == "cpu":
        return _configured(host_cpu(), settings)
    gpu = re.fullmatch(r"sm_(\d{2,3})", name)
    if gpu is None or int(gpu[1]) < OLDEST_GPU:
        raise OptionError(f"unknown target '{text}': use 'cpu', or a GPU from 'sm_{OLDEST_GPU}' on")
    typical = _TYPICAL_GPUS[max(arch for arch in _TYPICAL_GPUS if arch <= int(gpu[1]))]
    return _configured(replace(typical, arch=int(gpu[1])), settings)


T = TypeVar("T", CpuTarget, GpuTarget)


def _configured(target: T, settings: str) -> T:
    names = [field.name for field in fields(target) if field.name != "arch"]
    for setting in filter(None, settings.split(",")):
        key, _, value = setting.partition("=")
        if key not in names:
            raise OptionError(f"the target has no setting '{key}': it has {', '.join(names)}")
        if key == "isa" and value not in ("host", *CPU_LEVELS):
            raise OptionError(f"isa must be host, {', '.join(CPU_LEVELS)}, not '{value}'")
        if key != "isa" and not (value.isdecimal() and (int(value) or key == "saturate_e4m3")):
            raise OptionError(f"the target's {key} must be a positive number, not '{value}'")
        target = replace(target, **{key: value if key == "isa" else int(value)})  # type: ignore[arg-type]
    return target
