"""What is surely true of a traced tensor's layout. No question here adds a guard."""

from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.torch_private import statically_known_true, sym_eq


def surely_equal(first: Any, second: Any) -> bool:
    return bool(statically_known_true(sym_eq(first, second)))


def has_size(node: fx.Node, model: torch.Tensor) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and surely_equal(value.numel(), model.numel())


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.dtype != b.dtype or not surely_equal(
        (*a.shape, a.storage_offset()), (*b.shape, b.storage_offset())
    ):
        return False
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(
        surely_equal(extent, 1) or surely_equal(first, second) for extent, first, second in steps
    )


def has_distinct_elements(tensor: torch.Tensor) -> bool:
    steps = [
        pair
        for pair in zip(tensor.stride(), tensor.shape, strict=True)
        if not surely_equal(pair[1], 1)
    ]
    covered: Any = 1
    for stride, extent in sorted(steps, key=lambda pair: traced_size(pair[0])):
        if not statically_known_true(stride >= covered):
            return False
        covered = covered + stride * (extent - 1)
    return True


def is_writable(node: fx.Node) -> bool:
    """Whether it is a plain view of its buffer, with an address for each element."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    while is_view(node):
        repeats = any(
            word in str(node.target) for word in ("expand", "unfold", "broadcast", "as_strided")
        )
        if repeats and not has_distinct_elements(node.meta["val"]):
            return False
        node = node.all_input_nodes[0]
    return not (value.is_conj() or value.is_neg() or value._is_zerotensor())
