"""A compiled graph in the form that AOTAutograd stores, and what brings it back to life."""

import contextlib
import functools
import logging
import pickle
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from mlirfuse.driver.cache.fingerprint import compiler_fingerprint
from mlirfuse.driver.calls.wrappers import Wrappers
from mlirfuse.driver.graph import BoxedCall
from mlirfuse.driver.regions import report_failure
from mlirfuse.driver.variants.binaries import cached_binary, describe
from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.errors import ExportError, LoadError
from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.garbage import without_collections
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.options import Options
from mlirfuse.progress import compiling
from mlirfuse.runtime.artifact import GraphArtifact, KernelArtifact, RegionArtifact
from mlirfuse.runtime.device import Binary, Device, Request
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.encoding import Encoded
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.runtime.program import Program, link_all
from mlirfuse.runtime.region import CompiledRegion, requests_of
from mlirfuse.schedule.size_class import Variant
from mlirfuse.targets import Target
from mlirfuse.torch_private import BypassAOTAutogradCache, OutputCode, TracingContext

log = logging.getLogger(__name__)


class StoredGraph(OutputCode):
    """Torch copies it, prepares the copy and pickles that. `post_compile` follows a load."""

    def __init__(self, program: Program, wrappers: Wrappers, options: Options) -> None:
        self._boxed_call, self._time_taken_ns = True, 0
        self._run: BoxedCall | None = wrappers.around(program)
        self._parts: Any = program.artifact, wrappers, options
        self._objection = _objection(program.artifact, options)

    def __call__(self, arguments: list[Any]) -> Any:
        return self._run(arguments)  # type: ignore[misc]

    def prepare_for_serialization(self) -> None:
        artifact, wrappers, options = self._parts
        try:
            if self._objection:
                raise ExportError(self._objection)
            if not options.autotune:  # which times its variants on the first call
                artifact = artifact.with_regions(_with_traced_variants)
            parts = Encoded.of(artifact), wrappers.stored(), options, _targets_of(artifact)
        except ExportError as reason:
            log.debug("a graph is not cached, as %s", reason)
            raise BypassAOTAutogradCache(f"mlirfuse cannot store the graph: {reason}") from None
        self._run, self._parts = None, (compiler_fingerprint(), pickle.dumps(parts))

    def post_compile(self, *_: Any) -> None:
        if self._parts[0] != compiler_fingerprint():  # only `aot_compile` has no key to see to it
            raise LoadError("it was compiled by another build of mlirfuse: compile it again")
        encoded, wrappers, options, targets = pickle.loads(self._parts[1])
        decompositions(eager_random=options.eager_random)  # defines our operators
        artifact = encoded.decoded()
        if targets != _targets_of(artifact):
            artifact = artifact.with_regions(_without_variants)
        log.debug("a graph comes from the cache")
        self._run = wrappers.around(link_all(artifact, functools.partial(_warm_region, options)))


def _objection(artifact: GraphArtifact, options: Options) -> str | None:
    if options.check:
        return "it is checked"
    if any(graph.has_failures for graph in artifact.graphs()):
        return "a region failed to compile"
    context = TracingContext.get()
    if context.fw_metadata.tokens:  # torch restores no wrapper for them
        return "it has effects"
    guards = context.fake_mode.shape_env.guards
    if any(not symbol.is_integer for guard in guards for symbol in guard.expr.free_symbols):
        return "it assumes something of a float"  # and torch stores only the guards on sizes
    return None


def _targets_of(artifact: GraphArtifact) -> dict[str, str]:
    places = {region.place for graph in artifact.graphs() for region in graph.regions.values()}
    return {str(place): describe(device_for(place).target) for place in places}


def _without_variants(region: RegionArtifact) -> RegionArtifact:
    return replace(region, kernels=[replace(kernel, binaries={}) for kernel in region.kernels])


def _with_traced_variants(region: RegionArtifact) -> RegionArtifact:
    """The call that follows needs them anyway, and then the entry serves it with no other."""
    kernels = [replace(kernel, binaries=dict(kernel.binaries)) for kernel in region.kernels]
    region, device = replace(region, kernels=kernels), device_for(region.place)
    if None not in (hints := [size.hint for size in region.sizes]):
        by_name = {k.name: _TracedKernel(k, device, region.code.routines) for k in kernels}
        with contextlib.suppress(Exception):  # a call that meets the same will report it
            symbols = region.signature.symbols(*hints)
            requests_of(region.program, by_name, symbols, (), device.target, adopts=True)
    return region


class _TracedKernel(Kernel):
    def binary(self, variant: Variant) -> Binary:
        own = self.artifact
        if variant not in own.binaries:
            with compiling(own.name), without_collections():
                own.binaries[variant] = cached_binary(
                    own.name, own.source, variant, self.device.target
                )
        return own.binaries[variant]


def _warm_region(options: Options, artifact: RegionArtifact) -> CompiledRegion:
    reported: list[Exception] = []

    def failed(error: Exception, _: object) -> None:
        if not reported:
            advice = "For a script that reproduces it, run with MLIRFUSE_CACHE_SIZE_MB=0."
            report_failure(artifact.line, error, advice, strict=options.strict)
            reported.append(error)

    assert artifact.eager is not None
    device, routines = device_for(artifact.place), artifact.code.routines
    kernels = [_WarmKernel(kernel, device, routines, options) for kernel in artifact.kernels]
    return CompiledRegion(artifact, kernels, device, artifact.eager, failed)


class _WarmKernel(Kernel):
    """Its source is only read if a call needs a variant that it lacks."""

    def __init__(
        self, artifact: KernelArtifact, device: Device, routines: bytes, options: Options
    ) -> None:
        super().__init__(artifact, device, routines)
        self.options = options

    @functools.cached_property
    def _compiling(self) -> FusedKernel:
        with mlir_context():
            module = ir.Module.parse(self.artifact.source)
            kernel = FusedKernel(kernels_in(module)[0], self.device, self.options, None)
        kernel.artifact, kernel.source = self.artifact, self.artifact.source
        kernel.on_change = lambda: self.on_change()  # which the region sets
        return kernel

    def request_for(
        self, symbols: Sequence[int], misaligned: Container[int], target: Target, *, adopts: bool
    ) -> Request:
        variant, sizes = self.choose(symbols, misaligned, target)
        if variant in self.artifact.binaries and not self.options.autotune:
            return self.request(variant, sizes, symbols, target)
        return self._compiling.request_for(symbols, misaligned, target, adopts=adopts)
