"""Compiles the regions of one graph. Equal regions compile once."""

import functools
import logging
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch_mlir import ir

from mlirfuse.driver.debugging.checking import checked
from mlirfuse.driver.debugging.counting import counting_launches
from mlirfuse.driver.debugging.reproducer import write_reproducer
from mlirfuse.driver.eager import eager_region
from mlirfuse.driver.host_code import compile_host
from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.ahead import Ahead
from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.driver.variants.lowering import stage_observer
from mlirfuse.errors import CompileError, FallbackWarning, OptionError
from mlirfuse.frontend.dynamo.sources import user_line
from mlirfuse.frontend.importer.region import Imported, import_region
from mlirfuse.frontend.importer.rules.base import MARKS
from mlirfuse.frontend.importer.rules.table import rule_for
from mlirfuse.frontend.importer.symbols import SymbolTable, evaluator, sympy_of
from mlirfuse.frontend.partition.partitioner import Region
from mlirfuse.frontend.partition.support import is_number, tensors_in
from mlirfuse.host_program import Convention
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.fields import attributes_of
from mlirfuse.ir.functions import TARGET, functions_in
from mlirfuse.ir.target import TRAINS, target_of
from mlirfuse.ir.views.host import CONVENTION, host_of, read_host
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.progress import compiling
from mlirfuse.records import GraphRecord, KernelRecord, RegionRecord
from mlirfuse.runtime.artifact import (
    Expected,
    Line,
    RegionArtifact,
    Signature,
    SizeRange,
    region_at,
)
from mlirfuse.runtime.region import CompiledRegion
from mlirfuse.targets import GpuTarget

log = logging.getLogger(__name__)

Sizes = Mapping[sympy.Symbol, int]


@dataclass(frozen=True)
class Compiled:
    """`run` takes the values of `sizes`, the region's inputs, and the numbers at `by_value`."""

    artifact: RegionArtifact
    run: Callable[..., tuple[torch.Tensor, ...]]
    sizes: tuple[sympy.Symbol, ...]
    by_value: tuple[int, ...]
    record: RegionRecord | None
    peak_bytes: int


def numbers_of(region: Region) -> list[fx.Node]:
    return [source for node in region.nodes for source in node.all_input_nodes if is_number(source)]


def _is_view(node: fx.Node) -> bool:
    """Many regions may read through one view, so it belongs to none of them."""
    rule = rule_for(node.target)
    return rule is not None and rule.is_view


def _structure(region: Region) -> Hashable:
    numbering = {node: f"%{n}" for n, node in enumerate((*region.inputs, *region.nodes))}

    def layout(node: fx.Node) -> str:
        return str([(t.dtype, t.device, t.shape, t.stride()) for t in tensors_in(node.meta["val"])])

    def call(node: fx.Node) -> str:
        return str(
            fx.node.map_arg(
                (node.args, node.kwargs), lambda n: numbering.get(n) or f"${n.meta['val']}"
            )
        )

    body = tuple((n.target, call(n), layout(n), *map(n.meta.get, MARKS)) for n in region.nodes)
    return (
        tuple(map(layout, region.inputs)),
        body,
        tuple(numbering[node] for node in region.outputs),
        region.donated,
    )


class RegionCompiler:
    """With a `listed` name, its regions take the arguments of many calls at once."""

    def __init__(
        self,
        session: Session,
        shape_env: Any,
        record: GraphRecord | None,
        listed: str = "",
        *,
        trains: bool = False,
    ) -> None:
        self.listed, self.trains = listed, trains
        self.session, self.shape_env, self.record = session, shape_env, record
        self._compiled: dict[Hashable, Compiled | None] = {}
        self.has_failures = False
        self.ahead = Ahead(session, is_watched=record is not None and session.keeps_stages)
        with mlir_context():
            self.module = ir.Module.create()  # the whole graph's

    def compile(self, region: Region) -> Compiled | None:
        """None if it failed, which has then been reported."""
        compiled = self._cached(region)
        if compiled is not None and compiled.record is not None:
            compiled.record.uses.append(tuple(n.name for n in region.nodes if not _is_view(n)))
        return compiled

    def peak_bytes(self, region: Region) -> int:
        """Of the buffers that it allocates, at the sizes that were traced; 0 if that is unknown."""
        compiled = self._cached(region)
        return 0 if compiled is None or self.session.user_hints else compiled.peak_bytes

    def _cached(self, region: Region) -> Compiled | None:
        key = _structure(region)
        if key not in self._compiled:
            try:
                name = self.listed or f"region_{len(self._compiled)}"
                with compiling(f"{name}, of {len(region.nodes)} operators"), mlir_context():
                    self._compiled[key] = self._compile(region, name)
            except Exception as error:
                self.report(region, error)
                self._compiled[key] = None
        return self._compiled[key]

    def report(self, region: Region, error: Exception, sizes: Sizes | None = None) -> None:
        """Raise under `strict`, or for the user's own mistake. Otherwise warn."""
        if isinstance(error, OptionError):
            raise error
        self.has_failures = True
        try:
            script = write_reproducer(region, error, self.session.options, sizes or {})
            advice = f"To reproduce it: python {script}"
        except Exception as second:  # which must not hide the first
            advice = f"No reproducer could be written: {second}"
        report_failure(_line_of(region), error, advice, strict=self.session.options.strict)

    def _compile(self, region: Region, name: str) -> Compiled:
        options, device = self.session.options, self.session.device_for(region.device)
        symbols, record = (
            SymbolTable(self.shape_env, self.session.user_hints),
            self._new_record(name),
        )
        imported = self._fused(region, name, symbols, record)
        on_kernel = None if record is None else functools.partial(self._add_kernel, record)
        kernels = [
            FusedKernel(
                function, device, options, on_kernel, keeps_stages=self.session.keeps_stages
            )
            for function in kernels_in(imported.module)
        ]
        names = ", ".join(kernel.name for kernel in kernels)
        log.debug("%s: %d operators became %s", name, len(region.nodes), names)

        fakes, numbers = [node.meta["val"] for node in region.inputs], numbers_of(region)
        tensors = {
            n: Expected(fakes[n].dtype, symbols.shape(fakes[n]), strides)
            for n, strides in imported.strides.items()
        }
        passed = {sympy_of(node.meta["val"]) for node in imported.numbers}
        needed = [*symbols.values, *({sympy_of(node.meta["val"]) for node in numbers} - passed)]
        sizes = tuple(sorted({size for value in needed for size in value.free_symbols}, key=str))
        items = tuple(n for n in range(len(fakes)) if n not in tensors)
        by_position = enumerate(imported.numbers, len(fakes))
        integers = tuple(n for n, node in by_position if isinstance(node.meta["val"], torch.SymInt))
        host, convention = host_of(imported.module), Convention(len(sizes), items, integers)
        host.op.attributes[CONVENTION] = ir.DictAttr.get(attributes_of(convention))

        dtypes = [node.meta["val"].dtype for node in region.outputs]
        of_sizes = evaluator(list(symbols.values), sizes)
        signature = Signature(
            of_sizes, tensors, dtypes, tuple(symbols.extents), bool(region.updates)
        )
        eager = eager_region(region, sizes, imported.numbers)
        failed = _once(functools.partial(self.report, region), sizes)
        program = read_host(host)
        code, own = (
            compile_host(host, program.outline, device.target),
            [k.artifact for k in kernels],
        )
        ranges = [SizeRange(symbols.hint(size), *symbols.bounds(size)) for size in sizes]
        artifact = RegionArtifact(
            name,
            region.device,
            code,
            program,
            signature,
            own,
            eager,
            ranges,
            _line_of(region),
            bool(self.listed),
        )
        compiled = CompiledRegion(artifact, kernels, device, eager, failed)
        for refusal in program.refusals:
            log.debug("%s: not fused: %s", name, refusal)
        if record is not None:
            record.refusals += program.refusals
        if not self.listed:
            self.ahead.add(compiled, {size: symbols.hint(size) for size in sizes})
        run = compiled.run
        if record is not None and self.session.profiles:
            run = counting_launches(compiled, kernels, record)
        if options.check:
            exact = eager_region(region, sizes, imported.numbers, wide=True)
            run = checked(f"{name} ({names})", region, len(sizes), run, eager, exact)
        by_value = tuple(map(numbers.index, imported.numbers))
        peak = program.peak_bytes([s.expected for s in host.symbols[: len(symbols.values)]])
        return Compiled(artifact, run, sizes, by_value, record, peak)

    def _fused(
        self, region: Region, name: str, symbols: SymbolTable, record: RegionRecord | None
    ) -> Imported:
        """Each region is lowered in a module of its own, so that a failure spares the others."""
        start, observer = time.perf_counter(), None
        target = self.session.device_for(region.device).target
        imported = import_region(region, name, symbols, for_gpu=isinstance(target, GpuTarget))
        target_of(module := imported.module, str(target))
        if self.trains:
            module.operation.attributes[TRAINS] = ir.UnitAttr.get()
        if record is not None and self.session.keeps_stages:
            observer = stage_observer(record.stages)
            observer("torch", module, time.perf_counter() - start)
            self.module.operation.attributes[TARGET] = module.operation.attributes[TARGET]
            for function in functions_in(module):
                function.op.clone(ir.InsertionPoint(self.module.body))
        start = time.perf_counter()
        Pipeline.named("import").run(module)
        if observer is not None:
            observer("linalg", module, time.perf_counter() - start)
        Pipeline.named("fusion").run(module, observer)
        return imported

    def _new_record(self, name: str) -> RegionRecord | None:
        if self.record is None:
            return None
        self.record.regions.append(record := RegionRecord(name))
        return record

    def _add_kernel(self, region: RegionRecord, kernel: KernelRecord) -> None:
        assert self.record is not None
        region.kernels.append(kernel)
        self.record.changed(self.record)


def _line_of(region: Region) -> Line:
    return next(((file, n) for file, n in map(user_line, region.nodes) if file), ("", 0))


def report_failure(line: Line, error: Exception, advice: str, *, strict: bool) -> None:
    cause = f"{type(error).__name__}: {error}"
    message = f"mlirfuse could not compile {region_at(line)}: {cause}\n{advice}"
    if strict:
        raise CompileError(message) from error
    warnings.warn(f"{message}\nIt runs eagerly instead.", FallbackWarning, stacklevel=1)


def _once(
    report: Callable[[Exception, Sizes], None], sizes: Sequence[sympy.Symbol]
) -> Callable[[Exception, Sequence[int]], None]:
    """A region warns of its first failure only, however many shapes meet it."""
    reported: list[bool] = []

    def failed(error: Exception, values: Sequence[int]) -> None:
        if not reported:
            report(error, dict(zip(sizes, values, strict=True)))
            reported.append(True)

    return failed
