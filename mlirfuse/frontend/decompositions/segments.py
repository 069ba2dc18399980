"""`segment_reduce` as a scatter by each element's segment, and its gradient as a gather."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from mlirfuse.frontend.decompositions.requirements import require
from mlirfuse.frontend.decompositions.windows import FLOATS
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.importer.terms import at_least_f32
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.torch_private import guard_or_false, sym_eq

aten = torch.ops.aten

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}
# Under this many values for each element, a CPU takes longer to find the segments than ATen to
# reduce them.
_NARROWEST = 4
_NEGATIVE = "lengths contains negative value!"
_WRONG_TOTAL = (
    "segment_reduce(): Expected all rows of lengths along axis to sum to "
    "data.size(lengths.dim()-1) when !unsafe."
)
_DESCENDING = "Expected segment_length >= 0 to be true, but got false."
_OUTSIDE = "segment_reduce(): a segment reaches outside the data"


@dataclass(frozen=True)
class _Segments:
    """Dimensions up to the axis are flattened into one. `inside` is None if every element is."""

    of_each: torch.Tensor
    inside: torch.Tensor | None
    lengths: torch.Tensor

    def only_inside(self, values: torch.Tensor, other: float) -> torch.Tensor:
        return values if self.inside is None else values.where(_like(self.inside, values), other)

    def spread(self, results: torch.Tensor) -> torch.Tensor:
        return results.index_select(0, self.of_each)

    def reduced(self, values: torch.Tensor, reduce: str, initial: Any = None) -> torch.Tensor:
        """In the type of computation."""
        identity, shape = _IDENTITIES[reduce], (self.lengths.shape[0], *values.shape[1:])
        start = values.new_full(shape, identity if initial is None else initial)
        if values.is_floating_point():
            start, values = at_least_f32(start), at_least_f32(values)
        values = self.only_inside(values, identity)
        if reduce in ("sum", "mean"):
            return repeatable_sums(start, self.of_each, values)
        index = _like(self.of_each, values).expand(values.shape)
        return start.scatter_reduce(0, index, values, reduce if reduce == "prod" else f"a{reduce}")


def repeatable_sums(start: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`index_add`, but on a GPU as the operator that is summed in sorted order."""
    if is_for_gpu(start) and start.is_floating_point():
        return start.index_put((rows.where(rows >= 0, start.shape[0]),), values, accumulate=True)
    return start.index_add(0, rows, values)


def _like(vector: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (rows.dim() - 1))


def _segments(
    data: torch.Tensor, reduce: str, lengths: Any, offsets: Any, axis: int, *, is_checked: bool
) -> _Segments | None:
    """None for what ATen refuses or does better. As there, offsets win over lengths."""
    given = lengths if offsets is None else offsets
    if given is None or data.dtype not in FLOATS or reduce not in _IDENTITIES:
        return None
    is_index = given.dtype in (torch.int32, torch.int64) and given.device == data.device
    if not is_index or not 0 < given.dim() <= data.dim() or axis % data.dim() != given.dim() - 1:
        return None
    count, extent = given.shape[-1] - int(offsets is not None), data.shape[axis]
    is_aligned = sym_eq(given.shape[:-1], data.shape[: given.dim() - 1])
    if not guard_or_false(is_aligned & (count > 0) & (data.numel() > 0)):
        return None
    if not is_for_gpu(data) and traced_size(math.prod(data.shape[given.dim() :])) < _NARROWEST:
        return None

    is_covered, given = is_checked and offsets is None, given.reshape(-1, given.shape[-1]).long()
    if is_covered:
        lengths = require(given, given >= 0, _NEGATIVE)
        edges = F.pad(lengths.cumsum(1), (1, 0))
        edges = require(edges, edges[:, -1:] == extent, _WRONG_TOTAL)
    else:
        edges = F.pad(given.cumsum(1), (1, 0)) if offsets is None else given
        lengths = edges[:, 1:] - edges[:, :-1]
        edges = require(edges, F.pad(lengths, (1, 0)) >= 0, _DESCENDING)
        is_within = (lengths == 0) | ((edges[:, :-1] >= 0) & (edges[:, 1:] <= extent))
        edges = require(edges, F.pad(is_within, (1, 0), value=True), _OUTSIDE)

    # An element's segment follows from the number of edges up to it.
    marks = edges.new_zeros(edges.shape[0], extent + 1, dtype=torch.int32)
    ones = torch.ones_like(edges, dtype=torch.int32)
    own = marks.scatter_add(1, edges.clamp(0, extent), ones)[:, :extent].cumsum(1) - 1
    inside = None if is_covered else ((own >= 0) & (own < count)).flatten()
    first = torch.arange(edges.shape[0], device=data.device)[:, None] * count
    return _Segments((first + own.clamp(0, count - 1)).flatten(), inside, lengths.flatten())


def _reduce(
    data: torch.Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Any:
    # Atomic products would not repeat their bits, as eager's do.
    if indices is not None or (is_for_gpu(data) and reduce == "prod"):
        return NotImplemented
    segments = _segments(data, reduce, lengths, offsets, axis, is_checked=not unsafe)
    if segments is None:
        return NotImplemented
    axis %= data.dim()
    result = segments.reduced(data.flatten(0, axis), reduce, initial)
    if reduce == "mean":  # of nothing, it is `initial` or else NaN
        divisor = segments.lengths if initial is None else segments.lengths.clamp(min=1)
        result = result / _like(divisor, result)
    return result.to(data.dtype).view(*data.shape[:axis], -1, *data.shape[axis + 1 :])


def _extreme_gradient(segments: _Segments, shares: torch.Tensor, x: Any, result: Any) -> Any:
    """Eager divides only a positive gradient among ties."""
    wins = x.isnan() | (x == result)
    ties = segments.spread(segments.reduced(wins.int(), "sum"))
    return (shares / ties).where(shares > 0, shares).where(wins, 0)


def _product_gradient(
    segments: _Segments, shares: torch.Tensor, x: Any, result: Any, initial: Any
) -> Any:
    """A zero or a NaN cannot be divided out. It only matters to the product if it is alone."""
    is_nan, is_zero = x.isnan(), x == 0
    nans, zeros = (segments.spread(segments.reduced(f.int(), "sum")) for f in (is_nan, is_zero))
    is_alone = (is_nan & (nans == 1)) | (is_zero & (zeros == 1) & (nans == 0))
    others = segments.spread(segments.reduced(x.masked_fill(is_alone, 1), "prod", initial))
    return (shares * others).where(is_nan | is_zero, shares * result / x)


def _backward(
    gradient: torch.Tensor,
    result: torch.Tensor,
    data: torch.Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: Any = None,
) -> Any:
    if is_for_gpu(data) and reduce == "prod":
        return NotImplemented
    segments = _segments(data, reduce, lengths, offsets, axis, is_checked=False)
    if segments is None or not gradient.dtype == result.dtype == data.dtype:
        return NotImplemented
    gradient, result, x = (t.flatten(0, axis % data.dim()) for t in (gradient, result, data))
    gradient = at_least_f32(gradient)
    if reduce == "mean":
        gradient = gradient / _like(segments.lengths, gradient)
    shares = segments.spread(gradient)
    if reduce == "prod":
        shares = _product_gradient(segments, shares, x, segments.spread(result), initial)
    elif reduce in ("max", "min"):
        shares = _extreme_gradient(segments, shares, x, segments.spread(result))
    return segments.only_inside(shares, 0).to(data.dtype).contiguous().view(data.shape)


def segment_decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten.segment_reduce.default: _reduce, aten._segment_reduce_backward.default: _backward}
