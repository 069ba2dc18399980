"""What the runtime needs of a device."""

import functools
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from mlirfuse import torch_private
from mlirfuse.host_abi import Torch
from mlirfuse.launch import Launch
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import Target
from mlirfuse.torch_private import DisableTorchFunction, unset_fake_temporarily

# Like `as_strided` with a relative offset, without the dispatcher's microseconds.
reinterpreted = torch_private._reinterpret_tensor

# Takes a kernel's scalars and then its buffers' addresses. May raise `BadIndexError`.
Launcher = Callable[..., object]


@dataclass(frozen=True)
class Binary:
    """Object code for the CPU with the `libraries` that it calls, or PTX."""

    origin: Hashable  # what it was compiled from
    name: str
    code: bytes = field(compare=False)
    launch: Launch = field(compare=False)
    libraries: tuple[bytes, ...] = field(compare=False, default=())


@dataclass(frozen=True)
class Request:
    """A binary at particular `sizes`, which are what its launch is a function of."""

    binary: Binary
    sizes: Sequence[int]
    planned: Mapping[str, int]
    changing: struct.Struct  # packs the arguments of one call
    written: Mapping[int, int]  # the bytes that are surely written behind each of them
    launchers: bytes  # object code
    variant: Variant | None = None

    @property
    def kinds(self) -> bytes:
        return self.changing.format[1:].encode()


class Device(ABC):
    target: Target
    needs_alignment = False  # whether variants differ in the alignment of their buffers
    runs_kernels = True
    loads_in_background = False  # so that loading a binary early saves time

    def available(self) -> Target:
        """The part of the device that a launch from this thread would get now."""
        return self.target

    def load(self, binary: Binary) -> None:  # noqa: B027 - most have nothing to prepare
        """Comes before the binary's first `launcher`."""

    @abstractmethod
    def launcher(self, request: Request) -> Launcher: ...

    @abstractmethod
    def time(self, run: Callable[[], object]) -> float:
        """The seconds that the device spends on one call."""

    @property
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        """Like `torch.empty_strided`, without the dispatcher's microseconds."""
        return torch_private._empty_strided_cpu

    @functools.cached_property
    def builtins(self) -> Torch:
        """What host code calls."""
        tensor, profiler = torch.Tensor, torch.autograd.profiler
        return Torch(
            allocate=self.allocate,
            reinterpreted=reinterpreted,
            data_ptr=tensor.data_ptr,
            size=tensor.size,
            stride=tensor.stride,
            dtype=operator.attrgetter("dtype"),
            item=tensor.item,
            unit_strides=(1,),
            byte=torch.uint8,
            is_profiled=functools.partial(getattr, profiler, "_is_profiler_enabled"),
            enter_device=int,
            leave_device=int,
        )


def saturates_e4m3(device: str) -> int:
    """Releases of torch differ on whether a float8 overflow gives the largest number or NaN."""
    with DisableTorchFunction(), unset_fake_temporarily():
        overflow = torch.full((), 1e4, device=device).to(torch.float8_e4m3fn).float()
        return int(not overflow.isnan().item())
