"""Takes a row's sum over recomputed scores from the product that they went into.

If `O = A @ V`, then each row of `A * (G @ V.mT)` sums to the same as that row of `G * O`. A
softmax's gradient needs such sums, and this way they cost no sweep over the scores.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.partition.nested_products import HALVES
from mlirfuse.frontend.partition.support import fake
from mlirfuse.frontend.rewrites.building import call_for, traced_for
from mlirfuse.torch_private import statically_known_true

_PLAIN_PRODUCTS = aten.mm.default, aten.bmm.default
# Each keeps the order of its operand's elements, where it keeps their number.
_KEEP_VALUES = aten.alias, aten.clone, aten.view, aten._unsafe_view, aten.expand, aten._to_copy


def sum_rows_through_products(joint: fx.Graph, recomputed: Collection[fx.Node]) -> None:
    for total in joint.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        summand, dims = total.args[:2]
        if summand not in recomputed or list(dims or ()) not in ([-1], [fake(summand).dim() - 1]):
            continue
        factors = _factors(summand)
        for gradient in (f for f in factors if getattr(f, "target", None) in _PLAIN_PRODUCTS):
            result = _product_of(factors - Counter([gradient]), gradient.args[1])
            if result is not None and result < total:
                operands = gradient.args[0], _unrounded(result), summand
                sums = traced_for(
                    total, _row_sums, *operands, rank=fake(total).dim(), dtype=fake(total).dtype
                )
                total.replace_all_uses_with(sums)
                joint.erase_node(total)
                break


def _row_sums(
    gradient: torch.Tensor,
    result: torch.Tensor,
    summand: torch.Tensor,
    rank: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    sums = (gradient * result).sum(-1).to(dtype)
    return sums.view([*summand.shape[:-1], 1][:rank])


def _factors(value: Any) -> Counter[Any]:
    """The numbers and whole tensors whose product it is, but for roundings."""
    if not isinstance(value, fx.Node) or not isinstance(fake(value), torch.Tensor):
        return Counter([value])
    own, kind = fake(value), getattr(value.target, "overloadpacket", None)
    tensors = [t for t in fake(value.args) if isinstance(t, torch.Tensor)]
    is_whole = all(t.dim() and _have_the_same_rows(t, own) for t in tensors)
    if is_whole and own.is_floating_point() and kind is aten.mul:
        return _factors(value.args[0]) + _factors(value.args[1])
    is_kept = kind in _KEEP_VALUES and value.target is not aten.view.dtype
    return (
        _factors(value.args[0])
        if is_whole and is_kept and own.is_floating_point()
        else Counter([value])
    )


def _have_the_same_rows(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = (a.numel(), b.numel()), (a.shape[-1], b.shape[-1])
    return all(statically_known_true(first == second) for first, second in pairs)


def _product_of(left: Counter[Any], transposed: fx.Node) -> fx.Node | None:
    """The product that has those factors on its left, and the transpose of that on its right."""
    rank = fake(transposed).dim()
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    is_swap = transposed.target is aten.permute.default and list(transposed.args[1]) == swapped
    if not is_swap and transposed.target is not aten.t.default:
        return None
    right = transposed.args[0]
    products = (n for n in right.users if n.target in _PLAIN_PRODUCTS and n.args[1] is right)
    return next((product for product in products if _factors(product.args[0]) == left), None)


def _unrounded(product: fx.Node) -> fx.Node:
    """Its sums in float32. In a row with one large weight, the gradient is a small difference."""
    if (dtype := fake(product).dtype) not in HALVES:
        return product
    cast = aten._to_copy.default
    operands = [call_for(product, cast, each, dtype=torch.float32) for each in product.args]
    sums = call_for(product, product.target, *operands)
    product.replace_all_uses_with(call_for(product, cast, sums, dtype=dtype))
    product.graph.erase_node(product)
    return sums
