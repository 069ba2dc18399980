"""The cost model for the products that a GPU nests in their readers, such as scores and distances.

With a short depth, storing such a result takes longer than computing it, even several times.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.rules.table import PRODUCTS, rule_for
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import fake, is_size_query, objection, tensors_in
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.passes.fusion.products.nesting import FEW_ELEMENTS
from mlirfuse.schedule.products.gpu import DEEPEST, LONGEST_HELD_ROW

HALVES = torch.bfloat16, torch.float16
# A smaller result stays in L2, and a library is as fast. Before a second product, two launches go.
FEWEST_ELEMENTS, FEWEST_BETWEEN_PRODUCTS = 1 << 22, 1 << 12
SHORTEST_ROW = 16  # a shorter one leaves most of a chunk empty
WIDEST_HIDDEN_LAYER = 4  # in depths
RECOMPUTED = "recomputed"  # in the `meta` of scores, whose statistics a backward pass is given
_COPIES = aten._to_copy.default, aten.clone.default


@dataclass
class Scores:
    """A product's result and what follows it point by point, all `wide`, and what reads those."""

    wide: dict[fx.Node, None]
    products: dict[fx.Node, None] = field(default_factory=dict)
    row_lengths: set[int] = field(default_factory=set)  # of its reductions
    is_stored: bool = False


def scores_of(product: fx.Node) -> Scores | None:
    """None unless the product should be nested."""
    left, right = product.args[-2:]
    if objection(product) or fake(product).dim() < 2 or not _are_halves(left, right):
        return None
    if traced_size(fake(left).shape[-1]) > DEEPEST or (scores := followed(product)) is None:
        return None
    if elements(product) < (FEWEST_BETWEEN_PRODUCTS if scores.products else FEWEST_ELEMENTS):
        return None
    if scores.is_stored:  # as before a norm, whose rows stay in registers
        columns = traced_size(fake(product).shape[-1])
        is_held = scores.row_lengths == {columns} and columns <= LONGEST_HELD_ROW
        return scores if is_held and not scores.products else None
    if scores.products and _is_hidden_layer(product, scores):
        return None
    if len(scores.products) > 1 and _reads_stored_scores(scores):
        return None  # one of them would read those across their layout
    return scores if scores.products or scores.row_lengths else None


def _fuses(node: fx.Node) -> bool:
    return node.target not in PRODUCTS and objection(node) is None


def _reduces(node: fx.Node) -> bool:
    rule = rule_for(node.target)
    return rule is not None and rule.reduces


def _are_halves(*operands: fx.Node) -> bool:
    """Of one type, though they may have been widened."""

    def narrowest(node: fx.Node) -> torch.dtype:
        dtype = tensors_in(fake(node))[0].dtype  # a split gives several
        goes_on = dtype == torch.float32 and (is_view(node) or node.target in _COPIES)
        return narrowest(tensor_inputs(node)[0]) if goes_on else dtype

    return len(dtypes := set(map(narrowest, operands))) == 1 and dtypes <= {*HALVES}


def followed(product: fx.Node, types: Container[torch.dtype] = ()) -> Scores | None:
    """Further products are followed if they have one of the `types`, or are of halves."""
    scores, size, stack = Scores({product: None}), elements(product), [product]
    longest = max(map(traced_size, fake(product).shape[-2:]))
    while stack:
        for user in (node := stack.pop()).users:
            if user in scores.wide or is_size_query(user):
                continue
            is_product = user.target in PRODUCTS and _sums_along(user, node)
            if is_product and (fake(node).dtype in types or _are_halves(*user.args[-2:])):
                scores.products[user] = None
            elif not _fuses(user):
                scores.is_stored = True
            elif _reduces(user):
                length = size // elements(user)
                if not SHORTEST_ROW <= length <= longest or user.target is aten.topk.default:
                    return None
                scores.row_lengths.add(length)
            elif elements(user) == size:
                scores.wide[user] = None
                stack.append(user)
            elif elements(user) > FEW_ELEMENTS * size:
                scores.is_stored = True
    return scores


def _sums_along(product: fx.Node, wide: fx.Node) -> bool:
    """Whether it multiplies the wide tensor by a narrow one."""
    *addend, left, right = product.args
    if wide in addend or left is right or objection(product) or fake(product).dim() < 2:
        return False
    columns = fake(product).shape[-1 if wide is left else -2]
    return traced_size(columns) <= DEEPEST


def _reads_stored_scores(scores: Scores) -> bool:
    stack, size = list(scores.wide), elements(next(iter(scores.wide)))
    seen = set(stack)
    while stack:
        node = stack.pop()
        for source in () if node.target in PRODUCTS else set(tensor_inputs(node)) - seen:
            if elements(source) == size:
                if source.target not in PRODUCTS and not _fuses(source):
                    return True
                seen.add(source)
                stack.append(source)
    return False


def _is_hidden_layer(product: fx.Node, scores: Scores) -> bool:
    """It is not much larger than the layer's input, so a library's faster products win."""
    *batch, rows, columns = map(traced_size, fake(product).shape)
    depth = traced_size(fake(product.args[-2]).shape[-1])
    is_narrow = min(rows, columns) <= WIDEST_HIDDEN_LAYER * depth
    is_scored = any(RECOMPUTED in s.meta for n in scores.wide for s in (n, *tensor_inputs(n)))
    return is_narrow and not batch and columns not in scores.row_lengths and not is_scored


def recomputed_scores(joint: fx.Graph, is_for_gpu: Callable[[torch.device], bool]) -> list[fx.Node]:
    """The nodes that a backward pass should compute again by tiles, from the rows' statistics.

    Each pass may round them in its own way, so none may be tested for equality.
    """
    products = (n for n in joint.nodes if n.target in PRODUCTS and is_for_gpu(fake(n).device))
    found = (scores for scores in map(scores_of, products) if scores and scores.products)
    tests = aten.eq, aten.ne
    return [
        node
        for scores in found
        if all(getattr(node.target, "overloadpacket", None) not in tests for node in scores.wide)
        for node in scores.wide
    ]
