"""Wraps compiled graphs, so that a call which breaks an assumption still gets eager's result."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from mlirfuse import torch_private
from mlirfuse.driver.graph import BoxedCall, boxed
from mlirfuse.frontend.dynamo.eager import eager_function
from mlirfuse.frontend.dynamo.untraceable import inputs_written_through_views
from mlirfuse.frontend.partition.donation import donated_arguments
from mlirfuse.frontend.partition.support import mutates
from mlirfuse.frontend.rewrites.aliases import may_leave_graph, updated_inputs
from mlirfuse.runtime.eager_graph import EagerGraph, eager_graph_of
from mlirfuse.runtime.encoding import Encoded
from mlirfuse.runtime.lazy_tensors import materialized
from mlirfuse.runtime.overlap import Operands, OverlapCheck
from mlirfuse.torch_private import TracingContext

log = logging.getLogger(__name__)


class _OverlapError(Exception):
    """Leaves AOTAutograd's wrappers, before the graph has computed or written anything."""


def with_eager_fallback(
    captured: fx.GraphModule, compiled: Callable[..., Any], example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Dynamo's graph still has the user's own in-place operators, so it serves any arguments."""

    eager = functools.cache(lambda: eager_function(captured))
    # Compiled autograd passes a list, which the compiled graph empties.
    takes_lists = any(isinstance(example, list) for example in example_inputs)
    placed = inputs_written_through_views(captured)

    def call(*arguments: Any) -> Any:
        if placed and any(arguments[position].storage_offset() for position in placed):
            log.debug("a graph runs eagerly, as a custom operator's view would be out of place")
            return eager()(*arguments)
        if forward_ad._current_level >= 0:
            log.debug("a graph runs eagerly, as forward-mode differentiation is on")
            return eager()(*arguments)
        try:
            return compiled(*(map(_own_list, arguments) if takes_lists else arguments))
        except _OverlapError:
            log.debug("a graph runs eagerly, as an argument that it updates shares memory")
        return eager()(*arguments)

    return call


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _own_list(argument: Any) -> Any:
    return list(argument) if isinstance(argument, list) else argument


@dataclass(frozen=True)
class UpdateCheck:
    """For a forward or inference graph, inside `with_eager_fallback`.

    AOTAutograd writes the `late` arguments after it has saved the `saved` ones, whose version
    counter they may share.
    """

    operands: Operands
    late: list[int]
    saved: list[int]

    @staticmethod
    def of(module: fx.GraphModule) -> "UpdateCheck | None":
        inputs, updated = module.graph.find_nodes(op="placeholder"), updated_inputs(module.graph)
        if not updated:
            return None
        written = {position for position, node in enumerate(inputs) if node in updated}
        late = [n for n in written if not any(map(mutates, inputs[n].users))]
        tokens = len(TracingContext.get().fw_metadata.tokens)  # a call passes None for each
        traced = [None] * tokens + [node.meta.get("val") for node in inputs[tokens:]]
        saved = [
            n
            for n, node in enumerate(inputs[tokens:], tokens)
            if late and _is_tensor(node) and may_leave_graph(node) and n not in written
        ]
        return UpdateCheck(Operands.of(traced, written), late, saved)

    def around(self, run: BoxedCall) -> BoxedCall:
        overlaps, late, saved = OverlapCheck(self.operands), self.late, self.saved

        def run_if_separate(arguments: list[Any]) -> Any:
            if overlaps(arguments) or (
                saved and _storages(arguments, late) & _storages(arguments, saved)
            ):
                raise _OverlapError
            return run(arguments)

        return boxed(run_if_separate)


def _storages(arguments: list[Any], positions: list[int]) -> set[int]:
    tensors = filter(torch_private._has_storage, map(arguments.__getitem__, positions))
    return set(map(torch_private._storage_id, tensors))


@dataclass(frozen=True)
class GradientCheck:
    """For a backward graph. No guard covers the gradients that autograd passes to it.

    Nor does one cover `retain_graph`, under which it must spare the `donated` arguments.
    """

    gradients: list[int]
    donated: list[int]
    eager: EagerGraph | Encoded

    @staticmethod
    def of(module: fx.GraphModule) -> "GradientCheck":
        inputs = list(enumerate(module.graph.find_nodes(op="placeholder")))
        gradients = [n for n, x in inputs if x.name.startswith("tangents") and _is_tensor(x)]
        metadata, donated = TracingContext.get().fw_metadata, donated_arguments(module.graph.nodes)
        if metadata.bw_donated_idxs:  # or AOTAutograd would refuse to retain the graph
            metadata.bw_donated_idxs = []
        return GradientCheck(
            gradients, [n for n, x in inputs if x in donated], eager_graph_of(module)
        )

    def around(self, run: BoxedCall) -> BoxedCall:
        gradients, donated, stored = self.gradients, self.donated, self.eager
        eager = functools.cache(lambda: stored.decoded() if isinstance(stored, Encoded) else stored)

        def run_on_plain_gradients(arguments: list[Any]) -> Any:
            if any(_is_transformed(arguments[position]) for position in gradients):
                log.debug("a backward graph runs eagerly, as a gradient is batched or dual")
                return eager()(*arguments)
            for position in gradients:
                arguments[position] = materialized(arguments[position])
            if donated and torch_private._get_current_graph_task_keep_graph():
                for position in donated:
                    arguments[position] = _copy(arguments[position])
            return run(arguments)

        return boxed(run_on_plain_gradients)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_transformed(gradient: torch.Tensor | None) -> bool:
    """Whether it is batched by `vmap` or has a forward-mode tangent. Only ATen passes those on."""
    if gradient is None:
        return False
    if not torch_private._has_storage(gradient):
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(gradient).tangent is not None
