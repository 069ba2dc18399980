"""Runs a region for each tensor of a list, with one launch of each kernel for many of them."""

import functools
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.dtypes import size_of
from mlirfuse.errors import CompileError
from mlirfuse.host_program import Allocation, Call
from mlirfuse.launch import TABLE_WORDS
from mlirfuse.runtime.artifact import Layout, RegionArtifact
from mlirfuse.runtime.device import Request
from mlirfuse.runtime.gpu_device import GpuDevice, SizedLaunch
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.sizes import evaluated
from mlirfuse.units import WIDEST_ACCESS, WORD, padded

# All lengths share the variant for at least this one, which is odd, so that it handles any tail.
PLANNED_LENGTH = (1 << 22) + 1
UNTYPED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Outputs = Sequence[torch.Tensor]


@dataclass(frozen=True)
class _Binding:
    """For one call's sizes: what it allocates, and its share of each launch."""

    layouts: Sequence[Layout]
    launches: Sequence[SizedLaunch]


class ListedCalls:
    """`run_one` serves the calls that cannot share a launch."""

    def __init__(
        self,
        artifact: RegionArtifact,
        kernels: Mapping[str, Kernel],
        device: GpuDevice,
        run_one: Callable[..., Outputs],
    ) -> None:
        self.program, self.signature = artifact.program, artifact.signature
        self.kernels, self.device, self.run_one = kernels, device, run_one
        self.steps = [step for step in self.program.steps if isinstance(step, Call)]
        self.allocations = [step for step in self.program.steps if isinstance(step, Allocation)]
        self._requests = functools.cache(self._listed_requests)
        self._binding = functools.cache(self._bound)

    def run(self, calls: Sequence[Sequence[Any]]) -> list[Outputs]:
        """Takes the arguments of each call."""
        count, builtins = self.program.convention.sizes, self.device.builtins
        are_plain = [self._is_plain(call[:count], call[count:]) for call in calls]
        plain = list(itertools.compress(calls, are_plain))
        longest = max((size for call in plain for size in call[:count]), default=0)
        previous = builtins.enter_device()
        try:
            planned = (max(longest | 1, PLANNED_LENGTH),) * count
            shared = self._run(plain, planned) if plain and self._requests(planned) else None
        finally:
            builtins.leave_device(previous)
        results = iter(shared or ())
        return [
            next(results) if is_plain and shared else self.run_one(*call)
            for call, is_plain in zip(calls, are_plain, strict=True)
        ]

    def _is_plain(self, sizes: Sequence[int], values: Sequence[Any]) -> bool:
        tensors = (values[number] for number in self.program.tensors)
        are_dense = all(t.is_contiguous() and not t.data_ptr() % WIDEST_ACCESS for t in tensors)
        return are_dense and 0 not in sizes

    def _listed_requests(self, sizes: Sequence[int]) -> list[Request]:
        """Empty if a kernel has no such variant."""
        symbols, target = self.signature.symbols(*sizes), self.device.target
        try:
            return [
                self.kernels[step.kernel].listed_request(
                    [symbols[n] for n in step.symbols], (), target
                )
                for step in self.steps
            ]
        except CompileError:
            return []

    def _bound(self, sizes: Sequence[int], planned: Sequence[int]) -> _Binding:
        symbols, launches = self.signature.symbols(*sizes), []
        for step, model in zip(self.steps, self._requests(planned), strict=True):
            kernel, own = self.kernels[step.kernel], [symbols[number] for number in step.symbols]
            assert model.variant is not None
            request = kernel.request(
                model.variant, kernel.artifact.facts.at(own), own, self.device.target
            )
            launches.append(SizedLaunch.of(request))
        dtypes = dict(zip(self.program.results, self.signature.result_dtypes, strict=True))
        layouts = [
            (
                evaluated(a.shape, symbols),
                evaluated(a.strides, symbols),
                dtypes.get(a.value, UNTYPED[size_of(a.dtype)]),
            )
            for a in self.allocations
        ]
        return _Binding(layouts, launches)

    def _run(self, calls: Sequence[Sequence[Any]], planned: Sequence[int]) -> list[Outputs]:
        count, allocate, program = self.program.convention.sizes, self.device.allocate, self.program
        bindings = [self._binding(tuple(call[:count]), planned) for call in calls]
        values = [
            [*call[count:], *itertools.starmap(allocate, binding.layouts)]
            for call, binding in zip(calls, bindings, strict=True)
        ]
        passed = [list(own) for own in values]
        for own in passed:
            for number in (*program.tensors, *range(program.argument_count, len(own))):
                own[number] = own[number].data_ptr()
            for number in program.convention.items:
                own[number] = own[number].item()
        for number, (step, request) in enumerate(
            zip(self.steps, self._requests(planned), strict=True)
        ):
            arguments = [[own[value] for value in step.values] for own in passed]
            self._launch(request, [binding.launches[number] for binding in bindings], arguments)
        return [[own[number] for number in program.results] for own in values]

    def _launch(
        self, request: Request, shares: Sequence[SizedLaunch], arguments: Sequence[Sequence[Any]]
    ) -> None:
        """Each call has its own part of the workspace and of the counters."""
        spaces = list(itertools.accumulate((padded(s.workspace_bytes) for s in shares), initial=0))
        counts = list(itertools.accumulate((s.counters * WORD for s in shares), initial=0))
        workspace, counters = (
            self.device.allocate((n[-1],), (1,), torch.uint8) for n in (spaces, counts)
        )
        starts, pack = (workspace.data_ptr(), counters.zero_().data_ptr()), request.changing.pack
        entries = [
            share.fixed + pack(*own, starts[0] + space, starts[1] + counted)
            for share, own, space, counted in zip(shares, arguments, spaces, counts, strict=False)
        ]
        most = (TABLE_WORDS - 1) // (len(entries[0]) // 8 + 1)
        for first in range(0, len(entries), most):
            own = slice(first, first + most)
            ends = list(itertools.accumulate(share.blocks for share in shares[own]))
            table = struct.pack(f"<{1 + len(ends)}q", len(ends), *ends) + b"".join(entries[own])
            shared_bytes = max(share.shared_bytes for share in shares[own])
            sized = SizedLaunch(
                ends[-1], shared_bytes, 0, 0, False, table.ljust(8 * TABLE_WORDS, b"\0")
            )
            self.device.launch_listed(request.binary, sized)
