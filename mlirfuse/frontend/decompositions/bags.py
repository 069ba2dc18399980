"""`embedding_bag` as a gather and a reduction, which autograd then differentiates.

It is replaced in Dynamo's graph, where a matrix of indices still shows that its bags are all of
one length. ATen's operators only get offsets.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F

from mlirfuse.frontend.decompositions.segments import repeatable_sums
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.frontend.partition.support import is_statically_empty

_SIGNATURE = inspect.signature(F.embedding_bag)


def embedding_bag(*arguments: Any, **keywords: Any) -> torch.Tensor:
    bound = _SIGNATURE.bind(*arguments, **keywords)
    bound.apply_defaults()
    if not _is_plain(**bound.arguments):
        return F.embedding_bag(*arguments, **keywords)
    return _bags(**bound.arguments)


def _is_plain(
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None,
    mode: str,
    per_sample_weights: torch.Tensor | None,
    **settings: Any,
) -> bool:
    tensors = [t for t in (input, weight, offsets, per_sample_weights) if t is not None]
    if any(t.is_nested or is_statically_empty(t) for t in tensors) or mode not in ("sum", "mean"):
        return False
    if settings["max_norm"] is not None or settings["scale_grad_by_freq"] or settings["sparse"]:
        return False
    is_weighted_sum = per_sample_weights is None or (
        (mode, per_sample_weights.dtype) == ("sum", weight.dtype)
        and per_sample_weights.shape == input.shape
    )
    has_bags = input.dim() == 2 if offsets is None else input.dim() == offsets.dim() == 1
    return has_bags and is_weighted_sum and weight.is_floating_point()


def _bags(
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None,
    mode: str,
    per_sample_weights: torch.Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **_: Any,
) -> torch.Tensor:
    rows = at_least_f32(F.embedding(input, weight, padding_idx))
    counted = torch.ones_like(input, dtype=rows.dtype)[..., None]
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    if padding_idx is not None:
        is_real = (input != padding_idx % weight.shape[0])[..., None]
        rows, counted = rows.where(is_real, 0), counted.where(is_real, 0)

    if offsets is None:
        total, count = rows.sum(1), counted.sum(1)
    else:
        bag, bags = _bag_of_each(input, offsets), offsets.shape[0]
        total, count = (
            repeatable_sums(t.new_zeros(bags, t.shape[1]), bag, t)[: bags - include_last_offset]
            for t in (rows, counted)
        )
    return (total / count.clamp(min=1) if mode == "mean" else total).to(weight.dtype)


def _bag_of_each(indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """If the first offset is not 0, an element has the bag -1, which is an error as in eager."""
    starts = offsets.new_zeros(indices.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets))
    return starts[:-1].cumsum(0) - 1
