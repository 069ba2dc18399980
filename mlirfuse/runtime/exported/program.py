"""An exported model as a value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirfuse.runtime.artifact import GraphArtifact
from mlirfuse.runtime.exported.inputs import Inputs
from mlirfuse.runtime.exported.nests import Nest
from mlirfuse.runtime.overlap import Operands
from mlirfuse.size_function import SizeFunction


@dataclass(frozen=True)
class Weight:
    """A parameter, buffer or constant. Tied ones have several `names`."""

    names: tuple[str, ...]
    values: torch.Tensor
    place: torch.device


@dataclass(frozen=True)
class Specialization:
    """A graph for the sizes that its `guard` accepts.

    It takes its `tokens`, which order effects, then the symbols, the weights and the inputs. It
    gives the tokens and then the results.
    """

    guard: SizeFunction
    graph: GraphArtifact
    operands: Operands
    tokens: int


@dataclass(frozen=True)
class ModelArtifact:
    arguments: Nest  # the positional ones, and the keywords
    inputs: Inputs
    results: Any
    weights: Sequence[Weight]
    specializations: Sequence[Specialization]
