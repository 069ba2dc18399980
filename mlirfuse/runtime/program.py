"""Links a graph's compiled host function with the objects that it names."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from mlirfuse.host_abi import Named
from mlirfuse.torch_private import OpOverload

# These bindings cost the host less than the operators do.
_BINDINGS = {
    "torch.aten.mm": torch.mm,
    "torch.aten.addmm": torch.addmm,
    "torch.aten.bmm": torch.bmm,
}


class Program(functools.partial[Any]):
    """A compiled graph. It empties the list of its arguments, so that it can free each."""

    _boxed_call = True  # tells AOTAutograd of that convention
    launches = 0  # of kernels and libraries


def linked(constant: Any, objects: Mapping[str, Any]) -> Any:
    """An operator becomes the builtin behind it, since its own `__call__` is Python."""
    if isinstance(constant, (list, tuple)):
        return type(constant)(linked(item, objects) for item in constant)
    if not isinstance(constant, Named):
        return constant
    found = objects[constant.name]
    if constant.is_called and type(found) is OpOverload:
        return _BINDINGS.get(constant.name, found._op)
    return found
