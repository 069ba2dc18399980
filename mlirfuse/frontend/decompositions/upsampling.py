"""Interpolation as gathers, from the very pixels that eager's kernels read.

Those kernels round a position each in its own way, and some ignore a scale that leaves a size as
it is. Their gradients are not always their transposes, so the gradients stay with ATen.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.frontend.decompositions.early import keep_whole, replace_early
from mlirfuse.frontend.importer.terms import computation_type
from mlirfuse.torch_private import (
    guard_or_false,
    statically_known_true,
    suggest_memory_format,
    upsample_bicubic2d_default,
    upsample_compute_output_size,
)

aten = torch.ops.aten

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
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

    def is_unchanged(self) -> bool:
        """Worth a guard only if the scale is a fraction, as `step` says the same otherwise."""
        decide = guard_or_false if self.scale and self.scale % 1 else statically_known_true
        return bool(decide(self.new_size == self.size))

    def positions(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.arange(self.new_size, device=x.device).to(dtype)

    def pixels(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.float().long().clamp(max=self.size - 1)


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
    if x.dtype not in (*_FLOATS, torch.uint8):
        return NotImplemented
    axes, exact = _axes(x, size, scales), "exact" in kernel
    if not x.is_cuda and not all(_cpu_kernels_agree(x, axis, exact) for axis in axes):
        return _left_to_aten(kernel, x, size, [*x.shape[:2], *size], *scales)

    def pixels(axis: _Axis) -> torch.Tensor:
        if x.is_cuda and len(axes) == 2 and axis.is_unchanged():
            return axis.positions(x, torch.int64)
        positions = axis.positions(x, torch.float32)
        return axis.pixels((positions + 0.5 if exact else positions) * axis.step)

    indices = [_along(pixels(axis), number, len(axes)) for number, axis in enumerate(axes)]
    result = aten._unsafe_index(x, [None, None, *indices])
    return result.contiguous(memory_format=suggest_memory_format(x))


def _is_copied(x: torch.Tensor, axes: Sequence[_Axis]) -> bool:
    return x.is_cuda and all(axis.is_unchanged() for axis in axes)


def _neighbours(x: torch.Tensor, axis: _Axis, align_corners: bool) -> list[list[torch.Tensor]]:
    """The pixels on either side of each new one, with their weights."""
    dtype = computation_type(x.dtype)
    if not x.is_cuda and axis.is_unchanged():
        same = axis.positions(x, torch.int64)
        return [[same, torch.full_like(same, weight, dtype=dtype)] for weight in (1, 0)]
    if align_corners:
        step = (axis.size - 1) / torch.sym_max(axis.new_size - 1, 1)
        positions = axis.positions(x, dtype) * step
    else:  # by one fused multiply-add, as in eager
        middles = axis.positions(x, dtype) + 0.5
        positions = torch.add(torch.full_like(middles, -0.5), middles, alpha=axis.step).clamp(min=0)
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


def _format(x: torch.Tensor, kernel: str) -> torch.memory_format:
    keeps = "backward" not in kernel or any(name in kernel for name in _KEEP_THEIR_FORMAT)
    return suggest_memory_format(x) if keeps else torch.contiguous_format


def _call_kernel(
    x: torch.Tensor, kernel: str, shape: list[int], align: bool | None, scales: list[float]
) -> torch.Tensor:
    sizes = (x.shape[2:], shape) if "backward" in kernel else (shape[2:],)
    settings = scales if align is None else [align, *scales]
    result: torch.Tensor = getattr(aten, kernel)(x, *sizes, *settings)
    return result.contiguous(memory_format=_format(x, kernel))


@functools.cache
def _kernel_operator() -> Callable[..., torch.Tensor]:
    """ATen's kernels, most of which torch can only trace at static sizes."""
    schema = "(Tensor x, str kernel, SymInt[] shape, bool? align, float[] scales) -> Tensor"
    define = torch.library.custom_op("mlirfuse::upsample", mutates_args=(), schema=schema)
    operator = define(_call_kernel)

    @operator.register_fake
    def _(x: torch.Tensor, kernel: str, shape: list[int], *_: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_format(x, kernel))

    return operator


def _left_to_aten(kernel: str, x: torch.Tensor, _: Any, shape: Any, *settings: Any) -> Any:
    """Takes a gradient's arguments, where `shape` is the result's."""
    if all(isinstance(n, int) for n in (*x.shape, *x.stride(), *shape)):
        return NotImplemented
    align, *scales = (None, *settings) if "nearest" in kernel else settings
    # To ATen, a scale of zero is no scale.
    return _kernel_operator()(x, kernel, shape, align, [s or 0.0 for s in scales])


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
        table[getattr(aten, backward).default] = functools.partial(_left_to_aten, backward)
    return table
