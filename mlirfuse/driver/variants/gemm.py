"""One matmul of a graph: for each layout, runs the faster of the template and ATen."""

import functools
import logging
import statistics
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.variants.binaries import describe
from mlirfuse.driver.variants.gemm_kernel import GemmKernel, GemmVariant
from mlirfuse.driver.variants.gemm_results import Layouts, Results
from mlirfuse.driver.variants.region import MOST_SHAPES, Outputs
from mlirfuse.records import KernelRecord
from mlirfuse.runtime.device import Device

log = logging.getLogger(__name__)

ROUNDS = 7
# Past this many seconds of timing, three rounds are enough: long calls are little disturbed.
TIME_FOR_ROUNDS = 0.5
# ATen must beat the template by this factor, as it also needs memory for the product.
MARGIN = 1.02

# Takes the left operand, the right one, the addend or None, and then the arguments of `Results`.
Way = Callable[..., Outputs]
_verdicts: dict[str, tuple[float, float]] = {}


@dataclass(frozen=True)
class Listener:
    """Hears of each variant that is chosen, of each reason to use ATen, and of each failure."""

    failed: Callable[[Exception], None]
    left_to_aten: Callable[[str], None]
    chosen: Callable[[KernelRecord], None] | None
    keeps_stages: bool


class GemmCall:
    """`run` is the entry. `aten` takes the three operands. With `forced`, nothing is timed."""

    def __init__(
        self,
        kernel: GemmKernel,
        results: Results,
        aten: Callable[..., torch.Tensor],
        device: Device,
        listener: Listener,
        *,
        forced: bool,
    ) -> None:
        self.kernel, self.results, self.aten, self.device = kernel, results, aten, device
        self.listener, self.forced = listener, forced
        self._ways: dict[Hashable, Way] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def run(self, left: torch.Tensor, right: torch.Tensor, addend: Any, *rest: Any) -> Outputs:
        key = (
            (left.shape, left.stride(), right.shape, right.stride()),
            None if addend is None else (addend.shape, addend.stride()),
            self.results.key(rest),
            torch.get_num_threads(),
        )
        way = self._ways.get(key) or self._bind(key, (left, right, addend, *rest))
        return way(left, right, addend, *rest)

    def _separately(self, left: Any, right: Any, addend: Any, *rest: Any) -> Outputs:
        return self.results.from_product(self.aten(left, right, addend), rest)

    def _bind(self, key: Hashable, arguments: Sequence[Any]) -> Way:
        with self._lock:
            if len(self._ways) >= MOST_SHAPES:
                del self._ways[next(iter(self._ways))]
            way = self._ways[key] = self._choose(arguments)
            return way

    def _choose(self, arguments: Sequence[Any]) -> Way:
        left, right, addend, *rest = arguments
        if not left.numel() or not right.numel():
            return self._refused("a tensor is empty")
        shape = (*left.shape[:-1], right.shape[-1])
        if (layouts := self.results.layouts(shape, rest)) is None:
            return self._refused("an input of the epilogue is empty, or not laid out as traced")
        operands = [left, right.mT, *([addend.expand(shape)] if self.kernel.matmul.beta else [])]
        strides = [stride for operand in operands for stride in (0, *operand.stride())[-3:]]
        symbols, threads = (*layouts.symbols, left.shape[-1], *strides), torch.get_num_threads()
        try:
            variant = self.kernel.variant(strides)
            template = self._template(self.kernel.launcher(variant, symbols, threads), layouts)
        except Exception as error:
            self.listener.failed(error)
            return self._refused("the matmul template failed to compile")
        reason = "the option gemm_template forces it"
        if not self.forced:
            magnitudes = [extent.bit_length() for extent in (*shape, left.shape[-1])]
            ours, atens = self._seconds(variant, (magnitudes, threads), template, arguments)
            reason = f"the template took {ours * 1e6:.0f} us and ATen {atens * 1e6:.0f} us"
            if ours > atens * MARGIN:
                return self._refused(reason)
        log.debug("%s at %s: %s, as %s", self.kernel.origin.name, shape, variant.plan, reason)
        if self.listener.chosen is not None and self._is_news(variant.source):
            stages = self.listener.keeps_stages
            self.listener.chosen(
                self.kernel.described(variant, symbols, reason, with_stages=stages)
            )
        return template

    def _refused(self, reason: str) -> Way:
        if self._is_news(reason):
            self.listener.left_to_aten(reason)
        return self._separately

    def _is_news(self, text: str) -> bool:
        is_new = text not in self._reported
        self._reported.add(text)
        return is_new

    def _template(self, launch: Callable[..., int | None], layouts: Layouts) -> Way:
        allocate, slots = self.device.allocate, self.results.slots
        reads_addend = bool(self.kernel.matmul.beta)

        def run(left: Any, right: Any, addend: Any, *rest: Any) -> Outputs:
            results = tuple([allocate(*layout) for layout in layouts.results])
            scalars, buffers = slots(rest, results)
            if reads_addend:
                buffers.insert(0, addend.data_ptr())
            if launch(*scalars, left.data_ptr(), right.data_ptr(), *buffers):
                return self._separately(left, right, addend, *rest)  # raises for the bad index
            return results

        return run

    def _seconds(
        self, variant: GemmVariant, situation: object, template: Way, arguments: Sequence[Any]
    ) -> tuple[float, float]:
        """Of the template, and of ATen with the separate epilogue. Both only read the arguments."""
        cache = DiskCache.default()
        key = cache.key(
            "gemm-timing", variant.source, repr(situation), describe(self.device.target)
        )
        if key not in _verdicts:
            if (stored := cache.get(key)) is None:
                calls = [functools.partial(way, *arguments) for way in (template, self._separately)]
                stored = " ".join(map(repr, self._race(calls))).encode()
                cache.put(key, stored)
            ours, atens = map(float, stored.split())
            _verdicts[key] = ours, atens
        return _verdicts[key]

    def _race(self, calls: Sequence[Callable[[], object]]) -> list[float]:
        """The median time of each, without the first round's compiling and page faults."""
        rounds: list[list[float]] = []
        while len(rounds) < ROUNDS and (
            len(rounds) <= 3 or sum(map(sum, rounds[1:])) < TIME_FOR_ROUNDS
        ):
            rounds.append([self.device.time(call) for call in calls])
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
