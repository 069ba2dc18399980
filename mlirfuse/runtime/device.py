"""What the runtime needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from mlirfuse.driver.variants.binaries import Binary, cached_binary
from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import Target

# Like `as_strided` with a relative offset, without the dispatcher's microseconds.
reinterpreted = torch._C._dynamo.guards._reinterpret_tensor

# Takes a kernel's scalars and then its buffers' addresses. Gives true after a bad index.
Launch = Callable[..., int | None]


@dataclass(frozen=True)
class Request:
    """A variant at particular sizes. `scalars` has a `struct` code for each scalar parameter."""

    variant: Variant
    sizes: Sizes
    symbols: Sequence[int]
    scalars: str
    buffers: int


class Device(ABC):
    target: Target
    needs_alignment = False  # whether variants differ in the alignment of their buffers
    runs_kernels = True
    loads_in_background = False  # so that asking for a binary early saves time

    def binary(self, name: str, source: str, variant: Variant) -> Binary:
        return cached_binary(name, source, variant, self.target)

    @abstractmethod
    def parts_across_rows(self, variant: Variant, sizes: Sizes, *, keeps_columns: bool) -> int:
        """How many partial results a reduction across the kernel's rows leaves."""

    @abstractmethod
    def launcher(self, binary: Binary, request: Request) -> Launch: ...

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
    with torch._C.DisableTorchFunction(), torch._subclasses.fake_tensor.unset_fake_temporarily():
        overflow = torch.full((), 1e4, device=device).to(torch.float8_e4m3fn).float()
        return int(not overflow.isnan().item())


def scalar_codes(dtypes: Sequence[str]) -> str:
    """For `struct`: each by-value parameter takes 8 bytes."""
    return "".join("d" if dtype == "f64" else "q" for dtype in dtypes)
