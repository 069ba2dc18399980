"""The cost model for products that exist only to be reduced, such as scores and distances.

With a short depth, storing the result takes longer than computing it. So the CPU runs the product
itself, in a chain with the work that follows.
"""

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.table import PRODUCTS, rule_for
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import FUSED_OPERANDS, fake, is_size_query, objection

# Packing the right operand for each block, and a microkernel that is a tenth slower than a
# library's, then cost as much as the result's trip to memory.
DEEPEST = 256
FEWEST_ELEMENTS = 1 << 20  # a smaller result stays in the caches anyway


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
