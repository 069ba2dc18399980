"""Compiles the samples of one task. They share programs where a user's calls would.

`ours` gives the compiled call, and a list that will hold the records of the graphs that it runs.
`of_torch_alone` traces in the same way and runs ATen, which shows whether a fault is PyTorch's.
"""

import contextlib
import functools
from unittest import mock

import harness
import torch
from functorch.compile import aot_function, make_boxed_func, nop
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._functorch import aot_autograd

from mlirfuse.driver.backend import compile_captured
from mlirfuse.driver.graph import compile_graph
from mlirfuse.driver.session import Session
from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.rewrites.joint import forward_and_backward
from mlirfuse.options import Options
from mlirfuse.records import GraphRecord

_ANY_NUMBER_OF_GRAPHS = {"recompile_limit": 10_000, "accumulated_recompile_limit": 10_000}


def _session(graphs):
    def new_record(kind):
        graphs.append(GraphRecord(kind))
        return graphs[-1]

    options = Options.of(None, {"strict": True, "eager_random": True})
    return Session(options, lambda at: harness.device_named(at.type), new_record, False)


def _without_dynamo(fn, compiler, table):
    traced = aot_function(
        fn,
        compiler,
        partition_fn=functools.partial(
            forward_and_backward, _session([]).nests_products, _session([]).chains_products
        ),
        decompositions=table,
        keep_inference_input_mutations=True,
    )

    def run(*tensors):
        # The tracker takes a tenth of the time, and serves only `functionalize_rng_ops`.
        untracked = mock.patch.object(aot_autograd, "PhiloxStateTracker", contextlib.nullcontext)
        with enable_python_dispatcher(), untracked:
            return traced(*tensors)

    return run


class StaticPrograms:
    """One for all samples that differ in their values alone. Dynamo would add nothing but time."""

    def __init__(self):
        self.known = {}

    def ours(self, fn, raises):
        if raises:  # which may leave half a program
            return self._compiled(fn)
        if (key := fn.signature) not in self.known:
            self.known[key] = self._compiled(fn)
        return self.known[key]

    def _compiled(self, fn):
        session, table = _session(graphs := []), decompositions(eager_random=True)

        def compiler(graph, _):
            compiled = compile_graph(graph, session, "op")

            def run(*arguments):
                with no_python_dispatcher():  # or torch's decompositions replace ATen's kernels
                    return compiled(list(arguments))

            return make_boxed_func(run)

        return _without_dynamo(fn, compiler, table), graphs

    def of_torch_alone(self, fn):
        return _without_dynamo(fn, nop, {})


def _with_dynamo(fn, backend):
    op = fn.op

    def frame(*arguments, **keywords):  # Dynamo needs a Python function to start from
        return op(*arguments, **keywords)

    compiled = torch.compile(frame, backend=backend, dynamic=True, fullgraph=True)
    return fn.to(torch._dynamo.config.patch(_ANY_NUMBER_OF_GRAPHS)(compiled))


class DynamicPrograms:
    """Dynamo's guards say which samples share one, so a graph runs at other sizes than traced."""

    def __init__(self):
        torch.compiler.reset()
        self.latest = []

    def ours(self, fn, raises):
        self.latest = []
        return _with_dynamo(fn, self), self.latest

    def __call__(self, module, example_inputs):
        graphs = self.latest  # the backward graph joins it later
        compiled = compile_captured(module, example_inputs, _session(graphs))

        def run(*arguments):
            self.latest[:] = graphs
            return compiled(*arguments)

        return run

    def of_torch_alone(self, fn):
        return _with_dynamo(fn, "aot_eager")
