"""The allowlist: which nodes our kernels can compute, and why the others stay with ATen."""

import math
import operator
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.rules.table import positional_arguments, rule_for
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES
from mlirfuse.torch_private import (
    OperatorBase,
    OpOverload,
    is_non_overlapping_and_dense_or_false,
    statically_known_true,
    tree_leaves,
)

DEVICE_TYPES = ("cpu", "cuda")
# Beyond this, index arithmetic would outweigh the work.
HIGHEST_RANK = 16
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
# The arguments that eager converts with a check, where it would wrap an operand of arithmetic.
_RANGE_CHECKED = {"alpha", "fill_value", "max", "min", "s", "value"}
# In the `meta` of a write that was made in place: the nodes whose value it destroys.
OVERWRITES = "overwrites"
# In the `meta` of a product of ours: the operands that may be computed in its region.
FUSED_OPERANDS = "fused_operands"
# In the same place: what those are computed from, and must be stored before its region.
STORED_SOURCES = "stored_sources"
# In the `meta` of a nested product and what follows it: True if that is never stored, or False for
# a product that reads it.
NESTED = "nested"
# In the `meta` of a product whose right operand is in panels for the matmul template.
PACKED = "packed"
# In the `meta` of a node that could fuse: why it should not.
LEFT_TO_ATEN = "left_to_aten"


def pinned(tensor: torch.Tensor, *writes: torch.Tensor) -> torch.Tensor:
    """Marks a tensor that is in memory, after those writes to it. No region looks through it."""
    return tensor


def fake(value: Any) -> Any:
    """An argument with each node replaced by its fake value."""
    return fx.node.map_arg(value, lambda node: node.meta.get("val"))


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), NUMBERS)


def is_size_query(node: fx.Node) -> bool:
    """It asks a tensor for what the symbols already say, and so doesn't need that tensor."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name in ("sym_size", "sym_numel", "sym_stride")


def is_statically_empty(tensor: torch.Tensor) -> bool:
    return any(isinstance(extent, int) and extent == 0 for extent in tensor.shape)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_opaque(node: fx.Node) -> bool:
    """A custom or higher-order operator, which may do more than its schema says."""
    is_operator = isinstance(node.target, OperatorBase)
    return is_operator and node.target.namespace not in ("aten", "prims")


def is_update(node: fx.Node) -> bool:
    """A write to one of the graph's inputs, or to a pinned view."""
    return node.target is aten.copy_.default


def objection(node: fx.Node) -> str | None:
    """Why the node cannot go into a region; None if it can."""
    if node.op != "call_function" or node.target is operator.getitem:
        return "not an operator"
    rule = rule_for(node.target)
    if rule is None:
        return "no kernel is generated for this operator"
    if LEFT_TO_ATEN in node.meta:
        return str(node.meta[LEFT_TO_ATEN])
    if node.meta.get("unbacked_bindings"):
        return "only running it tells its result's size"
    results, operands = tensors_in(node.meta.get("val")), tensors_in(fake(node.all_input_nodes))
    if not results or any(user.meta.get("val") is None for user in node.all_input_nodes):
        return "its result is not known to be a tensor"
    for tensor in (*results, *operands):
        if reason := _tensor_objection(tensor):
            return reason
    device = results[0].device
    if any(
        t.device != device and (t.dim() or t.device.type != "cpu") for t in operands
    ) or node.kwargs.get("pin_memory"):
        return "it moves data between devices"
    if not rule.is_view and (reason := _layout_objection(node, results)):
        return reason
    if is_update(node) and (reason := _update_objection(node)):
        return reason
    assert isinstance(node.target, OpOverload)
    arguments, keywords = positional_arguments(node.target, fake(node.args), fake(node.kwargs))
    names = (parameter.name for parameter in node.target._schema.arguments)
    for name, value in (*zip(names, arguments, strict=False), *keywords.items()):
        if name in _RANGE_CHECKED and _overflows(value, results[0].dtype):
            return f"{value} does not fit {results[0].dtype}, which ATen may refuse"
    return rule.objection(*arguments, **keywords) if rule.objection else None


def _overflows(number: Any, dtype: torch.dtype) -> bool:
    if not isinstance(number, (int, float)) or dtype == torch.bool:
        return False
    if dtype.is_floating_point:
        return math.isfinite(number) and abs(number) > torch.finfo(dtype).max
    limits = torch.iinfo(dtype)
    return not limits.min <= number <= limits.max


def _tensor_objection(tensor: torch.Tensor) -> str | None:
    if tensor.dtype not in ELEMENT_TYPES:
        return f"{tensor.dtype} is not supported"
    if tensor.device.type not in DEVICE_TYPES:
        return f"the device {tensor.device.type} is not supported"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "the tensor is not a plain strided one"
    if tensor.dim() > HIGHEST_RANK:
        return f"a tensor has more than {HIGHEST_RANK} dimensions"
    if is_statically_empty(tensor):
        return "a tensor is empty"
    return None


def _layout_objection(node: fx.Node, results: list[torch.Tensor]) -> str | None:
    for tensor in results:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        if any(
            isinstance(stride, int) and stride == 0 and not statically_known_true(n == 1)
            for n, stride in pairs
        ):
            return "its result's elements overlap"
    reads_storage = any("as_strided" in str(user.target) for user in node.users)
    if reads_storage and not is_non_overlapping_and_dense_or_false(results[0]):
        return "the storage around its result is read"
    return None


def _update_objection(node: fx.Node) -> str | None:
    if OVERWRITES in node.meta:
        return None
    destination = node.args[0]
    whole_input = isinstance(destination, fx.Node) and destination.op == "placeholder"
    if not whole_input or any(user.op != "output" for user in node.users):
        return "it is not the final update of an input"
    return None
