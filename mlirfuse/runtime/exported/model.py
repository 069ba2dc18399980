"""`mlirfuse.load`."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mlirfuse.errors import FallbackWarning, LoadError
from mlirfuse.runtime.artifact import RegionArtifact, region_at
from mlirfuse.runtime.device import Device
from mlirfuse.runtime.eager_graph import EagerGraph, Slot, with_strides
from mlirfuse.runtime.exported.container import MappedFile
from mlirfuse.runtime.exported.kernel import ExportedKernel
from mlirfuse.runtime.exported.nests import builder, flatten
from mlirfuse.runtime.exported.program import ModelArtifact, Specialization
from mlirfuse.runtime.lazy_tensors import is_lazy, materialized
from mlirfuse.runtime.overlap import OverlapCheck
from mlirfuse.runtime.program import Program, link_all
from mlirfuse.runtime.region import MOST_SHAPES, CompiledRegion
from mlirfuse.torch_private import _DisableAutocast, _dispatch_keys, _is_any_autocast_enabled

log = logging.getLogger(__name__)

# Takes the leaves of a call's arguments, and gives those of its results.
Run = Callable[[Sequence[Any]], Sequence[Any]]


def load(path: str | os.PathLike[str]) -> "LoadedModel":
    """Open a file that `mlirfuse.export` wrote. It holds machine code: load only what you trust.

    Raises `LoadError` if the file is damaged or too new, or if this machine cannot run it.
    """
    try:
        with torch.inference_mode(False):  # or the buffers could only be updated in that mode
            file = MappedFile(Path(path))
            devices = file.part("machine").devices()
            return LoadedModel(file.part("model"), devices, lambda: file.part("eager"))
    except LoadError as error:
        raise LoadError(f"cannot load {path}: {error}") from error.__cause__


class LoadedModel:
    """Call it as the model was called. Its results carry no gradients."""

    def __init__(
        self,
        artifact: ModelArtifact,
        devices: Mapping[torch.device, Device],
        eager: Callable[[], EagerGraph],
    ) -> None:
        self._artifact, self._eager = artifact, functools.cache(eager)
        self._weights = [weight.values.to(weight.place) for weight in artifact.weights]
        region_of = functools.partial(_linked_region, devices)
        self._programs = [link_all(own.graph, region_of) for own in artifact.specializations]
        self._runs: dict[object, Run] = {}
        self._positional, self._keywords = artifact.arguments.children
        is_flat = all(type(child) is Slot for child in self._positional.children)
        is_flat = is_flat and not self._keywords.children
        self._flat_count = len(self._positional.children) if is_flat else None
        self._results = builder(artifact.results)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The parameters, buffers and constants that the model reads. They are no copies."""
        pairs = zip(self._artifact.weights, self._weights, strict=True)
        return {name: tensor for weight, tensor in pairs for name in weight.names}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_any_autocast_enabled():  # the export has fixed every dtype
            with _DisableAutocast():
                return self(*args, **kwargs)
        leaves: Any = args
        if kwargs or len(args) != self._flat_count:
            flatten(self._positional, args, "args", leaves := [])
            flatten(self._keywords, kwargs, "kwargs", leaves)
        try:
            run = self._runs[tuple(map(_kind_of, leaves))]
        except (KeyError, AttributeError, RuntimeError):
            run = None
        return self._results((run or self._bind(leaves))(leaves))

    def _bind(self, leaves: Sequence[Any]) -> Run:
        symbols = self._artifact.inputs.symbols_of(leaves)
        run: Run = self._run_eagerly
        for own, program in zip(self._artifact.specializations, self._programs, strict=True):
            if own.guard(*symbols)[0]:
                run = self._run_of(own, program, symbols, leaves)
                break
        else:
            log.debug("the model runs eagerly, as no graph is for the sizes %s", symbols)
        if len(self._runs) >= MOST_SHAPES:
            self._runs.clear()
        self._runs[tuple(map(_kind_of, leaves))] = run
        return run

    def _run_eagerly(self, leaves: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self._eager()(*self._weights, *map(_detached, leaves))
        return results

    def _run_of(
        self, own: Specialization, program: Program, symbols: list[int], leaves: Sequence[Any]
    ) -> Run:
        leading = [*[None] * own.tokens, *symbols, *self._weights]
        updated = [n - len(leading) for n in own.operands.updated if n >= len(leading)]
        copied = self._strides_to_copy_to(leaves)
        if not copied.keys().isdisjoint(updated):
            log.debug("the model runs eagerly, as an input that it updates has another layout")
            return self._run_eagerly
        is_plain = not copied and not any(getattr(x, "requires_grad", False) for x in leaves)
        if is_plain and not own.operands.updated and not own.tokens:
            return lambda leaves: program([*leading, *leaves])
        overlaps = OverlapCheck(own.operands) if own.operands.updated else lambda _: False

        def run(leaves: Sequence[Any]) -> Sequence[Any]:
            given = list(map(_detached, leaves))
            if overlaps([*leading, *given]):
                log.debug("the model runs eagerly, as a tensor that it updates shares memory")
                return self._run_eagerly(leaves)
            if any(given[n].storage_offset() for n in updated) and self._has_custom_update:
                log.debug("the model runs eagerly, as a custom operator's view may be out of place")
                return self._run_eagerly(leaves)
            for number, strides in copied.items():
                given[number] = with_strides(materialized(given[number]), strides)
            torch.autograd.graph.increment_version([leaves[number] for number in updated])
            results: Sequence[Any] = program([*leading, *given])
            return results[own.tokens :]

        return run

    @functools.cached_property
    def _has_custom_update(self) -> bool:
        """Tracing places the views that those get by their offset from the start of memory."""
        schemas = (getattr(step.callee, "_schema", None) for step in self._eager().steps)
        return any(s and s.is_mutable and not s.name.startswith("aten::") for s in schemas)

    def _strides_to_copy_to(self, leaves: Sequence[Any]) -> dict[int, tuple[int, ...]]:
        """For each input that does not lie in memory as the graph reads it."""
        copied = {}
        for number, (leaf, x) in enumerate(zip(self._artifact.inputs.leaves, leaves, strict=True)):
            if leaf.dtype is not None:
                steps = zip(x.shape, x.stride(), strides := leaf.strides(x.shape), strict=True)
                if is_lazy(x) or any(size > 1 and a != b for size, a, b in steps):
                    copied[number] = strides
        return copied


def _kind_of(x: Any) -> object:
    """All that the checks of a call look at. The dispatch keys tell of layouts and lazy flags."""
    if type(x) is int:
        return x
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, _dispatch_keys(x).raw_repr()


def _detached(value: Any) -> Any:
    return value.detach() if getattr(value, "requires_grad", False) else value


def _linked_region(
    devices: Mapping[torch.device, Device], artifact: RegionArtifact
) -> CompiledRegion:
    def failed(error: Exception, _: object) -> None:
        message = f"{region_at(artifact.line)} runs eagerly: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=1)

    assert artifact.eager is not None
    device, routines = devices[artifact.place], artifact.code.routines
    kernels = [ExportedKernel(kernel, device, routines) for kernel in artifact.kernels]
    return CompiledRegion(artifact, kernels, device, artifact.eager, failed)
