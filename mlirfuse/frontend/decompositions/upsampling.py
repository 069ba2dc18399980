"""Interpolation as gathers, from the very pixels that eager's kernels read.

Those kernels round a position each in its own way, and some ignore a scale that leaves a size as
it is. Their gradients are not always their transposes, so the gradients stay with ATen.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp.decompositions import upsample_bicubic2d_default, upsample_compute_output_size
from torch._prims_common import is_contiguous_for_memory_format_or_false, suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from mlirfuse.frontend.decompositions.early import keep_whole, replace_early
from mlirfuse.frontend.importer.terms import computation_type

aten = torch.ops.aten

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# The CPU has a second kernel for channels-last inputs with this many channels or more,
_MANY_CHANNELS = 4
# and for images whose height and width sum to no more than this.
_SMALL_IMAGE = 128
# The gradients that are channels-last if their operand is. The others are always contiguous.
_KEEP_THEIR_FORMAT = ("nearest2d", "nearest_exact2d", "bilinear2d", "trilinear3d")


@dataclass(frozen=True)
class _Axis:
    size: Any
    new_size: Any
    scale: float | None

    @property
    def step(self) -> Any:
        """The distance in the input between neighbours in the result."""
        return 1 / self.scale if self.scale and self.scale > 0 else self.size / self.new_size

    def grows_by(self, factor: int) -> bool:
        """Worth a guard only if the scale is a fraction, as `step` says the same otherwise."""
        decide = guard_or_false if self.scale and self.scale % 1 else statically_known_true
        return bool(decide(self.new_size == factor * self.size))

    def positions(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.arange(self.new_size, device=x.device).to(dtype)

    def centres(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Where the middle of each new pixel lies, by one fused multiply-add as in eager."""
        middles = self.positions(x, dtype) + 0.5
        return torch.add(torch.full_like(middles, -0.5), middles, alpha=self.step).clamp(min=0)

    def pixels(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.float().long().clamp(max=self.size - 1)


def _axes(x: torch.Tensor, size: Sequence[Any], scales: Sequence[float | None]) -> list[_Axis]:
    padded = [*scales, *[None] * (len(size) - len(scales))]
    return [_Axis(*axis) for axis in zip(x.shape[2:], size, padded, strict=True)]


def _along(values: torch.Tensor, number: int, rank: int) -> torch.Tensor:
    return values.view(-1, *[1] * (rank - 1 - number))


def _takes_channels_last_kernel(x: torch.Tensor, size: Sequence[Any]) -> Any:
    """On the CPU. It is symbolic if the sizes are."""
    if len(size) == 1:
        return False
    layout = torch.channels_last if len(size) == 2 else torch.channels_last_3d
    is_last = is_contiguous_for_memory_format_or_false(x, memory_format=layout)
    is_small = len(size) == 2 and size[0] + size[1] <= _SMALL_IMAGE
    return (is_last and x.shape[1] >= _MANY_CHANNELS) | is_small


def _nearest_pixels(x: torch.Tensor, size: Sequence[Any], axis: _Axis, exact: bool) -> torch.Tensor:
    def scaled(dtype: torch.dtype) -> torch.Tensor:
        positions = axis.positions(x, dtype)
        return axis.pixels((positions + 0.5 if exact else positions) * axis.step)

    def general() -> torch.Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return axis.pixels(axis.centres(x, dtype) + 0.5) if exact else scaled(dtype)

    def channels_last() -> torch.Tensor:
        factor = None if exact else next(filter(axis.grows_by, (1, 2)), None)
        return axis.positions(x, torch.int64) >> (factor - 1) if factor else scaled(torch.float32)

    if x.is_cuda:
        is_copy = len(size) == 2 and axis.grows_by(1)
        return axis.positions(x, torch.int64) if is_copy else scaled(torch.float32)
    kernels_agree = axis.scale in (0.25, 0.5, 1, 2, 4, 8)  # powers of two do not round
    if kernels_agree or not (exact or axis.scale or x.dtype == torch.float64):
        return scaled(torch.float32)
    choice = _takes_channels_last_kernel(x, size)
    if isinstance(choice, bool):
        return channels_last() if choice else general()
    # Choosing in the kernel spares a guard, and with it a second graph.
    chosen = torch.scalar_tensor(choice, dtype=torch.bool, device=x.device)
    return torch.where(chosen, channels_last(), general())


def _nearest(x: torch.Tensor, size: Sequence[Any], *scales: float | None, exact: bool) -> Any:
    if x.dtype not in (*_FLOATS, torch.uint8):
        return NotImplemented
    pixels = [_nearest_pixels(x, size, axis, exact) for axis in _axes(x, size, scales)]
    indices = [_along(index, number, len(size)) for number, index in enumerate(pixels)]
    result = aten._unsafe_index(x, [None, None, *indices])
    return result.contiguous(memory_format=suggest_memory_format(x))


def _is_copied(x: torch.Tensor, axes: Sequence[_Axis]) -> bool:
    return x.is_cuda and all(axis.grows_by(1) for axis in axes)


def _neighbours(x: torch.Tensor, axis: _Axis, align_corners: bool) -> list[list[torch.Tensor]]:
    """The pixels on either side of each new one, with their weights."""
    dtype = computation_type(x.dtype)
    if not x.is_cuda and axis.grows_by(1):
        same = axis.positions(x, torch.int64)
        return [[same, torch.full_like(same, weight, dtype=dtype)] for weight in (1, 0)]
    if align_corners:
        step = (axis.size - 1) / torch.sym_max(axis.new_size - 1, 1)
        positions = axis.positions(x, dtype) * step
    else:
        positions = axis.centres(x, dtype)
    before = axis.pixels(positions)
    share = (positions - before).clamp(0, 1)
    return [[before, 1 - share], [(before + 1).clamp(max=axis.size - 1), share]]


def _linear(x: torch.Tensor, size: Sequence[Any], align_corners: bool, *scales: Any) -> Any:
    """A weighted sum, where `a + (b - a) * w` would turn an infinity into NaN."""
    if x.dtype not in _FLOATS:
        return NotImplemented
    if _is_copied(x, axes := _axes(x, size, scales)):
        return x.clone(memory_format=suggest_memory_format(x))
    neighbours = [_neighbours(x, axis, align_corners) for axis in axes]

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
    if x.dtype not in _FLOATS:
        return NotImplemented
    if _is_copied(x, _axes(x, size, scales)):
        return x.clone(memory_format=suggest_memory_format(x))
    return upsample_bicubic2d_default(x, size, align_corners, *scales)


def _gradient_format(gradient: torch.Tensor, kernel: str) -> torch.memory_format:
    keeps = any(name in kernel for name in _KEEP_THEIR_FORMAT)
    return suggest_memory_format(gradient) if keeps else torch.contiguous_format


def _gradient_through_aten(
    gradient: torch.Tensor, kernel: str, shape: list[int], align: bool | None, scales: list[float]
) -> torch.Tensor:
    settings = scales if align is None else [align, *scales]
    result: torch.Tensor = getattr(aten, kernel)(gradient, gradient.shape[2:], shape, *settings)
    return result.contiguous(memory_format=_gradient_format(gradient, kernel))


@functools.cache
def _gradient_operator() -> Callable[..., torch.Tensor]:
    """ATen's kernels, most of which torch can only trace at static sizes."""
    schema = "(Tensor gradient, str kernel, SymInt[] shape, bool? align, float[] scales) -> Tensor"
    define = torch.library.custom_op("mlirfuse::upsample_backward", mutates_args=(), schema=schema)
    operator = define(_gradient_through_aten)

    @operator.register_fake
    def _(gradient: torch.Tensor, kernel: str, shape: list[int], *_: Any) -> torch.Tensor:
        layout = _gradient_format(gradient, kernel)
        return torch.empty(
            shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout
        )

    return operator


def _gradient(kernel: str, gradient: torch.Tensor, size: Any, shape: Any, *settings: Any) -> Any:
    if all(isinstance(n, int) for n in (*gradient.shape, *gradient.stride(), *size, *shape)):
        return NotImplemented
    align, *scales = (None, *settings) if "nearest" in kernel else settings
    # To ATen, a scale of zero is no scale.
    return _gradient_operator()(gradient, kernel, shape, align, [s or 0.0 for s in scales])


def _with_explicit_size(operator: Any, x: torch.Tensor, size: Any, *settings: Any) -> Any:
    """What eager does with the overload that takes either a size or scales."""
    *align_corners, scales = settings
    size = upsample_compute_output_size(x.shape, size, scales)
    return operator(x, size, *align_corners, *(scales or ()))


@functools.cache
def upsampling_decompositions() -> dict[Any, Callable[..., Any]]:
    _gradient_operator()
    forwards: dict[str, Callable[..., Any]] = {
        "upsample_linear1d": _linear,
        "upsample_bilinear2d": _linear,
        "upsample_trilinear3d": _linear,
        "upsample_bicubic2d": _cubic,
    }
    for rank in (1, 2, 3):
        forwards[f"upsample_nearest{rank}d"] = functools.partial(_nearest, exact=False)
        forwards[f"_upsample_nearest_exact{rank}d"] = functools.partial(_nearest, exact=True)
    table: dict[Any, Callable[..., Any]] = {}
    for name, forward in forwards.items():
        packet, backward = getattr(aten, name), f"{name}_backward"
        replace_early(packet.vec, functools.partial(_with_explicit_size, packet.default))
        keep_whole(packet.default)
        table[packet.default] = forward
        table[getattr(aten, backward).default] = functools.partial(_gradient, backward)
    return table
