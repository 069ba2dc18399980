"""Compiles one variant of one kernel, unless this process or the disk cache already has it."""

import functools

from torch_mlir import ir

from mlirfuse.driver import half_conversions
from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.variants.lowering import compile_kernel
from mlirfuse.driver.variants.workers import Job, workers
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.fields import read_fields
from mlirfuse.launch import Launch
from mlirfuse.records import Stage
from mlirfuse.runtime.device import Binary
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import GpuTarget, Target

# Equal kernels of different graphs share their code. Beyond this many, the disk cache serves.
_BINARIES_IN_MEMORY = 1024


def describe(target: Target) -> str:
    """All of a target that can change the code."""
    if isinstance(target, GpuTarget):
        return str(target)
    return f"{target} {target.cpu} {target.llvm_features}"


def _key(cache: DiskCache, source: str, variant: Variant, target: Target) -> str:
    plan, size_class = repr(variant.plan), str(variant.size_class)
    return cache.key("kernel", source, plan, size_class, describe(target))


def kernel_stages(source: str, variant: Variant, target: Target) -> tuple[Stage, ...]:
    """Compiled afresh, as the cache has only binaries. It gets this one, which is wanted next."""
    cache, stages = DiskCache.default(), list[Stage]()
    entry = b"\n".join(compile_kernel(source, variant, target, stages))
    cache.put(_key(cache, source, variant, target), entry)
    return tuple(stages)


def order_binary(source: str, variant: Variant, target: Target) -> Job | None:
    """Have a worker compile what `cached_binary` will be asked for; None if it is cached."""
    cache = DiskCache.default()
    key = _key(cache, source, variant, target)
    return None if cache.get(key) else workers().order(key, source, variant, target)


@functools.lru_cache(maxsize=_BINARIES_IN_MEMORY)
def cached_binary(name: str, source: str, variant: Variant, target: Target) -> Binary:
    cache = DiskCache.default()
    key = _key(cache, source, variant, target)
    if (entry := cache.get(key)) is None:
        parts = workers().result(key) or compile_kernel(source, variant, target)
        cache.put(key, entry := b"\n".join(parts))
    text, _, code = entry.partition(b"\n")
    with mlir_context():
        launch = read_fields(Launch, ir.Attribute.parse(text.decode()), ir.Location.current)
    libraries = () if isinstance(target, GpuTarget) else half_conversions.needed_by(code)
    return Binary((source, variant), name, code, launch, libraries)
