"""Finds what may share a region with a thin product on a GPU, before it and after it."""

import operator

import torch
from torch import fx

from mlirfuse.fragments import LONGEST_PROLOGUE
from mlirfuse.frontend.importer.rules.base import THIN, aten
from mlirfuse.frontend.importer.rules.table import PRODUCTS, rule_for
from mlirfuse.frontend.partition.nested_products import HALVES
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import fake, objection
from mlirfuse.frontend.partition.thin import sides_of
from mlirfuse.frontend.rewrites.aliases import is_view

_CASTS = aten._to_copy.default, torch.ops.prims.convert_element_type.default


def prologue_of(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The small operand and its source, if a GPU's blocks could compute it from short rows."""
    weights, _ = sides_of(node)
    operand = node.args[-1 if weights is node.args[-2] else -2]
    is_static = isinstance(fake(operand).numel(), int)
    if not is_static or fake(operand).dtype not in HALVES or elements(operand) > LONGEST_PROLOGUE:
        return None
    reduction = max(filter(_reduces, _cone(operand)), default=None)
    while reduction is not None:
        source = tensor_inputs(reduction)[0]
        while _is_unary(source) and (len(source.users) == 1 or _only_converts(source)):
            source = tensor_inputs(source)[0]
        earlier = (_before_conversions(each) for each in tensor_inputs(source))
        reduction = next(filter(_reduces, earlier), None) if _is_map(source) else None
        if reduction is None and elements(source) == elements(operand):
            return operand, source
    return None


def epilogues_before(node: fx.Node) -> list[fx.Node]:
    """Its operands that are pointwise work on a thin product, and so can follow in that kernel."""
    return list(filter(_follows_thin_product, map(_before_conversions, tensor_inputs(node))))


def _follows_thin_product(operand: fx.Node) -> bool:
    sources = (source for node in _cone(operand) for source in tensor_inputs(node))
    return any(THIN in s.meta and elements(s) == elements(operand) for s in sources)


def _cone(node: fx.Node) -> set[fx.Node]:
    """The work that gives it, as far back as products and library calls."""
    cone, stack = set[fx.Node](), [node]
    while stack:
        if (node := stack.pop()) not in cone and (_is_map(node) or _reduces(node)):
            cone.add(node)
            stack += tensor_inputs(node)
    return cone


def _reduces(node: fx.Node) -> bool:
    rule = rule_for(node.target)
    is_ours = rule is not None and node.target not in PRODUCTS and objection(node) is None
    return is_ours and rule is not None and rule.reduces


def _is_map(node: fx.Node) -> bool:
    """A result of a reduction with several counts as a view of it."""
    if node.target is operator.getitem:
        return _reduces(node.args[0]) or _is_map(node.args[0])
    rule = rule_for(node.target)
    return rule is not None and not rule.reduces and objection(node) is None


def _is_unary(node: fx.Node) -> bool:
    return _is_map(node) and len(tensor_inputs(node)) == 1


def _only_converts(node: fx.Node) -> bool:
    """To another shape, or to a wider type."""
    is_widened = node.target in _CASTS and fake(node).itemsize > fake(node.args[0]).itemsize
    return is_widened or is_view(node)


def _before_conversions(node: fx.Node) -> fx.Node:
    while _is_unary(node) and (_only_converts(node) or node.target is operator.getitem):
        node = tensor_inputs(node)[0]
    return node
