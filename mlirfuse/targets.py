"""The machines that kernels are compiled for, and their text form, such as `sm_90:sms=132`."""

import functools
import os
import platform
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from mlirfuse.errors import OptionError


@dataclass(frozen=True)
class GpuTarget:
    """`shared` is a multiprocessor's shared memory in bytes, and `threads` its resident threads."""

    arch: int
    sms: int
    shared: int
    threads: int
    saturate_e4m3: int = 1
    cluster: int = 8  # the most blocks in one; this is the portable limit
    cooperative: int = 1  # whether a grid's blocks may wait for each other
    portable: int = 0  # whether its code must run on later architectures too

    @property
    def arch_name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def largest_cluster(self) -> int:
        return self.cluster if self.arch >= 90 else 1

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can start while the one before it ends."""
        return self.arch >= 90

    @property
    def has_warpgroups(self) -> bool:
        """Only Hopper has `wgmma`."""
        return self.arch == 90 and not self.portable

    @property
    def atomic_lanes(self) -> int:
        """The f32 that one atomic can add."""
        return 4 if self.arch >= 90 else 1

    @property
    def resident_blocks(self) -> int:
        """The most on a multiprocessor. An unknown architecture gets the lowest known limit."""
        if self.arch in _GPUS:
            return _GPUS[self.arch].blocks
        return min(gpu.blocks for gpu in _GPUS.values())

    def __str__(self) -> str:
        return f"{self.arch_name}:{_settings(self)}"


@dataclass(frozen=True)
class CpuTarget:
    """`isa` is "host" or one of `CPU_LEVELS`, and `cache` a core's private cache in bytes.

    Plans depend on `cores` and never on the number of threads in use, so results don't either.
    `sleef` says whether kernels may call the vector functions in torch's own library.
    """

    isa: str
    cores: int
    cache: int
    saturate_e4m3: int = 1
    sleef: int = 1

    @property
    def arch_name(self) -> str:
        return self.isa

    @property
    def cpu(self) -> str:
        return host_processor()[0] if self.isa == "host" else CPU_LEVELS[self.isa][0]

    @property
    def llvm_features(self) -> str:
        return host_processor()[1] if self.isa == "host" else CPU_LEVELS[self.isa][1]

    @functools.cached_property
    def features(self) -> frozenset[str]:
        named = frozenset(f[1:] for f in self.llvm_features.split(",") if f.startswith("+"))
        # Every 64-bit Arm has it, though LLVM may not list it.
        return named | {"neon"} if platform.machine() in ("aarch64", "arm64") else named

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


class _Gpu(NamedTuple):
    """NVIDIA's limits for a multiprocessor of one architecture, and a typical product's count."""

    shared_kib: int
    threads: int
    blocks: int
    sms: int


_GPUS = {
    80: _Gpu(164, 2048, 32, sms=108),  # A100
    86: _Gpu(100, 1536, 16, sms=82),  # RTX 3090
    87: _Gpu(164, 1536, 16, sms=16),  # Jetson AGX Orin
    88: _Gpu(100, 1536, 16, sms=82),  # as sm_86
    89: _Gpu(100, 1536, 24, sms=142),  # L40
    90: _Gpu(228, 2048, 32, sms=132),  # H100
    100: _Gpu(228, 2048, 32, sms=148),  # B200
    101: _Gpu(228, 1536, 24, sms=20),  # CUDA 12's number for sm_110
    103: _Gpu(228, 2048, 32, sms=148),  # B300
    110: _Gpu(228, 1536, 24, sms=20),  # Jetson Thor
    120: _Gpu(100, 1536, 24, sms=170),  # RTX 5090
    121: _Gpu(100, 1536, 24, sms=48),  # DGX Spark
}
OLDEST_GPU = min(_GPUS)
_TYPICAL_CACHE = 512 << 10

# Far beyond any machine, and small enough that what is computed from them fits a kernel's integers.
_SETTING_RANGES = {
    "sms": (1, 1 << 16),
    "shared": (1, 1 << 30),
    "threads": (1, 1 << 16),
    "cores": (1, 1 << 16),
    "cache": (1, 1 << 40),
    "saturate_e4m3": (0, 1),
    "sleef": (0, 1),
    "cluster": (1, 8),
    "cooperative": (0, 1),
    "portable": (0, 1),
}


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
    arch = int(gpu[1])
    like = _GPUS[max(known for known in _GPUS if known <= arch)]
    return _configured(GpuTarget(arch, like.sms, like.shared_kib << 10, like.threads), settings)


T = TypeVar("T", CpuTarget, GpuTarget)


def _configured(target: T, settings: str) -> T:
    names = [field.name for field in fields(target) if field.name != "arch"]
    for setting in filter(None, settings.split(",")):
        key, _, value = setting.partition("=")
        if key not in names:
            raise OptionError(f"the target has no setting '{key}': it has {', '.join(names)}")
        target = replace(target, **{key: _isa(value) if key == "isa" else _number(key, value)})  # type: ignore[arg-type]
    return target


def _isa(name: str) -> str:
    if name not in ("host", *CPU_LEVELS):
        raise OptionError(f"isa must be host, {', '.join(CPU_LEVELS)}, not '{name}'")
    # Code is always for this process's triple, and LLVM aborts on another family's instructions.
    if name not in ("host", "portable") and platform.machine() != "x86_64":
        raise OptionError(f"isa={name} needs an x86_64 host, and this is {platform.machine()}")
    return name


def _number(key: str, text: str) -> int:
    least, most = _SETTING_RANGES[key]
    if not re.fullmatch(r"\d{1,20}", text) or not least <= int(text) <= most:
        raise OptionError(
            f"the target's {key} must be a number from {least} to {most}, not '{text}'"
        )
    return int(text)
