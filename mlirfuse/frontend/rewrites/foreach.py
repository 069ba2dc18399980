"""Expands each `_foreach_*` operator into an operator for each tensor of its lists."""

import copy
import operator
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.table import rule_for
from mlirfuse.frontend.partition.support import is_number, is_update

aten, prims = torch.ops.aten, torch.ops.prims

# In the `meta` of work on one tensor: whether its last argument is a float that varies.
LISTED = "listed"
# Fewer updates than this compile quickly on their own, and may share a launch.
FEWEST_UPDATES = 16
_UNTAGGED_POINTWISE = {
    aten._to_copy.default,
    aten.copy.default,
    aten.full_like.default,
    prims.convert_element_type.default,
}
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}
# Those with a number for an operand. Otherwise the overload is `Tensor`, or else `default`.
_WITH_NUMBER = {
    "clamp_min": aten.clamp_min.default,
    "clamp_max": aten.clamp_max.default,
    "lerp": aten.lerp.Scalar,
    "pow": aten.pow.Tensor_Scalar,
}
_SPECIAL = {
    "_foreach_frac.default": aten.sub.Tensor,  # of the whole part
    "_foreach_pow.List": aten.pow.Tensor_Tensor,
    "_foreach_pow.ScalarAndTensor": aten.pow.Scalar,
    # These read a tensor's values on the host, or are no work for one kernel.
    "_foreach_addcmul.Tensor": None,
    "_foreach_addcdiv.Tensor": None,
    "_foreach_mm.default": None,
}


def expanded(graph: fx.Graph) -> fx.Graph | None:
    """A rewritten copy, if there is anything to expand. Nothing is traced, so it is cheap."""
    is_loop = _is_loop_of_updates(graph)
    if not is_loop and not any(map(_operator_for_each, graph.nodes)):
        return None
    graph = copy.deepcopy(graph)
    for node in list(graph.nodes):
        if target := _operator_for_each(node):
            _expand(node, target)
        elif is_loop and is_pointwise(node) and not any(map(is_number, node.all_input_nodes)):
            node.meta[LISTED] = False
    for clone in graph.find_nodes(op="call_function", target=aten.clone.default):
        _list_clone(clone)
    return graph


def is_pointwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or node.target in _UNTAGGED_POINTWISE


def _is_loop_of_updates(graph: fx.Graph) -> bool:
    """As an optimizer's step is without `foreach`, which is the default on the CPU."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return sum(map(is_update, calls)) >= FEWEST_UPDATES and all(
        is_update(node) or is_pointwise(node) for node in calls
    )


def _list_clone(clone: fx.Node) -> None:
    """An optimizer starts its state with a clone of each gradient, in a loop."""
    alias = source = clone.args[0]
    if alias.target is aten.alias.default and len(alias.users) == 1:
        source = alias.args[0]
    if any(LISTED in node.meta for node in (source, *source.users, *clone.users)):
        clone.meta[LISTED] = False
        if source is not alias:
            clone.update_arg(0, source)
            clone.graph.erase_node(alias)


def _operator_for_each(node: fx.Node) -> Any:
    full_name = getattr(node.target, "__name__", "")
    if not full_name.startswith("_foreach_") or any(map(is_number, node.all_input_nodes)):
        return None
    name, _, overload = full_name.removeprefix("_foreach_").partition(".")
    name = _RENAMED.get(name, name)
    if name.endswith("_") or any(user.target is not operator.getitem for user in node.users):
        return None
    if full_name in _SPECIAL:
        return _SPECIAL[full_name]
    if overload.startswith("Scalar") and name in _WITH_NUMBER:
        return _WITH_NUMBER[name]
    packet = getattr(aten, name, None)
    target = getattr(packet, "Tensor", None) or getattr(packet, "default", None)
    return target if rule_for(target) else None


def _expand(node: fx.Node, target: Any) -> None:
    last = node.args[-1]
    is_floats = isinstance(last, (list, tuple)) and all(type(x) is float for x in last)
    varies = is_floats and len(set(last)) > 1 and target.overloadpacket is not aten.pow
    for item in sorted(node.users, key=lambda user: user.args[1]):
        arguments = [a[item.args[1]] if isinstance(a, (list, tuple)) else a for a in node.args]
        keywords = dict(node.kwargs)
        if target is aten.linalg_vector_norm.default and len(arguments) > 2:
            keywords["dtype"] = arguments.pop()
        elif target.overloadpacket in (aten.addcmul, aten.addcdiv) and len(arguments) > 3:
            keywords["value"] = arguments.pop()
        meta = node.meta | {"val": item.meta["val"], LISTED: varies}
        with node.graph.inserting_before(node):
            if node.target is aten._foreach_frac.default:
                arguments.append(node.graph.call_function(aten.trunc.default, tuple(arguments)))
                arguments[-1].meta = dict(meta)
            each = node.graph.call_function(target, tuple(arguments), keywords)
        each.meta = meta
        item.replace_all_uses_with(each)
        node.graph.erase_node(item)
    node.graph.erase_node(node)
