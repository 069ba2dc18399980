"""Compiles one ATen graph into a program of region calls and ATen calls."""

import time
from collections.abc import Callable
from typing import Any

from torch import fx

from mlirfuse.driver.assembler import GUARDED, Assembler
from mlirfuse.driver.debugging.counting import counting_calls
from mlirfuse.driver.debugging.recording import open_record
from mlirfuse.driver.few_rows import for_few_rows
from mlirfuse.driver.host_code import compile_host
from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.lowering import stage_observer
from mlirfuse.frontend.importer.graph import import_graph
from mlirfuse.frontend.rewrites.aliases import view_updated_inputs
from mlirfuse.frontend.rewrites.complex_pairs import with_complex_as_pairs
from mlirfuse.frontend.rewrites.concatenations import with_pieces_in_place
from mlirfuse.frontend.rewrites.constant_weights import read_packed_weights
from mlirfuse.frontend.rewrites.divisors import keep_divisors_wide
from mlirfuse.frontend.rewrites.in_place import with_updates_in_place
from mlirfuse.frontend.rewrites.lists import (
    mark_writes,
    with_lists_outlined,
)
from mlirfuse.frontend.rewrites.lone import leave_lone_functions
from mlirfuse.frontend.rewrites.repeats import drop_small_repeats
from mlirfuse.frontend.rewrites.row_blocks import run_by_blocks
from mlirfuse.frontend.rewrites.sorted_scatters import sort_scatters
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.views.graph import read_graph
from mlirfuse.records import Stage
from mlirfuse.runtime.artifact import BodyArtifact, GraphArtifact
from mlirfuse.runtime.program import Body, Program, link
from mlirfuse.targets import host_cpu
from mlirfuse.torch_private import OpOverload

# Takes the arguments as a list, and empties it, so that each is freed at its last use.
BoxedCall = Callable[[list[Any]], Any]


def compile_graph(module: fx.GraphModule, session: Session, kind: str) -> Program:
    few = for_few_rows(module, session) if kind == "inference" else None
    if few is None:
        return _compile(module, session, kind, kind)
    if not few.limits:
        return _compile(few.module, few.session, kind, kind)
    many = _compile(module, session, kind, kind)
    thin = _compile(few.module, few.session, kind, f"{kind}_few_rows")
    assembler = Assembler(module, session, None, kind, compile_graph)
    return _compiled(assembler.assemble_choice(few.limits, thin, many), assembler)


def _compile(module: fx.GraphModule, session: Session, kind: str, name: str) -> Program:
    record = open_record(session, name)
    module = with_complex_as_pairs(module)
    keep_divisors_wide(module.graph)
    if kind == "inference":  # a forward graph also returns what it saves, which is no alias
        drop_small_repeats(module.graph)
        view_updated_inputs(module.graph)
        if (target := session.packing_target()) is not None:
            read_packed_weights(module.graph, target)
    sort_scatters(module.graph, session.is_for_gpu)
    module = with_lists_outlined(module, writes_inputs=kind in GUARDED)
    run_by_blocks(module.graph, session.nests_products)
    module = with_updates_in_place(module, writes_inputs=not kind.startswith("backward"))
    module = with_pieces_in_place(module)
    mark_writes(module.graph)
    leave_lone_functions(module.graph)
    if record is not None:
        record.stages.append(
            Stage("fx", module.print_readable(print_output=False, include_stride=True), "py")
        )
        record.inputs_of = {
            n.name: tuple(s.name for s in n.all_input_nodes) for n in module.graph.nodes
        }
    try:
        assembler = Assembler(module, session, record, kind, compile_graph)
        program = _compiled(assembler.assemble(), assembler)
    finally:
        if record is not None:  # a failure's stages are the ones most wanted
            record.changed(record)
    return counting_calls(program, record) if record is not None and session.profiles else program


def _compiled(program: fx.Graph, assembler: Assembler) -> Program:
    regions, called = assembler.regions, assembler.called
    regions.ahead.finish()
    with mlir_context():
        start = time.perf_counter()
        function, objects = import_graph(program, assembler.module, regions.module)
        if regions.record is not None and regions.session.keeps_stages:
            observe = stage_observer(regions.record.stages)
            observe("graph", regions.module, time.perf_counter() - start)
        steps = read_graph(function)
        code = compile_host(function, steps.outline, host_cpu())
    bodies = {name: body for name, body in objects.items() if isinstance(body, (Body, Program))}
    callees = {name: region.run for name, region in called.items()} | bodies
    others = {
        name: value
        for name, value in objects.items()
        if name not in callees and not isinstance(value, OpOverload)
    }
    artifact = GraphArtifact(
        code,
        steps.constants,
        regions={name: region.artifact for name, region in called.items()},
        objects=others,
        bodies={name: _artifact_of(body) for name, body in bodies.items()},
        launches=assembler.launches,
        has_failures=regions.has_failures,
    )
    return link(artifact, callees)


def _artifact_of(body: Body | Program) -> BodyArtifact:
    if isinstance(body, Program):
        return BodyArtifact(body.artifact, is_boxed=True)
    return BodyArtifact(body.program.artifact, is_boxed=False, gives_one=body.gives_one)


def boxed(run: BoxedCall) -> BoxedCall:
    """Tell AOTAutograd of the calling convention."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
