"""Resolves the user's size hints to the symbols of a captured graph."""

import inspect
from collections.abc import Collection, Mapping

import sympy
import torch
from torch import fx

from mlirfuse.errors import OptionError
from mlirfuse.torch_private import InstructionTranslator, LocalSource

Hints = Mapping[str, Mapping[int, int]]


def check_names(hints: Hints, arguments: Collection[str]) -> None:
    for name in hints:
        if name not in arguments:
            raise OptionError(
                f"the hint for '{name}' names no argument: "
                f"there are {', '.join(arguments) or 'none'}"
            )


def _check_against_frame(hints: Hints) -> None:
    """Only a frame that Dynamo entered from its start still has the function's arguments."""
    translator = InstructionTranslator.current_tx()
    code = translator.f_code
    if "torch_dynamo_resume" not in code.co_name and not code.co_flags & (
        inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    ):
        check_names(hints, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def hinted_symbols(
    module: fx.GraphModule, hints: Hints, *, names_checked: bool
) -> dict[sympy.Symbol, int]:
    """An axis that is static in this graph needs no hint."""
    if hints and not names_checked:
        _check_against_frame(hints)
    found = {}
    for node in module.graph.find_nodes(op="placeholder"):
        source, value = getattr(node, "_dynamo_source", None), node.meta.get("example_value")
        if not isinstance(source, LocalSource) or not isinstance(value, torch.Tensor):
            continue
        for axis, size in hints.get(source.local_name, {}).items():
            if not -value.dim() <= axis < value.dim():
                raise OptionError(
                    f"the hint for '{source.local_name}' names axis {axis}, "
                    f"but it has {value.dim()} dimensions"
                )
            extent = value.shape[axis]
            if isinstance(extent, torch.SymInt) and extent.node.expr.is_Symbol:
                found[extent.node.expr] = size
    return found
