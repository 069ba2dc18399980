"""`mlirfuse.explain`."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from mlirfuse.driver.session import Session
from mlirfuse.errors import OptionError
from mlirfuse.frontend.dynamo.interruptions import all_graph_breaks
from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu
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
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    dynamic: bool | None = None,
    mode: str | None = None,
    **options: Any,
) -> Report:
    """Compile and run a function or a module on copies of its inputs, and tell what was done.

    `kwargs` are its keyword inputs. `target` is "cpu" or a GPU such as "sm_90", which need not be
    here; the default is the tensors' own device. If a result requires gradients, the backward pass
    is covered too.
    Raises `OptionError` on an unknown target, mode or option.
    """
    if not isinstance(kwargs, Mapping | None):
        raise OptionError(f"kwargs must map names to inputs, not be a {type(kwargs).__name__}")
    for name in options:
        if isinstance(options[name], torch.Tensor):
            raise OptionError(f"'{name}' is no option: give inputs as kwargs={{'{name}': ...}}")
    graphs: list[GraphRecord] = []

    def new_record(kind: str) -> GraphRecord:
        graphs.append(GraphRecord(kind))
        return graphs[-1]

    # One call replays nothing and would leave a memory pool behind. It waits for its own variants.
    settings = replace(Options.of(mode, options), cuda_graphs=False, background_compile=False)
    session = Session(settings, _devices_for(target), new_record, profiles=True)
    is_gpu = target is not None and isinstance(parse_target(target), GpuTarget)
    with (
        all_graph_breaks() as breaks,
        standing_in_for_a_gpu() if is_gpu else contextlib.nullcontext(),
    ):
        rehearse(session, fn, args, kwargs or {}, dynamic=dynamic)
    return Report(graphs, breaks)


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
