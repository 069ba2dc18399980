"""The names by which an artifact refers to operators, functions and torch's constants."""

import functools
import math
import operator
from typing import Any

import torch

from mlirfuse.errors import LoadError
from mlirfuse.own_operators import IMPLEMENTATIONS
from mlirfuse.runtime.device import reinterpreted
from mlirfuse.runtime.eager_graph import with_strides
from mlirfuse.runtime.lazy_tensors import materialized
from mlirfuse.torch_private import HigherOrderOperator, OpOverload, predispatch

_FIXED = {
    "list": list,
    "dict": dict,
    "slice": slice,
    "round": round,
    "...": ...,
    "materialized": materialized,
    "reinterpreted": reinterpreted,
    "with_strides": with_strides,
}
_HOMES = {
    "operator": operator,
    "math": math,
    "torch": torch,
    "Tensor": torch.Tensor,
    "predispatch": predispatch,  # `vmap`, as an exported program spells it
    "higher_order": torch.ops.higher_order,
}
_CONSTANTS = torch.dtype, torch.layout, torch.memory_format


def name_of(thing: Any) -> str | None:
    """None if `named` could not find it again."""
    if isinstance(thing, OpOverload):
        return f"torch.{thing}"
    if isinstance(thing, HigherOrderOperator):
        return f"higher_order:{thing.name()}"
    if isinstance(thing, _CONSTANTS):
        return str(thing).replace(".", ":")
    if fixed := next((name for name, known in _FIXED.items() if known is thing), None):
        return fixed
    own = getattr(thing, "__name__", "")
    homes = ("operator", "math", "torch", "Tensor", "predispatch")
    return next((f"{h}:{own}" for h in homes if getattr(_HOMES[h], own, None) is thing), None)


@functools.cache
def named(name: str) -> Any:
    if name in _FIXED:
        return _FIXED[name]
    home, _, own = name.rpartition(":")
    try:
        return getattr(_HOMES[home], own) if home else _operator(name)
    except AttributeError as error:
        raise LoadError(
            f"the graph calls {name}, which torch {torch.__version__} does not have. "
            "If it is a custom operator, import the module that defines it first"
        ) from error


def _operator(name: str) -> Any:
    _, namespace, packet, overload = [*name.split("."), "default"][:4]
    if namespace == "mlirfuse" and packet in IMPLEMENTATIONS:
        return IMPLEMENTATIONS[packet]
    return operator.attrgetter(f"{namespace}.{packet}.{overload}")(torch.ops)
