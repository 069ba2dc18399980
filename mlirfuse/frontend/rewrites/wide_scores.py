"""Keeps scores in float32 from their product on, where a backward pass will compute them again.

Both passes must get the very same scores, or the rows' statistics would not fit them. Settling that
in the joint graph holds however each pass is fused.
"""

from collections.abc import Collection

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.rules.table import PRODUCTS
from mlirfuse.frontend.partition.nested_products import HALVES
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import fake, is_size_query, objection
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.frontend.rewrites.building import call_for

# These take operands of mixed types, and have no step that a rounding could cross.
_SMOOTH = {
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.tanh, aten.sigmoid),
    *(aten.where, aten.masked_fill, aten.clone),
}
FEWEST_REPEATS = 16  # of each element that a bias is computed from


def widen_scores(recomputed: Collection[fx.Node]) -> None:
    forward = {n for n in recomputed if n.meta.get("partitioner_tag") != "is_backward"}
    for product in sorted(node for node in forward if node.target in PRODUCTS):
        halves = _halves_after(product, forward)
        if all(_is_smooth(node) for node in halves[1:]):
            _widen(halves)


def _halves_after(product: fx.Node, scores: Collection[fx.Node]) -> list[fx.Node]:
    found, stack = set[fx.Node](), [product]
    while stack:
        if (node := stack.pop()) in scores and node not in found and fake(node).dtype in HALVES:
            found.add(node)
            stack += [user for user in node.users if user.target not in PRODUCTS]
    return sorted(found)


def _is_smooth(node: fx.Node) -> bool:
    if is_view(node):
        return node.target is not aten.view.dtype
    is_known = getattr(node.target, "overloadpacket", None) in _SMOOTH
    return is_known and not node.kwargs.get("rounding_mode")


def _widen(halves: list[fx.Node]) -> None:
    wide: dict[fx.Node, fx.Node] = {}
    for node in halves:
        if node.target in PRODUCTS:
            given = {each: _converted(node, each, torch.float32) for each in tensor_inputs(node)}
        else:
            given = {each: wide.get(each) or _before_cast(each) for each in tensor_inputs(node)}
        arguments = fx.node.map_arg(node.args, lambda each, given=given: given.get(each, each))
        wide[node] = call_for(node, node.target, *arguments, **node.kwargs)
    for node in reversed(halves):
        for user in list(node.users):
            if is_size_query(user):
                user.replace_input_with(node, wide[node])
            elif _is_cast(user) and fake(user).dtype == torch.float32:
                user.replace_all_uses_with(wide[node])
                node.graph.erase_node(user)
        if node.users:
            node.replace_all_uses_with(_converted(node, wide[node], fake(node).dtype))
        node.graph.erase_node(node)


def _converted(model: fx.Node, source: fx.Node, dtype: torch.dtype) -> fx.Node:
    cast = call_for(model, aten._to_copy.default, source, dtype=dtype)
    cast.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return cast


def _is_cast(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"}


def _before_cast(bias: fx.Node) -> fx.Node:
    """A bias that is computed from little, as from positions, needs no rounding either."""
    if not _is_cast(bias) or fake(bias.args[0]).dtype != torch.float32:
        return bias
    stack, seen = [bias], {bias}
    while stack:
        if objection(node := stack.pop()) is None and node.target not in PRODUCTS:
            stack += (fresh := set(tensor_inputs(node)) - seen)
            seen |= fresh
        elif elements(node) * FEWEST_REPEATS > elements(bias):
            return bias
    return tensor_inputs(bias)[0]
