"""Cuts the joint graph into a forward and a backward one, saving as little as it can between."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mlirfuse.frontend.partition.nested_products import RECOMPUTED, recomputed_scores
from mlirfuse.frontend.partition.reduced_products import chained_scores
from mlirfuse.frontend.partition.support import NESTED, fake
from mlirfuse.frontend.rewrites.aliases import may_alias
from mlirfuse.frontend.rewrites.recomputation import (
    recompute,
    redraw_random_numbers,
    repeat_activations,
    repeat_biases,
    repeat_gathers,
    repeat_positions,
    repeat_windows,
)
from mlirfuse.frontend.rewrites.row_blocks import recomputed_logits
from mlirfuse.frontend.rewrites.row_sums import sum_rows_through_products
from mlirfuse.frontend.rewrites.saved import (
    copy_saved_results,
    mark_private,
    read_backward_updates_late,
    read_by_gradients,
    unrepeatable_results_saved,
)
from mlirfuse.frontend.rewrites.subexpressions import merge_equal_calls
from mlirfuse.frontend.rewrites.wide_scores import widen_scores
from mlirfuse.torch_private import (
    OpOverload,
    _functorch,
    is_non_overlapping_and_dense_or_false,
    min_cut_rematerialization_partition,
    statically_known_true,
    sym_eq,
)

aten, prims = torch.ops.aten, torch.ops.prims

_MAX_POOLS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}


def forward_and_backward(
    nests_products: Callable[[torch.device], bool],
    chains_products: Callable[[torch.device], bool],
    joint: fx.GraphModule,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    count = keywords["num_fwd_outputs"]
    eagerly_saved = read_by_gradients(joint.graph, count)
    _cancel_transposes(joint.graph)
    _spell_as_permutations(joint.graph)
    _drop_idle_copies(joint.graph)
    _spell_as_clones(joint.graph)
    redraw_random_numbers(joint.graph)
    read_backward_updates_late(joint.graph)
    if _functorch.config.cse:
        merge_equal_calls(joint.graph)
    _sum_padded_gradients(joint.graph)
    repeat_activations(joint.graph, eagerly_saved)
    repeat_biases(joint.graph)
    _save_less_for_max_pools(joint.graph)
    repeat_windows(joint.graph)
    repeat_gathers(joint.graph)
    for node in recomputed_logits(joint.graph):
        recompute(node, CheckpointPolicy.MUST_RECOMPUTE)
    widen_scores(recomputed_scores(joint.graph, nests_products))
    scores = recomputed_scores(joint.graph, nests_products)
    sum_rows_through_products(joint.graph, set(scores))
    for node in scores:
        node.meta[RECOMPUTED] = True
        recompute(node, CheckpointPolicy.MUST_RECOMPUTE)
    chained = chained_scores(joint.graph, chains_products)
    for node, is_wide in chained.items():
        node.meta[NESTED] = is_wide
        if is_wide:
            recompute(node, CheckpointPolicy.MUST_RECOMPUTE)
    if scores or chained:
        repeat_positions(joint.graph)
    with _functorch.config.patch(cse=False), unrepeatable_results_saved():
        forward, backward = min_cut_rematerialization_partition(joint, *arguments, **keywords)
    # The cut loses these where it makes the graph return a generator's state.
    descriptions = joint.graph.output_node().meta.get("desc", ())  # a repeated region has none
    forward.graph.output_node().meta.setdefault("desc", descriptions[:count])
    copy_saved_results(forward.graph, count, eagerly_saved)
    forward.recompile()
    mark_private(forward.graph, backward.graph)
    return forward, backward


def _cancel_transposes(graph: fx.Graph) -> None:
    """So that a gradient and its transpose, which two matmuls read, are padded only once."""
    for node in graph.find_nodes(op="call_function", target=aten.t.default):
        (inner,) = node.all_input_nodes
        if inner.target is aten.t.default:
            for user in [u for u in node.users if u.target is aten.constant_pad_nd.default]:
                user.replace_input_with(node, inner.all_input_nodes[0])


def _sum_padded_gradients(graph: fx.Graph) -> None:
    """A bias's gradient reads the copy that a matmul needs, and so outlives none of its sources."""
    for padded in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        source, (before, after) = padded.args[0], (*padded.args[1], 0, 0)[:2]
        is_stored = any(user.target is aten.mm.default for user in padded.users)
        is_backward = padded.meta.get("partitioner_tag") == "is_backward"
        if not is_stored or not is_backward or before or any(padded.args[1][2:]):
            continue
        columns = fake(source).shape[-1]
        for total in [user for user in source.users if user.target is aten.sum.dim_IntList]:
            if total > padded and type(columns) is type(after) is int and after > 0:
                with graph.inserting_before(total):
                    total.update_arg(0, _call(total, aten.slice.Tensor, padded, -1, 0, columns))


def _spell_as_permutations(graph: fx.Graph) -> None:
    """The cut takes `permute` for a view that it may compute again, but not `transpose`."""
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        source, first, second = node.args
        if order := list(range(node.meta["val"].dim())):
            order[first], order[second] = order[second], order[first]
            node.target, node.args = aten.permute.default, (source, order)


def _drop_idle_copies(graph: fx.Graph) -> None:
    """Autograd copies what an in-place operator overwrites, and the cut would save both."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.all_input_nodes[0]
        copy, original = node.meta["val"], source.meta["val"]
        is_fresh = isinstance(source.target, OpOverload) and not may_alias(source)
        is_plain = copy.layout == original.layout == torch.strided
        is_idle = is_plain and statically_known_true(sym_eq(copy.stride(), original.stride()))
        if is_fresh and is_idle and not any(map(may_alias, node.users)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _spell_as_clones(graph: fx.Graph) -> None:
    """The gradient of an update to a view starts with a copy into a buffer, which cannot fuse."""
    for node in graph.find_nodes(op="call_function", target=aten.copy.default):
        empty, source = node.args[:2]
        if empty.target is aten.new_empty_strided.default and empty.args[0] is source:
            new, old = fake(empty), fake(source)
            is_alike = statically_known_true(
                sym_eq((*new.shape, *new.stride()), (*old.shape, *old.stride()))
            )
            if (
                is_alike
                and (new.dtype, new.device) == (old.dtype, old.device)
                and is_non_overlapping_and_dense_or_false(old)
            ):
                node.target, node.args = aten.clone.default, (source,)


def _save_less_for_max_pools(graph: fx.Graph) -> None:
    """Their backward pass reads only the input's layout, and indices that fit a narrower type."""
    for node in [node for node in graph.nodes if node.target in _MAX_POOLS]:
        if node.meta.get("partitioner_tag") != "is_backward":
            continue  # as under `torch.func.grad`, the forward graph needs it
        (gradient, image), indices = node.args[:2], node.args[-1]
        value, rank = image.meta["val"], _MAX_POOLS[node.target]
        is_static = all(type(number) is int for number in (*value.shape, *value.stride()))
        if not is_static or not is_non_overlapping_and_dense_or_false(value):
            continue
        plane = math.prod(value.shape[-rank:])
        narrow = next(
            t for t in (torch.int16, torch.int32, torch.int64) if plane <= torch.iinfo(t).max
        )
        with graph.inserting_before(indices.next):
            stored = _call(indices, prims.convert_element_type.default, indices, narrow)
        with graph.inserting_before(node):
            layout = list(value.shape), list(value.stride())
            node.update_arg(1, _call(node, aten.new_empty_strided.default, gradient, *layout))
            wide = _call(node, prims.convert_element_type.default, stored, torch.int64)
            wide.meta["partitioner_tag"] = "must_be_in_backward"
            node.update_arg(len(node.args) - 1, wide)


def _call(model: fx.Node, target: OpOverload, *arguments: Any) -> fx.Node:
    node = model.graph.call_function(target, arguments)
    node.meta = model.meta | {"val": target(*fake(arguments))}
    node.meta.pop("tensor_meta", None)
    return node
