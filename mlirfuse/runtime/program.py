"""Links a graph's artifact into something to call."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from mlirfuse.errors import CompileError
from mlirfuse.host_abi import ENTRY, Named
from mlirfuse.runtime.artifact import GraphArtifact, RegionArtifact
from mlirfuse.runtime.cpu_loader import load_builtin
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.kernel import Kernel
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
    launches = 0  # of kernels and libraries


def load(
    artifact: GraphArtifact, regions: Mapping[str, Callable[..., Any]] | None = None
) -> Program:
    """The driver gives its own `regions`, which compile for new sizes and fall back to eager."""
    if regions is None:
        regions = {name: _on_its_own(region) for name, region in artifact.regions.items()}
    constants, code = _linked(artifact.constants, {**artifact.objects, **regions}), artifact.code
    program = Program(load_builtin(code.function, ENTRY, constants, (code.routines,)))
    program.artifact = artifact
    return program


def _on_its_own(artifact: RegionArtifact) -> Callable[..., Any]:
    def eager(*_: object) -> NoReturn:
        raise CompileError(f"the kernels of {artifact.name} cannot run on these arguments")

    def failed(error: Exception, _: object) -> NoReturn:
        raise error

    device = device_for(artifact.place)
    kernels = [Kernel(kernel, device, artifact.code.routines) for kernel in artifact.kernels]
    return CompiledRegion(artifact, kernels, device, eager, failed).run


def _linked(constant: Any, objects: Mapping[str, Any]) -> Any:
    """What is called becomes a builtin wherever it can, so that no Python runs for it."""
    if isinstance(constant, (list, tuple)):
        return type(constant)(_linked(item, objects) for item in constant)
    if not isinstance(constant, Named):
        return constant
    name = constant.name
    found = objects[name] if name in objects else _operator(name)
    if isinstance(found, SizeFunction):
        return functools.lru_cache(MOST_SHAPES, typed=True)(found)
    if constant.is_called and type(found) is OpOverload:
        return _BINDINGS.get(name, found._op)
    return found


def _operator(name: str) -> Any:
    _, namespace, packet, overload = [*name.split("."), "default"][:4]
    return operator.attrgetter(f"{namespace}.{packet}.{overload}")(torch.ops)
