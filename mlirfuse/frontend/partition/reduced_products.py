"""The cost model for products that exist only to be reduced, such as scores and distances.

With a short depth, storing the result takes longer than computing it. So the CPU runs the product
itself, in a chain with the work that follows.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.table import PRODUCTS, rule_for
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.nested_products import Scores, followed
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import FUSED_OPERANDS, fake, is_size_query, objection
from mlirfuse.schedule.chains import pays
from mlirfuse.schedule.products.thin import MOST_ROWS

# Packing the right operand for each block, and a microkernel that is a tenth slower than a
# library's, then cost as much as the result's trip to memory.
DEEPEST = 256
FEWEST_ELEMENTS = 1 << 20  # a smaller result stays in the caches anyway
SHORT_ROW = 2  # in depths: such scores take no more memory than the queries and keys
# A score that is computed again may differ in its last bit.
_TESTS = torch.ops.aten.eq, torch.ops.aten.ne


def _is_large(node: fx.Node) -> bool:
    value = fake(node)
    is_plain = isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.dim() > 1
    return is_plain and elements(node) >= FEWEST_ELEMENTS


def _fuses(node: fx.Node) -> bool:
    return node.target not in PRODUCTS and objection(node) is None


def feeds_reduction(product: fx.Node) -> bool:
    """Whether only pointwise work lies between it and a reduction, and nothing else needs it."""
    if not _is_large(product) or traced_size(fake(product.args[-2]).shape[-1]) > DEEPEST:
        return False
    if any(not is_size_query(user) and not _fuses(user) for user in product.users):
        return False
    stack, seen = [product], {product}
    while stack:
        for user in [user for user in stack.pop().users if user not in seen and _fuses(user)]:
            if (rule := rule_for(user.target)) is not None and rule.reduces:
                return True
            seen.add(user)
            stack.append(user)
    return False


def continues_chain(product: fx.Node) -> bool:
    """Whether its left operand is computed from such a product, and is as large as that."""
    left = product.args[-2]
    if not _is_large(left) or not _fuses(left) or traced_size(fake(product).shape[-1]) > DEEPEST:
        return False
    stack, seen = [left], {left}
    while stack:
        for source in [s for s in tensor_inputs(stack.pop()) if s not in seen and _is_large(s)]:
            if FUSED_OPERANDS in source.meta and elements(source) == elements(left):
                return fake(product).dim() > 1
            seen.add(source)
            stack += [source] * _fuses(source)
    return False


def chained_scores(joint: fx.Graph, chains: Callable[[torch.device], bool]) -> dict[fx.Node, bool]:
    """What a backward pass should run as a chain, to compute again the scores between two products.

    True for what is never stored, and False for the products that read that.
    """
    products = (n for n in joint.nodes if n.target in PRODUCTS and chains(fake(n).device))
    found = {n: scores for n in products if (scores := _unstored_scores(n)) and scores.products}
    marks: dict[fx.Node, bool] = {}
    for product, scores in found.items():
        if _is_forward(product) and _is_worth_repeating(product, scores):
            # The scores' gradient starts at a product of its own.
            for own in (
                s for s in found.values() if not s.products.keys().isdisjoint(scores.products)
            ):
                marks |= dict.fromkeys(own.products, False) | dict.fromkeys(own.wide, True)
            marks |= dict.fromkeys(_masks_of(product, scores), True)
    return marks


def _masks_of(product: fx.Node, scores: Scores) -> list[fx.Node]:
    """What has a value for each row and column, and is computed point by point from less."""
    plane = math.prod(map(traced_size, fake(product).shape[-2:]))

    @functools.cache
    def cone(node: fx.Node) -> list[fx.Node] | None:
        if not isinstance(fake(node), torch.Tensor) or elements(node) < plane:
            return []
        if not _fuses(node) or ((rule := rule_for(node.target)) is not None and rule.reduces):
            return None
        cones = list(map(cone, tensor_inputs(node)))
        return None if None in cones else [*{n: 0 for each in cones for n in each or ()}, node]

    readers = (node for node in scores.wide if node is not product and _is_forward(node))
    sources = (s for node in readers for s in tensor_inputs(node) if s not in scores.wide)
    return [node for source in sources for node in cone(source) or ()]


def _is_forward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") != "is_backward"


def _unstored_scores(product: fx.Node) -> Scores | None:
    if objection(product) or not _is_large(product):
        return None
    if traced_size(fake(product.args[-2]).shape[-1]) > DEEPEST:
        return None
    scores = followed(product, [torch.float32])
    return None if scores is None or scores.is_stored else scores


def _is_worth_repeating(product: fx.Node, scores: Scores) -> bool:
    """Not for logits or a hidden layer: a total as large as their weights would leave the cache."""
    *batch, rows, columns = map(traced_size, fake(product).shape)
    is_weighted = bool(batch) or columns in scores.row_lengths
    is_tested = any(getattr(n.target, "overloadpacket", None) in _TESTS for n in scores.wide)
    is_long = rows > MOST_ROWS and pays(math.prod(batch), rows)
    if isinstance(fake(product).shape[-1], int):  # a dynamic row may grow
        is_long &= columns > SHORT_ROW * traced_size(fake(product.args[-2]).shape[-1])
    return is_weighted and is_long and not is_tested and any(map(_is_forward, scores.products))
