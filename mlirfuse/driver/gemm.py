"""Finds the matmuls for the CPU's template, and the regions that can be their epilogues."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import fx

from mlirfuse.driver.regions import RegionCompiler
from mlirfuse.driver.variants.gemm import GemmCall, Listener
from mlirfuse.driver.variants.gemm_kernel import GemmKernel, Origin
from mlirfuse.driver.variants.gemm_results import FusedRegion, PlainProduct, Results
from mlirfuse.driver.variants.region import Outputs
from mlirfuse.errors import CompileError, FallbackWarning
from mlirfuse.frontend.dynamo.sources import user_line
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES
from mlirfuse.frontend.partition.partitioner import (
    Partitioner,
    Region,
    is_size_query,
    tensor_inputs,
)
from mlirfuse.frontend.partition.support import is_number
from mlirfuse.ir.views.contraction import OPERAND_TYPES
from mlirfuse.passes.scheduling.gemm_kernel import Matmul
from mlirfuse.records import Fallback, KernelRecord, RegionRecord
from mlirfuse.targets import CpuTarget

log = logging.getLogger(__name__)

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default)
_PRODUCTS_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)

Step: TypeAlias = fx.Node | Region


@dataclass(frozen=True)
class Template:
    """`run` takes `operands`. With an epilogue, it also takes and gives what that region does."""

    node: fx.Node
    run: Callable[..., Outputs]
    operands: tuple[Any, ...]
    has_epilogue: bool


class GemmCompiler:
    def __init__(
        self, partitioner: Partitioner, steps: Sequence[Step], regions: RegionCompiler
    ) -> None:
        self.partitioner, self.steps, self.regions = partitioner, steps, regions
        self.session, self.options = regions.session, regions.session.options
        self.count = 0

    def compile(self, number: int) -> Template | None:
        """None if that step is not for the template."""
        node, forced = self.steps[number], self.options.gemm_template
        if not (self.options.autotune if forced is None else forced):
            return None
        if isinstance(node, Region) or (matmul := _matmul_of(node)) is None:
            return None
        device = self.session.device_for(node.meta["val"].device)
        if not isinstance(device.target, CpuTarget) or not device.runs_kernels:
            return None
        file, line = user_line(node)
        name = node.target.overloadpacket.__name__
        origin = Origin(f"gemm_{name}", (f"aten.{name}",), ((file, line),) if file else ())
        results: Results = PlainProduct(matmul.dtype, node.meta["val"].dtype)
        nodes = [node]
        if (epilogue := self._epilogue(node, number)) is not None:
            region, fused = epilogue
            results, after = fused, fused.kernel
            nodes += [member for member in region.nodes if member not in self.partitioner.views]
            lines = tuple(dict.fromkeys(origin.lines + after.lines))
            origin = Origin(f"{origin.name}_{after.name}", origin.ops + after.ops, lines)
        kernel = GemmKernel(origin, matmul, results.epilogue, device.target)
        listener = self._listener(node, nodes)
        call = GemmCall(kernel, results, _aten_call(node), device, listener, forced=bool(forced))
        *addend, left, right = node.args
        return Template(node, call.run, (left, right, *(addend or [None])), epilogue is not None)

    @cached_property
    def _reader_counts(self) -> Counter[fx.Node]:
        """How many steps read each tensor's data."""
        counts: Counter[fx.Node] = Counter()
        for step in filter(_has_effect, self.steps):
            inputs = step.inputs if isinstance(step, Region) else tensor_inputs(step)
            counts.update(map(self.partitioner.base_of, inputs))
        return counts

    def _epilogue(self, node: fx.Node, number: int) -> tuple[Region, FusedRegion] | None:
        """The region that runs straight after the matmul, if nothing else reads the product."""
        region = next(filter(_has_effect, self.steps[number + 1 :]))
        if not isinstance(region, Region) or node not in region.inputs or region.updates:
            return None
        # The option `check` compares each region on its own inputs, so those must exist.
        if self._reader_counts[node] > 1 or self.options.check:
            return None
        if (compiled := self.regions.compile(region)) is None:
            return None
        position = region.inputs.index(node)
        fused = FusedRegion.of(compiled.region, position)
        return None if fused is None else (region, fused)

    def _listener(self, node: fx.Node, nodes: Sequence[fx.Node]) -> Listener:
        graph = self.regions.record
        own = RegionRecord(f"gemm_{self.count}", [tuple(member.name for member in nodes)])
        self.count += 1

        def chosen(kernel: KernelRecord) -> None:
            assert graph is not None
            if not own.kernels:
                graph.regions.append(own)
            own.kernels.append(kernel)
            graph.changed(graph)

        def left_to_aten(reason: str) -> None:
            log.debug("%s stays with ATen: %s", node.target, reason)
            if graph is not None:
                graph.fallbacks.append(Fallback(str(node.target), reason, node.name))
                graph.changed(graph)

        def failed(error: Exception) -> None:
            message = f"mlirfuse could not compile {node.target}: {type(error).__name__}: {error}"
            if self.options.strict:
                raise CompileError(message) from error
            warnings.warn(f"{message}\nATen runs it instead.", FallbackWarning, stacklevel=1)

        return Listener(failed, left_to_aten, chosen if graph else None, self.session.keeps_stages)


def _has_effect(step: Step) -> bool:
    """Whether it is more than arithmetic on sizes."""
    if isinstance(step, Region) or not is_number(step):
        return True
    return bool(tensor_inputs(step)) and not is_size_query(step)


def _matmul_of(node: fx.Node) -> Matmul | None:
    if node.target not in _PRODUCTS + _PRODUCTS_WITH_ADDEND:
        return None
    tensors: list[Any] = [member.meta.get("val") for member in (node, *tensor_inputs(node))]
    is_plain = all(
        isinstance(tensor, torch.Tensor)
        and (tensor.device.type, tensor.layout) == ("cpu", torch.strided)
        and tensor.dtype == tensors[0].dtype
        and not (tensor.is_nested or tensor.is_neg())
        for tensor in tensors
    )
    if not is_plain or (dtype := ELEMENT_TYPES.get(tensors[0].dtype)) not in OPERAND_TYPES:
        return None
    alpha = node.kwargs.get("alpha", 1)
    beta = node.kwargs.get("beta", int(node.target in _PRODUCTS_WITH_ADDEND))
    # With an alpha of zero, ATen may not read the operands at all.
    if not isinstance(alpha, (int, float)) or not isinstance(beta, (int, float)) or alpha == 0:
        return None
    return Matmul(str(dtype), alpha, beta)


def _aten_call(node: fx.Node) -> Callable[..., torch.Tensor]:
    target: Any = node.target
    keywords = dict(node.kwargs)
    if target in _PRODUCTS:
        return lambda left, right, _: target(left, right)
    return lambda left, right, addend: target(addend, left, right, **keywords)
