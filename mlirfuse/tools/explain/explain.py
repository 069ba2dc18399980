"""`mlirfuse.explain`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mlirfuse.driver.session import Session
from mlirfuse.errors import OptionError
from mlirfuse.options import Options
from mlirfuse.records import GraphRecord
from mlirfuse.runtime.cpu_device import CpuDevice
from mlirfuse.runtime.device import Device
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.gpu_device import AbsentGpu
from mlirfuse.targets import GpuTarget, host_cpu, parse_target
from mlirfuse.tools.explain.rehearsal import rehearse
from mlirfuse.tools.explain.report import Report


def explain(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    dynamic: bool | None = None,
    mode: str | None = None,
    **options: Any,
) -> Report:
    """Compile and run a function or a module on copies of `args`, and tell what was done.

    `target` is "cpu" or a GPU such as "sm_90", which need not be here; the default is the
    tensors' own device. If a result requires gradients, the backward pass is covered too.
    Raises `OptionError` on an unknown target, mode or option.
    """
    graphs: list[GraphRecord] = []

    def new_record(kind: str) -> GraphRecord:
        graphs.append(GraphRecord(kind))
        return graphs[-1]

    # One call replays nothing, and would leave a memory pool behind.
    settings = replace(Options.of(mode, options), cuda_graphs=False)
    rehearse(Session(settings, _devices_for(target), new_record), fn, args, dynamic=dynamic)
    return Report(graphs)


def _devices_for(name: str | None) -> Callable[[torch.device], Device]:
    if name is None:
        return device_for
    if not isinstance(name, str):
        raise OptionError(f"target must be a string such as 'cpu' or 'sm_90', not {name!r}")
    target = parse_target(name)
    if isinstance(target, GpuTarget):
        gpu = AbsentGpu(target)
        return lambda _: gpu

    def cpu_for(place: torch.device) -> Device:
        cpu = CpuDevice(target)
        cpu.runs_kernels = place.type == "cpu" and target.features <= host_cpu().features
        return cpu

    return cpu_for
