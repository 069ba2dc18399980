"""Finds the graphs that can be replayed as CUDA graphs with eager's semantics."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from mlirfuse.driver.graph import BoxedCall, boxed
from mlirfuse.driver.session import Session
from mlirfuse.errors import CompileError
from mlirfuse.frontend.partition.support import fake, tensors_in
from mlirfuse.frontend.rewrites.aliases import updated_inputs
from mlirfuse.runtime.cuda_device import CudaDevice
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.lazy_tensors import is_lazy
from mlirfuse.runtime.program import Program
from mlirfuse.runtime.replay.policy import Replayer
from mlirfuse.torch_private import OperatorBase, free_symbols, is_non_overlapping_and_dense_or_false

log = logging.getLogger(__name__)

# Fewer launches than this take the host less time than a replay does.
FEWEST_LAUNCHES = 6
_OWN_NAMESPACES = ("aten", "prims", "mlirfuse")
_SOLVERS = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|solve|\.lu_|pinv")
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}


def capture_objection(module: fx.GraphModule) -> str | None:
    """Why a replay might not do what a call does. It does none of the host's work."""
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if not all(isinstance(value, (torch.Tensor, torch.SymInt, int)) for value in values):
        return "an input is neither a tensor nor a size"
    for node in module.graph.nodes:
        if node.op == "call_function" and (reason := _objection(node)):
            return f"{node.target} {reason}"
    ends = tensors_in([values, fake(module.graph.output_node().args)])
    if len({t.device for t in ends}) != 1 or any(
        not t.is_cuda or t.layout != torch.strided for t in ends
    ):
        return "its inputs and results are not all dense tensors of one CUDA device"
    if any(map(is_lazy, ends)):
        return "an input or a result has a flag that a copy of its memory would lose"
    return None


def _objection(node: fx.Node) -> str | None:
    if not isinstance(node.target, OperatorBase):
        return None
    if node.target.namespace not in _OWN_NAMESPACES:
        return "may do anything on the host"
    operands, results = tensors_in(fake((node.args, node.kwargs))), tensors_in(node.meta.get("val"))
    if node.meta.get("unbacked_bindings") or not _WAITING_TAGS.isdisjoint(node.target.tags):
        return "waits for the device"
    if _SOLVERS.search(str(node.target)):
        return "calls a solver, which a failed capture would leave broken"
    if "index" in str(node.target) and any(t.dtype == torch.bool for t in operands[1:]):
        return "may wait for the device"
    if results and results[0].is_cuda:
        copies = "copy" in str(node.target) or "put" in str(node.target)
        if any(t.device != results[0].device and (t.dim() or copies) for t in operands):
            return "copies between devices"
    elif (
        any(t.is_cuda for t in operands if results)
        or torch.Tag.nondeterministic_seeded in node.target.tags
    ):
        return "computes on the host"
    return None


@dataclass(frozen=True)
class Replay:
    """A `Replayer`'s device and positions."""

    place: torch.device
    positions: Mapping[str, Any]

    def around(self, program: Program) -> BoxedCall:
        return boxed(Replayer(program, cast(CudaDevice, device_for(self.place)), **self.positions))


def replay_of(module: fx.GraphModule, run: Program, session: Session) -> Replay | None:
    """How to run it as a CUDA graph, if that is safe and may save time."""
    inputs = module.graph.find_nodes(op="placeholder")
    values = [node.meta.get("val") for node in inputs]
    tensors = {n: value for n, value in enumerate(values) if isinstance(value, torch.Tensor)}
    if run.artifact.launches < FEWEST_LAUNCHES or not any(
        tensor.is_cuda for tensor in tensors.values()
    ):
        return None
    if reason := capture_objection(module):
        log.debug("a graph runs without a CUDA graph: %s", reason)
        return None
    try:
        device = session.device_for(place := next(iter(tensors.values())).device)
    except CompileError:  # its regions run eagerly, and have said so
        return None
    if not isinstance(device, CudaDevice):
        return None
    numbers = [n for n in range(len(inputs)) if n not in tensors]
    passed = free_symbols([values[n] for n in numbers])
    updated = updated_inputs(module.graph)
    reads_storage = any("as_strided" in str(node.target) for node in module.graph.nodes)
    copyable = {
        n
        for n, tensor in tensors.items()
        if is_non_overlapping_and_dense_or_false(tensor)
        and not (reads_storage or inputs[n] in updated)
    }
    unguarded = [
        n
        for n, tensor in tensors.items()
        if inputs[n].name.startswith("tangents") or not free_symbols(tensor) <= passed
    ]
    positions = {"numbers": numbers, "unguarded": unguarded, "tensors": list(tensors)}
    return Replay(place, positions | {"copyable": copyable})
