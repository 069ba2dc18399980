"""Traces and compiles an exported graph, as often as it takes to cover its dynamic dimensions.

Tracing takes a size of 1 for a constant, and may assume more of a size as it goes. So a graph has a
guard, as under Dynamo, and the sizes that no graph accepts are traced again.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from mlirfuse.driver.calls.checks import UpdateCheck
from mlirfuse.driver.export.absent_gpu import cuda_traceable
from mlirfuse.driver.export.capture import Captured
from mlirfuse.driver.export.dimensions import predicate
from mlirfuse.driver.export.samples import LARGEST_SIZE, samples
from mlirfuse.driver.export.variants import with_all_variants
from mlirfuse.driver.graph import compile_graph
from mlirfuse.driver.session import Session
from mlirfuse.errors import ExportError, MlirfuseError
from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.decompositions.composites import replace_composites
from mlirfuse.frontend.dynamo.separate_inputs import inputs_kept_separate
from mlirfuse.runtime.exported.program import Specialization
from mlirfuse.runtime.overlap import Operands
from mlirfuse.size_function import SizeFunction
from mlirfuse.torch_private import (
    DimDynamic,
    FakeTensorMode,
    LocalSource,
    PythonPrinter,
    ShapeEnv,
    TracingContext,
    aot_module_simplified,
    tracing,
)

log = logging.getLogger(__name__)

# Enough for three dimensions that may each be 1. Sizes that are left over run eagerly.
MOST_TRACES = 8


def specializations(captured: Captured, session: Session) -> list[Specialization]:
    hints = tuple(size.hint or 0 for size in captured.ranges)
    found, traces = [_specialized(captured, hints, session)], 1
    for at in samples(captured.ranges):
        if traces == MOST_TRACES:
            break
        if _is_possible(captured, at) and not any(own.guard(*at)[0] for own in found):
            traces += 1
            try:
                found.append(_specialized(captured, at, session))
            except MlirfuseError:
                raise
            except Exception as error:  # such as an image that is smaller than its filter
                log.debug("the model cannot be traced at the sizes %s: %s", at, error)
    return found


def _is_possible(captured: Captured, at: Sequence[int]) -> bool:
    shapes = (leaf.shape(*at) for leaf in captured.inputs.leaves)
    fits = all(min(shape, default=1) > 0 and math.prod(shape) < LARGEST_SIZE for shape in shapes)
    return fits and captured.inputs.broken_by(at) is None


def _specialized(captured: Captured, at: Sequence[int], session: Session) -> Specialization:
    shape_env, compiled = ShapeEnv(duck_shape=False), list[Any]()
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    symbols = [_symbol(shape_env, number, value) for number, value in enumerate(at)]
    names = [
        sympy.Symbol(f"n{n}") if type(s) is int else s.node.expr for n, s in enumerate(symbols)
    ]
    for symbol, size in zip(symbols, captured.ranges, strict=True):
        if type(symbol) is not int:
            shape_env.constrain_symbol_range(symbol.node.expr, size.lowest, size.highest or 1 << 62)
    with mode:
        arguments = [*symbols, *_fakes(captured, symbols)]

    def compiler(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        metadata, updates = TracingContext.get().fw_metadata, UpdateCheck.of(graph)
        if metadata.num_mutated_inp_runtime_indices:
            raise ExportError("the model changes the shape or the memory of an input or a buffer")
        operands = updates.operands if updates else Operands.of((), ())
        program = compile_graph(graph, session, "inference")
        compiled.extend((program.artifact, operands, len(metadata.tokens)))
        return program

    with torch.no_grad(), tracing(TracingContext(mode)), inputs_kept_separate(), cuda_traceable():
        aot_module_simplified(
            _with_symbols(captured.module, len(symbols)),
            arguments,
            fw_compiler=compiler,
            decompositions=decompositions(eager_random=True),
            keep_inference_input_mutations=True,
        )
    graph, operands, tokens = compiled
    graph = graph.with_regions(lambda r: with_all_variants(r, session.device_for(r.place)))
    return Specialization(_guard(shape_env, names, at), graph, operands, tokens)


def _symbol(shape_env: Any, number: int, value: int) -> Any:
    source = LocalSource(f"size_{number}")
    symbol = shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value, source=source)


def _fakes(captured: Captured, symbols: Sequence[Any]) -> list[Any]:
    fakes = [
        torch.empty_strided(w.values.shape, w.values.stride(), dtype=w.values.dtype, device=w.place)
        for w in captured.weights
    ]
    for leaf in captured.inputs.leaves:
        shape = leaf.shape(*symbols)
        if leaf.dtype is None:
            fakes += shape
        else:
            strides = leaf.strides(shape)
            fakes.append(torch.empty_strided(shape, strides, dtype=leaf.dtype, device=leaf.place))
    return fakes


def _with_symbols(module: fx.GraphModule, count: int) -> fx.GraphModule:
    """A copy whose leading arguments are the symbols, which a size such as `2 * n` would hide."""
    graph = fx.Graph()
    for number in range(count):
        graph.placeholder(f"size_{number}")
    graph.output(graph.graph_copy(module.graph, {}))
    replace_composites(copy := fx.GraphModule(module, graph), eager_random=False)
    return copy


def _guard(shape_env: Any, names: Sequence[sympy.Symbol], at: Sequence[int]) -> SizeFunction:
    conditions = []
    for name, value in zip(names, at, strict=True):
        if name not in shape_env.var_to_range:
            conditions.append(sympy.Eq(name, value))
            continue
        bounds = shape_env.var_to_range[name]
        conditions += [sympy.Ge(name, bounds.lower, evaluate=False)]
        conditions += [sympy.Le(name, bounds.upper, evaluate=False)]
        if (equal := shape_env.replace(name)) != name:
            conditions.append(sympy.Eq(name, equal, evaluate=False))
    conditions += [guard.expr for guard in shape_env.guards]
    tests = [PythonPrinter().doprint(condition) for condition in dict.fromkeys(conditions)]
    return predicate(" and ".join(f"({test})" for test in tests) or "True", names)
