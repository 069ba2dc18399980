"""Tensors whose memory is not their value: negated or conjugated by a flag, or zero with none."""

from typing import Any

import torch


def is_lazy(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (
        value.is_neg() or value.is_conj() or value._is_zerotensor()
    )


def materialized(value: Any) -> Any:
    """A tensor, or a sequence of them, with the values in memory where a kernel can read them."""
    if type(value) in (tuple, list):
        return type(value)(map(materialized, value))
    if not is_lazy(value):
        return value
    return torch.zeros_like(value) if value._is_zerotensor() else value.clone()
