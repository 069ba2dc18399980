"""Finds out once that a machine or a GPU cannot run our code, instead of in each region."""

import functools
import platform
import warnings

from torch import fx

from mlirfuse.driver.session import Session
from mlirfuse.errors import CompileError, FallbackWarning
from mlirfuse.frontend.partition.support import DEVICE_TYPES, tensors_in


def can_run(module: fx.GraphModule, session: Session) -> bool:
    """For a graph from Dynamo. If not, that is an error under `strict`, and otherwise a warning."""
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    places = {tensor.device for tensor in tensors_in(values) if tensor.device.type in DEVICE_TYPES}
    try:
        if platform.system() != "Linux":
            raise CompileError(f"it needs Linux, and this is {platform.system()}")
        for place in places:
            session.device_for(place)
    except CompileError as error:
        message = f"mlirfuse cannot run here: {error}"
        if session.options.strict:
            raise CompileError(message) from None
        _warn(message)
        return False
    return True


@functools.cache  # Dynamo resets the warnings' own memory
def _warn(message: str) -> None:
    warnings.warn(f"{message}. The graphs run eagerly instead.", FallbackWarning, stacklevel=1)
