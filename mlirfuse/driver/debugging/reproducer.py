"""Writes a region as a script that compiles it again, with none of the user's code or data."""

import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from mlirfuse.frontend.importer.symbols import sympy_of
from mlirfuse.frontend.partition.partitioner import Region
from mlirfuse.frontend.partition.support import is_number, is_update
from mlirfuse.options import Options
from mlirfuse.torch_private import free_symbols

_UNKNOWN_SIZE = 64  # for a size that depends on data: any size but 0 and 1 is an ordinary one

_SCRIPT = """\
# Compiles a region that mlirfuse failed on, with torch {version}.
# The error was:
{error}

import operator
from math import inf, nan

import torch
from torch import device
from torch._dynamo.testing import rand_strided

import mlirfuse
{preparation}

class Region(torch.nn.Module):
{forward}


arguments = [
{arguments}
]
mlirfuse.compile(Region(), {settings})(*arguments)
print("The region compiled.")
"""
_DEFINING_OUR_OPERATORS = """\
from mlirfuse.frontend.decompositions import decompositions

decompositions(eager_random=False)
"""


def write_reproducer(
    region: Region, error: Exception, options: Options, sizes: Mapping[sympy.Symbol, int]
) -> Path:
    """Into the dump folder, or else the temporary one. `sizes` override those that were traced."""
    script = _script(region, error, options, sizes)
    if options.dump_dir is not None:
        Path(options.dump_dir).mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        "w",
        encoding="utf-8",
        prefix="mlirfuse_repro_",
        suffix=".py",
        dir=options.dump_dir,
        delete=False,
    ) as file:
        file.write(script)
    return Path(file.name)


def _script(
    region: Region, error: Exception, options: Options, sizes: Mapping[sympy.Symbol, int]
) -> str:
    numbers = {n: None for node in region.nodes for n in node.all_input_nodes if is_number(n)}
    inputs, graph = (*region.inputs, *numbers), fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in sorted(region.nodes, key=is_update):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in region.outputs))
    forward = graph.python_code("self").src.strip()
    values = [node.meta["val"] for node in inputs]
    settings = {
        "dynamic": bool(free_symbols(values)),
        "strict": True,
        **({"plans": dict(options.plans)} if options.plans else {}),
        **({"autotune": True} if options.autotune else {}),
    }
    return _SCRIPT.format(
        version=torch.__version__,
        error="\n".join(f"#   {line}" for line in f"{type(error).__name__}: {error}".splitlines()),
        preparation=_DEFINING_OUR_OPERATORS if "torch.ops.mlirfuse" in forward else "",
        forward=textwrap.indent(forward, "    "),
        arguments="\n".join(f"    {_example(value, sizes)}," for value in values),
        settings=", ".join(f"{name}={value!r}" for name, value in settings.items()),
    )


def _example(value: Any, sizes: Mapping[sympy.Symbol, int]) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(_concrete(value, sizes))
    shape, strides = ([_concrete(n, sizes) for n in ns] for ns in (value.shape, value.stride()))
    return f"rand_strided({shape}, {strides}, {value.dtype}, {str(value.device)!r})"


def _concrete(number: Any, sizes: Mapping[sympy.Symbol, int]) -> Any:
    if isinstance(number, (bool, int, float)):
        return number
    value = sympy_of(number).xreplace({size: sympy.Integer(n) for size, n in sizes.items()})
    if value.free_symbols:
        value = _UNKNOWN_SIZE if number.node.hint is None else number.node.hint
    return number.node.pytype(value)
