"""Links a graph's artifact into something to call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mlirfuse.host_abi import ENTRY, Named
from mlirfuse.runtime.artifact import GraphArtifact, RegionArtifact
from mlirfuse.runtime.cpu_loader import load_builtin
from mlirfuse.runtime.names import named
from mlirfuse.runtime.region import MOST_SHAPES, CompiledRegion
from mlirfuse.size_function import SizeFunction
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
    artifact: GraphArtifact


class Body:
    """A compiled graph that takes and gives values as its module does."""

    def __init__(self, program: Program, *, gives_one: bool) -> None:
        self.program, self.gives_one = program, gives_one

    def __call__(self, *arguments: Any) -> Any:
        results = self.program(list(arguments))
        return results[0] if self.gives_one else results


def link(artifact: GraphArtifact, callees: Mapping[str, Callable[..., Any]]) -> Program:
    """`callees` has what runs each of its regions and bodies."""
    constants, code = _linked(artifact.constants, {**artifact.objects, **callees}), artifact.code
    program = Program(load_builtin(code.function, ENTRY, constants, (code.routines,)))
    program.artifact = artifact
    return program


def link_all(
    artifact: GraphArtifact, region_of: Callable[[RegionArtifact], CompiledRegion]
) -> Program:
    """For a graph that was stored."""
    callees = {name: region_of(region).run for name, region in artifact.regions.items()}
    for name, body in artifact.bodies.items():
        program = link_all(body.graph, region_of)
        callees[name] = program if body.is_boxed else Body(program, gives_one=body.gives_one)
    return link(artifact, callees)


def _linked(constant: Any, objects: Mapping[str, Any]) -> Any:
    """What is called becomes a builtin wherever it can, so that no Python runs for it."""
    if isinstance(constant, (list, tuple)):
        return type(constant)(_linked(item, objects) for item in constant)
    if not isinstance(constant, Named):
        return constant
    name = constant.name
    found = objects[name] if name in objects else named(name)
    if isinstance(found, SizeFunction):
        return functools.lru_cache(MOST_SHAPES, typed=True)(found)
    if constant.is_called and type(found) is OpOverload:
        return _BINDINGS.get(name, found._op)
    return found
