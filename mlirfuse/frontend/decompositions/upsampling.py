"""Interpolation as gathers, from the very pixels that eager's kernels read.

Those kernels round a position each in its own way, and some ignore a scale that leaves a size as
it is. Their gradients are not always their transposes, so those are gathers only
where they are: for linear blends, and for nearest pixels at whole scales.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.frontend.decompositions.definitions import define
from mlirfuse.frontend.decompositions.early import keep_whole, replace_early
from mlirfuse.frontend.decompositions.windows import (
    FLOATS,
    MOST_TAPS,
    along,
    fills_vectors,
    has_channels_last,
    in_passes,
    takes,
    tile_sums,
    total,
    weighted_runs,
)
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.own_operators import upsample, upsampled_format
from mlirfuse.torch_private import (
    guard_or_false,
    statically_known_true,
    suggest_memory_format,
    upsample_bicubic2d_default,
    upsample_compute_output_size,
)

aten = torch.ops.aten

# Beyond this extent or this whole scale, a position in f32 may be off by a pixel.
_LONGEST, _LARGEST_SCALE = 1 << 21, 8


@dataclass(frozen=True)
class _Axis:
    size: Any
    new_size: Any
    scale: float | None

    @property
    def step(self) -> Any:
        """The distance in the input between neighbours in the result."""
        return 1 / self.scale if self.scale and self.scale > 0 else self.size / self.new_size

    def is_unchanged(self) -> bool:
        """Worth a guard only if the scale is a fraction, as `step` says the same otherwise."""
        decide = guard_or_false if self.scale and self.scale % 1 else statically_known_true
        return bool(decide(self.new_size == self.size))

    def positions(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.arange(self.new_size, device=x.device).to(dtype)

    def pixels(self, positions: torch.Tensor) -> torch.Tensor:
        """In 32 bits, which convert to and from floats by whole vectors."""
        return positions.float().int().clamp(0, self.size - 1)

    @property
    def doublings(self) -> int:
        """If the scale is a power of two, eager's positions are exact and integers give them."""
        for count in range(1, _LARGEST_SCALE.bit_length()):
            is_scaled = statically_known_true(self.new_size == self.size * 2**count)
            if is_scaled and self.scale in (None, 2**count):
                return count if statically_known_true(self.new_size <= _LONGEST) else 0
        return 0


def _axes(x: torch.Tensor, size: Sequence[Any], scales: Sequence[float | None]) -> list[_Axis]:
    padded = [*scales, *[None] * (len(size) - len(scales))]
    return [_Axis(*axis) for axis in zip(x.shape[2:], size, padded, strict=True)]


def _along(values: torch.Tensor, number: int, rank: int) -> torch.Tensor:
    return values.view(-1, *[1] * (rank - 1 - number))


def _cpu_kernels_agree(x: torch.Tensor, axis: _Axis, exact: bool) -> bool:
    """The CPU has two, chosen by layout and size, and they round a position differently."""
    if axis.scale in (0.25, 0.5, 1, 2, 4, 8):
        return True
    return not (exact or x.dtype == torch.float64 or (axis.scale or 0) % 1)


def _nearest(kernel: str, x: torch.Tensor, size: Sequence[Any], *scales: float | None) -> Any:
    if x.dtype not in (*FLOATS, torch.uint8):
        return NotImplemented
    axes, exact = _axes(x, size, scales), "exact" in kernel
    if not is_for_gpu(x) and not all(_cpu_kernels_agree(x, axis, exact) for axis in axes):
        return _left_to_aten(kernel, x, size, [*x.shape[:2], *size], *scales)

    def pixels(axis: _Axis) -> torch.Tensor:
        if x.is_cuda and len(axes) == 2 and axis.is_unchanged():
            return axis.positions(x, torch.int64)
        if is_for_gpu(x) and axis.doublings:
            return axis.positions(x, torch.int32) >> axis.doublings
        positions = axis.positions(x, torch.float32)
        return axis.pixels((positions + 0.5 if exact else positions) * axis.step)

    indices = [_along(pixels(axis), number, len(axes)) for number, axis in enumerate(axes)]
    result = aten._unsafe_index(x, [None, None, *indices])
    return result.contiguous(memory_format=suggest_memory_format(x))


def _is_copied(x: torch.Tensor, axes: Sequence[_Axis]) -> bool:
    return x.is_cuda and all(axis.is_unchanged() for axis in axes)


def _sources(axis: _Axis, new: torch.Tensor, align_corners: bool) -> torch.Tensor:
    """Where in the input the new pixels lie."""
    if align_corners:
        return new * ((axis.size - 1) / torch.sym_max(axis.new_size - 1, 1))
    # By one fused multiply-add, as in eager.
    return torch.add(torch.full_like(new, -0.5), new + 0.5, alpha=axis.step)


def _blended(axis: _Axis, sources: torch.Tensor) -> list[list[torch.Tensor]]:
    """The pixels on either side of each position, with their weights."""
    before = axis.pixels(sources := sources.clamp(min=0))
    share = (sources - before).clamp(0, 1)
    return [[before, 1 - share], [(before + 1).clamp(max=axis.size - 1), share]]


def _neighbours(x: torch.Tensor, axis: _Axis, align_corners: bool) -> list[list[torch.Tensor]]:
    dtype = computation_type(x.dtype)
    if not x.is_cuda and axis.is_unchanged():
        same = axis.positions(x, torch.int64)
        return [[same, torch.full_like(same, weight, dtype=dtype)] for weight in (1, 0)]
    if is_for_gpu(x) and axis.doublings and not align_corners:
        # Neighbours in a thread's vector then share their loads, and their weights are constants.
        parts = 2 << axis.doublings  # of a pixel, in which the sources are whole
        sources = (2 * axis.positions(x, torch.int32) + (1 - parts // 2)).clamp(min=0)
        before, share = sources >> axis.doublings + 1, (sources & parts - 1).to(dtype) * (1 / parts)
        return [[before, 1 - share], [(before + 1).clamp(max=axis.size - 1), share]]
    return _blended(axis, _sources(axis, axis.positions(x, dtype), align_corners))


def _linear(x: torch.Tensor, size: Sequence[Any], align_corners: bool, *scales: Any) -> Any:
    """A weighted sum, where `a + (b - a) * w` would turn an infinity into NaN."""
    if x.dtype not in FLOATS:
        return NotImplemented
    if _is_copied(x, axes := _axes(x, size, scales)):
        return x.clone(memory_format=suggest_memory_format(x))
    neighbours = [_neighbours(x, axis, align_corners) for axis in axes]
    if not is_for_gpu(x) and not fills_vectors(x):  # only the first pass reads element by element
        result = x.to(computation_type(x.dtype))
        for dim in range(-1, -len(axes) - 1, -1):
            result = total(result.index_select(dim, i) * along(w, dim) for i, w in neighbours[dim])
        return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))

    def blend(*indices: torch.Tensor) -> Any:
        if (number := len(indices)) == len(axes):
            return aten._unsafe_index(x, [None, None, *indices]).to(computation_type(x.dtype))
        first, second = (
            blend(*indices, _along(pixels, number, len(axes))) * _along(weights, number, len(axes))
            for pixels, weights in neighbours[number]
        )
        return first + second

    return blend().to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _cubic(x: torch.Tensor, size: Any, align_corners: bool, *scales: Any) -> Any:
    if x.dtype not in FLOATS:
        return NotImplemented
    if _is_copied(x, _axes(x, size, scales)):
        return x.clone(memory_format=suggest_memory_format(x))
    return upsample_bicubic2d_default(x, size, align_corners, *scales)


@functools.cache
def _kernel_operator() -> Callable[..., torch.Tensor]:
    """ATen's kernels, most of which torch can only trace at static sizes."""

    def fake(x: torch.Tensor, kernel: str, shape: list[int], *_: Any) -> torch.Tensor:
        return torch.empty(
            shape, dtype=x.dtype, device=x.device, memory_format=upsampled_format(x, kernel)
        )

    schema = "upsample(Tensor x, str kernel, SymInt[] shape, bool? align, float[] scales) -> Tensor"
    return define(schema, upsample, fake)


def _left_to_aten(kernel: str, x: torch.Tensor, _: Any, shape: Any, *settings: Any) -> Any:
    """Takes a gradient's arguments, where `shape` is the result's."""
    if all(isinstance(n, int) for n in (*x.shape, *x.stride(), *shape)):
        return NotImplemented
    align, *scales = (None, *settings) if "nearest" in kernel else settings
    # To ATen, a scale of zero is no scale.
    return _kernel_operator()(x, kernel, shape, align, [s or 0.0 for s in scales])


def _nearest_backward(gradient: torch.Tensor, axes: Sequence[_Axis]) -> Any:
    def whole_scale(axis: _Axis) -> int:
        scales = (k for k in range(1, _LARGEST_SCALE + 1) if axis.scale in (None, k))
        return next((k for k in scales if statically_known_true(axis.new_size == k * axis.size)), 0)

    if not all(scales := [whole_scale(axis) for axis in axes]):
        return None
    return tile_sums(gradient, scales)


def _readers(axis: _Axis, align_corners: bool) -> int:
    """The most new pixels that blend one old pixel, or 0 if they are many or not known."""
    new, old = axis.new_size - int(align_corners), axis.size - int(align_corners)
    if axis.scale and not align_corners:
        scale = int(axis.scale) if axis.scale % 1 == 0 else axis.scale
        if not statically_known_true(new <= old * scale):
            return 0
        new, old = scale, 1
    for count in range(1, MOST_TAPS + 1):
        is_exact = math.log2(count) % 1 == 0 and statically_known_true(2 * new == count * old)
        if (is_exact and not align_corners) or statically_known_true(2 * new < count * old):
            return count
    return 0


def _unblended(gradient: torch.Tensor, dim: int, axis: _Axis, align_corners: bool) -> Any:
    def sources(new: torch.Tensor) -> torch.Tensor:
        return _sources(axis, new.to(gradient.dtype), align_corners)

    def weigh(run: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (before, first), (after, second) = _blended(axis, sources(run))
        weights = first.where(before == old, 0) + second.where(after == old, 0)
        return (before == old) | (after == old), weights

    # The first reader lies at or past the pixel before. Eager's own rounding corrects the guess.
    old = torch.arange(axis.size, dtype=torch.int32, device=gradient.device)
    if align_corners:
        guess = (old - 1) * ((axis.new_size - 1) / (axis.size - 1))
    else:
        guess = (old - 0.5) * (1 / axis.step) - 0.5
    start = (guess.int() - 1).clamp(min=0)
    start = start + sum(sources(start + n) < old - 1 for n in range(3))
    return weighted_runs(gradient, dim, start, _readers(axis, align_corners), weigh)


def _linear_backward(gradient: torch.Tensor, axes: Sequence[_Axis], align_corners: bool) -> Any:
    """By dimensions. The innermost cannot load vectors, so it comes when least is left."""
    readers = [0 if axis.is_unchanged() else _readers(axis, align_corners) for axis in axes]
    # A CPU scatters faster where the image shrank, or where a few channels lie innermost.
    is_slow = max(readers) <= 2 or has_channels_last(gradient) != fills_vectors(gradient)
    if not all(readers) or (is_slow and not is_for_gpu(gradient)):
        return None
    return in_passes(
        gradient,
        range(-len(axes), 0),
        lambda image, dim, own: _unblended(image, dim, axes[own], align_corners),
    )


def _backward(kernel: str, gradient: torch.Tensor, size: Any, shape: Any, *settings: Any) -> Any:
    family, result = "nearest" if "nearest" in kernel else "linear", None
    is_long = any(statically_known_true(n > _LONGEST) for n in (*size, *shape[2:]))
    if family in kernel and takes(gradient, len(size)) and not is_long:
        scales = [*settings[family == "linear" :], *[None] * len(size)]
        axes = [_Axis(*axis) for axis in zip(shape[2:], size, scales, strict=False)]
        if family == "linear":
            result = _linear_backward(gradient, axes, settings[0])
        else:
            result = _nearest_backward(gradient, axes)
    if result is None:
        return _left_to_aten(kernel, gradient, size, shape, *settings)
    return result.to(gradient.dtype).contiguous(memory_format=upsampled_format(gradient, kernel))


def _with_explicit_size(operator: Any, x: torch.Tensor, size: Any, *settings: Any) -> Any:
    """What eager does with the overload that takes either a size or scales."""
    *align_corners, scales = settings
    size = upsample_compute_output_size(x.shape, size, scales)
    return operator(x, size, *align_corners, *(scales or ()))


@functools.cache
def upsampling_decompositions() -> dict[Any, Callable[..., Any]]:
    _kernel_operator()
    forwards: dict[str, Callable[..., Any]] = {
        "upsample_linear1d": _linear,
        "upsample_bilinear2d": _linear,
        "upsample_trilinear3d": _linear,
        "upsample_bicubic2d": _cubic,
    }
    for rank in (1, 2, 3):
        for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"):
            forwards[name] = functools.partial(_nearest, name)
    table: dict[Any, Callable[..., Any]] = {}
    for name, forward in forwards.items():
        packet, backward = getattr(aten, name), f"{name}_backward"
        replace_early(packet.vec, functools.partial(_with_explicit_size, packet.default))
        keep_whole(packet.default)
        table[packet.default] = forward
        table[getattr(aten, backward).default] = functools.partial(_backward, backward)
    return table
