"""Random numbers that fuse: one seed from torch's generator, and Philox inside the kernel.

The seed is an ordinary tensor from `randint`. So `torch.manual_seed`, activation checkpointing and
CUDA graphs treat it as they treat any other random operator.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.codegen.philox import FRACTION_BITS, KEY_STEPS, MULTIPLIERS, ROUNDS
from mlirfuse.frontend.decompositions.definitions import define
from mlirfuse.frontend.decompositions.layouts import memory_order, unpermuted
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.torch_private import guard_or_false, statically_known_true

aten = torch.ops.aten

_WORD = 0xFFFFFFFF
_NO_DISTRIBUTION = "probability tensor contains either `inf`, `nan` or element < 0, or only zeros"


def uniform_through_aten(seed: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """The same numbers as a kernel draws, for a region that runs eagerly."""
    count = math.prod(size)
    counter = torch.arange((count + 3) // 4, device=seed.device)
    words = [counter & _WORD, counter >> 32, counter * 0, counter * 0]
    key = [seed & _WORD, (seed >> 32) & _WORD]
    for _ in range(ROUNDS):
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [
            ((second >> 32) ^ words[1] ^ key[0]) & _WORD,
            second & _WORD,
            ((first >> 32) ^ words[3] ^ key[1]) & _WORD,
            first & _WORD,
        ]
        key = [(half + step) & _WORD for half, step in zip(key, KEY_STEPS, strict=True)]
    fractions = torch.stack(words, 1).flatten()[:count] >> (32 - FRACTION_BITS)
    return (fractions.float() * 2.0**-FRACTION_BITS).view(size)


@functools.cache
def _uniform_operator() -> Callable[..., torch.Tensor]:
    """Defined on first use, as importing must have no side effects."""
    return define(
        "uniform(Tensor seed, SymInt[] size) -> Tensor",
        uniform_through_aten,
        lambda seed, size: seed.new_empty(size, dtype=torch.float32),
    )


def is_draw(node: torch.fx.Node) -> bool:
    """Whether the node turns a seed into numbers."""
    return str(node.target) == "mlirfuse.uniform.default"


def _uniform(size: Sequence[int], device: torch.device | None) -> torch.Tensor:
    return _uniform_operator()(torch.randint(1 << 62, (), device=device), list(size))


def _uniform_like(x: torch.Tensor) -> torch.Tensor:
    """Drawn in the order in which `x` lies in memory, so that a vector's lanes share a draw."""
    order = memory_order(x)
    return unpermuted(_uniform([x.shape[dim] for dim in order], x.device), order)


def _fuses(device: torch.device | None) -> bool:
    return device is None or torch.device(device).type in ("cpu", "cuda")


def _as(numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    steps = 2 / torch.finfo(dtype).eps  # rounding to the nearest could give 1
    return numbers if dtype == torch.float32 else ((numbers * steps).floor() / steps).to(dtype)


_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.is_floating_point() or not _fuses(x.device):
        return NotImplemented
    keep = _uniform_like(x) >= p
    wide = at_least_f32(x)
    return (wide * keep * (0.0 if p == 1 else 1 / (1 - p))).to(x.dtype), keep


def _rand(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **others: Any,
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in _NARROW or not _fuses(device) or others.get("pin_memory"):
        return NotImplemented
    return _as(_uniform(size, device), dtype)


def _rand_like(x: torch.Tensor, *, dtype: torch.dtype | None = None, **others: Any) -> Any:
    moves = others.get("device") not in (None, x.device) or others.get("memory_format") not in (
        None,
        torch.preserve_format,
    )
    if (
        (dtype or x.dtype) not in _NARROW
        or not _fuses(x.device)
        or moves
        or others.get("pin_memory")
    ):
        return NotImplemented
    return _as(_uniform_like(x), dtype or x.dtype).clone()


def _multinomial(weights: torch.Tensor, count: int, *_: Any, generator: Any = None) -> Any:
    """One sample is the winner of a race: each class arrives after an exponential time."""
    is_plain = weights.dtype in _NARROW and weights.dim() in (1, 2) and _fuses(weights.device)
    if not is_plain or generator is not None or not statically_known_true(count == 1):
        return NotImplemented
    if not guard_or_false(weights.numel() > 0):
        return NotImplemented
    weights = weights.float()
    delay = -(-_uniform_like(weights).clamp(min=2.0 ** -(FRACTION_BITS + 1))).log1p()
    speed = torch.where(weights > 0, weights / delay, -1)
    is_bad = ~((weights >= 0) & (weights < math.inf))
    best, winner = speed.masked_fill(is_bad, math.nan).max(-1, keepdim=True)
    aten._assert_async.msg((best >= 0).all(), _NO_DISTRIBUTION)
    return winner


def random_decompositions() -> dict[Any, Callable[..., Any]]:
    _uniform_operator()
    return {
        aten.native_dropout.default: _dropout,
        aten.multinomial.default: _multinomial,
        aten.rand.default: _rand,
        aten.rand_like.default: _rand_like,
    }
