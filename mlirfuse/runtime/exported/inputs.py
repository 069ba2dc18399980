"""The inputs that a model was exported for, and the check of a call against them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.errors import InputError
from mlirfuse.size_function import SizeFunction


@dataclass(frozen=True)
class Input:
    """A tensor, or with no `dtype` an integer, whose `shape` then gives just its value."""

    name: str
    shape: SizeFunction  # of the symbols
    shown: str  # the shape, with the symbols' names
    dtype: torch.dtype | None = None
    place: torch.device | None = None
    order: tuple[int, ...] = ()  # of its dimensions in memory, from the outermost

    def strides(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        inside = {dim: self.order[n + 1 :] for n, dim in enumerate(self.order)}
        return tuple(math.prod(shape[d] for d in inside[dim]) for dim in range(len(shape)))

    def sizes_of(self, value: Any) -> tuple[int, ...]:
        if self.dtype is None:
            if type(value) is not int:
                raise InputError(f"{self.name} must be an int, not {type(value).__name__}")
            return (value,)
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{self.name} must be a tensor, not {type(value).__name__}")
        is_subclass = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_dense = value.layout == torch.strided and not value.is_nested
        if is_subclass or not is_dense or not torch_private._has_storage(value):
            raise InputError(f"{self.name} must be a plain tensor, with dense memory of its own")
        if value.dtype != self.dtype:
            raise InputError(f"{self.name} must have the dtype {self.dtype}, not {value.dtype}")
        if value.device != self.place:
            raise InputError(f"{self.name} must be on {self.place}, not on {value.device}")
        if value.dim() != len(self.order):
            raise self.wrong_shape(value.shape)
        return tuple(value.shape)

    def wrong_shape(self, sizes: Sequence[int], remark: str = "") -> InputError:
        return InputError(f"{self.name} must have the shape {self.shown}, not {[*sizes]}{remark}")


@dataclass(frozen=True)
class DynamicSize:
    """A symbol. The size `dim` of the `input` is `scale` times it, plus `offset`."""

    name: str
    input: int
    dim: int
    scale: int
    offset: int


@dataclass(frozen=True)
class Condition:
    text: str
    holds: SizeFunction  # of the symbols; it gives one truth value


@dataclass(frozen=True)
class Inputs:
    leaves: Sequence[Input]
    symbols: Sequence[DynamicSize]
    conditions: Sequence[Condition]

    def symbols_of(self, values: Sequence[Any]) -> list[int]:
        """Raises `InputError` for values that the model was not exported for."""
        sizes = [leaf.sizes_of(value) for leaf, value in zip(self.leaves, values, strict=True)]
        symbols = [(sizes[s.input][s.dim] - s.offset) // s.scale for s in self.symbols]
        found = ", ".join(f"{s.name} is {n}" for s, n in zip(self.symbols, symbols, strict=True))
        for leaf, own in zip(self.leaves, sizes, strict=True):
            if own != leaf.shape(*symbols):
                raise leaf.wrong_shape(own, f", where {found}" * bool(found))
        if broken := self.broken_by(symbols):
            raise InputError(f"the model was exported for {broken.text}, but {found}")
        return symbols

    def broken_by(self, symbols: Sequence[int]) -> Condition | None:
        return next((c for c in self.conditions if not c.holds(*symbols)[0]), None)
