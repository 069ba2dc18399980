"""Fuses a function on tensors into kernels and a host function that calls them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.ir.builders.values import number_attribute
from mlirfuse.ir.functions import (
    DONATED,
    Function,
    functions_in,
    strings_attribute,
)
from mlirfuse.ir.locations import operators_at
from mlirfuse.ir.target import TRAINS, target_of
from mlirfuse.ir.views.host import HOST, SAVED_BYTES
from mlirfuse.ir.views.kernel import AXES, OPS
from mlirfuse.ir.views.kernel_writer import write_kernel
from mlirfuse.ir.views.nodes import Buffer, has_matmul, has_thin_product
from mlirfuse.ir.views.program import Input, Program
from mlirfuse.passes.fusion.grouping import Grouping
from mlirfuse.passes.fusion.host import Calls, write_host
from mlirfuse.passes.fusion.merging import CPU_LIMITS, GPU_LIMITS, Limits
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.passes.fusion.outlining import Outlined, forwarded, outline
from mlirfuse.passes.fusion.products.blocks import Chain
from mlirfuse.passes.fusion.products.chains import Chaining
from mlirfuse.passes.fusion.products.nesting import with_products_nested
from mlirfuse.passes.fusion.reuse import (
    choose_reuses,
    sources_of_checks,
    with_reuses,
    with_scatters_in_place,
)
from mlirfuse.passes.fusion.short_axes import (
    with_narrow_columns_widened,
    with_short_axis_flattened,
    with_short_repeats_stored,
)
from mlirfuse.passes.fusion.stencils import with_loads_shared, with_weights_transposed
from mlirfuse.passes.fusion.tracing import Tracer
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.normalize.normalize import normalize_foreign
from mlirfuse.targets import GpuTarget

_OPERATORS_IN_NAME = 4


@dataclass(frozen=True)
class Group(Pass):
    """Fuse each function on tensors into kernels, and fix the layout of every buffer.

    Views fold into the addresses of loads. Ops merge over a common set of axes while that saves
    bytes or launches. What is left of the function allocates buffers and calls the kernels, and its
    `fuse.refusals` say why neighbouring kernels stayed apart. A result may take the place of an
    argument that is marked `fuse.donated`. `target` is as for `fuse-plan`: a GPU nests a short
    product in the kernels that read it, and a CPU runs it and them as one `fuse.chain`. Nested
    scores keep their roundings in a module that is marked `fuse.trains`.
    """

    name = "fuse-group"
    target: str = ""

    def run(self, module: ir.Module) -> None:
        normalize_foreign(module)
        target = target_of(module, self.target)
        limits, cores = (
            (GPU_LIMITS, 0) if isinstance(target, GpuTarget) else (CPU_LIMITS, target.cores)
        )
        trains = TRAINS in module.operation.attributes
        taken = {function.name for function in functions_in(module)}
        for function in functions_in(module):
            if AXES not in function.op.attributes and HOST not in function.op.attributes:
                with ir.InsertionPoint(function.op), function.op.location:
                    _Fusion(function, taken, limits, trains=trains).write(cores)
                function.op.erase()


def _rewrites_of_nests(limits: Limits) -> Iterator[Callable[[Nest], Iterable[Nest]]]:
    """In their order. They come before any merge, and each may split a nest in several."""
    yield with_narrow_columns_widened
    if limits.shuffles_loads:
        yield with_short_repeats_stored
    yield lambda nest: with_weights_transposed(nest, limits)


class _Fusion:
    def __init__(
        self, function: Function, taken_names: set[str], limits: Limits, *, trains: bool
    ) -> None:
        self.function, self.taken_names, self.limits = function, taken_names, limits
        self.program = Program(function)
        self.traced = Tracer(self.program, limits)
        tensors = (tensor for tensor in self.program.arguments if isinstance(tensor, Input))
        self.inputs = {self.traced.homes[tensor].buffer for tensor in tensors}
        self.grouping = Grouping(self.program.symbols, self.inputs, limits)
        nests, updates = self.traced.nests, self.traced.updates
        results = {layout.buffer for layout in self.traced.results}
        if limits.tensor_cores:
            needed = results.union(*(update.reads for update in updates))
            nests = with_products_nested(nests, needed, self.program.symbols, trains=trains)
        for rewrite in _rewrites_of_nests(limits):
            nests = [each for nest in nests for each in rewrite(nest)]
        self.nests = self.grouping.run(nests, updates, results)

    def write(self, cores: int) -> None:
        origins, results = self._live(), {layout.buffer for layout in self.traced.results}
        steps: Sequence[Nest | Chain] = list(origins)
        if self.limits.chains:
            steps = Chaining(
                list(origins), self.grouping.symbols, self.inputs, results, cores
            ).steps()
        reuses, names, calls = self._reuses(steps), dict[Nest, str](), []

        def written(whole: Nest, kernel: Nest) -> tuple[str, Outlined]:
            kernel = with_short_axis_flattened(kernel, shuffles=self.limits.shuffles_loads)
            nest, outlined = origins.get(whole, whole), outline(kernel, self.grouping.symbols)
            names[nest] = self._name(nest)
            attributes = {
                OPS: strings_attribute(operators_at(nest.locations)),
                SAVED_BYTES: number_attribute(self._saved_bytes(nest, whole), "i64"),
            }
            with ir.Location.fused(list(nest.locations)):
                write_kernel(outlined.kernel, names[nest], attributes)
            return names[nest], outlined

        for step in steps:
            if isinstance(step, Chain):
                stages = (with_reuses(stage, reuses) for stage in step.stages)
                calls.append(Calls(list(map(written, step.wholes, stages)), step))
            elif (placed := with_reuses(step, reuses)).stores:
                calls.append(Calls([written(step, with_loads_shared(placed, self.limits))]))
        refusals = [
            f"{names[r.first]} and {names[r.second]}: {r.reason}"
            for r in self.grouping.refusals
            if r.first in names and r.second in names
        ]
        name, symbols = self.function.name, self.grouping.symbols
        write_host(name, symbols, self.program, self.traced, calls, refusals, reuses)

    def _live(self) -> dict[Nest, Nest]:
        """In their order, the nests without the stores that nothing reads, and what each was."""
        needed, live = self.inputs | {layout.buffer for layout in self.traced.results}, {}
        for nest in reversed(self.nests):
            final = forwarded(nest, self.inputs, needed)
            if final.stores:
                live[final] = nest
                needed.update(final.reads)
        return dict(reversed(live.items()))

    def _reuses(self, steps: Sequence[Nest | Chain]) -> dict[Buffer, Buffer]:
        """A chain's stages take turns, so none of them is the last to read anything."""
        nests = [n for step in steps for n in (step.wholes if isinstance(step, Chain) else [step])]
        spared = sources_of_checks(nests) if self.limits.survives_errors else set()
        spared.update(buffer for nest in nests if nest not in steps for buffer in nest.reads)
        pairs = zip(self.program.arguments, self.function.arguments, strict=True)
        donated = (a for a, (_, given) in pairs if isinstance(a, Input) and DONATED in given)
        buffers = (self.traced.homes[argument].buffer for argument in donated)
        reuses = choose_reuses(nests, (b for b in buffers if b not in spared), self.inputs)
        return with_scatters_in_place(nests, reuses)

    def _name(self, nest: Nest) -> str:
        operators = [name.rpartition(".")[2] for name in operators_at(nest.locations)]
        words = [re.sub(r"\W|^_+|native_", "", word, flags=re.ASCII) for word in operators]
        stem = "_".join(
            [
                "gemm" if has_matmul(nest.nodes) and not has_thin_product(nest.nodes) else "fused",
                *list(dict.fromkeys(words))[:_OPERATORS_IN_NAME],
            ]
        )
        numbered = (f"{stem}_{number}" for number in range(len(self.taken_names) + 1))
        name = next(name for name in numbered if name not in self.taken_names)
        self.taken_names.add(name)
        return name

    def _saved_bytes(self, nest: Nest, final: Nest) -> int:
        """Against one kernel for each of the nest's stored tensors, at the hinted sizes."""
        traffic = nest.space.traffic
        apart = sum(
            traffic(store)
            + sum(map(traffic, Nest(nest.space, (), frozenset(), (store,), ()).loads))
            for store in nest.stores
        )
        return max(0, apart - sum(map(traffic, (*final.loads, *final.stores))))
