"""Has AOTAutograd trace as though no inputs of a graph, or of a scan's body, shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx

from mlirfuse.frontend.rewrites.aliases import viewed
from mlirfuse.torch_private import (
    min_cut_rematerialization_partition,
    partitioners,
    runtime_wrappers,
)


@contextmanager
def inputs_kept_separate() -> Iterator[None]:
    """AOTAutograd would merge the inputs that overlap in the first call into views of one base.

    No guard keeps their offsets, so a later call would read the wrong elements.
    """
    with (
        mock.patch.object(runtime_wrappers, "compute_overlapping_inputs", lambda *_: set()),
        mock.patch.object(partitioners, "min_cut_rematerialization_partition", _cut_saving_copies),
    ):
        yield


def _cut_saving_copies(*arguments: Any, **keywords: Any) -> Any:
    """A scan refuses a body that saves its own result, as one that ends in `tanh` would."""
    forward, backward = min_cut_rematerialization_partition(*arguments, **keywords)
    output, seen = forward.graph.output_node(), set()
    results = list(output.args[0])
    for number, node in enumerate(results):
        if isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor):
            if (source := viewed(node)) in seen and source.op != "placeholder":
                with forward.graph.inserting_before(output):
                    copy = results[number] = forward.graph.call_function(
                        torch.ops.aten.clone.default, (node,)
                    )
                copy.meta = node.meta | {"val": node.meta["val"].clone()}
                copy.name, node.name = node.name, copy.name  # the backward graph asks by name
            seen.add(source)
    output.args = (tuple(results),)
    forward.recompile()
    return forward, backward
