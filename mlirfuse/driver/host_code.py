"""Compiles host functions, unless this process or the disk cache has one of the same outline."""

import functools
from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.backends.cpu.chains import define_chain_runner
from mlirfuse.backends.host.launchers import define_launchers
from mlirfuse.backends.host.python import define_routines
from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.host_abi import ENTRY
from mlirfuse.ir.builders.calls import Functions
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.functions import Function
from mlirfuse.ir.target import target_of
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.runtime.artifact import HostCode
from mlirfuse.targets import Target

_objects: dict[str, bytes] = {}


def _cached(outline: object, lower: Callable[[ir.Module], None]) -> bytes:
    cache = DiskCache.default()
    if (key := cache.key("host", repr(outline))) not in _objects:
        if (code := cache.get(key)) is None:
            with mlir_context():
                lower(module := ir.Module.create())
                cache.put(key, code := machine_code.host_object(machine_code.llvm_ir(module)))
        _objects[key] = code
    return _objects[key]


@functools.cache
def routines() -> bytes:
    """The launchers, and what all host functions call."""

    def lower(module: ir.Module) -> None:
        define_routines(functions := Functions(module.body))
        define_launchers(functions)
        define_chain_runner(module)
        Pipeline.named("lower-cpu").run(module)

    return _cached("routines", lower)


def compile_host(function: Function, outline: object, target: Target) -> HostCode:
    def lower(module: ir.Module) -> None:
        copy = function.op.clone(ir.InsertionPoint(module.body))
        copy.attributes["sym_name"] = ir.StringAttr.get(ENTRY)
        target_of(module, str(target))
        Pipeline.named("host").run(module)

    return HostCode(_cached((outline, type(target)), lower), routines())
