"""Exports and loads a model, and sees which of its kernels run."""

import torch
from harness import assert_as_accurate
from torch.utils._pytree import tree_leaves, tree_map_only

import mlirfuse


def round_trip(model, args, folder, **settings):
    mlirfuse.export(model, args, folder / "model.mlirfuse", **settings)
    return mlirfuse.load(folder / "model.mlirfuse")


def profiled(run):
    """Its result, and the names of the kernels and the ATen operators that it called."""
    with torch.autograd.profiler.profile() as profile:
        result = run()
    return result, {event.name for event in profile.function_events}


def kernels_of(loaded):
    graphs = (g for own in loaded._artifact.specializations for g in own.graph.graphs())
    return [k for graph in graphs for region in graph.regions.values() for k in region.kernels]


def run_on_kernels(loaded, *args, **kwargs):
    result, names = profiled(lambda: loaded(*args, **kwargs))
    assert any(name.startswith(("fused_", "chain")) for name in names), f"no kernel among {names}"
    return result


def check(loaded, fn, *args):
    """For a function with no state."""
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    results = map(tree_leaves, (run_on_kernels(loaded, *args), fn(*args), fn(*wide)))
    for got, eager, exact in zip(*results, strict=True):
        assert_as_accurate(got, eager, exact)
