"""Keeps an operator's checks of its data when it is taken apart."""

import functools
from collections.abc import Callable

import torch

from mlirfuse import own_operators
from mlirfuse.frontend.decompositions.definitions import define


@functools.cache
def require_operator() -> Callable[..., torch.Tensor]:
    schema = "require(Tensor x, Tensor condition, str message) -> Tensor"
    return define(schema, own_operators.require, lambda x, *_: torch.empty_like(x))


def require(x: torch.Tensor, condition: torch.Tensor, message: str) -> torch.Tensor:
    """The integers `x`. A kernel that reads one where `condition` fails reports a bad index."""
    return require_operator()(x.long(), condition, message)
