"""`mlirfuse.export`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from mlirfuse.driver.export.capture import Placement, exported_program, flattened
from mlirfuse.driver.export.specializations import specializations
from mlirfuse.driver.session import Session
from mlirfuse.errors import ExportError, OptionError
from mlirfuse.garbage import without_collections
from mlirfuse.options import Options
from mlirfuse.runtime.cpu_device import CpuDevice
from mlirfuse.runtime.device import Device
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.eager_graph import eager_graph_of
from mlirfuse.runtime.exported.container import write_file
from mlirfuse.runtime.exported.machine import Machine, this_platform
from mlirfuse.runtime.exported.program import ModelArtifact
from mlirfuse.runtime.gpu_device import AbsentGpu
from mlirfuse.runtime.overlap import Operands, OverlapCheck
from mlirfuse.targets import CPU_LEVELS, CpuTarget, GpuTarget, Target, host_cpu, parse_target


def export(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any] | None,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
) -> None:
    """Compile a module, a function or an `ExportedProgram` into one file, for `mlirfuse.load`.

    `args`, `kwargs` and `dynamic_shapes` are `torch.export`'s; a program has its own. `target` is
    "cpu" or a GPU such as "sm_90", which need not be here; the default is the tensors' own device.
    """
    if not isinstance(target, str | None):
        raise OptionError(f"target must be a string such as 'cpu' or 'sm_90', not {target!r}")
    wanted, path = None if target is None else _parsed(target), Path(path)
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ExportError(f"cannot write {path}: it is a folder, or its folder does not exist")
    session = Session(
        Options.of(None, None), functools.cache(functools.partial(_device, wanted)), is_export=True
    )
    with without_collections():
        program = exported_program(model, args, kwargs, dynamic_shapes)
        own = flattened(program, _placement(wanted))
        graphs = specializations(own, session)
        artifact = ModelArtifact(own.arguments, own.inputs, own.results, own.weights, graphs)
        _check_weights_are_separate(artifact)
        parts = {
            "written_by": {name: metadata.version(name) for name in ("mlirfuse", "torch")},
            "machine": _machine(artifact, session),
            "model": replace(
                artifact, weights=[replace(w, values=w.values.cpu()) for w in own.weights]
            ),
            "eager": eager_graph_of(own.module),
        }
        write_file(path, parts)


def _parsed(text: str) -> Target:
    target = parse_target(text)
    return (
        _at_common_level(target) if isinstance(target, CpuTarget) and "isa=" not in text else target
    )


def _at_common_level(target: CpuTarget) -> CpuTarget:
    """The best level that this processor has. Its other features would only tie the file to it."""
    levels = (replace(target, isa=name) for name in reversed(CPU_LEVELS))
    return next(level for level in levels if level.features <= host_cpu().features)


def _placement(target: Target | None) -> Placement:
    def place(device: torch.device) -> torch.device:
        if isinstance(target, GpuTarget) and device.type in ("cpu", "cuda"):
            return torch.device("cuda", device.index or 0)
        return torch.device("cpu") if target is not None and device.type == "cuda" else device

    return place


def _device(target: Target | None, place: torch.device) -> Device:
    if place.type == "cpu":
        return CpuDevice(target if isinstance(target, CpuTarget) else _at_common_level(host_cpu()))
    gpu = target if isinstance(target, GpuTarget) else device_for(place).target
    assert isinstance(gpu, GpuTarget)
    return AbsentGpu(replace(gpu, portable=1))


def _machine(artifact: ModelArtifact, session: Session) -> Machine:
    graphs = (graph for own in artifact.specializations for graph in own.graph.graphs())
    places = [region.place for graph in graphs for region in graph.regions.values()]
    held = [w.place for w in artifact.weights] + [leaf.place for leaf in artifact.inputs.leaves]
    places += [place for place in held if place is not None and place.type == "cuda"]
    targets = {place: session.device_for(place).target for place in places}
    cpu = next((target for target in targets.values() if isinstance(target, CpuTarget)), None)
    return Machine(this_platform(), targets, cpu.features if cpu else frozenset())


def _check_weights_are_separate(artifact: ModelArtifact) -> None:
    """The file gives each its own memory, so an update of one would no longer reach the other."""
    first, weights = artifact.specializations[0], [weight.values for weight in artifact.weights]
    updated = [n - first.tokens - len(artifact.inputs.symbols) for n in first.operands.updated]
    if OverlapCheck(Operands.of(weights, updated))(weights):
        raise ExportError("the model updates a buffer that shares its memory with another tensor")
