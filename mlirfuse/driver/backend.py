"""The `torch.compile` backend."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from mlirfuse.driver.cache.graphs import graph_cache, is_cached, is_precompiling
from mlirfuse.driver.cache.stored_graph import StoredGraph
from mlirfuse.driver.calls.checks import GradientCheck, UpdateCheck, with_eager_fallback
from mlirfuse.driver.calls.wrappers import Wrappers
from mlirfuse.driver.cuda_graphs import replay_of
from mlirfuse.driver.graph import BoxedCall, compile_graph
from mlirfuse.driver.platforms import can_run
from mlirfuse.driver.precompiled import Precompiled
from mlirfuse.driver.session import Session
from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.decompositions.composites import replace_composites
from mlirfuse.frontend.dynamo.eager import eager_function
from mlirfuse.frontend.dynamo.hints import hinted_symbols
from mlirfuse.frontend.dynamo.scalar_inputs import updates_of_scalars_kept
from mlirfuse.frontend.dynamo.separate_inputs import inputs_kept_separate
from mlirfuse.frontend.dynamo.untraceable import objection_behind, tracing_objection
from mlirfuse.frontend.rewrites.joint import forward_and_backward
from mlirfuse.garbage import without_collections
from mlirfuse.options import Options
from mlirfuse.torch_private import aot_autograd

log = logging.getLogger(__name__)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `backend="mlirfuse"` finds through the package's entry point."""
    return compile_captured(module, example_inputs, Session(Options.of(mode, options)))


def compile_captured(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    session: Session,
    *,
    names_checked: bool = False,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo: its forward pass now, and its backward pass on first use."""
    hints = hinted_symbols(module, session.options.hints or {}, names_checked=names_checked)
    session = replace(session, user_hints=hints)
    if not can_run(module, session):
        return _left_to_eager(module, "the platform cannot run our code")
    if reason := tracing_objection(module, example_inputs):
        return _left_to_eager(module, reason)
    replace_composites(module, eager_random=session.options.eager_random)
    # A check waits for the device.
    cuda_graphs, trees = False if session.options.check else session.options.cuda_graphs, None
    if cuda_graphs:
        from mlirfuse.driver.cuda_graph_trees import TreeReplayer  # imports most of Inductor

        trees = TreeReplayer()

    is_stored = is_precompiling() or is_cached(session)

    def compiler(kind: str, graph: fx.GraphModule, _: Sequence[Any]) -> BoxedCall:
        with without_collections():
            program = compile_graph(graph, session, kind)
        replay: Any = replay_of(graph, program, session) if cuda_graphs is None else None
        if trees is not None:
            replay = trees.replay_of(graph, kind)
        wrappers = Wrappers(
            replay, (GradientCheck if kind == "backward" else UpdateCheck).of(graph)
        )
        return (
            StoredGraph(program, wrappers, session.options)
            if is_stored
            else wrappers.around(program)
        )

    compile_with_autograd = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        decompositions=decompositions(eager_random=session.options.eager_random),
        partition_fn=functools.partial(
            forward_and_backward, session.nests_products, session.chains_products
        ),
        keep_inference_input_mutations=True,
    )
    cache = graph_cache(module, session) if is_stored else contextlib.nullcontext()
    try:
        with without_collections(), updates_of_scalars_kept(module), inputs_kept_separate(), cache:
            compiled = compile_with_autograd(module, example_inputs)
    except RuntimeError as error:
        if (reason := objection_behind(error)) is None:
            raise
        return _left_to_eager(module, reason)
    if is_precompiling():
        return Precompiled(module, compiled)
    return with_eager_fallback(module, compiled, example_inputs)


def _left_to_eager(module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    log.debug("a graph runs eagerly, as %s", reason)
    return Precompiled(module, None) if is_precompiling() else eager_function(module)
