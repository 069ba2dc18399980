"""Arithmetic on a graph's sizes, as a value that an artifact can hold."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class SizeFunction:
    """`source` is a lambda that gives a tuple."""

    source: str
    __name__ = "sizes"  # which FX asks of a node's target

    def __call__(self, *sizes: Any) -> tuple[Any, ...]:
        return _compiled(self.source)(*sizes)


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Callable[..., tuple[Any, ...]]:
    function: Callable[..., tuple[Any, ...]] = eval(source, {"math": math, "torch": torch})
    return function
