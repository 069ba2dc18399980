"""What the runtime needs of a device."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from mlirfuse import torch_private
from mlirfuse.launch import Launch
from mlirfuse.targets import Target
from mlirfuse.torch_private import DisableTorchFunction, unset_fake_temporarily

# Like `as_strided` with a relative offset, without the dispatcher's microseconds.
reinterpreted = torch_private._reinterpret_tensor

# Takes a kernel's scalars and then its buffers' addresses. Gives true after a bad index.
Launcher = Callable[..., int | None]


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
    @abstractmethod
    def allocate(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        """Like `torch.empty_strided`, without the dispatcher's microseconds."""

    @property
    def guard(self) -> Callable[[], AbstractContextManager[object]] | None:
        """Makes this the current device, if another one might be."""
        return None


def saturates_e4m3(device: str) -> int:
    """Releases of torch differ on whether a float8 overflow gives the largest number or NaN."""
    with DisableTorchFunction(), unset_fake_temporarily():
        overflow = torch.full((), 1e4, device=device).to(torch.float8_e4m3fn).float()
        return int(not overflow.isnan().item())
