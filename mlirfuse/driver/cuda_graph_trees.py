"""Replays every graph as a CUDA graph, through torch's own trees of them: `reduce-overhead`.

The trees share one memory pool among all graphs, record anew for each size, and copy the inputs
that are not static. A result lives in the pool, so the next call overwrites it.
"""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from mlirfuse.driver.graph import BoxedCall, boxed
from mlirfuse.errors import CompileError
from mlirfuse.frontend.partition.support import tensors_in
from mlirfuse.frontend.rewrites.aliases import updated_inputs
from mlirfuse.runtime.cuda_device import CudaDevice
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.program import Program
from mlirfuse.torch_private import (
    ALIGNMENT,
    count_tangents,
    cudagraphify,
    get_first_incompatible_cudagraph_node,
    get_manager,
    get_placeholder_info,
    get_stack_traces,
    get_static_input_idxs,
)

log = logging.getLogger(__name__)


def capture_objection(module: fx.GraphModule) -> str | None:
    """Why the graph cannot be recorded; None if it can."""
    for node in module.graph.find_nodes(op="placeholder"):
        if not isinstance(node.meta.get("val"), (torch.Tensor, torch.SymInt, int)):
            return f"the input {node.name} is neither a tensor nor a size"
    if (node := get_first_incompatible_cudagraph_node(module)) is not None:
        return f"{node.target} needs the host"
    for node in module.graph.nodes:
        if node.op == "get_attr" and not tensors_in(node.meta.get("val")):
            return "it has control flow"
    places = _places(module)
    if len(places) != 1 or places.pop().type != "cuda":
        return "its tensors are not all on one CUDA device"
    return None


@dataclass(frozen=True)
class TreeReplay:
    """`settings` are for `cudagraphify`. With none, a backward graph only ends its step."""

    place: torch.device
    settings: Mapping[str, Any] | None = None

    def around(self, program: Program) -> BoxedCall:
        if self.settings is None:
            return _ending_step(program, self.place)
        return _recorded(program, self.place, self.settings)


class TreeReplayer:
    """Serves one forward graph and its backward graph."""

    def __init__(self) -> None:
        self._forward_place: torch.device | None = None

    def replay_of(self, module: fx.GraphModule, kind: str) -> TreeReplay | None:
        """How to run it as a CUDA graph, where that is safe."""
        reason = capture_objection(module)
        if kind == "backward" and self._forward_place is None:
            reason = "its forward graph has none"  # so the saved tensors move from call to call
        if reason is None:
            (self._forward_place,) = _places(module)
            return TreeReplay(self._forward_place, _settings(module, kind))
        log.debug("the %s graph runs without a CUDA graph: %s", kind, reason)
        return None if self._forward_place is None else TreeReplay(self._forward_place)


def _places(module: fx.GraphModule) -> set[torch.device]:
    return {t.device for node in module.graph.nodes for t in tensors_in(node.meta.get("val"))}


def _settings(module: fx.GraphModule, kind: str) -> dict[str, Any]:
    inputs, written = module.graph.find_nodes(op="placeholder"), updated_inputs(module.graph)
    static = range(count_tangents(module)) if kind == "backward" else get_static_input_idxs(0)
    return {
        "static_input_idxs": list(static),
        "stack_traces": get_stack_traces(module),
        "is_backward": kind == "backward",
        "is_inference": kind == "inference",
        "placeholders": tuple(get_placeholder_info(module.graph)),
        "mutated_input_idxs": tuple(n for n, node in enumerate(inputs) if node in written),
    }


def _recorded(run: Program, place: torch.device, settings: Mapping[str, Any]) -> BoxedCall:
    held, updated = run.artifact.objects.values(), settings["mutated_input_idxs"]
    constants = tuple(value for value in held if isinstance(value, torch.Tensor))

    def run_leaving_nothing(arguments: list[Any]) -> Sequence[Any]:
        """The trees insist that only the results stay alive in their pool."""
        results = list(run(arguments))
        with contextlib.suppress(CompileError):  # then the regions run eagerly, and have said so
            cast(CudaDevice, device_for(place)).forget_counters()
        return results

    replay = cudagraphify(
        run_leaving_nothing, device_index=place.index, constants=constants, **settings
    )
    plain = _ending_step(run, place) if settings["is_backward"] else run

    def replay_if_aligned(arguments: list[Any]) -> Any:
        """The trees would update an aligned copy, and not the input."""
        misaligned = any(arguments[number].data_ptr() % ALIGNMENT for number in updated)
        return (plain if misaligned else replay)(arguments)

    return boxed(replay_if_aligned if updated else replay)


def _ending_step(backward: BoxedCall, place: torch.device) -> BoxedCall:
    """The trees keep a forward graph's memory until they hear that its backward graph has run."""

    def run(arguments: list[Any]) -> Any:
        if (manager := get_manager(place.index, create_if_none_exists=False)) is not None:
            manager.set_to_running_backward()
        return backward(arguments)

    return boxed(run)
