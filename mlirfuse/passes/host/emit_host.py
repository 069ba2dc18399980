"""Lowers host functions to code that CPython can call."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.backends.host.graph import lower_graph
from mlirfuse.backends.host.region import lower_region
from mlirfuse.ir.builders.calls import Functions
from mlirfuse.ir.functions import TARGET, functions_in
from mlirfuse.ir.target import target_of
from mlirfuse.ir.views.graph import GRAPH, read_graph
from mlirfuse.ir.views.host import HOST, read_host
from mlirfuse.passes.manager.base import Pass
from mlirfuse.targets import GpuTarget


@dataclass(frozen=True)
class EmitHost(Pass):
    """Lower the functions of a graph and of its fused regions to calls of CPython's C interface.

    A graph's calls its libraries and regions in order, and frees each value at its last use. A
    region's looks its sizes up, allocates through torch and launches its kernels. All other
    functions are dropped, since kernels are compiled for each size class on their own.
    """

    name = "fuse-emit-host"

    def run(self, module: ir.Module) -> None:
        on_gpu, functions = isinstance(target_of(module), GpuTarget), Functions(module.body)
        del module.operation.attributes[TARGET]  # what is left runs on the host
        for function in functions_in(module):
            name, attributes = function.name, function.op.attributes
            graph = read_graph(function) if GRAPH in attributes else None
            region = read_host(function) if HOST in attributes else None
            function.op.erase()
            if graph is not None:
                lower_graph(functions, name, graph)
            if region is not None:
                lower_region(functions, name, region, on_gpu=on_gpu)
