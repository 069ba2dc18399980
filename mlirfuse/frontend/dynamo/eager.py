"""Runs a graph from Dynamo as the user wrote it."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from mlirfuse.torch_private import tag_activation_checkpoint


def eager_function(module: fx.GraphModule) -> Callable[..., Any]:
    """It changes the module, so call it after any tracing."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in [n for n in part.graph.nodes if n.target is tag_activation_checkpoint]:
                node.target = _checkpointed
            part.recompile()
    return lambda *arguments: module.forward(*arguments)


def _checkpointed(body: fx.GraphModule, *arguments: Any, **_: Any) -> Any:
    """Dynamo's own operator is for tracing, and would draw other random numbers the second time."""
    return checkpoint(body, *arguments, use_reentrant=False)
